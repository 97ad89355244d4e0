"""A model that the GPU has no room for runs on the CPU, whichever way it comes in."""

import re
import sys

import anyio
import pytest
from typer.testing import CliRunner

from shohin import BackendError, Engine, EngineSettings
from shohin.api.cli.commands import app
from shohin.kernels import registry
from shohin.kernels.backend import Footprint
from shohin.kernels.reference import ReferenceBackend
from shohin.kernels.resources import Resources
from shohin.models import load_model
from shohin.runtime.sizing import choose_backend
from tests.support.hybrid_files import write_tiny_hybrid
from tests.support.model_files import write_tiny_model

REFUSAL = (
    r"\S+ needs 6,000.0 MiB of weights with \S+ MiB of buffers and at least \S+ MiB of KV cache, "
    "but 4,096.0 MiB is free on the cuda back end"
)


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
            names.append(self.name)
            return super().load(network, *arguments)

    class Gpu(Cpu):
        name = description = "cuda"

        def free_memory(self):
            return 4 << 30

        def footprint(self, network, limits, file_bytes):
            """The hybrid stands for a large model."""
            return Footprint(6000 << 20 if network.kv_shape.slot_pages else 0, 300 << 20)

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


def test_auto_keeps_the_gpu_for_a_model_that_fits(models, loads):
    assert (notices_of(models["dense"]), loads) == ([], ["cuda"])


@pytest.mark.parametrize(("model", "draft"), [("hybrid", None), ("dense", "hybrid")])
def test_auto_takes_the_cpu_for_a_model_or_a_draft_that_does_not_fit_where_cuda_stops(
    models, loads, model, draft
):
    [notice] = notices_of(models[model], draft=models.get(draft))
    assert re.fullmatch(f"Using the CPU, because {REFUSAL}.", notice)
    assert loads == ["cpu"] * (2 if draft else 1)
    with pytest.raises(BackendError, match=REFUSAL):
        notices_of(models[model], draft=models.get(draft), backend="cuda")


def test_a_model_that_would_fit_alone_is_told_from_one_that_never_would(models, loads):
    resources, settings = Resources(), EngineSettings()
    resources.claim("another", resources.backend("auto", pytest.fail), 4 << 30)
    chosen = [
        choose_backend(resources, settings, lambda _: None, load_model(models[name]), alone=alone).name
        for name, alone in (("dense", False), ("dense", True), ("hybrid", True))
    ]
    assert chosen == ["cpu", "cuda", "cpu"]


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
