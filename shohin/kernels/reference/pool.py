"""The KV pool, with pages in the formats that `shohin.kernels.kv` defines."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from shohin.kernels.batch import Slot
from shohin.kernels.kv import PAGE_TOKENS, KvPrecision, KvShape, page_offset, page_precision
from shohin.kernels.weights import Bytes, Floats, pack_codes, unpack_codes

Heads = NDArray[np.void]  # a record for each head of one layer of a page


class Pool:
    """Keys and values go in and out as (head, token, channel)."""

    def __init__(self, shape: KvShape, size: int) -> None:
        self._shape = shape
        self._bytes = np.zeros(size, np.uint8)
        self._records = {precision: _head_record(shape.head_size, precision) for precision in KvPrecision}

    def write(self, page: int, layer: int, slot: int, key: Floats, value: Floats) -> None:
        """Store one token's (head, channel) in an F16 page."""
        heads = self._layers(page)[layer]
        heads["keys"][:, slot], heads["values"][:, slot] = key, value

    def read(self, page: int, layer: int) -> tuple[Floats, Floats]:
        heads, precision = self._layers(page)[layer], page_precision(page)
        if precision is KvPrecision.F16:
            return heads["keys"].astype(np.float32), heads["values"].astype(np.float32)
        return _expand(heads, precision)

    def piece(self, slot: Slot, piece: int) -> list[Floats]:
        """Its committed part and its pending part."""
        parts, shape = [], self._shape
        for pending, size in (False, shape.slot.committed_bytes), (True, shape.slot.pending_bytes):
            page, offset = shape.place(piece, pending=pending)
            parts.append(self._bytes[slot.pages[page] + offset :][:size].view(np.float32))
        return parts

    def bytes_of(self, page: int) -> Bytes:
        return self._bytes[page_offset(page) :][: self._shape.bytes_at(page_precision(page))]

    def move(self, source: int, destination: int) -> None:
        precision = page_precision(destination)
        if precision is page_precision(source):
            self.bytes_of(destination)[:] = self.bytes_of(source)
            return
        for layer, heads in enumerate(self._layers(destination)):
            _compress(*self.read(source, layer), heads, precision)

    def _layers(self, page: int) -> NDArray[np.void]:
        shape = self._shape.layers, self._shape.heads
        return np.ndarray(shape, self._records[page_precision(page)], self._bytes, page_offset(page))


def _head_record(size: int, precision: KvPrecision) -> np.dtype[Any]:
    if precision is KvPrecision.F16:
        return np.dtype([("keys", "f2", (PAGE_TOKENS, size)), ("values", "f2", (PAGE_TOKENS, size))])
    code_bytes = PAGE_TOKENS * size * precision.bits // 8
    return np.dtype(
        [
            ("key_codes", "u1", (code_bytes,)),
            ("value_codes", "u1", (code_bytes,)),
            ("key_offsets", "f2", (1, size)),
            ("key_scales", "f2", (1, size // precision.key_group)),
            ("value_scales", "f2", (PAGE_TOKENS, 1)),
        ]
    )


def _compress(keys: Floats, values: Floats, heads: Heads, precision: KvPrecision) -> None:
    top, zero, group = 2**precision.bits - 1, 2 ** (precision.bits - 1), precision.key_group

    heads["key_offsets"] = keys.min(axis=1, keepdims=True)
    rises = keys - heads["key_offsets"]
    heads["key_scales"][:, 0] = rises.reshape(len(heads), PAGE_TOKENS, -1, group).max(axis=(1, 3)) / top
    heads["key_codes"] = _pack(_steps(rises, heads["key_scales"].repeat(group, axis=2)), precision)

    least, greatest = values.min(axis=2, keepdims=True), values.max(axis=2, keepdims=True)
    heads["value_scales"] = np.where(greatest >= -least, greatest, least) / -zero
    heads["value_codes"] = _pack(_steps(values, heads["value_scales"]) + zero, precision)


def _expand(heads: Heads, precision: KvPrecision) -> tuple[Floats, Floats]:
    key_scales = heads["key_scales"].repeat(precision.key_group, axis=2)
    keys = heads["key_offsets"] + key_scales * _unpack(heads["key_codes"], precision)
    values = heads["value_scales"] * (_unpack(heads["value_codes"], precision) - 2 ** (precision.bits - 1))
    return keys, values


def _steps(numbers: Floats, scales: NDArray[np.float16]) -> Floats:
    steps: Floats = np.rint(np.divide(numbers, scales, out=np.zeros_like(numbers), where=scales != 0))
    return steps


def _pack(codes: Floats, precision: KvPrecision) -> Bytes:
    clamped = codes.clip(0, 2**precision.bits - 1).astype(np.uint8)
    return pack_codes(clamped.reshape(len(codes), -1), (precision.bits,))[0]


def _unpack(packed: Bytes, precision: KvPrecision) -> Floats:
    return unpack_codes((packed,), (precision.bits,)).reshape(len(packed), PAGE_TOKENS, -1).astype(np.float32)
