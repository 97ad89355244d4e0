"""The probe, and how a GPU that is missing or wrong is reported. These need no GPU and no compiler."""

import sys
from importlib.util import find_spec
from runpy import run_path
from unittest.mock import Mock

import numpy as np
import pytest
from typer.testing import CliRunner

from shohin.api.cli.commands import app
from shohin.errors import BackendError, SettingsError
from shohin.kernels import registry
from shohin.kernels.batch import Slot
from shohin.kernels.cuda.backend import CudaBackend
from shohin.kernels.formats import FORMATS
from shohin.kernels.probe import QUICK_STEPS, probe
from shohin.kernels.reference.executor import ReferenceBackend, ReferenceExecutor
from tests.kernels.cuda.emulator import Emulator


class Sound(ReferenceBackend):
    name = "cuda"


def broken(**methods):
    executor = type("Broken", (ReferenceExecutor,), methods)
    return type("Broken", (Sound,), {"load": lambda _, network, limits: executor(network, limits)})


def crash(*_):
    raise RuntimeError("an illegal\nmemory access")


def forgetting(_, network, limits):
    """An executor that loses a recurrent layer's state between steps."""

    class Forgetting(ReferenceExecutor):
        def run(self, spans):
            [span] = spans
            if span.slot and span.start:
                span.slot = Slot(span.slot.pages[::-1], span.slot.committed, span.slot.commits)
            return super().run(spans)

    return Forgetting(network, limits)


def no_driver():
    raise BackendError("there is no driver")


FAULTS = {
    "off by": broken(logits=lambda self, draw: 1.1 * ReferenceExecutor.logits(self, draw)),
    "off by nan": broken(logits=lambda self, draw: np.nan * ReferenceExecutor.logits(self, draw)),
    "highest logit": broken(
        run=lambda self, spans: [token + 1 for token in ReferenceExecutor.run(self, spans)]
    ),
    "RuntimeError: an illegal memory access": broken(run=crash),
    "no driver": no_driver,
}


@pytest.fixture
def gpu(monkeypatch):
    """Act as if CuPy were installed, and opening the GPU gave this."""

    def install(opener):
        monkeypatch.setattr(registry, "find_spec", lambda name: name == "cupy")
        monkeypatch.setattr(registry, "CudaBackend", opener)

    return install


@pytest.mark.parametrize("name", FORMATS)
def test_the_probe_has_weights_in_every_format(name):
    assert probe(Sound(), FORMATS[name], QUICK_STEPS) == 0


def test_auto_takes_a_sound_gpu(gpu):
    gpu(Sound)
    assert registry.open_backend("auto", notify=pytest.fail).name == "cuda"


@pytest.mark.parametrize("reason", FAULTS)
def test_auto_warns_and_takes_the_cpu_where_cuda_stops(gpu, reason):
    gpu(FAULTS[reason])
    with pytest.warns(UserWarning, match=f"Using the CPU, because .*{reason}"):
        assert registry.open_backend("auto").name == "cpu"
    with pytest.raises(BackendError, match=reason):
        registry.open_backend("cuda")


def test_without_cupy_auto_is_silent_and_cuda_says_what_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "cupy", None)
    monkeypatch.delitem(sys.modules, "shohin.kernels.cuda.gpu", raising=False)
    assert registry.open_backend("auto", notify=pytest.fail).name == "cpu"
    with pytest.raises(BackendError, match=r"CuPy is not installed.*pip install .*\[cuda13\]"):
        registry.open_backend("cuda")


