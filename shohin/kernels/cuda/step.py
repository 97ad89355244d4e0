"""The description of a step that kernels read: one buffer, written by the host and uploaded in one copy."""

import ctypes
import math
from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from shohin.kernels.batch import Draw, Inputs, Limits, Span
from shohin.kernels.cuda.device import Queue
from shohin.kernels.cuda.kernels import ceil_div, record, round_up
from shohin.kernels.cuda.tiling import LONG_PIECE_ROWS, SHORT_PIECE_ROWS, SHORT_SPAN, TILE_TOKENS
from shohin.kernels.kv import pages_for
from shohin.kernels.weights import Bytes

_MOST_AXES = 4  # of rope positions
_PIECE_WORDS, _PASSAGE_WORDS = 7, 6  # of those structs
_GIVEN = -(2**31)  # as in embed.cu
_COLDEST, _HOTTEST = 1e-30, 1e30  # temperatures that float32 can divide by


class Shape(NamedTuple):
    """Bounds on a step's counts. Steps of one shape share a graph, whose kernels read the true counts."""

    tokens: int
    draws: int
    short_pieces: int
    long_pieces: int
    passages: int
    all_drawn: bool


class Sections(NamedTuple):
    """Where each part of the buffer starts, in bytes. Five counts come first, in the order of `Shape`."""

    draws: int
    ids: int
    drawn_rows: int
    short_pieces: int
    long_pieces: int
    passages: int
    pages: int  # each span's, with its slot's and its rope positions


@lru_cache(maxsize=1024)
def sections(shape: Shape) -> Sections:
    starts = [24]
    pieces = _PIECE_WORDS * shape.short_pieces, _PIECE_WORDS * shape.long_pieces
    draws = ctypes.sizeof(record("Draw")) // 4 * shape.draws
    for words in draws, shape.tokens, shape.draws, *pieces, _PASSAGE_WORDS * shape.passages:
        starts.append(round_up(starts[-1] + 4 * words, 8))
    return Sections(*starts)


class Geometry(NamedTuple):
    """What a step's description depends on, of the network."""

    sharing: int  # query heads to a KV head
    slot_pages: int

    def shape(self, tokens: int, draws: int, short_pieces: int, long: bool, spans: int) -> Shape:
        bound = _power_of_two(tokens, TILE_TOKENS)
        return Shape(
            bound,
            _power_of_two(draws, TILE_TOKENS),
            _power_of_two(short_pieces, 1),
            bound * self.sharing // LONG_PIECE_ROWS + ceil_div(bound, SHORT_SPAN) if long else 0,
            _power_of_two(spans, 1) if self.slot_pages else 0,
            tokens == draws,
        )

    def step_bytes(self, limits: Limits) -> int:
        short_pieces = limits.tokens * self.sharing // SHORT_PIECE_ROWS + limits.spans
        largest = self.shape(limits.tokens, limits.draws, short_pieces, True, limits.spans)
        pages = limits.spans * (pages_for(limits.context) + self.slot_pages)
        return sections(largest).pages + 8 * (pages + _MOST_AXES * limits.tokens)


def check_inputs(span: Span, inputs: Inputs, width: int) -> None:
    """Raise ValueError unless they are safe to hand to a kernel."""
    count, positions = len(span.tokens), inputs.rope_positions
    if len(positions) != count or not 0 < positions.size <= _MOST_AXES * count:
        raise ValueError(f"the rope positions are not {count} rows of up to {_MOST_AXES} axes")
    if not all(0 <= index < count and row.shape == (width,) for index, row in inputs.rows.items()):
        raise ValueError(f"an input row lies outside its span, or is not {width} wide")


