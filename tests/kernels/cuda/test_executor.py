from contextlib import closing

import msgspec
import numpy as np
import pytest

from shohin.errors import BackendError
from shohin.kernels.batch import Adjustments, Draw, Sampler, Span
from shohin.kernels.cuda import CudaBackend
from shohin.kernels.cuda.planner import Planner
from shohin.kernels.cuda.step import StepWriter
from shohin.kernels.formats import FORMATS
from shohin.kernels.kv import KvPrecision, page_reference, pages_for
from shohin.kernels.reference.sampling import sample
from tests.kernels.cuda.emulator import Emulator
from tests.support.networks import LIMITS, tiny_decoder

pytestmark = pytest.mark.cuda

SMALL = tiny_decoder(FORMATS["Q8_0"].layout, hidden=64, ffn=32, head_size=32, vocab_size=45)


class Generation:
    """Sequences that decode side by side, each step checked against the reference."""

    def __init__(self, pair, *prompt_lengths):
        self.pair = pair
        self.spans = [
            Span(pair.tokens(count), 0, pair.pages(pages_for(count)), [Draw(Sampler(1, seed=count))])
            for count in prompt_lengths
        ]

    def step(self, times=1):
        for _ in range(times):
            tokens = self.pair.run(self.spans)
            for index, (span, token) in enumerate(zip(self.spans, tokens, strict=True)):
                span.start, span.tokens = span.start + len(span.tokens), [token]
                assert token == sample(self.pair.cuda.logits(index), span.draws[0], span.start)
                span.pages += self.pair.pages(pages_for(span.start + 1) - len(span.pages))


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


def other_token(generation):
    generation.spans[0].tokens = [(generation.spans[0].tokens[0] + 1) % SMALL.vocab_size]


def other_sampler(generation):
    generation.spans[0].draws = [Draw(Sampler(2, seed=99))]


def adjusted(generation):
    bias = Adjustments(np.array([3], np.int32), np.ones(1, np.float32), np.full(1, 50, np.float32))
    generation.spans[0].draws[0].adjustments = bias


def rolled_back(generation):
    generation.spans[0].start -= 3


def other_prefix(generation):
    generation.spans[0].pages[0] = generation.spans[1].pages[0]


def compressed(generation):
    pages, smaller = generation.spans[0].pages, page_reference(*generation.pair.pages(1), KvPrecision.Q8)
    generation.pair.move_pages([(pages[0], smaller)])
    pages[0] = smaller
    generation.pair.tolerance = 0.03  # a key that differs in its last bit may round to another code


def one_leaves(generation):
    del generation.spans[0]


def reordered(generation):
    generation.spans.reverse()


@pytest.mark.parametrize(
    "change",
    [other_token, other_sampler, adjusted, rolled_back, other_prefix, compressed, one_leaves, reordered],
)
def test_a_wrong_guess_changes_nothing(twins, guessed_steps, change):
    generation = Generation(twins(SMALL), 30, 31)
    generation.step(12)
    assert guessed_steps[-1]
    change(generation)
    generation.step(3)


def test_decoding_reaches_the_end_of_the_context(twins):
    Generation(twins(SMALL, msgspec.structs.replace(LIMITS, context=32)), 16).step(17)


def test_a_step_may_fill_every_limit(twins):
    limits = msgspec.structs.replace(LIMITS, tokens=77, spans=11, draws=77, context=7)
    pair = twins(SMALL, limits)
    pair.run([Span(pair.tokens(7), 0, pair.pages(1), [Draw(Sampler())] * 7) for _ in range(11)])


def test_a_bad_step_is_refused_before_it_reaches_the_device(twins):
    pair = twins(SMALL)
    for span in Span([-1], 0, [0]), Span([1], 0, [LIMITS.kv_bytes]):
        with pytest.raises(ValueError, match="outside"):
            pair.cuda.run([span])
    Generation(pair, 3).step()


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


def test_bandwidth_is_measured(backend, monkeypatch):
    monkeypatch.setattr("shohin.host.BANDWIDTH_PROBE_BYTES", 1 << 20)
    assert backend.bandwidth() > 0
