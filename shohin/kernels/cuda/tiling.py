"""How the work of each kernel is cut into blocks and warps."""

from typing import NamedTuple

from shohin.kernels.cuda.kernels import Kernel, ceil_div
from shohin.kernels.cuda.tiles import TILE_ROWS, TileFormat
from shohin.kernels.kv import KvPrecision, KvShape

TILE_TOKENS = 8
MAX_BLOCK_TOKENS = 64
SHORT_SPAN = 32  # the most tokens that attention takes in one launch
SHORT_PIECE_ROWS, LONG_PIECE_ROWS = 8, 64
CHUNK = 256  # logits that sampling sums up together
GATHER, SUMMARISE, CHOOSE = Kernel.of("gather", 512), Kernel.of("summarise", 256), Kernel.of("choose", 1024)


class Tiling(NamedTuple):
    """The constants of matmul.cu."""

    row_tiles: int
    token_tiles: int
    row_warps: int
    column_warps: int
    depth: int
    ahead: int
    resident_blocks: int

    def kernel(self, weights: TileFormat) -> Kernel:
        threads = 32 * self.row_warps * self.column_warps
        return Kernel.of("matmul", threads, **weights.constants(), **self._asdict())

    def grid(self, rows: int, tokens: int) -> tuple[int, int, int]:
        block_rows = self.row_warps * self.row_tiles * TILE_ROWS
        return ceil_div(rows, block_rows), ceil_div(tokens, self.token_tiles * TILE_TOKENS), 1


def choose_tiling(weights: TileFormat, rows: int, columns: int, tokens: int, multiprocessors: int) -> Tiling:
    """The largest blocks that still give every multiprocessor some."""
    options = tilings(weights, tokens)
    for tiling in options:
        across, down, _ = tiling.grid(rows, tokens)
        if across * down >= 0.9 * multiprocessors:
            return tiling
    return options[-1]


def tilings(weights: TileFormat, tokens: int) -> list[Tiling]:
    """The candidates, largest first. Wider codes leave registers for fewer tiles."""
    most = 4 if weights.bits <= 2 else 2 if weights.bits <= 8 else 1
    depth = 2 if weights.bits <= 4 else 1
    if tokens <= 8:
        return [Tiling(min(most, 2), 1, 1, 8, depth, 4 * depth, 2), Tiling(1, 1, 1, 8, 2, 8, 2)]
    if tokens <= 16:
        return [Tiling(min(most, 2), 2, 1, 8, depth, 4, 2), Tiling(1, 2, 1, 8, depth, 4, 2)]
    small = [
        Tiling(most, 4, 1, 4, 1, 4, 2),
        Tiling(min(most, 2), 4, 1, 8, 1, 4, 1),
        Tiling(1, 4, 1, 8, 1, 4, 1),
    ]
    return small if tokens <= 64 else [Tiling(most, 8, 4, 1, 1, 2, 2), *small]


def attention_kernels(kv: KvShape, heads: int) -> tuple[Kernel, Kernel, Kernel]:
    """The kernel for short spans, and the two for long ones."""

    def kernel(name: str, warps: int, row_tiles: int, resident_blocks: int, **more: int) -> Kernel:
        constants = _page_constants(kv) | {"heads": heads, "row_tiles": row_tiles}
        return Kernel.of(name, 32 * warps, **constants, resident_blocks=resident_blocks, **more)

    wide = kv.head_size > 128
    return (
        kernel("attend_short", 4 if wide else 8, 1, 1, split_pages=16),
        kernel("store", 16, 1, 1),
        kernel("attend_long", 4, 2, 2 if wide else 3),
    )


def embed_kernel(weights: TileFormat) -> Kernel:
    return Kernel.of("embed", 128, **weights.constants())


def compress_kernel(kv: KvShape, target: KvPrecision) -> Kernel:
    return Kernel.of("compress", 256, **_page_constants(kv), target_bits=target.bits)


def _page_constants(kv: KvShape) -> dict[str, int]:
    return {"layers": kv.layers, "kv_heads": kv.heads, "head_size": kv.head_size}
