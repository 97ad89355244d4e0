"""The tables through which a recorded program learns what this step holds."""

import math
from array import array
from collections.abc import Sequence

import numpy as np

from shohin.kernels.batch import Draw, Inputs, Limits, Span
from shohin.kernels.cpu.abi import (
    ATTENTION_ROWS,
    FIELD_BYTES,
    SEGMENT_TOKENS,
    Address,
    DrawPlan,
    QueryRun,
    Rows,
    SlotRun,
    Solo,
    Token,
    packer,
)
from shohin.kernels.cpu.memory import Arena, address_of
from shohin.kernels.kv import PAGE_TOKENS
from shohin.kernels.layers import Attention, Rope
from shohin.kernels.weights import Floats

_TOKEN, _RUN, _SLOT, _DRAW = map(packer, (Token, QueryRun, SlotRun, DrawPlan))
_ROPE_CHUNK = 256
_ITEMS_PER_THREAD = 4  # with fewer, threads would wait long for the last one


class Step:
    def __init__(self, limits: Limits, arena: Arena, threads: int) -> None:
        self._arena, self._threads = arena, threads
        self._context, self._rope_rows = limits.context, limits.context + limits.tokens
        counts, picks = arena.take(6 * FIELD_BYTES), arena.take(limits.draws * FIELD_BYTES)
        tokens, runs = arena.take(limits.tokens * _TOKEN.size), arena.take(limits.tokens * _RUN.size)
        slots, draws = arena.take(limits.spans * _SLOT.size), arena.take(limits.draws * _DRAW.size)
        self._counts, self._picks = counts.data.cast("q"), picks.data.cast("q")
        self._tokens, self._runs, self._slots, self._draws = tokens.data, runs.data, slots.data, draws.data
        self.tokens, self.runs, self.slots, self.draws = map(arena.address, (tokens, runs, slots, draws))
        self.picks = arena.address(picks)
        counters = [arena.address(counts[FIELD_BYTES * i :]) for i in range(6)]
        self.token_count, self.run_count, self.draw_count, self.slot_count = counters[:4]
        self.piece_count, self.split_run_count = counters[4:]
        self._run_tokens = ATTENTION_ROWS
        self._enough_runs = 0.0  # to keep every thread busy
        self._ropes: dict[Rope, Floats] = {}
        self._rotated = 0  # how many positions the rope tables hold
        self._borrowed: list[object] = []  # arrays that the tables point into

    def fit_runs(self, layer: Attention) -> None:
        """Keep runs short enough for this layer, and split them if they give its threads too few items."""
        self._run_tokens = min(self._run_tokens, max(1, ATTENTION_ROWS * layer.kv_heads // layer.heads))
        self._enough_runs = max(self._enough_runs, _ITEMS_PER_THREAD * (self._threads - 1) / layer.kv_heads)

    def rope_table(self, rope: Rope) -> Rows:
        """It has a row for each position, and then one for each of a step's tokens that brings its own."""
        size = 2 * len(rope.frequencies)
        if rope not in self._ropes:
            self._ropes[rope] = (
                self._arena.take(4 * size * self._rope_rows).view(np.float32).reshape(-1, size)
            )
        return Rows(self._arena.address(self._ropes[rope]), 4 * size)

    def write(self, spans: Sequence[Span]) -> None:
        self._borrowed.clear()
        row = runs = slots = draws = longest = 0
        for span in spans:
            count, end = len(span.tokens), span.start + len(span.tokens)
            if end > longest:
                self._extend_ropes(longest := end)
            if slot := span.slot:
                self._borrowed.append(pages := array("q", slot.pages))
                progress = span.start, slot.committed, slot.commits
                _SLOT.pack_into(
                    self._slots, slots * _SLOT.size, row, count, *progress, pages.buffer_info()[0]
                )
                slots += 1
            pages = array("q", span.pages)
            self._borrowed.append(pages)
            for first in range(0, count, self._run_tokens):
                run = row + first, min(self._run_tokens, count - first), span.start + first
                _RUN.pack_into(self._runs, runs * _RUN.size, *run, pages.buffer_info()[0])
                runs += 1
            shift = self._own_ropes(span.inputs, row, count) - span.start if span.inputs else 0
            for position, token in enumerate(span.tokens, span.start):
                page = pages[position // PAGE_TOKENS]
                _TOKEN.pack_into(self._tokens, row * _TOKEN.size, token, position, page, position + shift)
                row += 1
            for back, draw in enumerate(span.draws, -len(span.draws)):
                _DRAW.pack_into(
                    self._draws, draws * _DRAW.size, *self._plan(draw, row + back, end + back + 1)
                )
                draws += 1
        self._counts[0], self._counts[1], self._counts[2], self._counts[3] = row, runs, draws, slots
        split = runs < self._enough_runs and row <= self._run_tokens and longest > SEGMENT_TOKENS
        self._counts[4] = runs * -(-longest // SEGMENT_TOKENS) if split else runs
        self._counts[5] = runs * split

    def solo(self, ids: Address, pages: Address, slot_pages: Address) -> Solo:
        """Get ready for native/solo.py to write the steps."""
        self._extend_ropes(self._context)
        tables = self.tokens, self.runs, self.slots
        counters = self.token_count, self.run_count, self.piece_count, self.slot_count
        return Solo(ids, pages, slot_pages, self._run_tokens, *tables, *counters)

    def picked(self) -> list[int]:
        return self._picks[: self._counts[2]].tolist()

    def _plan(self, draw: Draw, row: int, position: int) -> DrawPlan:
        sampler, adjustments = draw.sampler, draw.adjustments
        key_high, key_low = divmod(sampler.noise_key(position), 1 << 32) if sampler.temperature else (0, 0)
        log_min_p = math.log(sampler.min_p) if sampler.min_p > 0 else -math.inf
        mask = 0 if draw.mask is None else self._borrow(draw.mask, np.uint32)
        listed = (0, 0, 0, 0)
        if adjustments is not None:
            factors = (
                self._borrow(adjustments.divisors, np.float32),
                self._borrow(adjustments.shifts, np.float32),
            )
            listed = len(adjustments.tokens), self._borrow(adjustments.tokens, np.int32), *factors
        top_k = min(sampler.top_k, 1 << 31)
        return DrawPlan(
            row, sampler.temperature, top_k, sampler.top_p, log_min_p, key_low, key_high, mask, *listed
        )

    def _borrow(self, values: np.ndarray, dtype: type[np.generic]) -> Address:
        dense = np.ascontiguousarray(values, dtype)
        self._borrowed.append(dense)
        return address_of(dense)

    def _own_ropes(self, inputs: Inputs, row: int, count: int) -> int:
        first = self._context + row
        for rope, table in self._ropes.items():
            table[first : first + count] = rope.table(inputs.rope_positions)
        return first

    def _extend_ropes(self, end: int) -> None:
        while self._rotated < end:
            start, self._rotated = self._rotated, min(self._rotated + _ROPE_CHUNK, self._context)
            for rope, table in self._ropes.items():
                table[start : self._rotated] = rope.table(np.arange(start, self._rotated))
