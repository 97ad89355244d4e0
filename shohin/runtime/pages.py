"""Who holds which page of the KV pool, and which full pages can be reused.

Full pages form a tree: each is filed under the page before it and its own tokens, with the salt as the
root. A hit is therefore an exact match of the salt and the whole prefix, never of a hash alone.
"""

from collections import Counter, OrderedDict
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass, field

from shohin.kernels.kv import PAGE_TOKENS, pages_for
from shohin.runtime.results import KvCacheStats

PrefixKey = tuple[Hashable, tuple[int, ...]]


class PageAllocator:
    """Hands out byte offsets, used ones first, so that the pool takes memory only as it is needed."""

    def __init__(self, pool_bytes: int, page_bytes: int) -> None:
        self.page_bytes = page_bytes
        self.capacity = pool_bytes // page_bytes
        self._touched = 0
        self._returned: list[int] = []

    @property
    def available(self) -> int:
        return self.capacity - self._touched + len(self._returned)

    def allocate(self) -> int:
        if self._returned:
            return self._returned.pop()
        self._touched += 1
        return (self._touched - 1) * self.page_bytes

    def free(self, offset: int) -> None:
        self._returned.append(offset)

    def audit(self, taken: Iterable[int]) -> None:
        """Assert that `taken` and the free offsets make up the pool, with none of them twice."""
        touched = range(0, self._touched * self.page_bytes, self.page_bytes)
        assert self._touched <= self.capacity, "the pool is overdrawn"
        assert sorted([*taken, *self._returned]) == list(touched), "a page is lost or has two owners"


@dataclass(eq=False, slots=True)
class Page:
    offset: int
    holders: int = 1
    key: PrefixKey | None = None  # set once the page is sealed: full, shareable and never written again


@dataclass(eq=False, slots=True)
class PageTable:
    """One sequence's pages, in order of position. The first `sealed` are in the tree."""

    salt: Hashable
    pages: list[Page] = field(default_factory=list)
    offsets: list[int] = field(default_factory=list)  # the same pages, as an executor takes them
    sealed: int = 0

    def next_key(self, tokens: Sequence[int]) -> PrefixKey:
        start = self.sealed * PAGE_TOKENS
        parent = self.pages[self.sealed - 1] if self.sealed else self.salt
        return parent, tuple(tokens[start : start + PAGE_TOKENS])


class PagePool:
    def __init__(self, allocator: PageAllocator, *, keep_released: bool = True) -> None:
        self._allocator = allocator
        self._keep_released = keep_released
        self._tree: dict[PrefixKey, Page] = {}
        self._idle: OrderedDict[Page, None] = OrderedDict()  # sealed and unheld, least recently used first

    def reuse(self, table: PageTable, tokens: Sequence[int], limit: int) -> int:
        """Take the cached pages that continue `table` within tokens[:limit]; return the tokens sealed."""
        while table.sealed < limit // PAGE_TOKENS and (page := self._tree.get(table.next_key(tokens))):
            self._adopt(table, page)
        return table.sealed * PAGE_TOKENS

    def grow(self, table: PageTable, length: int, *, spare: int = 0) -> bool:
        """Give `table` room for `length` tokens, unless that would leave fewer than `spare` pages."""
        missing = pages_for(length) - len(table.pages)
        if missing > 0 and missing + spare > self._allocator.available + len(self._idle):
            return False
        for _ in range(missing):
            if not self._allocator.available:
                self._discard(self._idle.popitem(last=False)[0])
            table.offsets.append(self._allocator.allocate())
            table.pages.append(Page(table.offsets[-1]))
        return True

    def seal(self, table: PageTable, tokens: Sequence[int], computed: int) -> None:
        """Offer for reuse the pages that tokens[:computed] fill. A page with a twin gives way to it."""
        while table.sealed < computed // PAGE_TOKENS:
            key = table.next_key(tokens)
            if twin := self._tree.get(key):
                self._adopt(table, twin)
            else:
                page = self._tree[key] = table.pages[table.sealed]
                page.key = key
                table.sealed += 1

    def release(self, table: PageTable) -> None:
        # Last page first, so that a page is always evicted before the one that it is filed under.
        while table.pages:
            self._let_go(table.pages.pop())
        table.offsets.clear()
        table.sealed = 0

    def statistics(self) -> KvCacheStats:
        allocator, idle = self._allocator, len(self._idle)
        pages = allocator.capacity, allocator.capacity - allocator.available - idle, idle
        return KvCacheStats(*(count * allocator.page_bytes for count in pages))

    def audit(self, tables: Iterable[PageTable]) -> None:
        """Assert that every page is free, idle or held by `tables`, and counted rightly."""
        holders: Counter[Page] = Counter()
        for table in tables:
            holders.update(table.pages)
            assert table.offsets == [page.offset for page in table.pages], "a table's offsets are stale"
            for index, page in enumerate(table.pages):
                assert (page.key is not None) == (index < table.sealed), "a table's sealed count is wrong"
        pages = [*holders, *self._idle]
        assert all(page.holders == holders[page] for page in pages), "a page's holders are miscounted"
        assert all(page.key or page.holders == 1 for page in pages), "an open page is shared or idle"
        assert self._tree == {page.key: page for page in pages if page.key}, "the tree is stale"
        parents = {parent for parent, _ in self._tree if isinstance(parent, Page)}
        assert parents <= set(pages), "a page outlived the one before it"
        self._allocator.audit(page.offset for page in pages)

    def _adopt(self, table: PageTable, page: Page) -> None:
        """Make a sealed page the table's next one, in place of its own if it has one there."""
        page.holders += 1
        self._idle.pop(page, None)
        place = slice(table.sealed, table.sealed + 1)
        for own in table.pages[place]:
            self._let_go(own)
        table.pages[place], table.offsets[place] = [page], [page.offset]
        table.sealed += 1

    def _let_go(self, page: Page) -> None:
        page.holders -= 1
        if page.holders:
            return
        if page.key and self._keep_released:
            self._idle[page] = None
        else:
            self._discard(page)

    def _discard(self, page: Page) -> None:
        if page.key:
            del self._tree[page.key]
        self._allocator.free(page.offset)
