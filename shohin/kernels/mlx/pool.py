"""The KV pool: one array, which steps only read.

MLX updates an array in place only while nothing else refers to it, queued reads included, and otherwise
copies all of it. So a step returns its keys and values, and the host writes them through its own view of the
same memory.

A page holds keys and values, or their codes, as (layer, key or value, head, token, channel). In a compressed
page, halves follow for each (layer, head): key offsets, key scales and value scales.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import mlx.core as mx
import numpy as np
from numpy.typing import NDArray

from shohin.errors import BackendError
from shohin.kernels.batch import Span
from shohin.kernels.kv import (
    PAGE_TOKENS,
    PRECISION_MASK,
    KvPrecision,
    KvShape,
    page_offset,
    page_precision,
    pages_for,
)
from shohin.kernels.mlx.device import MlxDevice, unpack, upload

_ROW_WORDS = 16  # of 16 bits; every page, and every key of an F16 page, starts a row
_ROW_BYTES = 2 * _ROW_WORDS
_LARGEST = 2**31 * _ROW_BYTES - _ROW_BYTES  # an array's dimensions are 32-bit


class KeysValues(NamedTuple):
    """One layer's, as halves of (token, head, channel)."""

    keys: mx.array
    values: mx.array


class Pool:
    def __init__(self, device: MlxDevice, shape: KvShape, size: int) -> None:
        if size > (largest := min(_LARGEST, device.largest_buffer)):
            raise BackendError(f"the KV cache cannot be larger than {largest >> 20:,} MiB on {device.name}")
        self.shape = shape
        self.words = mx.zeros((max(1, size // _ROW_BYTES), _ROW_WORDS), mx.uint16)
        # MLX commits its Metal commands once the arrays that they use pass about 40 Mi elements, and would
        # count the whole pool in every layer. Of a view it counts the view, but binds the whole buffer.
        self.first_row = self.words[:1]
        mx.eval(self.words, self.first_row)
        self._host = np.array(self.words, copy=False).reshape(-1)

    def write(self, spans: Sequence[Span], layers: Sequence[KeysValues]) -> None:
        """Store a step's keys and values, whose rows are in the order of `spans`."""
        fresh = np.array([[np.array(side, copy=False) for side in layer] for layer in layers]).swapaxes(2, 3)
        row = 0
        for span in spans:
            position, end = span.start, span.start + len(span.tokens)
            while position < end:
                index, slot = divmod(position, PAGE_TOKENS)
                count = min(end - position, PAGE_TOKENS - slot)
                words = self.page(span.pages[index])[: self.code_words(KvPrecision.F16)]
                page = words.view(np.float16).reshape(self._dimensions)
                page[..., slot : slot + count, :] = fresh[..., row : row + count, :]
                position, row = position + count, row + count

    def move(self, source: int, destination: int) -> None:
        old, new = page_precision(source), page_precision(destination)
        if new is old:
            self.page(destination)[:] = self.page(source)
            return
        words, count = upload(self.page(source)), self.code_words(old)
        if old is KvPrecision.F16:
            numbers = words[:count].view(mx.float16).reshape(self._dimensions).astype(mx.float32)
            keys, values = numbers[:, 0], numbers[:, 1]
        else:
            factors = words[count : count + self.factor_words(old)].view(mx.float16)
            codes = words[:count].reshape(*self._dimensions[:-1], -1)
            keys, values = _expand(codes, factors.reshape(self.shape.layers, self.shape.heads, -1), old)
        compressed = np.array(_compress(keys, values, new), copy=False)
        self.page(destination)[: len(compressed)] = compressed

    def page(self, page: int) -> NDArray[np.uint16]:
        """The host's view of it."""
        return self._host[page_offset(page) // 2 :][: self.shape.bytes_at(page_precision(page)) // 2]

    def overlap(self, pages: Sequence[int], others: Sequence[int]) -> bool:
        """Whether any of `pages` may share a byte with any of `others`. Each counts as an F16 page."""
        starts, size = np.sort(np.array(pages, np.int64) & ~PRECISION_MASK), self.shape.page_bytes
        offsets = np.array(others, np.int64) & ~PRECISION_MASK
        return bool(
            (starts.searchsorted(offsets - size, "right") < starts.searchsorted(offsets + size)).any()
        )

    def code_words(self, precision: KvPrecision) -> int:
        return math.prod(self._dimensions) >> precision

    def factor_words(self, precision: KvPrecision) -> int:
        size = self.shape.head_size
        return self.shape.layers * self.shape.heads * (size + size // precision.key_group + PAGE_TOKENS)

    @property
    def _dimensions(self) -> tuple[int, ...]:
        return self.shape.layers, 2, self.shape.heads, PAGE_TOKENS, self.shape.head_size


class History:
    """A sequence's first `count` positions, gathered a layer at a time.

    They come out grouped by precision, since attention to the past does not depend on its order.
    """

    def __init__(self, pool: Pool, pages: Sequence[int], count: int) -> None:
        self._pool, shape = pool, pool.shape
        self._shelves: list[tuple[KvPrecision, mx.array, mx.array | None]] = []
        for precision in KvPrecision:
            own = [
                page_offset(page) for page in pages[: pages_for(count)] if page_precision(page) is precision
            ]
            if not own:
                continue
            starts = upload(np.array(own) // _ROW_BYTES).astype(mx.uint32)[:, None]
            code_rows = pool.code_words(precision) // _ROW_WORDS
            first_layer = mx.arange(code_rows // shape.layers, dtype=mx.uint32).reshape(2, shape.heads, 1, -1)
            rows, factors = starts + first_layer, None
            if precision is KvPrecision.F16:  # only the last of these can be partly filled
                rows = rows.reshape(2, shape.heads, len(own) * PAGE_TOKENS, -1)
                rows = mx.contiguous(rows[:, :, : rows.shape[2] - -count % PAGE_TOKENS])
            else:
                rows, size = rows.transpose(2, 0, 1, 3), pool.factor_words(precision)
                after_codes = code_rows + mx.arange(-(-size // _ROW_WORDS), dtype=mx.uint32)
                factors = pool.words[starts + after_codes].flatten(1)[:, :size].view(mx.float16)
                factors = factors.reshape(len(own), shape.layers, shape.heads, -1)
            self._shelves.append((precision, rows, factors))

    def read(self, layer: int) -> list[KeysValues]:
        """Each is (head, token, channel), here."""
        pool, shape, parts = self._pool, self._pool.shape, []
        for precision, rows, factors in self._shelves:
            words = pool.words[layer * pool.code_words(precision) // shape.layers // _ROW_WORDS :][rows]
            if factors is None:
                both = words.view(mx.float16).reshape(2 * shape.heads, -1, shape.head_size)
                parts.append(KeysValues(*mx.split(both, 2)))
            else:
                codes = words.reshape(len(rows), 2, shape.heads, PAGE_TOKENS, -1)
                sides = _expand(codes, factors[:, layer], precision)
                parts.append(KeysValues(*(side.swapaxes(0, 1).flatten(1, 2) for side in sides)))
        return parts


def _expand(words: mx.array, factors: mx.array, precision: KvPrecision) -> tuple[mx.array, mx.array]:
    """From (n, 2, head, token, word) and (n, head, half) to keys and values of (n, head, token, channel)."""
    codes = unpack(words, precision.bits).astype(mx.float32)
    size, group = codes.shape[-1], precision.key_group
    offsets, key_scales, value_scales = mx.split(factors, [size, size + size // group], axis=-1)
    keys = offsets[:, :, None] + mx.repeat(key_scales, group, axis=-1)[:, :, None] * codes[:, 0]
    return keys, value_scales[..., None] * (codes[:, 1] - 2 ** (precision.bits - 1))


def _compress(keys: mx.array, values: mx.array, precision: KvPrecision) -> mx.array:
    """The words of a page, as `shohin.kernels.kv` defines its numbers."""
    bits, group = precision.bits, precision.key_group
    top, zero = 2**bits - 1, 2 ** (bits - 1)

    def steps(numbers: mx.array, scales: mx.array) -> mx.array:
        return mx.where(scales == 0, 0, mx.round(numbers / scales))

    offsets = keys.min(axis=2, keepdims=True).astype(mx.float16)
    rises = keys - offsets
    key_scales = (rises.max(axis=2).reshape(*keys.shape[:2], -1, group).max(axis=3) / top).astype(mx.float16)
    key_codes = steps(rises, mx.repeat(key_scales, group, axis=2)[:, :, None])

    least, greatest = values.min(axis=3), values.max(axis=3)
    value_scales = (mx.where(greatest >= -least, greatest, least) / -zero).astype(mx.float16)
    value_codes = steps(values, value_scales[..., None]) + zero

    codes = mx.clip(mx.stack([key_codes, value_codes], axis=1), 0, top).astype(mx.uint8).flatten()
    if bits == 4:
        codes = codes[::2] | codes[1::2] << 4
    factors = mx.concatenate([offsets[:, :, 0], key_scales, value_scales], axis=2).flatten()
    return mx.concatenate([codes.view(mx.uint16), factors.view(mx.uint16)])
