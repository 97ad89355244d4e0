"""Where each page lies in the KV pool, which is one range of bytes that holds pages of three sizes.

Each size has a shelf: a run of equal slots. F16 grows up from the bottom, Q4 grows down from the top, and
Q8 floats between them. A shelf that needs a slot pushes its neighbour, which moves the page at its near
end into a hole or to its far end. So a byte that is freed at any size can be used again at any other.
"""

from bisect import insort
from collections.abc import Iterable
from dataclasses import dataclass, field
from itertools import pairwise

from shohin.kernels.kv import KvPrecision, KvShape, page_offset, page_reference

Move = tuple[int, int]  # page references, as `Executor.move_pages` takes them


def with_working_room(pool_bytes: int, shape: KvShape) -> int:
    """The bytes behind a pool: a Q8 slot more to align that shelf, and one to compress into when full."""
    smallest = shape.bytes_at(KvPrecision.Q4)
    return -(-(pool_bytes + 2 * shape.bytes_at(KvPrecision.Q8)) // smallest) * smallest


@dataclass(eq=False, slots=True)
class Block:
    """The bytes of one page. The allocator keeps these fields up to date as it moves them."""

    reference: int = -1
    precision: KvPrecision = KvPrecision.F16


@dataclass(slots=True)
class _Shelf:
    """The slots from offset `start` to offset `end`, each of them a block's or a hole."""

    size: int
    start: int
    end: int
    blocks: dict[int, Block] = field(default_factory=dict)  # by offset
    holes: list[int] = field(default_factory=list)  # sorted


class PageAllocator:
    """Hands out the lowest offsets first, so that the pool takes memory only as it is needed.

    Pages move on paper at once. The bytes follow when the executor is given `moves`, which must be after
    any step that is in flight and before the next.
    """

    def __init__(self, pool_bytes: int, shape: KvShape) -> None:
        self.capacity = self.available = pool_bytes
        self.sizes = [shape.bytes_at(precision) for precision in KvPrecision]
        self.moves: list[Move] = []
        self._top = with_working_room(pool_bytes, shape)
        f16, q8, q4 = self.sizes
        middle = self._top // q8 * q8
        self._shelves = _Shelf(f16, 0, 0), _Shelf(q8, middle, middle), _Shelf(q4, self._top, self._top)

    def count(self, precision: KvPrecision) -> int:
        return len(self._shelves[precision].blocks)

    def allocate(self, block: Block) -> None:
        """The caller has seen to it that enough bytes are available."""
        shelf = self._shelves[block.precision]
        if not shelf.holes:
            self._widen(block.precision, upward=self._has_room_above(block.precision))
        self._put(block, shelf.holes.pop(0))
        self.available -= shelf.size

    def free(self, block: Block) -> None:
        shelf, offset = self._shelves[block.precision], page_offset(block.reference)
        del shelf.blocks[offset]
        insort(shelf.holes, offset)
        self.available += shelf.size

    def compress(self, block: Block, precision: KvPrecision) -> None:
        """This needs no bytes to be available."""
        smaller = Block(precision=precision)
        self.allocate(smaller)  # first, since it may move `block`
        self.moves.append((block.reference, smaller.reference))
        self.free(block)
        block.precision = precision
        self._put(block, page_offset(smaller.reference))

    def audit(self, taken: Iterable[Block]) -> None:
        """Assert that `taken` and the free bytes make up the pool, with no byte in it twice."""
        blocks = list(taken)
        for precision, shelf in zip(KvPrecision, self._shelves, strict=True):
            own = {page_offset(block.reference): block for block in blocks if block.precision is precision}
            assert own == shelf.blocks, "a page is lost or has two owners"
            assert sorted([*own, *shelf.holes]) == list(range(shelf.start, shelf.end, shelf.size))
        edges = [0, *(edge for shelf in self._shelves for edge in (shelf.start, shelf.end)), self._top]
        assert all(lower <= upper for lower, upper in pairwise(edges)), "shelves overlap"
        used = sum(self.sizes[block.precision] for block in blocks)
        assert 0 <= self.available == self.capacity - used, "the pool is overdrawn or miscounted"

    def _has_room_above(self, precision: KvPrecision) -> bool:
        if precision is not KvPrecision.Q8:
            return precision is KvPrecision.F16
        _, q8, q4 = self._shelves
        return q8.end + q8.size <= self._top - len(q4.blocks) * q4.size

    def _widen(self, index: int, *, upward: bool) -> None:
        """Add a hole at one end of a shelf, and push the neighbour there out of its way."""
        shelf = self._shelves[index]
        if upward:
            shelf.holes.append(shelf.end)
            shelf.end += shelf.size
            while self._shelves[index + 1].start < shelf.end:
                self._push(index + 1, upward=True)
        else:
            shelf.start -= shelf.size
            shelf.holes.insert(0, shelf.start)
            while self._shelves[index - 1].end > shelf.start:
                self._push(index - 1, upward=False)

    def _push(self, index: int, *, upward: bool) -> None:
        """Make a shelf give up the slot at one end."""
        shelf = self._shelves[index]
        if not shelf.holes:
            self._widen(index, upward=upward)
        if upward:
            offset, near, far = shelf.start, 0, -1
            shelf.start += shelf.size
        else:
            shelf.end -= shelf.size
            offset, near, far = shelf.end, -1, 0
        if block := shelf.blocks.pop(offset, None):
            source = block.reference
            self._put(block, shelf.holes.pop(far))
            self.moves.append((source, block.reference))
        else:
            shelf.holes.pop(near)

    def _put(self, block: Block, offset: int) -> None:
        block.reference = page_reference(offset, block.precision)
        self._shelves[block.precision].blocks[offset] = block
