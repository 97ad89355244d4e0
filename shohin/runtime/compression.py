"""Which live pages are compressed when the pool runs short."""

from collections.abc import Sequence
from enum import Enum, auto

from shohin.kernels.kv import KvPrecision
from shohin.runtime.pages import Page, PagePool, PageTable

PAGES_PER_STEP = 32


class Room(Enum):
    MADE = auto()
    SOON = auto()  # compressing can make it, but not within this step
    NONE = auto()


class Compressor:
    """One step's allowance of compressing, down to the pool's level."""

    def __init__(self, pool: PagePool) -> None:
        self._pool = pool
        self._allowance = PAGES_PER_STEP

    def make_room(self, needed: int, tables: Sequence[PageTable]) -> Room:
        """Free `needed` bytes, and no page more. If all that is allowed falls short, nothing is touched.

        `tables` are all that hold pages, oldest first. Every page goes to Q8 before any goes to Q4.
        """
        level, sizes = self._pool.level, self._pool.allocator.sizes
        pages = _compressible(tables, level)
        if sum(sizes[page.precision] for page in pages) - len(pages) * sizes[level] < needed:
            return Room.NONE
        for precision in KvPrecision.Q8, KvPrecision.Q4:
            for page in pages:
                if needed <= 0:
                    return Room.MADE
                if not self._allowance:
                    return Room.SOON
                if page.precision < precision:
                    needed -= sizes[page.precision] - sizes[precision]
                    self._allowance -= 1
                    self._pool.allocator.compress(page, precision)
        return Room.MADE


def _compressible(tables: Sequence[PageTable], level: KvPrecision) -> list[Page]:
    """The newest sequence's first, so that as many answers as possible stay exact.

    Attention leans hardest on the first and the newest tokens, so every holder keeps those pages at F16.
    """
    kept: set[Page] = set()
    for table in tables:
        kept.update(table.pages if table.pinned else table.pages[:1] + table.pages[-1:])
    sealed = (page for table in reversed(tables) for page in table.pages[: table.sealed])
    return list(dict.fromkeys(page for page in sealed if page.precision < level and page not in kept))
