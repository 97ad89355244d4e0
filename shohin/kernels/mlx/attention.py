"""Two ways to attend over pages: gathering them for `mx.fast`, and a kernel that reads them where they lie.

Both take the step's own keys and values as arguments, since those are not in the pool yet. A step that
runs ahead also has `carried` ones, a row for each span, from the step that is still running.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import partial

import mlx.core as mx
import numpy as np

from shohin.kernels.batch import Span
from shohin.kernels.kv import PAGE_TOKENS, PRECISION_MASK, KvPrecision, KvShape, page_reference, pages_for
from shohin.kernels.mlx.device import SIMD_LANES, MlxDevice, after, upload
from shohin.kernels.mlx.pool import History, KeysValues, Pool

Attend = Callable[[int, mx.array, KeysValues, KeysValues | None], mx.array]

SHORT_SPAN = 16  # tokens that the kernel takes: decoding, with the longest draft

_INPUTS = ("queries", "keys", "values", "carried_keys", "carried_values", "pool", "plan", "place")
_SIMDS = 16  # enough that there is a thread for each channel of the largest head
_SPLIT_POSITIONS = 512
_BUSY_THREADGROUPS = 256  # with this many, splitting the positions further gains nothing
FUSED_HEAD_SIZES = (64, 80, 96, 128)  # for others, such as a hybrid's 256, MLX holds all of a call's scores
TILE_SCORES = 1 << 25


def attention_for(
    kernel: "AttentionKernel | None", pool: Pool, spans: Sequence[Span], *, carries: bool
) -> list[Attend]:
    """Between them they cover the step's rows, in order. Short spans come first."""
    short = [span for span in spans if kernel and len(span.tokens) <= SHORT_SPAN]
    attends: list[Attend] = [PagedAttention(kernel, pool, short, carries=carries)] if kernel and short else []
    row = sum(len(span.tokens) for span in short)
    for span in spans[len(short) :]:
        attends.append(GatheredAttention(pool, span, row, carries=carries))
        row += len(span.tokens)
    return attends


class GatheredAttention:
    """For one span, whose tokens are the step's rows from `row` on."""

    def __init__(self, pool: Pool, span: Span, row: int, *, carries: bool) -> None:
        self._rows = slice(row, row + len(span.tokens))
        self._history = History(pool, span.pages, span.start - carries)

    def __call__(
        self, layer: int, queries: mx.array, fresh: KeysValues, carried: KeysValues | None
    ) -> mx.array:
        parts = self._history.read(layer)
        for recent in filter(None, (carried, fresh)):
            parts.append(KeysValues(*(side[self._rows].swapaxes(0, 1) for side in recent)))
        keys, values = (
            mx.concatenate(list(side), axis=1).astype(queries.dtype)[None]
            for side in zip(*parts, strict=True)
        )
        mixed = _attend_in_tiles(queries[self._rows].transpose(2, 1, 0, 3), keys, values)
        return mixed.transpose(2, 1, 0, 3).flatten(1)


