"""How the work of each kernel is cut into blocks and warps."""

from dataclasses import replace
from typing import NamedTuple

from shohin.kernels.cuda.arithmetic import Order, Products
from shohin.kernels.cuda.kernels import Kernel, ceil_div
from shohin.kernels.cuda.tiles import TILE_COLUMNS, TILE_ROWS, TileFormat
from shohin.kernels.kv import PENDING_TOKENS, KvPrecision, KvShape
from shohin.kernels.layers import Attention, DeltaNet
from shohin.kernels.rotation import Rotation

TILE_TOKENS = 8
MAX_BLOCK_TOKENS = 64  # which make a slab
SHORT_SPAN = 32  # the most tokens that attention takes in one launch
SHORT_PIECE_ROWS, LONG_PIECE_ROWS = 8, 64
CHUNK = 256  # logits that sampling sums up together

_CHAINS = 8  # of a product whose order is fixed
# Activations to a scale. A tensor core sums across a whole tile at once, where dp4a keeps lanes apart.
_BYTE_GROUPS = {Products.F16: 0, Products.INT8: TILE_COLUMNS, Products.DP4A: 32}
_STRUCTS = {Products.F16: "HalfProduct", Products.INT8: "ByteProduct", Products.DP4A: "Dp4aProduct"}


class Finishing(NamedTuple):
    """What finishing.cuh does to the operands of a matrix."""

    rotation: Rotation | None = None
    products: Products = Products.F16

    def constants(self) -> dict[str, int]:
        block = self.rotation.block if self.rotation else 0
        return {"rotation": block, "byte_group": _BYTE_GROUPS[self.products]}


PLAIN = Finishing()


class Tiling(NamedTuple):
    """The constants of matmul.cu."""

    row_tiles: int
    token_tiles: int
    row_warps: int
    column_warps: int
    depth: int
    ahead: int
    resident_blocks: int
    chains: int = _CHAINS
    in_slabs: bool = False

    def kernel(self, weights: TileFormat, products: Products, finishing: Finishing = PLAIN) -> Kernel:
        threads = 32 * self.row_warps * self.column_warps
        constants = (
            weights.constants() | finishing.constants() | self._asdict() | {"in_slabs": int(self.in_slabs)}
        )
        product = "GroupProduct" if self.in_slabs else _STRUCTS[products]
        kernel = Kernel.of("matmul", threads, product=product, **constants)
        return replace(kernel, shared_bytes=self._shared_bytes, is_for_hopper=self.in_slabs)

    def grid(self, rows: int, tokens: int) -> tuple[int, int, int]:
        return ceil_div(rows, self._block_rows), ceil_div(tokens, self.token_tiles * TILE_TOKENS), 1

    @property
    def _block_rows(self) -> int:
        return self.row_warps * self.row_tiles * TILE_ROWS

    @property
    def _shared_bytes(self) -> int:
        """For the halves that `GroupProduct` reads, and then for those that the epilogue gathers."""
        columns = max(
            self.in_slabs * self.ahead * TILE_COLUMNS, (self.column_warps == 1) * (self._block_rows + 2)
        )
        return 2 * columns * self.token_tiles * TILE_TOKENS


def choose_tiling(options: list[Tiling], rows: int, tokens: int, multiprocessors: int) -> Tiling:
    """The largest blocks that still give every multiprocessor some."""
    for tiling in options:
        across, down, _ = tiling.grid(rows, tokens)
        if across * down >= 0.9 * multiprocessors:
            return tiling
    return options[-1]


def takes_slabs(products: Products, tokens: int, columns: int) -> bool:
    """Whether halves go to `GroupProduct`. A ragged tile does not, as its padding has to stay zero."""
    return products is Products.WGMMA and tokens > MAX_BLOCK_TOKENS and not columns % TILE_COLUMNS


def slab_tilings(weights: TileFormat, order: Order) -> list[Tiling]:
    chains, few_registers = _CHAINS if order is Order.FIXED else 1, weights.bits <= 4
    return [
        Tiling(1, 8, 8, 1, 1, 4, 2 if few_registers else 1, chains, in_slabs=True),
        Tiling(1, 8, 4, 1, 1, 4, 2, chains, in_slabs=True),
    ]


