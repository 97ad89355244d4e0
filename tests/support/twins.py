"""Giving a back end and the reference the same work."""

import numpy as np

from shohin.kernels.batch import Adjustments, Draw, Sampler, Slot, Span
from shohin.kernels.formats import FORMATS
from shohin.kernels.kv import KvPrecision, page_reference, pages_for
from shohin.kernels.reference.sampling import sample
from tests.support.networks import tiny_decoder

SMALL = tiny_decoder(FORMATS["Q8_0"].layout, hidden=64, ffn=32, head_size=32, vocab_size=45)


class Twins:
    """A network on a back end and on the reference, which are given the same work."""

    def __init__(self, tested, reference, network, limits):
        self.tested, self.reference = tested, reference
        self.tolerance = 4e-3  # half-precision operands cost about 1e-3
        self._free_pages = list(
            range(0, limits.kv_bytes - network.kv_shape.page_bytes + 1, network.kv_shape.page_bytes)
        )
        self._slot_pages = network.kv_shape.slot_pages
        self._vocab_size = network.vocab_size
        self._random = np.random.default_rng(0)
        self._random.shuffle(self._free_pages)

    def pages(self, count):
        return [self._free_pages.pop() for _ in range(count)]

    def slot(self, commits):
        """A new one, if the network has them."""
        return Slot(self.pages(self._slot_pages), 0, commits) if self._slot_pages else None

    def tokens(self, count):
        return self._random.integers(self._vocab_size, size=count).tolist()

    def run(self, spans):
        tokens = self.tested.run(spans)
        assert len(tokens) == len(self.reference.run(spans))
        for draw in range(len(tokens)):
            actual, expected = self.tested.logits(draw), self.reference.logits(draw)
            assert np.linalg.norm(actual - expected) <= self.tolerance * np.linalg.norm(expected), (
                f"draw {draw}"
            )
        return tokens

    def move_pages(self, moves):
        self.tested.move_pages(moves)
        self.reference.move_pages(moves)


class Generation:
    """Sequences that decode side by side, each step checked against the reference."""

    def __init__(self, pair, *prompt_lengths):
        self.pair = pair
        self.spans = [
            Span(
                pair.tokens(count),
                0,
                pair.pages(pages_for(count)),
                [Draw(Sampler(1, seed=count))],
                pair.slot(count),
            )
            for count in prompt_lengths
        ]

    def step(self, times=1):
        for _ in range(times):
            tokens = self.pair.run(self.spans)
            for index, (span, token) in enumerate(zip(self.spans, tokens, strict=True)):
                span.start, span.tokens = span.start + len(span.tokens), [token]
                assert token == sample(self.pair.tested.logits(index), span.draws[0], span.start)
                span.pages += self.pair.pages(pages_for(span.start + 1) - len(span.pages))
                span.slot = span.slot and Slot(span.slot.pages, span.slot.commits, span.start + 1)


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


# Each makes the next step of a `Generation` differ from the one that a back end running ahead has guessed.
SURPRISES = [
    other_token,
    other_sampler,
    adjusted,
    rolled_back,
    other_prefix,
    compressed,
    one_leaves,
    reordered,
]


def held_back(generation):
    """As the scheduler does with a token whose mask may be late."""
    span = generation.spans[0]
    span.slot = Slot(span.slot.pages, span.slot.committed, span.start)


def drafted(generation):
    generation.spans[0].tokens += [1, 2]
    generation.spans[0].pages += generation.pair.pages(1)


def slot_moved(generation):
    span, moved = generation.spans[0], generation.pair.slot(0).pages
    generation.pair.move_pages(list(zip(span.slot.pages, moved, strict=True)))
    span.slot = Slot(moved, span.slot.committed, span.slot.commits)


def slot_overwritten(generation):
    first, second = (span.slot.pages for span in generation.spans)
    generation.pair.move_pages(list(zip(second, first, strict=True)))


def one_sits_out(generation):
    resting = generation.spans.pop(0)
    generation.step()
    generation.spans.append(resting)


HYBRID_SURPRISES = [
    *(each for each in SURPRISES if each is not rolled_back),
    held_back,
    drafted,
    slot_moved,
    slot_overwritten,
    one_sits_out,
]
