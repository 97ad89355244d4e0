"""Who holds which page of the KV pool, and which full pages can be reused.

Full pages form a tree: each is filed under the page before it and its own tokens, with the salt as the
root. A hit is therefore an exact match of the salt and the whole prefix, never of a hash alone.
An F16 page that was computed from compressed ones is lossy too, but can be reached only through them.
"""

from collections import Counter, OrderedDict
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import TypeVar

from shohin.kernels.batch import Slot
from shohin.kernels.kv import PAGE_TOKENS, KvPrecision, pages_for
from shohin.runtime.allocator import Block, Move, PageAllocator

PrefixKey = tuple[Hashable, tuple[int, ...]]
AnyBlock = TypeVar("AnyBlock", bound=Block)


@dataclass(eq=False, slots=True)
class Page(Block):
    holders: int = 1
    key: PrefixKey | None = None  # set once the page is sealed: full, shareable and never written again
    saved_parts: int = 0  # of itself and then its checkpoint's blocks, how many are thought to be on the disk


@dataclass(eq=False, slots=True)
class PageTable:
    """One sequence's pages, in order of position. The first `sealed` are full and may be shared."""

    salt: Hashable
    pinned: bool = False  # to F16, whatever the level
    landmarks: Sequence[int] = ()  # positions at which recurrent state is worth a checkpoint
    pages: list[Page] = field(default_factory=list)
    sealed: int = 0
    loss: KvPrecision = KvPrecision.F16  # the lowest precision among its pages
    known_references: tuple[int, ...] | None = None  # forgotten whenever a page changes

    @property
    def references(self) -> tuple[int, ...]:
        """The pages as an executor takes them."""
        if self.known_references is None:
            self.known_references = tuple(page.reference for page in self.pages)
        return self.known_references

    @property
    def last_sealed(self) -> Hashable:
        """What its next page is filed under."""
        return self.pages[self.sealed - 1] if self.sealed else self.salt


