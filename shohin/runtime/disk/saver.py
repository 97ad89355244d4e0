"""Writing the exact pages of sequences, and their checkpoints, soon after they are sealed.

It holds no page, so it takes no room from any request. What is evicted or compressed before its turn is lost.
"""

import time
from collections import deque
from collections.abc import Iterator
from concurrent.futures import CancelledError, Future
from functools import partial
from itertools import takewhile
from typing import NamedTuple

from shohin.kernels.kv import PAGE_TOKENS, KvPrecision
from shohin.kernels.weights import Bytes
from shohin.runtime.allocator import Block
from shohin.runtime.disk.folder import Folder
from shohin.runtime.disk.store import Helper, Store, page_key, part_name
from shohin.runtime.pages import Page, PagePool, PageTable
from shohin.runtime.plan import Save
from shohin.runtime.sequence import Sequence

_BATCH_FILES = 1024  # of which most may be there already, and only get a new date
_MOST_ENDED = 256  # chains that wait for a slow disk
_NS_A_PAGE = 1000  # by which each file is older than the page before it, so a chain is evicted from its end


class _Place(NamedTuple):
    page: int  # its index in the chain
    part: int


class _File(NamedTuple):
    place: _Place
    key: bytes
    used: int
    is_new: bool


class _Chain:
    """One run of a sequence, and how far the disk has followed it."""

    def __init__(self, sequence: Sequence, root: bytes) -> None:
        self.next = _Place(0, 0)
        self.is_abandoned = False
        self._table: PageTable | None = sequence.table
        self._tokens, self._prompt_pages = sequence.tokens, len(sequence.request.prompt) // PAGE_TOKENS
        self._pages: list[Page] = []
        self._keys, self._began = [root], time.time_ns()

    @property
    def is_behind(self) -> bool:
        return not self.is_abandoned and self.next.page < (
            self._table.sealed if self._table else len(self._pages)
        )

    def end(self) -> None:
        """A reply's checkpoint moves with each page, so only now is it worth writing."""
        assert self._table
        self._pages, self._table = self._table.pages[: self._table.sealed], None
        self.next = min(self.next, _Place(max(0, len(self._pages) - 2), 1))

    def parts(self, pool: PagePool) -> Iterator[tuple[_File, Block]]:
        """Each counts as saved once it has been given."""
        if self._table:
            self._pages = self._table.pages[: self._table.sealed]
        exact = sum(1 for _ in takewhile(lambda page: page.precision is KvPrecision.F16, self._pages))
        for index in range(self.next.page, len(self._pages)):
            if index >= exact or not pool.is_filed(page := self._pages[index]):
                self.is_abandoned = True
                return
            if len(self._keys) == index + 1:
                self._keys.append(page_key(self._keys[-1], self._tokens, index))
            is_passing = self._table and index >= self._prompt_pages
            blocks = [page, *([] if is_passing else pool.checkpoint_at(page))]
            for part in range(self.next.part, len(blocks)):
                is_new, page.saved_parts = part >= page.saved_parts, max(page.saved_parts, part + 1)
                used, self.next = self._began - (index + bool(part)) * _NS_A_PAGE, _Place(index, part + 1)
                yield _File(_Place(index, part), self._keys[index + 1], used, is_new), blocks[part]
            self.next = _Place(index + 1, 0)

    def go_back(self, missing: list[_Place]) -> None:
        """They were thought to be on the disk."""
        for index, part in missing:
            self._pages[index].saved_parts = min(self._pages[index].saved_parts, part)
        self.next = min([self.next, *missing])


class Saver:
    """One batch is out at a time, which bounds its memory."""

    def __init__(self, pool: PagePool, store: Store, writer: Helper) -> None:
        self._pool, self._store, self._writer = pool, store, writer
        self._running: dict[Sequence, _Chain] = {}
        self._ended: deque[_Chain] = deque(maxlen=_MOST_ENDED)
        self._jobs: dict[_Chain, Future[list[_Place] | None]] = {}
        self._saves: list[Save] = []

    @property
    def is_busy(self) -> bool:
        return bool(self._jobs or self._ended)

    def follow(self, sequence: Sequence) -> None:
        self._running[sequence] = _Chain(sequence, self._store.root(sequence.table.salt))

    def leave(self, sequence: Sequence) -> None:
        if chain := self._running.pop(sequence, None):
            chain.end()
            self._ended.append(chain)

    def take_saves(self) -> list[Save]:
        """The copies that the next step must make. No page may move between this and that step's moves."""
        if not all(job.done() for job in self._jobs.values()):
            return []
        for chain, job in self._jobs.items():
            if (missing := job.result()) is None:
                chain.is_abandoned = True
            else:
                chain.go_back(missing)
        self._jobs, self._saves = {}, []
        while self._ended and not self._ended[0].is_behind:
            self._ended.popleft()
        self._begin_batch()
        if not self._jobs:
            self._ended.clear()
        return self._saves

    def close(self) -> None:
        """The writer must not wait for a step that will never be made."""
        for save in self._saves:
            save.rows.cancel()

    def _begin_batch(self) -> None:
        """Ended chains go first, since their pages may be evicted."""
        pages_left, files_left = self._store.batch_pages, _BATCH_FILES
        for chain in [each for each in (*self._ended, *self._running.values()) if each.is_behind]:
            files, pages = [], []
            for file, block in chain.parts(self._pool):
                files.append(file)
                pages += [block.reference] * file.is_new
                if len(pages) == pages_left or len(files) == files_left:
                    break
            rows: Future[Bytes] = Future()
            if pages:
                self._saves.append(Save(tuple(pages), self._store.arithmetic, rows))
            if files:
                self._jobs[chain] = self._writer(partial(_write, self._store.folder, files, rows))
            pages_left, files_left = pages_left - len(pages), files_left - len(files)
            if not (pages_left and files_left):
                return


def _write(folder: Folder, files: list[_File], rows: Future[Bytes]) -> list[_Place] | None:
    """On the writer's thread. Return the old files that are missing, or None if a new one was not written."""
    missing, row = [], 0
    for place, key, used, is_new in files:
        name = part_name(key, place.part)
        if is_new:
            try:
                if not folder.write(name, rows.result()[row].data, used):
                    return None
            except CancelledError:
                return None
            row += 1
        elif not folder.touch(name, used):
            missing.append(place)
    return missing
