"""What one step asks of a back end: spans of tokens to compute, and draws of next tokens."""

from collections.abc import Mapping, Sequence
from functools import lru_cache, reduce
from operator import or_

import msgspec
import numpy as np
from numpy.typing import NDArray

from shohin.kernels.kv import PAGE_TOKENS, PENDING_TOKENS, PRECISION_MASK, KvPrecision, KvShape, pages_for
from shohin.kernels.weights import Bytes, Floats

NO_TOKEN = -1  # what a draw gives if any of the model's own logits is not finite

_Integers = NDArray[np.int64]
_UINT64 = 2**64 - 1


class Sampler(msgspec.Struct, frozen=True):
    """Temperature 0 takes the highest logit, and the lowest id among equals.

    Otherwise logits are divided by the temperature and filtered by top-k, top-p (over what top-k left)
    and min-p; a filter keeps or drops equal logits together. The highest logit plus noise wins.
    """

    temperature: float = 0.0
    top_k: int = 0  # 0 keeps all
    top_p: float = 1.0
    min_p: float = 0.0
    seed: int = 0

    def noise_key(self, position: int) -> int:
        """64 bits that, with a token id, decide that token's Gumbel noise at `position`."""
        return _mix64(_mix64(self.seed & _UINT64) + position & _UINT64)


class Adjustments(msgspec.Struct, frozen=True):
    """Penalties and biases: a listed logit is divided if positive, else multiplied, and then shifted."""

    tokens: NDArray[np.int32]  # distinct
    divisors: Floats
    shifts: Floats


class Draw(msgspec.Struct):
    """How to choose one token. A mask has bit t % 32 of word t // 32 set where token t is allowed."""

    sampler: Sampler
    adjustments: Adjustments | None = None
    mask: NDArray[np.uint32] | None = None


class Slot(msgspec.Struct, frozen=True):
    """A sequence's recurrent state, which cannot be rewound. So it takes in only tokens that will stand.

    Those after them stay pending: they get their logits, but only their inputs are kept. A later span that
    starts behind some of them replays those, and so commits as many as were accepted.
    """

    pages: Sequence[int]
    committed: int  # the positions in the state before this step; at 0 the pages may hold anything
    commits: int  # and after it


class Inputs(msgspec.Struct, frozen=True):
    """Where a span is not plain text. A picture has rows of its own, and moves the rope out of step."""

    rows: Mapping[int, Floats]  # in place of some tokens' embeddings, by their index in the span
    rope_positions: _Integers  # (tokens, axes); rope pair i turns by the position on axis i % axes


class Span(msgspec.Struct):
    """One sequence's share of a step: `tokens` take the positions from `start` on."""

    tokens: Sequence[int]
    start: int
    pages: Sequence[int]  # references in order of position, at least up to the last of `tokens`
    draws: Sequence[Draw] = ()  # one for the token after each of the last len(draws) tokens
    slot: Slot | None = None  # for a network that has one
    inputs: Inputs | None = None
    hidden: Floats | None = None  # a row for each token, for a network that takes another's hidden states

    @classmethod
    def alone(cls, kv: KvShape, tokens: Sequence[int], start: int, draws: Sequence[Draw] = ()) -> "Span":
        """For a sequence that has a pool to itself, of `kv.sequence_bytes`, and never rewinds."""
        end = start + len(tokens)
        pages = range(0, kv.sequence_bytes(end), kv.page_bytes)
        slot = Slot(pages[: kv.slot_pages], start, end) if kv.slot_pages else None
        return cls(tokens, start, pages[kv.slot_pages :], draws, slot)


class Limits(msgspec.Struct, frozen=True):
    """What an executor sizes its buffers for."""

    tokens: int  # in a step
    spans: int
    draws: int
    context: int  # positions in a sequence
    kv_bytes: int