class PagePool:
    """Growing and compressing may move other tables' pages, so call `take_moves` just before each step."""

    def __init__(self, allocator: PageAllocator, *, keep_released: bool = True) -> None:
        self.allocator = allocator
        self.level = KvPrecision.F16  # the lowest precision that a table may take on
        self._idle_bytes = 0
        self._page_bytes = allocator.sizes[KvPrecision.F16]
        self._keep_released = keep_released
        self._tree: dict[PrefixKey, Page] = {}
        self._idle: OrderedDict[Page, None] = OrderedDict()  # sealed and unheld, least recently used first

    @property
    def cached_bytes(self) -> int:
        """What could be evicted."""
        return self._idle_bytes

    @property
    def used_bytes(self) -> int:
        return self.allocator.capacity - self.allocator.available - self.cached_bytes

    def pages_needed(self, length: int) -> int:
        return pages_for(length)

    def pages_held_only_by(self, tables: Sequence[PageTable]) -> int:
        held = Counter(page for table in tables for page in table.pages)
        return len(tables) * self.pages_needed(0) + sum(page.holders == count for page, count in held.items())

    def pressure(self, further_pages: int) -> float:
        """The share of the pool that the held pages, and some further ones, would take at F16."""
        held = sum(map(self.allocator.count, KvPrecision)) - len(self._idle)
        return (held + further_pages) * self._page_bytes / self.allocator.capacity

    def reuse(self, table: PageTable, tokens: Sequence[int], limit: int) -> int:
        """Take the cached pages that continue `table` within tokens[:limit]; return the tokens sealed."""
        for page in self._matches(table, tokens, limit):
            self._adopt(table, page)
        return table.sealed * PAGE_TOKENS

    def shortfall(self, table: PageTable, length: int, spare: int = 0) -> int:
        """The bytes that `grow` lacks, even with every idle page evicted."""
        pages = pages_for(length) - len(table.pages) + spare
        return pages * self._page_bytes - self.allocator.available - self.cached_bytes

    def grow(self, table: PageTable, length: int, spare: int = 0) -> bool:
        """Give `table` room for `length` tokens, unless that would leave fewer than `spare` pages."""
        missing = pages_for(length) - len(table.pages)
        if missing > 0 and self.shortfall(table, length, spare) > 0:
            return False
        for _ in range(missing):
            table.pages.append(self._allocate(Page()))
            table.known_references = None
        return True

    def reach(self, table: PageTable, end: int) -> int:
        """How far a step can go that would like to compute up to `end`."""
        return end

    def commit(self, table: PageTable, end: int) -> Slot | None:
        """For a step whose tokens stand up to `end`, after `take_moves`. Pages need no committing."""
        return None

    def next_checkpoint(self, table: PageTable) -> int:
        """The position at which the table will next leave one, if that is within its tokens."""
        return 0

    def seal(self, table: PageTable, tokens: Sequence[int], computed: int) -> None:
        """Offer for reuse the pages that tokens[:computed] fill. Of two twins, the less lossy is filed."""
        while table.sealed < computed // PAGE_TOKENS:
            key = _key(table.last_sealed, tokens, table.sealed)
            if (twin := self._tree.get(key)) and twin.precision <= table.loss:
                self._adopt(table, twin)
            else:
                page = self._tree[key] = table.pages[table.sealed]
                page.key = key
                table.sealed += 1

    def is_filed(self, page: Page) -> bool:
        """Whether a page that was once sealed can still be found."""
        return page.key is not None and self._tree.get(page.key) is page

    def checkpoint_at(self, page: Page) -> Sequence[Block]:
        """The blocks of the state at its end, if that is kept."""
        return ()

    def state_of(self, table: PageTable) -> Sequence[Block]:
        """The blocks of its committed state."""
        return ()

    def resume(self, table: PageTable, tokens: Sequence[int], position: int) -> None:
        """The table's pages up to `position`, and its state there, have been filled in from elsewhere."""
        self.seal(table, tokens, position)

    def take_moves(self, tables: Iterable[PageTable]) -> list[Move]:
        """What the executor must do first in the next step. `tables`, all that hold pages, catch up."""
        moves, self.allocator.moves = self.allocator.moves, []
        for table in tables:
            table.known_references = None
            table.loss = max((page.precision for page in table.pages), default=KvPrecision.F16)
        return moves

    def release(self, table: PageTable) -> None:
        # Last page first, so that a page is always evicted before the one that it is filed under.
        while table.pages:
            self._let_go(table.pages.pop())
        table.sealed, table.loss, table.known_references = 0, KvPrecision.F16, None

    def audit(self, tables: Iterable[PageTable], others: Iterable[Block] = ()) -> None:
        """Assert that every byte is free, idle, held by `tables` or among `others`, and counted rightly."""
        holders: Counter[Page] = Counter()
        for table in tables:
            holders.update(table.pages)
            current = table.references == tuple(page.reference for page in table.pages)
            assert current or self.allocator.moves, "a table's references are stale"
            lossy = any(page.precision for page in table.pages)
            assert not (table.pinned and lossy), "a pinned table is lossy"
            for index, page in enumerate(table.pages):
                assert (page.key is not None) == (index < table.sealed), "a table's sealed count is wrong"
        pages = [*holders, *self._idle]
        assert all(page.holders == holders[page] for page in pages), "a page's holders are miscounted"
        assert all(page.key or page.holders == 1 for page in pages), "an open page is shared or idle"
        assert all(page.key or not page.precision for page in pages), "an open page is compressed"
        assert set(self._tree.items()) <= {(page.key, page) for page in pages}, "the tree is stale"
        parents = {page.key[0] for page in pages if page.key and isinstance(page.key[0], Page)}
        assert parents <= set(pages), "a page outlived the one before it"
        assert self._idle_bytes == sum(self.allocator.sizes[page.precision] for page in self._idle)
        self.allocator.audit([*pages, *others])

    def _matches(self, table: PageTable, tokens: Sequence[int], limit: int) -> list[Page]:
        allowed = KvPrecision.F16 if table.pinned else self.level
        matches: list[Page] = []
        for index in range(table.sealed, limit // PAGE_TOKENS):
            page = self._tree.get(_key(matches[-1] if matches else table.last_sealed, tokens, index))
            if page is None or page.precision > allowed:
                break
            matches.append(page)
        return matches

    def _allocate(self, block: AnyBlock) -> AnyBlock:
        while self.allocator.available < self._page_bytes:
            self._evict()
        self.allocator.allocate(block)
        return block

    def _evict(self) -> None:
        oldest = next(iter(self._idle))
        self._leave_idle(oldest)
        self._discard(oldest)

    def _adopt(self, table: PageTable, page: Page) -> None:
        """Make a sealed page the table's next one, in place of its own if it has one there."""
        if not page.holders:
            self._leave_idle(page)
        page.holders += 1
        place = slice(table.sealed, table.sealed + 1)
        for own in table.pages[place]:
            self._let_go(own)
        table.pages[place], table.known_references = [page], None
        table.sealed += 1
        table.loss = max(table.loss, page.precision)

    def _let_go(self, page: Page) -> None:
        page.holders -= 1
        if page.holders:
            return
        if page.key and self._keep_released:
            self._idle[page] = None
            self._idle_bytes += self.allocator.sizes[page.precision]
        else:
            self._discard(page)

    def _leave_idle(self, page: Page) -> None:
        del self._idle[page]
        self._idle_bytes -= self.allocator.sizes[page.precision]

    def _discard(self, page: Page) -> None:
        if page.key and self.is_filed(page):  # a less lossy twin may have taken its place
            del self._tree[page.key]
        self.allocator.free(page)


def _key(parent: Hashable, tokens: Sequence[int], index: int) -> PrefixKey:
    return parent, tuple(tokens[index * PAGE_TOKENS : (index + 1) * PAGE_TOKENS])
