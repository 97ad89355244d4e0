"""Filling a sequence's pages from the disk, in place of computing them.

The sequence has started as any other does, so the pages are its own and it needs no more room. It sits
steps out while they are filled, and none of them counts until all are.
"""

import time
from collections.abc import Callable, Generator, Iterator
from collections.abc import Sequence as Items
from concurrent.futures import Future
from functools import partial
from itertools import takewhile
from weakref import WeakSet

from shohin.kernels.kv import PAGE_TOKENS
from shohin.kernels.weights import Bytes
from shohin.runtime.allocator import Block
from shohin.runtime.disk.store import Helper, Store, Value, page_keys, part_name
from shohin.runtime.plan import Fill
from shohin.runtime.roster import Roster
from shohin.runtime.sequence import Sequence

_PATIENCE_SECONDS = 10.0  # for one job, after which prompts are computed until the disk answers
_LONGEST_GAP = 2.0  # between turns that counts towards it, since a process that was stopped has not waited

Turns = Generator[None, None, Value]  # work that yields to wait for the scheduler's next turn


class Restorer:
    """Any number of sequences look for their files, but one reads at a time, which bounds its memory."""

    def __init__(self, roster: Roster, store: Store, reader: Helper) -> None:
        self.restoring: dict[Sequence, Iterator[None]] = {}
        self._roster, self._pool, self._store, self._reader = roster, roster.pool, store, reader
        self._state_parts = range(1, 1 + store.shape.committed_pages)
        self._reading: Sequence | None = None
        self._batch: tuple[Items[Block], Bytes] | None = None  # read, and not yet in a plan
        self._overdue: Future[None] | None = None
        self._spoiled: WeakSet[Sequence] = WeakSet()
        self._prompts_began: float | None = None  # if the step that is out has any
        self._prompts_wait_until = 0.0

    def follow(self, sequence: Sequence) -> None:
        if sequence.table.sealed < sequence.first_drawn // PAGE_TOKENS and sequence not in self._spoiled:
            self.restoring[sequence] = self._restore(sequence)
            self._continue(sequence)

    def leave(self, sequence: Sequence) -> None:
        self.restoring.pop(sequence, None)
        if self._reading is sequence:
            self._reading = self._batch = None

    def advance(self) -> None:
        """No step may be out."""
        if self._prompts_began is not None:
            self._prompts_wait_until, self._prompts_began = 2 * time.monotonic() - self._prompts_began, None
        for sequence in list(self.restoring):
            self._continue(sequence)

    def choose(self, able: list[Sequence]) -> list[Sequence]:
        """Those that the next step may compute. Streams always go on.

        A step of other prompts is long and brings only one batch, so after each, reading gets as much time.
        """
        others = [each for each in able if each not in self.restoring]
        if self._reading and time.monotonic() < self._prompts_wait_until:
            return [each for each in others if each.lag == 1]
        if any(each.lag > 1 for each in others):
            self._prompts_began = time.monotonic()
        return others

    def take_fills(self) -> list[Fill]:
        """The copies that the next step must make. No page may move between this and that step's moves."""
        batch, self._batch = self._batch, None
        return [Fill(tuple(block.reference for block in batch[0]), batch[1])] if batch else []

    def _continue(self, sequence: Sequence) -> None:
        try:
            next(self.restoring[sequence])
        except StopIteration:
            self.leave(sequence)

    def _restore(self, sequence: Sequence) -> Turns[None]:
        table, began = sequence.table, time.perf_counter()
        tokens = sequence.tokens[: sequence.first_drawn]
        found = yield from self._ask(partial(self._find, self._store.root(table.salt), tokens, table.sealed))
        keys, ends = found or ([], [])
        if not ends:
            return
        while self._reading:
            yield
        self._roster.skip_ahead(sequence)  # the one before it may have read the same pages
        if ends[-1] <= (start := table.sealed):
            return
        self._reading = sequence
        names = [part_name(key, 0) for key in keys[start : ends[-1]]]
        filled = start + (yield from self._fill(table.pages[start:], names))
        is_state_torn = False
        for end in (end for end in reversed(ends) if start < end <= filled):
            names = [part_name(keys[end - 1], part) for part in self._state_parts]
            if (count := (yield from self._fill(self._pool.state_of(table), names))) == len(names):
                self._resume(sequence, start, end, time.perf_counter() - began)
                return
            is_state_torn |= count > 0
        if is_state_torn and start:  # at the start of a prompt, a slot may hold anything
            self._spoiled.add(sequence)
            self._roster.preempt(sequence)

    def _resume(self, sequence: Sequence, start: int, end: int, seconds: float) -> None:
        table = sequence.table
        self._pool.resume(table, sequence.tokens, end * PAGE_TOKENS)
        self._roster.skip_to(sequence, end * PAGE_TOKENS)
        for page in table.pages[start:end]:
            page.saved_parts = max(page.saved_parts, 1)
        table.pages[end - 1].saved_parts = self._state_parts.stop
        tokens = (end - start) * PAGE_TOKENS
        sequence.request.log.info("prompt restored from disk", tokens=tokens, seconds=round(seconds, 6))

    def _find(self, root: bytes, tokens: list[int], start: int) -> tuple[list[bytes], list[int]]:
        """On the reader's thread: each page's key, and the counts of pages at which it could resume."""
        keys, has = list(page_keys(root, tokens)), self._store.has
        present = takewhile(lambda index: has(keys[index], range(1)), range(start, len(keys)))
        return keys, [index + 1 for index in present if has(keys[index], self._state_parts)]

    def _fill(self, blocks: Items[Block], names: list[bytes]) -> Turns[int]:
        """Return how many were filled, once they are. Each batch is read during the step of the last."""
        filled = 0
        while batch := names[filled : filled + self._store.batch_pages]:
            rows = yield from self._ask(partial(self._store.read, batch))
            if rows is None or not len(rows):
                break
            self._batch, filled = (blocks[filled : filled + len(rows)], rows), filled + len(rows)
            if len(rows) < len(batch):
                break
        while self._batch:
            yield
        return filled

    def _ask(self, job: Callable[[], Value]) -> Turns[Value | None]:
        """None if the disk hangs."""
        if self._overdue and not self._overdue.done():
            return None
        answer, waited = self._reader(job), 0.0
        while waited < _PATIENCE_SECONDS:
            before = time.monotonic()
            yield
            if answer.done():
                return answer.result()
            waited += min(time.monotonic() - before, _LONGEST_GAP)
        self._overdue = self._reader(lambda: None)
        return None