class StepWriter:
    def __init__(self, queue: Queue, address: int, geometry: Geometry, vocab_size: int) -> None:
        self._queue, self._address, self._geometry, self._vocab_size = queue, address, geometry, vocab_size
        self._extras_address = self._extras_capacity = 0

    def send(self, spans: Sequence[Span], staging: Bytes) -> Shape:
        """Describe the step in `staging`, which is shared memory, and queue its upload."""
        ids: list[int] = []
        pages: list[int] = []
        drawn_rows: list[int] = []
        short: list[int] = []
        long: list[int] = []
        passages: list[int] = []
        draws: list[tuple[Draw, int]] = []
        sharing, slot_pages = self._geometry
        for span in spans:
            count, first, table = len(span.tokens), len(ids), len(pages)
            end, rows, rope = span.start + count, count * sharing, (0, 0)
            ids.extend(span.tokens)
            pages.extend(span.pages[: pages_for(end)])
            if slot_pages and (slot := span.slot):
                passages += first, span.start, end, slot.committed, slot.commits, len(pages)
                pages.extend(slot.pages)
            if inputs := span.inputs:
                rope = inputs.rope_positions.size // count, len(pages)
                pages.extend(inputs.rope_positions.ravel().tolist())
                for index in inputs.rows:
                    ids[first + index] = _GIVEN
            pieces, size = (short, SHORT_PIECE_ROWS) if count <= SHORT_SPAN else (long, LONG_PIECE_ROWS)
            for row in reversed(range(0, rows, size)):  # the last rows have the most to read
                pieces += first, span.start, row, min(size, rows - row), table, *rope
            drawn_rows.extend(range(len(ids) - len(span.draws), len(ids)))
            draws.extend(zip(span.draws, range(end - len(span.draws) + 1, end + 1), strict=True))

        counts = len(ids), len(draws), len(short) // _PIECE_WORDS, len(long) // _PIECE_WORDS, len(spans)
        shape = self._geometry.shape(*counts[:3], bool(long), len(spans))
        at, words = sections(shape), staging.view(np.int32)
        for start, numbers in zip(
            (0, *at[1:6]), (counts, ids, drawn_rows, short, long, passages), strict=True
        ):
            words[start // 4 : start // 4 + len(numbers)] = numbers
        records = self._describe(draws)
        staging.data[at.draws : at.draws + len(records)] = records
        end = at.pages + 8 * len(pages)
        staging[at.pages : end].view(np.int64)[:] = pages
        self._queue.upload(self._address, staging[:end])
        return shape

    def _describe(self, draws: Sequence[tuple[Draw, int]]) -> bytes:
        records, blank = [], record("Draw")
        addresses = self._send_extras([draw for draw, _ in draws])
        for (draw, position), (mask, adjusted) in zip(draws, addresses, strict=True):
            sampler = draw.sampler
            described = blank(mask=mask, adjusted=adjusted)
            if draw.adjustments is not None:
                described.adjustments = len(draw.adjustments.tokens)
            if sampler.temperature:
                described.noise_key = sampler.noise_key(position)
                described.temperature = min(max(sampler.temperature, _COLDEST), _HOTTEST)
                described.top_k = sampler.top_k if sampler.top_k < self._vocab_size else 0
                described.top_p = sampler.top_p
                described.log_min_p = math.log(sampler.min_p) if sampler.min_p > 0 else -math.inf
            records.append(bytes(described))
        return b"".join(records)

    def _send_extras(self, draws: Sequence[Draw]) -> list[tuple[int, int]]:
        """Upload masks and adjustments, which most steps lack, and give their addresses for each draw."""
        if all(draw.mask is None and draw.adjustments is None for draw in draws):
            return [(0, 0)] * len(draws)
        extras, starts = bytearray(), []
        for draw in draws:
            mask_start = len(extras)
            if draw.mask is not None:
                extras += draw.mask.astype(np.uint32, copy=False).tobytes()
            starts.append((mask_start, len(extras)))
            if (adjustments := draw.adjustments) is not None:
                extras += adjustments.tokens.astype(np.int32, copy=False).tobytes()
                extras += np.concatenate(
                    [adjustments.divisors, adjustments.shifts], dtype=np.float32
                ).tobytes()
        if len(extras) > self._extras_capacity:
            larger = self._queue.allocate(2 * len(extras), zeroed=False)
            if self._extras_address:
                self._queue.free(self._extras_address)
            self._extras_address, self._extras_capacity = larger, 2 * len(extras)
        base = self._extras_address
        if extras:
            self._queue.upload(base, np.frombuffer(extras, np.uint8))
        return [(base + mask if mask < adjusted else 0, base + adjusted) for mask, adjusted in starts]


def _power_of_two(count: int, least: int) -> int:
    return count and max(least, 1 << (count - 1).bit_length())