def mask_words(vocab_size: int) -> int:
    return -(-vocab_size // 32)


def check_batch(spans: Sequence[Span], limits: Limits, kv: KvShape, vocab_size: int) -> None:
    """Raise ValueError unless every index in `spans` is safe to hand to a kernel."""
    tokens = draws = 0
    last_page = limits.kv_bytes - kv.page_bytes
    for span in spans:
        count, end = len(span.tokens), span.start + len(span.tokens)
        if count < max(1, len(span.draws)) or span.start < 0 or end > limits.context:
            raise ValueError(f"positions {span.start} to {end} with {len(span.draws)} draws are out of range")
        if min(span.tokens) < 0 or max(span.tokens) >= vocab_size:
            raise ValueError("a token id is outside the vocabulary")
        if len(span.pages) < pages_for(end):
            raise ValueError("a page is missing")
        # Pages are nearly always F16, which plain Python checks faster than NumPy.
        if reduce(or_, span.pages) & PRECISION_MASK or min(span.pages) < 0 or max(span.pages) > last_page:
            _check_pages(np.asarray(span.pages, np.int64), limits, kv)
            if reduce(or_, span.pages[span.start // PAGE_TOKENS : pages_for(end)]) & PRECISION_MASK:
                raise ValueError("only an F16 page can be written")
        if kv.slot_pages:
            _check_slot(span, kv, last_page)
        for draw in span.draws:
            _check_draw(draw, vocab_size)
        tokens += count
        draws += len(span.draws)
    if not 0 < len(spans) <= limits.spans or tokens > limits.tokens or draws > limits.draws:
        raise ValueError(f"{len(spans)} spans, {tokens} tokens and {draws} draws do not fit {limits}")


def hidden_of(spans: Sequence[Span], width: int) -> Floats:
    """The rows that they bring, one after another. Raises ValueError unless each token has one."""
    parts = [span.hidden for span in spans if span.hidden is not None]
    if [part.shape for part in parts] != [(len(span.tokens), width) for span in spans]:
        raise ValueError(f"a token lacks a hidden state of {width} numbers")
    return np.concatenate(parts, dtype=np.float32)


def check_moves(moves: Sequence[tuple[int, int]], limits: Limits, kv: KvShape) -> None:
    """Raise ValueError unless `moves` are as `Executor.move_pages` requires."""
    pages = np.array(moves, np.int64).reshape(len(moves), 2)
    starts, ends = _check_pages(pages, limits, kv)
    sources, destinations = (pages & PRECISION_MASK).T
    if (destinations < sources).any():
        raise ValueError("a page cannot move to a higher precision")
    if (starts.max(axis=1) < ends.min(axis=1)).any():
        raise ValueError("a page cannot move onto itself")


def check_copies(pages: Sequence[int], limits: Limits, kv: KvShape, data: Bytes | None = None) -> None:
    """Raise ValueError unless these are as `Executor.read_pages` and `write_pages` require."""
    _check_pages(np.array(pages, np.int64), limits, kv)
    if reduce(or_, pages, 0) & PRECISION_MASK:
        raise ValueError("only an F16 page can be copied to or from the host")
    if data is not None and data.shape != (len(pages), kv.page_bytes):
        raise ValueError(f"the data is not {len(pages)} rows of {kv.page_bytes} bytes")


def _check_slot(span: Span, kv: KvShape, last_page: int) -> None:
    slot, end = span.slot, span.start + len(span.tokens)
    if slot is None or len(slot.pages) != kv.slot_pages:
        raise ValueError("a page of the slot is missing")
    if reduce(or_, slot.pages) & PRECISION_MASK or min(slot.pages) < 0 or max(slot.pages) > last_page:
        raise ValueError("a page of the slot is compressed, or lies outside the pool")
    if not (
        max(0, span.start - PENDING_TOKENS) <= slot.committed <= span.start
        and max(slot.committed, end - PENDING_TOKENS) <= slot.commits <= end
    ):
        raise ValueError(f"positions {span.start} to {end} cannot commit {slot.committed} to {slot.commits}")


def _check_pages(pages: _Integers, limits: Limits, kv: KvShape) -> tuple[_Integers, _Integers]:
    """Return the offsets at which the pages start and end."""
    precisions = pages & PRECISION_MASK
    if precisions.max(initial=0) >= len(KvPrecision):
        raise ValueError("a page is misaligned or has an unknown precision")
    starts, sizes = pages - precisions, _page_sizes(kv)[precisions]
    if starts.min(initial=0) < 0 or (starts > limits.kv_bytes - sizes).any():
        raise ValueError("a page lies outside the pool")
    return starts, starts + sizes


@lru_cache
def _page_sizes(kv: KvShape) -> _Integers:
    return np.array([kv.bytes_at(precision) for precision in KvPrecision], np.int64)


def _check_draw(draw: Draw, vocab_size: int) -> None:
    if draw.mask is not None and draw.mask.shape != (mask_words(vocab_size),):
        raise ValueError("a mask does not fit the vocabulary")
    if (adjustments := draw.adjustments) is not None:
        tokens = adjustments.tokens
        if not len(tokens) == len(adjustments.divisors) == len(adjustments.shifts) <= vocab_size:
            raise ValueError("adjustments differ in length")
        if len(tokens) and (tokens.min() < 0 or tokens.max() >= vocab_size):
            raise ValueError("an adjusted token id is outside the vocabulary")


def _mix64(value: int) -> int:
    """SplitMix64's step."""
    value = value + 0x9E3779B97F4A7C15 & _UINT64
    value = (value ^ value >> 30) * 0xBF58476D1CE4E5B9 & _UINT64
    value = (value ^ value >> 27) * 0x94D049BB133111EB & _UINT64
    return value ^ value >> 31
