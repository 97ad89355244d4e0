from importlib.util import find_spec

import pytest

# These import MLX. `pytest -m mlx` without it still fails, in the conformance suite.
_NEED_MLX = ["test_executor.py", "test_hybrids.py", "test_kernels.py", "test_smollm2.py"]
collect_ignore = [] if find_spec("mlx") else _NEED_MLX


@pytest.fixture
def metal():
    from tests.kernels.mlx.metal import Metal

    return Metal()


@pytest.fixture
def early_steps(monkeypatch):
    """For each step sent to the device, whether it was sent before its tokens were known."""
    from shohin.kernels.mlx.forward import LoadedNetwork

    steps, step = [], LoadedNetwork.step

    def record(self, spans, running=None):
        steps.append(running is not None)
        return step(self, spans, running)

    monkeypatch.setattr(LoadedNetwork, "step", record)
    return steps
