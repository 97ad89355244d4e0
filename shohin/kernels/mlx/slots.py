"""Sequences' recurrent state, between a step's arrays and the pool.

A step gives new arrays and changes no old one, so it can be run ahead, or again. Copying them into the pool
after each step would cost the host 150 MiB a sequence. So the last step's stay as they are, for the next one
to read, and reach their pages only when their sequence is left out of a step or those pages are copied.

A slot's pages hold float32 numbers, layer after layer: the matrices and the window in the committed pages,
and the pending tokens' rows in the others. Rows leave out their gates, which a replay does not need.
"""

from collections.abc import Iterator, Sequence

import mlx.core as mx
import numpy as np
from numpy.typing import NDArray

from shohin.kernels.batch import Slot, Span
from shohin.kernels.kv import PENDING_TOKENS
from shohin.kernels.layers import DeltaNet
from shohin.kernels.mlx.device import upload
from shohin.kernels.mlx.matrices import on_host
from shohin.kernels.mlx.pool import Pool
from shohin.kernels.mlx.recurrence import LayerState
from shohin.kernels.weights import Floats

State = dict[int, LayerState]  # one sequence's, by `DeltaNet.layer`
_Pages = tuple[int, ...]


class Slots:
    def __init__(self, pool: Pool, layers: Sequence[DeltaNet]) -> None:
        self._pool, self._layers = pool, layers
        self._states: dict[_Pages, State] = {}
        self._unwritten: set[_Pages] = set()

    def take(self, spans: Sequence[Span]) -> list[State]:
        """What the next step starts from. Any other state goes to its pages, before they find another use."""
        slots = {tuple(span.slot.pages): (span.slot, span.start) for span in spans if span.slot}
        for pages in self._states.keys() - slots.keys():
            self._write(pages)
            del self._states[pages]
        return [
            self._states[pages] if start and pages in self._states else self._read(slot, start)
            for pages, (slot, start) in slots.items()
        ]

    def keep(self, spans: Sequence[Span], states: Sequence[State]) -> None:
        """Commit a step that has succeeded."""
        self._states = dict(zip((tuple(span.slot.pages) for span in spans if span.slot), states, strict=True))
        self._unwritten = set(self._states)

    def make_way(self, read: Sequence[int], written: Sequence[int]) -> None:
        """For the host, which is about to copy from some pages and to others."""
        for pages in list(self._states):
            if self._pool.overlap(pages, [*read, *written]):
                self._write(pages)
            if self._pool.overlap(pages, written):
                del self._states[pages]

    def _write(self, pages: _Pages) -> None:
        if pages not in self._unwritten:
            return
        self._unwritten.remove(pages)
        for layer in self._layers:
            matrices, inputs = self._states[pages][layer.layer]
            rows = on_host(inputs)[:, _kept_columns(layer)]
            parts = on_host(matrices), *np.split(rows, [layer.taps.shape[1] - 1])
            for part, stretches in zip(parts, self._places(pages, layer, len(parts[2])), strict=True):
                numbers = part.ravel()
                for stretch in stretches:
                    stretch[:], numbers = numbers[: len(stretch)], numbers[len(stretch) :]

    def _read(self, slot: Slot, start: int) -> State:
        state, pending = {}, start - slot.committed
        for layer in self._layers:
            shape, columns = (1, layer.value_heads, layer.value_size, layer.key_size), _kept_columns(layer)
            stored, window, waiting = self._places(slot.pages, layer, pending)
            inputs = np.zeros((layer.taps.shape[1] - 1 + pending, layer.columns), np.float32)
            if known := window + waiting if slot.committed else waiting:
                rows = np.concatenate(known).reshape(-1, len(columns))
                inputs[-len(rows) :, columns] = rows
            matrices = upload(np.concatenate(stored).reshape(shape)) if slot.committed else mx.zeros(shape)
            state[layer.layer] = LayerState(matrices, upload(inputs))
        return state

    def _places(self, pages: Sequence[int], layer: DeltaNet, pending: int) -> list[list[Floats]]:
        """Where a layer's matrices lie, its window, and the rows of this many pending tokens."""
        shape, width = self._pool.shape, layer.columns - layer.rows
        matrices, window = layer.rows * layer.key_size, (layer.taps.shape[1] - 1) * width
        start = layer.layer * (matrices + window)
        committed, others = pages[: shape.committed_pages], pages[shape.committed_pages :]
        return [
            list(self._stretches(committed, start, matrices)),
            list(self._stretches(committed, start + matrices, window)),
            list(self._stretches(others, layer.layer * PENDING_TOKENS * width, pending * width)),
        ]

    def _stretches(self, pages: Sequence[int], start: int, count: int) -> Iterator[Floats]:
        """Views of `count` numbers from `start` on, if `pages` were laid end to end."""
        while count:
            index, offset = divmod(start, self._pool.shape.page_bytes // 4)
            stretch = self._pool.page(pages[index]).view(np.float32)[offset : offset + count]
            yield stretch
            start, count = start + len(stretch), count - len(stretch)


def _kept_columns(layer: DeltaNet) -> NDArray[np.int64]:
    return np.delete(np.arange(layer.columns), slice(layer.channels, layer.channels + layer.rows))