def _attend_in_tiles(queries: mx.array, keys: mx.array, values: mx.array) -> mx.array:
    """All are (1, head, token, channel), and the queries are those of the last keys."""
    _, heads, count, size = queries.shape
    past = keys.shape[2] - count
    stride = count if size in FUSED_HEAD_SIZES else max(1, TILE_SCORES // (heads * keys.shape[2]))
    tiles: list[mx.array] = []
    for first in range(0, count, stride):
        tile = after(tiles[-1:], queries[:, :, first : first + stride])  # or all scores might come first
        seen = (side[:, :, : past + first + stride] for side in (keys, values))
        mask = "causal" if tile.shape[2] > 1 else None
        tiles.append(mx.fast.scaled_dot_product_attention(tile, *seen, scale=size**-0.5, mask=mask))
    return mx.concatenate(tiles, axis=2)


class AttentionKernel:
    def __init__(self, device: MlxDevice, shape: KvShape, heads: int) -> None:
        self.heads = heads
        constants = {
            "HEADS": heads,
            "KV_HEADS": shape.heads,
            "HEAD_SIZE": shape.head_size,
            "PAGE_TOKENS": PAGE_TOKENS,
            "SIMDS": _SIMDS,
        }
        self.launch = device.kernel(["pages", "attend"], constants, _INPUTS, ["mixed", "log_totals"])

    @classmethod
    def probed(
        cls, device: MlxDevice, shape: KvShape, heads: int, dtype: mx.Dtype
    ) -> "AttentionKernel | None":
        name = f"attention kernel for {heads} on {shape.heads} heads of {shape.head_size} in {dtype}"
        compare = partial(_compare, device, KvShape(2, shape.heads, shape.head_size), heads, dtype)
        if device.custom_kernels and device.passes(name, compare, "stock operations"):
            return cls(device, shape, heads)
        return None


class PagedAttention:
    """For short spans, whose tokens are the step's first rows."""

    def __init__(self, kernel: AttentionKernel, pool: Pool, spans: Sequence[Span], *, carries: bool) -> None:
        self._kernel, self._pool = kernel, pool
        self._tokens = sum(len(span.tokens) for span in spans)
        rows: list[int] = []
        tables: list[int] = []
        for span in spans:
            stored = span.start - carries
            rows += [4 * self._tokens + len(tables), stored, carries, len(rows) // 4] * len(span.tokens)
            tables += span.pages[: pages_for(stored)]
        pages = np.array(tables, np.int64)
        # The padding keeps the plan in one address space: MLX passes fewer than 8 numbers in another.
        plan = np.concatenate([rows, (pages & ~PRECISION_MASK) >> 4 | pages & PRECISION_MASK, [0] * 4])
        self._plan = upload(plan.astype(np.uint32))
        wanted = 1 + max(span.start for span in spans) // _SPLIT_POSITIONS
        self._splits = max(1, min(wanted, _BUSY_THREADGROUPS // (self._tokens * kernel.heads)))

    def __call__(
        self, layer: int, queries: mx.array, fresh: KeysValues, carried: KeysValues | None
    ) -> mx.array:
        tokens, heads, splits, threads = self._tokens, self._kernel.heads, self._splits, _SIMDS * SIMD_LANES
        place = mx.array([layer, self._pool.shape.layers], mx.uint32)
        mixed, log_totals = self._kernel.launch(
            inputs=[queries, *fresh, *(carried or fresh), self._pool.first_row, self._plan, place],
            template=[("T", queries.dtype)],
            grid=(threads * heads, tokens, splits),
            threadgroup=(threads, 1, 1),
            output_shapes=[(tokens, heads, splits, queries.shape[-1]), (tokens, heads, 1, splits)],
            output_dtypes=[queries.dtype, mx.float32],
        )
        if splits > 1:
            mixed = mx.softmax(log_totals, axis=-1).astype(queries.dtype) @ mixed
        return mixed.flatten(1)


def _compare(
    device: MlxDevice, shape: KvShape, heads: int, dtype: mx.Dtype
) -> Iterator[tuple[mx.array, mx.array]]:
    """Both ways, over pages of every precision, with and without splits and carried rows."""
    random, size = np.random.default_rng(0), shape.page_bytes

    def keys_values(tokens: int) -> KeysValues:
        numbers = random.standard_normal((2, tokens, shape.heads, shape.head_size)).astype(np.float16)
        return KeysValues(*map(upload, numbers))

    pool, kernel = Pool(device, shape, 4 * size), AttentionKernel(device, shape, heads)
    filling = Span(range(2 * PAGE_TOKENS), 0, [0, size])
    pool.write([filling], [keys_values(len(filling.tokens)) for _ in range(shape.layers)])
    q8, q4 = page_reference(2 * size, KvPrecision.Q8), page_reference(3 * size, KvPrecision.Q4)
    pool.move(0, q8)
    pool.move(size, q4)

    long_table = [q8, size, q4] * (_SPLIT_POSITIONS // PAGE_TOKENS // 3 + 1) + [0]
    drafts = [Span([0] * 3, 0, [0]), Span([0] * 2, 2 * PAGE_TOKENS + 5, [q4, q8, size])]
    ahead = [Span([0], 2, [size]), Span([0], PAGE_TOKENS * len(long_table) - 9, long_table)]
    for spans, carries in ((drafts, False), (ahead, True)):
        tokens = sum(len(span.tokens) for span in spans)
        queries = upload(2 * random.standard_normal((tokens, heads, 1, shape.head_size), np.float32))
        inputs = 1, queries.astype(dtype), keys_values(tokens), keys_values(tokens) if carries else None
        rows = (0, len(spans[0].tokens))
        gathered = [GatheredAttention(pool, *each, carries=carries) for each in zip(spans, rows, strict=True)]
        expected = mx.concatenate([attend(*inputs) for attend in gathered])
        yield PagedAttention(kernel, pool, spans, carries=carries)(*inputs), expected
