from contextlib import closing
from functools import partial

import pytest

from shohin.errors import BackendError
from shohin.kernels.batch import Draw, Sampler, Span
from shohin.kernels.cuda import CudaBackend
from shohin.kernels.cuda.blueprint import Blueprint
from shohin.kernels.cuda.step import StepWriter
from shohin.kernels.formats import FORMATS
from tests.kernels.cuda.emulator import Emulator
from tests.support.networks import LIMITS, tiny_decoder
from tests.support.twins import SMALL, SURPRISES, Generation

pytestmark = pytest.mark.cuda


@pytest.fixture
def early_steps(monkeypatch):
    """For each step sent to the device, whether it was sent before its tokens were known."""
    steps, send = [], StepWriter.send

    def record(self, spans, staging):
        steps.append(spans[0].tokens[0] < 0)
        return send(self, spans, staging)

    monkeypatch.setattr(StepWriter, "send", record)
    return steps


def test_steady_decoding_runs_ahead_even_onto_new_pages(twins, early_steps):
    Generation(twins(SMALL), 5, 12, 12).step(40)
    assert len(early_steps) == 41
    assert all(early_steps[12:])


def test_more_new_pages_than_spares_only_pause_running_ahead(twins, early_steps):
    Generation(twins(SMALL), *[18] * 5).step(30)
    assert early_steps[-1]


@pytest.mark.parametrize("change", SURPRISES)
def test_a_wrong_forecast_changes_nothing(twins, early_steps, change):
    generation = Generation(twins(SMALL), 30, 31)
    generation.step(12)
    assert early_steps[-1]
    change(generation)
    generation.step(3)


@pytest.mark.parametrize(
    ("tokens", "attention", "gathers"),
    [(1, ["attend_short"], []), (40, ["store", "attend_long"], ["gather"] * 2)],
)
def test_the_launches_of_a_step(backend, monkeypatch, tokens, attention, gathers):
    graphs = []
    with closing(backend.load(SMALL, LIMITS)) as executor:
        monkeypatch.setattr(executor._queue, "capture", lambda launches: partial(graphs.append, launches))
        executor.run([Span([1] * tokens, 0, [0, SMALL.kv_shape.page_bytes], [Draw(Sampler())])])
    mixing, updating = ["matmul", *attention], ["matmul"] * 3
    layers = [*mixing, *updating, *mixing, *gathers, *updating]
    [launches] = graphs
    assert [launch.kernel.name for launch in launches] == ["embed", *layers, "matmul", "summarise", "choose"]


@pytest.mark.parametrize(("name", "stored_as"), [("Q1_0", "Q1_0"), ("PTQ1_0", "TQ2_0_G128")])
def test_a_tied_embedding_is_stored_once_and_weights_stay_packed(name, stored_as):
    form = FORMATS[name]
    tied, untied = (
        Blueprint(Emulator(), tiny_decoder(form.layout, vocab_size=320, tied=flag), LIMITS)
        for flag in (True, False)
    )
    assert untied.weight_bytes - tied.weight_bytes == 320 * FORMATS[stored_as].row_bytes(256)


def test_a_model_that_does_not_fit_is_refused_with_the_sizes():
    with pytest.raises(
        BackendError, match=r"does not fit .* MiB of weights, 32 MiB of KV cache, .*; 20 MiB is free"
    ):
        CudaBackend(Emulator(memory=20 << 20)).load(SMALL, LIMITS)


def test_closing_and_a_cancelled_load_give_all_memory_back():
    def cancel(*_):
        raise KeyboardInterrupt

    backend = CudaBackend(Emulator())
    before = backend.free_memory()
    with pytest.raises(KeyboardInterrupt):
        backend.load(SMALL, LIMITS, cancel)
    with closing(backend.load(SMALL, LIMITS)):
        assert backend.free_memory() < before
    assert backend.free_memory() == before