@pytest.mark.parametrize(
    ("major", "driver", "compiler", "reason"),
    [
        (6, 13000, (13, 0), r"Card is too old for CUDA 13.*\[cuda12\]"),
        (8, 12080, (13, 0), r"driver is too old for CUDA 13.*\[cuda12\]"),
        (8, 12080, RuntimeError(), "cannot load NVRTC"),
    ],
)
def test_a_compiler_that_cannot_serve_the_card_is_named(monkeypatch, major, driver, compiler, reason):
    cupy = Mock(__version__="14")
    runtime, properties = cupy.cuda.runtime, {"name": b"Card", "multiProcessorCount": 9, "minor": 1}
    runtime.getDeviceProperties.return_value = properties | {"major": major}
    runtime.driverGetVersion.return_value = driver
    cupy.cuda.nvrtc.getVersion.side_effect = [compiler]
    monkeypatch.setitem(sys.modules, "cupy", cupy)
    monkeypatch.setitem(sys.modules, "cupy.cuda", cupy.cuda)
    with pytest.raises(BackendError, match=reason):
        run_path(find_spec("shohin.kernels.cuda.gpu").origin)["Gpu"]()  # an import would keep the stand-in


@pytest.mark.parametrize(
    ("name", "capability", "products"),
    [
        ("NVIDIA GeForce GTX 1060 6GB", (6, 1), "dp4a"),
        ("Tesla V100-SXM2-16GB", (7, 0), "dp4a"),
        ("NVIDIA GeForce GTX 1650 SUPER", (7, 5), "dp4a"),
        ("NVIDIA T1000 8GB", (7, 5), "dp4a"),
        ("Tesla T4", (7, 5), "f16"),
        ("NVIDIA GeForce RTX 2060", (7, 5), "f16"),
        ("NVIDIA H200", (9, 0), "f16"),
    ],
)
def test_a_card_without_tensor_cores_gets_dp4a(name, capability, products):
    backend = CudaBackend(Emulator(capability=capability, name=name))
    assert backend.description.endswith(f"{products} products in fixed order")


def test_variables_choose_among_what_the_card_offers(monkeypatch):
    monkeypatch.setenv("SHOHIN_CUDA_PRODUCTS", " INT8")
    monkeypatch.setenv("SHOHIN_CUDA_ORDER", "free")
    assert CudaBackend(Emulator()).arithmetic == ("int8", "free")
    with pytest.raises(BackendError, match=r"SHOHIN_CUDA_PRODUCTS is 'int8', but .* offers dp4a, f16"):
        CudaBackend(Emulator(capability=(6, 1)))
    with pytest.raises(BackendError, match=r"compute capability 6\.1 or later"):
        CudaBackend(Emulator(capability=(6, 0)))


@pytest.fixture
def doctor(monkeypatch):
    monkeypatch.setattr(registry, "CpuBackend", lambda _: ReferenceBackend())
    monkeypatch.setitem(sys.modules, "mlx.core", None)
    monkeypatch.setattr(sys, "excepthook", sys.excepthook)  # Typer replaces it
    return lambda *arguments: CliRunner().invoke(app, ["doctor", *arguments])


def test_doctor_checks_every_format_and_lists_what_is_missing(gpu, doctor):
    gpu(no_driver)
    result = doctor()
    assert result.exit_code == 0
    assert result.output.count(" ok, relative error ") == len(FORMATS) + 1  # and hybrids
    assert "cuda: unavailable: there is no driver\nmlx: unavailable: MLX is not installed" in result.output
    assert str(doctor("--backend", "cuda").exception) == "there is no driver"


def test_doctor_goes_on_after_a_failure_and_then_fails(gpu, doctor):
    gpu(FAULTS["off by"])
    result = doctor("--backend", "cuda", "--format", "q1_0", "--format", "F16")
    assert result.exit_code == 1
    assert result.output.count("FAILED: the cuda back end is off by 0.1") == 3


@pytest.mark.parametrize(
    ("methods", "line", "status"),
    [
        ({}, "hybrids     ok", 0),
        ({"load": forgetting}, "hybrids     FAILED: the cuda back end is off by", 1),
    ],
)
def test_doctor_checks_hybrids(gpu, doctor, methods, line, status):
    gpu(type("Gpu", (Sound,), methods))
    result = doctor("--backend", "cuda", "--format", "ptq1_0")
    assert "PTQ1_0      ok" in result.output and line in result.output
    assert result.exit_code == status


def test_doctor_refuses_an_unknown_format(doctor):
    assert isinstance(doctor("--format", "q9").exception, SettingsError)
