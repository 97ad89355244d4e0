"""The pool of a network with recurrent layers, in which each sequence also holds a slot.

A slot cannot be rewound, so cached pages are of use only up to one that has a checkpoint: a copy of the
committed state at its end. Checkpoints are always evictable, and one goes when its page does.
"""

import sys
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field

from shohin.kernels.batch import Slot
from shohin.kernels.kv import PAGE_TOKENS, PENDING_TOKENS, KvShape, pages_for
from shohin.runtime.allocator import Block, Move, PageAllocator
from shohin.runtime.pages import Page, PagePool, PageTable

MOST_ON_A_CHAIN = 4
_NEVER = sys.maxsize


def open_pool(pool_bytes: int, shape: KvShape, *, keep_released: bool = True) -> PagePool:
    allocator = PageAllocator(pool_bytes, shape)
    if shape.slot_pages:
        return HybridPool(allocator, shape, keep_released=keep_released)
    return PagePool(allocator, keep_released=keep_released)


def landmarks(prompt: list[int], turn_ends: Collection[int], think_open: object = None) -> tuple[int, ...]:
    """Where later prompts will probably part from this one, as the page boundaries before those places.

    Other conversations share its first turn, the system prompt. Its own next turn shares all but the
    opening of the reply, which a template may write otherwise once the reply is in the past. And the
    user's next message makes a template drop the thinking of the whole tool loop before it.
    """

    def opening_before(place: int) -> int:
        tail = range(place, 0, -1)[:PAGE_TOKENS]
        return next((end for end in tail if prompt[end - 1] in turn_ends), place)

    first = min((prompt.index(token) for token in turn_ends if token in prompt), default=0)
    thought = next((place for place in range(first, len(prompt)) if prompt[place] == think_open), 0)
    last = opening_before(len(prompt) - 1)
    ends = min(first + 1, last), opening_before(thought), last
    return tuple(sorted({end // PAGE_TOKENS * PAGE_TOKENS for end in ends} - {0}))


@dataclass(eq=False, slots=True)
class _Checkpoint:
    page: Page
    position: int
    is_reply: bool
    blocks: list[Block] = field(default_factory=list)  # none once it is evicted
    uses: int = 0
    reply: "_Checkpoint | None" = None  # the end of the last reply that went on from here


@dataclass(eq=False, slots=True)
class _HeldSlot:
    landmarks: list[int]  # those still to come
    blocks: list[Block] = field(default_factory=list)
    references: tuple[int, ...] = ()  # none until it has all its blocks
    committed: int = 0
    borrowed: _Checkpoint | None = None  # whose blocks it has taken, until it is known to have room to run
    fork: int = _NEVER  # where its cached pages went on, but no checkpoint did
    next_reply: int = _NEVER  # a reply may end anywhere, so its one checkpoint moves on with each page
    reply: _Checkpoint | None = None

    @property
    def next_checkpoint(self) -> int:
        return min(self.fork, self.next_reply, *self.landmarks[:1])

    def refresh(self) -> None:
        self.references = tuple(block.reference for block in self.blocks)

    def move_past(self, position: int) -> None:
        self.landmarks = [each for each in self.landmarks if each > position]
        self.fork = self.fork if self.fork > position else _NEVER
        self.next_reply = max(self.next_reply, position + PAGE_TOKENS)


class HybridPool(PagePool):
    def __init__(self, allocator: PageAllocator, shape: KvShape, *, keep_released: bool = True) -> None:
        super().__init__(allocator, keep_released=keep_released)
        self._slot_pages, self._state_pages = shape.slot_pages, shape.committed_pages
        self._state_bytes = shape.committed_pages * shape.page_bytes
        self._slots: dict[PageTable, _HeldSlot] = {}
        self._checkpoints: dict[Page, _Checkpoint] = {}

    def pages_needed(self, length: int) -> int:
        return pages_for(length) + self._slot_pages

    def pressure(self, further_pages: int) -> float:
        return super().pressure(further_pages - len(self._checkpoints) * self._state_pages)

    def reuse(self, table: PageTable, tokens: Sequence[int], limit: int) -> int:
        matches = self._matches(table, tokens, limit)
        matched = (table.sealed + len(matches)) * PAGE_TOKENS
        while matches and matches[-1] not in self._checkpoints:
            matches.pop()
        if matches:
            for page in matches:
                self._adopt(table, page)
            self._borrow(table, self._checkpoints[matches[-1]])
        if matched > table.sealed * PAGE_TOKENS and (slot := self._slots.get(table)):
            slot.fork = matched
        return table.sealed * PAGE_TOKENS

    def shortfall(self, table: PageTable, length: int, spare: int = 0) -> int:
        held = len(self._slots[table].blocks) if table in self._slots else 0
        return super().shortfall(table, length, spare + self._slot_pages - held)

    def grow(self, table: PageTable, length: int, spare: int = 0) -> bool:
        if table in self._slots and self._slots[table].references:
            return super().grow(table, length, spare)
        if self.shortfall(table, length, spare) > 0:
            return False
        slot = self._slot_of(table)
        slot.blocks += [self._allocate(Block()) for _ in range(self._slot_pages - len(slot.blocks))]
        super().grow(table, length)
        slot.refresh()
        if self._keep_released:
            slot.next_reply = pages_for(length) * PAGE_TOKENS
        self._repay(slot)
        return True

    def reach(self, table: PageTable, end: int) -> int:
        return min(end, self._slots[table].next_checkpoint + PENDING_TOKENS)

    def commit(self, table: PageTable, end: int) -> Slot:
        """It stops at the next checkpoint, which `seal` then copies."""
        slot = self._slots[table]
        before, slot.committed = slot.committed, max(slot.committed, min(end, slot.next_checkpoint))
        return Slot(slot.references, before, slot.committed)

    def next_checkpoint(self, table: PageTable) -> int:
        return self._slots[table].next_checkpoint

    def seal(self, table: PageTable, tokens: Sequence[int], computed: int) -> None:
        super().seal(table, tokens, computed)
        slot = self._slots.get(table)
        if slot and slot.committed == slot.next_checkpoint <= computed:
            page = table.pages[slot.committed // PAGE_TOKENS - 1]
            if page not in self._checkpoints:
                self._save(table, slot, _Checkpoint(page, slot.committed, slot.committed == slot.next_reply))
            slot.move_past(slot.committed)

    def checkpoint_at(self, page: Page) -> Sequence[Block]:
        return self._checkpoints[page].blocks if page in self._checkpoints else ()

    def state_of(self, table: PageTable) -> Sequence[Block]:
        return self._slots[table].blocks[: self._state_pages]

    def resume(self, table: PageTable, tokens: Sequence[int], position: int) -> None:
        slot = self._slots[table]
        slot.move_past(position)
        slot.committed = slot.fork = position  # so that sealing leaves a checkpoint
        self.seal(table, tokens, position)

    def take_moves(self, tables: Iterable[PageTable]) -> list[Move]:
        for slot in self._slots.values():
            if slot.references:
                slot.refresh()
        return super().take_moves(tables)

    def release(self, table: PageTable) -> None:
        if slot := self._slots.pop(table, None):
            self._empty(slot)
        super().release(table)

    def audit(self, tables: Iterable[PageTable], others: Iterable[Block] = ()) -> None:
        tables, blocks = list(tables), []
        assert set(self._slots) == set(tables), "a table and its slot have parted"
        for table, slot in self._slots.items():
            blocks += slot.blocks
            assert len(slot.blocks) == (self._state_pages if slot.borrowed else self._slot_pages)
            current = slot.borrowed or slot.references == tuple(block.reference for block in slot.blocks)
            assert current or self.allocator.moves, "a slot's references are stale"
            assert slot.committed <= min(slot.next_checkpoint, len(table.pages) * PAGE_TOKENS)
        pages = {*self._idle, *(page for table in tables for page in table.pages)}
        for page, checkpoint in self._checkpoints.items():
            blocks += checkpoint.blocks
            assert page.key and page in pages, "a checkpoint outlived its page"
            assert len(checkpoint.blocks) == self._state_pages, "a checkpoint is not whole"
        assert len(set(blocks)) == len(blocks), "a block of state has two owners"
        super().audit(tables, blocks)

    @property
    def cached_bytes(self) -> int:
        return super().cached_bytes + len(self._checkpoints) * self._state_bytes

    def _slot_of(self, table: PageTable) -> _HeldSlot:
        return self._slots.setdefault(table, _HeldSlot(list(table.landmarks)))

    def _borrow(self, table: PageTable, checkpoint: _Checkpoint) -> None:
        """The slot takes the checkpoint's own blocks, so a hit needs no more room than a miss."""
        slot = self._slot_of(table)
        del self._checkpoints[checkpoint.page]
        pending = slot.blocks[self._state_pages :]
        del slot.blocks[self._state_pages :]
        self._empty(slot)
        slot.blocks, checkpoint.blocks = checkpoint.blocks + pending, []
        slot.borrowed, slot.committed = checkpoint, checkpoint.position
        slot.move_past(checkpoint.position)
        if slot.references:
            slot.refresh()
            self._repay(slot)

    def _repay(self, slot: _HeldSlot) -> None:
        """Put back a copy of what the slot borrowed."""
        if checkpoint := slot.borrowed:
            slot.borrowed, checkpoint.uses = None, checkpoint.uses + 1
            reply = checkpoint.reply  # it did not match, so it was rewritten or asked for again
            if reply and not (reply.uses or reply.page.holders):
                self._drop(reply)
            self._copy(slot, checkpoint)

    def _empty(self, slot: _HeldSlot) -> None:
        """Free its blocks, or give them back if they were only borrowed."""
        if slot.borrowed and slot.borrowed.page not in self._checkpoints:
            slot.borrowed.blocks, slot.blocks = slot.blocks, []
            self._checkpoints[slot.borrowed.page] = slot.borrowed
        while slot.blocks:
            self.allocator.free(slot.blocks.pop())
        slot.borrowed = None

    def _save(self, table: PageTable, slot: _HeldSlot, checkpoint: _Checkpoint) -> None:
        if slot.reply and not slot.reply.uses:
            self._drop(slot.reply)
        chain = [self._checkpoints[page] for page in table.pages if page in self._checkpoints]
        while len(chain) >= MOST_ON_A_CHAIN:
            self._drop(chain.pop(_least_missed(chain, table.landmarks)))
        if checkpoint.is_reply:
            slot.reply = checkpoint
            if chain:
                chain[-1].reply = checkpoint
        self._copy(slot, checkpoint)

    def _copy(self, slot: _HeldSlot, checkpoint: _Checkpoint) -> None:
        """File the slot's state if there is room. A reply's displaces none that a running sequence left."""
        room = self.allocator.available + self.cached_bytes
        if checkpoint.is_reply:
            room -= self._state_bytes * sum(page.holders > 0 for page in self._checkpoints)
        if room >= self._state_bytes and checkpoint.page not in self._checkpoints:
            checkpoint.blocks = [self._allocate(Block()) for _ in range(self._state_pages)]
            pairs = zip(slot.blocks, checkpoint.blocks, strict=False)
            self.allocator.moves += [(source.reference, copy.reference) for source, copy in pairs]
            self._checkpoints[checkpoint.page] = checkpoint

    def _drop(self, checkpoint: _Checkpoint) -> None:
        if self._checkpoints.get(checkpoint.page) is checkpoint:
            del self._checkpoints[checkpoint.page]
            while checkpoint.blocks:
                self.allocator.free(checkpoint.blocks.pop())

    def _evict(self) -> None:
        if self._idle:
            super()._evict()
        else:
            self._drop(max(self._checkpoints.values(), key=lambda checkpoint: checkpoint.is_reply))

    def _discard(self, page: Page) -> None:
        if checkpoint := self._checkpoints.get(page):
            self._drop(checkpoint)
        super()._discard(page)


def _least_missed(chain: list[_Checkpoint], wanted: Sequence[int]) -> int:
    """The index of the one that saves the fewest tokens over the one before it, counted for each use.

    The first stays, since other conversations start from it. So do the last, and those at `wanted` places.
    """

    def worth(index: int) -> tuple[bool, int]:
        position, uses = chain[index].position, chain[index].uses
        return position in wanted, (position - chain[index - 1].position) * (1 + uses)

    return min(range(1, len(chain) - 1), key=worth)
