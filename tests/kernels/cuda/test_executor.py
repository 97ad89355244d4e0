from contextlib import closing

import pytest

from shohin.errors import BackendError
from shohin.kernels.cuda import CudaBackend
from shohin.kernels.cuda.planner import Planner
from shohin.kernels.cuda.step import StepWriter
from shohin.kernels.formats import FORMATS
from tests.kernels.cuda.emulator import Emulator
from tests.support.networks import LIMITS, tiny_decoder
from tests.support.twins import SMALL, SURPRISES, Generation

pytestmark = pytest.mark.cuda


@pytest.fixture
def guessed_steps(monkeypatch):
    """For each step sent to the device, whether it was sent before its tokens were known."""
    steps, send = [], StepWriter.send

    def record(self, spans, staging):
        steps.append(spans[0].tokens[0] < 0)
        return send(self, spans, staging)

    monkeypatch.setattr(StepWriter, "send", record)
    return steps


def test_steady_decoding_runs_ahead_even_onto_new_pages(twins, guessed_steps):
    Generation(twins(SMALL), 5, 12, 12).step(40)
    assert len(guessed_steps) == 41
    assert all(guessed_steps[12:])


def test_more_new_pages_than_spares_only_pause_running_ahead(twins, guessed_steps):
    Generation(twins(SMALL), *[18] * 5).step(30)
    assert guessed_steps[-1]


@pytest.mark.parametrize("change", SURPRISES)
def test_a_wrong_guess_changes_nothing(twins, guessed_steps, change):
    generation = Generation(twins(SMALL), 30, 31)
    generation.step(12)
    assert guessed_steps[-1]
    change(generation)
    generation.step(3)


def test_a_tied_embedding_is_stored_once_and_weights_stay_packed():
    form = FORMATS["Q1_0"]
    tied, untied = (
        Planner(Emulator(), tiny_decoder(form.layout, vocab_size=320, tied=flag), LIMITS)
        for flag in (True, False)
    )
    assert untied.weight_bytes - tied.weight_bytes == 320 * form.row_bytes(256)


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
