"""A model that the GPU has no kernels for runs on the CPU, whichever way it comes in."""

import sys

import anyio
import pytest
from typer.testing import CliRunner

from shohin import BackendError, Engine
from shohin.api.cli.commands import app
from shohin.kernels import registry
from shohin.kernels.cuda import CudaBackend
from shohin.kernels.reference import ReferenceBackend
from tests.support.hybrid_files import write_tiny_hybrid
from tests.support.model_files import write_tiny_model

REFUSAL = "the CUDA back end cannot run this model, which has gated attention, partial rope, recurrent layers"


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    return {
        "dense": write_tiny_model(folder / "dense.gguf"),
        "hybrid": write_tiny_hybrid(folder / "hybrid.gguf"),
    }


@pytest.fixture
def loads(monkeypatch):
    """The back end that each model loads on, on a machine with a GPU. The reference stands in for both."""
    names = []

    class Cpu(ReferenceBackend):
        name = description = "cpu"

        def __init__(self, *_, **__):
            pass

        def load(self, network, *arguments):
            self.check(network)
            names.append(self.name)
            return super().load(network, *arguments)

    class Gpu(Cpu):
        name = description = "cuda"
        check = CudaBackend.check

    monkeypatch.setattr(registry, "is_apple_silicon", lambda: False)
    monkeypatch.setattr(registry, "find_spec", lambda name: name == "cupy")
    monkeypatch.setattr(registry, "probe", lambda *_: 0)
    monkeypatch.setattr(registry, "CpuBackend", Cpu)
    monkeypatch.setattr(registry, "CudaBackend", Gpu)
    return names


def notices_of(model, **settings):
    async def answer():
        async with Engine(model, notify=notices.append, kv_memory="16MiB", **settings) as engine:
            await engine.complete("a", max_tokens=2)

    notices = []
    anyio.run(answer)
    return notices


def test_auto_keeps_the_gpu_for_a_dense_model(models, loads):
    assert (notices_of(models["dense"]), loads) == ([], ["cuda"])


@pytest.mark.parametrize(("model", "draft"), [("hybrid", None), ("dense", "hybrid")])
def test_auto_takes_the_cpu_for_a_hybrid_or_a_hybrid_draft_where_cuda_stops(models, loads, model, draft):
    [notice] = notices_of(models[model], draft=models.get(draft))
    assert notice.startswith(f"Using the CPU, because {REFUSAL}")
    assert loads == ["cpu"] * (2 if draft else 1)
    with pytest.raises(BackendError, match=REFUSAL):
        notices_of(models[model], draft=models.get(draft), backend="cuda")


@pytest.mark.parametrize(
    "command",
    ["info", "perplexity - --chunk-tokens 16", "bench --prompt-tokens 2 --decode-tokens 2 --repeats 1"],
)
def test_the_commands_do_the_same_and_say_so_once(models, loads, monkeypatch, command):
    monkeypatch.setattr(sys, "excepthook", sys.excepthook)  # Typer replaces it
    monkeypatch.setattr("shohin.host.BANDWIDTH_PROBE_BYTES", 1 << 20)
    monkeypatch.setattr("shohin.api.cli.session.configure_logging", lambda: None)
    result = CliRunner().invoke(app, [*command.split(), "-m", str(models["hybrid"])], input="a b c " * 9)
    assert (result.exit_code, result.stderr.count("Using the CPU, because")) == (0, 1)
    assert "cuda" not in [*loads, *result.stdout.split()]