def tilings(weights: TileFormat, products: Products, order: Order, tokens: int) -> list[Tiling]:
    """The candidates, largest first. Wider codes leave registers for fewer tiles."""
    most = 4 if weights.bits <= 2 else 2 if weights.bits <= 8 else 1
    if products is Products.DP4A:  # it has four times the sums
        if tokens > 8:
            return [Tiling(min(most, 2), 2, 1, 8, 1, 1, 1), Tiling(1, 2, 1, 8, 1, 1, 1)]
        return [Tiling(2 if weights.bits <= 2 else 1, 1, 1, 8, 1, 1, 2), Tiling(1, 1, 1, 8, 1, 1, 2)]
    options = _tensor_tilings(most, 2 if weights.bits <= 4 else 1, order, tokens)
    if products is Products.INT8:  # its operands come a tile at a time, and not a quarter
        return [each._replace(ahead=2 if each.depth * each.token_tiles > 1 else 1) for each in options]
    return options


def _tensor_tilings(most: int, depth: int, order: Order, tokens: int) -> list[Tiling]:
    if tokens <= 8:
        narrow = Tiling(1, 1, 1, 8, 2, 8 if most > 1 else 4, 2)
        return [Tiling(min(most, 2), 1, 1, 8, depth, 4 * depth, 2), narrow]
    if tokens <= 16:
        return [Tiling(min(most, 2), 2, 1, 8, depth, 4, 2), Tiling(1, 2, 1, 8, depth, 4, 2)]
    if order is Order.FIXED:  # a warp that takes every chain has two sets of sums
        large, middling = Tiling(min(most, 2), 8, 4, 1, 1, 2, 2), Tiling(most, 4, 1, 8, 1, 4, 1)
    else:
        large, middling = Tiling(most, 8, 4, 1, 1, 2, 2, chains=1), Tiling(most, 4, 1, 4, 1, 4, 2, chains=4)
    small = [middling, Tiling(min(most, 2), 4, 1, 8, 1, 4, 1), Tiling(1, 4, 1, 8, 1, 4, 1)]
    return small if tokens <= 64 else [large, *small]


def segments(pages: int) -> int:
    """How many attention.cuh cuts these pages into."""
    level = ((pages - 1) // 512).bit_length()
    return 16 * level + ((pages - 1) >> level) // 16 + 1


def attention_kernels(
    kv: KvShape, layer: Attention, order: Order, finishing: Finishing = PLAIN
) -> tuple[Kernel, Kernel, Kernel]:
    """The kernel for short spans, and the two for long ones."""
    shape = {"heads": layer.heads, "gated": int(layer.gated), "rope_pairs": len(layer.rope.frequencies)}

    def kernel(name: str, warps: int, row_tiles: int, finishing: Finishing, **more: int) -> Kernel:
        constants = _page_constants(kv) | shape | finishing.constants() | more
        return Kernel.of(name, 32 * warps, **constants, row_tiles=row_tiles)

    wide, is_fixed = kv.head_size > 128, order is Order.FIXED
    chains = 4 if wide else 8
    return (
        kernel("attend_short", chains, 1, finishing, resident_blocks=1),
        kernel("store", 16, 1, PLAIN, resident_blocks=1),
        kernel(
            "attend_long",
            4,
            2,
            finishing,
            resident_blocks=2 if wide or is_fixed else 3,
            chains=chains * is_fixed,
        ),
    )


def recur_kernel(layer: DeltaNet, finishing: Finishing = PLAIN) -> Kernel:
    sizes = {
        name: getattr(layer, name)
        for name in ("key_heads", "value_heads", "key_size", "value_size", "record_size")
    }
    more = {"taps": layer.taps.shape[1], "tiled": int(layer.tiled), "pending_tokens": PENDING_TOKENS}
    return Kernel.of("recur", 2 * layer.value_size, **sizes, **more, **finishing.constants())


def embed_kernel(weights: TileFormat, rotation: Rotation | None, finishing: Finishing = PLAIN) -> Kernel:
    block = rotation.block if rotation else 0
    return Kernel.of("embed", 256, **weights.constants(), **finishing.constants(), table_rotation=block)


def gather_kernel(finishing: Finishing) -> Kernel:
    return Kernel.of("gather", 512, **finishing.constants())


def recode_kernel(weights: TileFormat) -> Kernel:
    return Kernel.of("recode", 32, **weights.constants(), **PLAIN.constants())


def compress_kernel(kv: KvShape, target: KvPrecision) -> Kernel:
    return Kernel.of("compress", 256, **_page_constants(kv), target_bits=target.bits)


def _page_constants(kv: KvShape) -> dict[str, int]:
    return {"layers": kv.layers, "kv_heads": kv.heads, "head_size": kv.head_size}


GATHER, SUMMARISE, CHOOSE = gather_kernel(PLAIN), Kernel.of("summarise", 256), Kernel.of("choose", 1024)
