"""Who runs and who waits: starting, pausing and preempting sequences, and finding pages for them.

While a step is out, only `add`, `set_paused` and `set_level` may be called, since they free no page.
"""

import itertools
import time
from bisect import insort
from operator import attrgetter
from typing import Protocol

from shohin.kernels.kv import PAGE_TOKENS, KvPrecision
from shohin.runtime.budget import Budget
from shohin.runtime.checkpoints import open_pool
from shohin.runtime.compression import Compressor, Room
from shohin.runtime.kv_policy import KvCacheLevel
from shohin.runtime.sequence import Request, Sequence
from shohin.runtime.settings import LONGEST_DRAFT
from shohin.runtime.sizing import Capacity
from shohin.runtime.tally import Backlog, Load, Tally

_RANK = attrgetter("rank")


class Follower(Protocol):
    def follow(self, sequence: Sequence) -> None:
        """It has started, or resumed. A step may be out."""

    def leave(self, sequence: Sequence) -> None:
        """It is about to give up any pages that it has."""


class Roster:
    """Sequences start in order of arrival and the newest gives way first, so none of them starves."""

    def __init__(self, capacity: Capacity, *, prefix_cache: bool) -> None:
        self.pool = open_pool(capacity.kv_bytes, capacity.kv_shape, keep_released=prefix_cache)
        self.running: list[Sequence] = []  # by rank; these hold pages
        self.waiting: list[Sequence] = []  # by rank; these hold none
        self.tally = Tally()
        self.followers: list[Follower] = []
        self._backlog = Backlog()
        self._paused: set[Request] = set()
        self._most_running = capacity.sequences
        self._draft_room = LONGEST_DRAFT if capacity.drafted else 0
        self._numbers = itertools.count()
        self._leavers: list[int] = []
        self._may_start = False  # whether anything has changed since a start was last refused

    def add(self, request: Request) -> None:
        request.arrival = next(self._numbers)
        self._count_in_queue(request, 1)
        self.add_choice(request)
        if len(self.waiting) == 1:  # a request with room to run takes no place in the queue
            self._start(self.waiting[0], None)

    def add_choice(self, request: Request) -> None:
        """The next, if there is one. Each from the second on brings in another as it starts."""
        if request.begun_choices < request.options.n:
            request.sequences.append(Sequence(request, request.begun_choices, next(self._numbers)))
            request.begun_choices += 1
            insort(self.waiting, request.sequences[-1], key=_RANK)
            self._may_start = True

    def set_paused(self, request: Request, paused: bool) -> None:
        """A paused request computes nothing, and keeps its place and pages only while nobody needs them."""
        request.paused, self._may_start = paused, True
        (self._paused.add if paused else self._paused.discard)(request)

    def set_level(self, level: KvCacheLevel) -> bool:
        """The lowest precision to which pages may be compressed, and at which cached ones may be reused.

        Return whether it allows more than before.
        """
        before, self.pool.level = self.pool.level, KvPrecision(level.ordinal)
        return self.pool.level > before

    def remove(self, request: Request) -> None:
        self._leave_queue(request)
        self._paused.discard(request)
        for sequence in request.sequences.copy():
            self.retire(sequence)

    def retire(self, sequence: Sequence) -> None:
        self._withdraw(sequence)
        sequence.request.sequences.remove(sequence)
        sequence.is_over = True
        if sequence.last_step is not None:
            self._leavers.append(sequence.number)

    def take_leavers(self) -> tuple[int, ...]:
        """Those that had been in a step, and have retired since the last call."""
        leavers, self._leavers = self._leavers, []
        return tuple(leavers)

    def make_room(self, budget: Budget) -> list[Sequence]:
        """Find pages for the next tokens and start those that can. Return all that could be in a step."""
        compressor = Compressor(self.pool) if self.pool.level else None
        held_back = self._make_room_to_decode(compressor)
        if self._may_start or compressor:  # any step may have filled a page that can now be compressed
            self._start_waiting(compressor, budget)
        return [each for each in self.running if not (each.is_idle or each in held_back)]

    def skip_ahead(self, sequence: Sequence) -> None:
        """Another sequence may have computed more of the same prefix since this one started."""
        self.skip_to(sequence, self.pool.reuse(sequence.table, sequence.tokens, sequence.first_drawn))

    def skip_to(self, sequence: Sequence, position: int) -> None:
        if (skipped := position - sequence.computed) > 0:
            sequence.computed = position
            if sequence.index == 0 and not sequence.was_preempted:
                sequence.request.cached_tokens += skipped
                self.tally.cached_tokens += skipped

    def preempt(self, sequence: Sequence) -> None:
        """Give up its pages. On its next turn it computes again whatever the cache has not kept."""
        self._withdraw(sequence)
        sequence.computed, sequence.was_preempted = 0, True
        sequence.sits_out = sequence.held is not None
        insort(self.waiting, sequence, key=_RANK)
        self.tally.preemptions += 1
        sequence.request.log.debug("preempted", choice=sequence.index, tokens=len(sequence.tokens))

    def wake(self) -> None:
        """A sequence that sat out can go on."""
        self._may_start = True

    def load(self) -> Load:
        """Its pressure leaves out paused requests, whose pages are taken before any is compressed."""
        pool = self.pool
        further = sum(pool.pages_needed(len(each.tokens)) for each in self.waiting if not each.request.paused)
        if self._paused:
            further -= pool.pages_held_only_by([each.table for each in self.running if each.request.paused])
        pages = tuple(map(pool.allocator.count, KvPrecision))
        return Load(
            len(self.running),
            self._backlog,
            pool.used_bytes,
            pool.cached_bytes,
            pages,
            pool.pressure(further),
        )

    def audit(self) -> None:
        """Assert that the pool's accounts agree with the sequences."""
        assert not any(sequence.table.pages for sequence in self.waiting), "a waiting sequence holds pages"
        self.pool.audit(sequence.table for sequence in self.running)

    def _make_room_to_decode(self, compressor: Compressor | None) -> list[Sequence]:
        """Return the sequences that sit this step out, since the next one's compressing will make room."""
        held_back = []
        for sequence in self.running.copy():
            table, length = sequence.table, len(sequence.tokens)
            if length + self._draft_room <= len(table.pages) * PAGE_TOKENS:
                continue
            if table.pages and not self.waiting:  # a draft gets only a page that nobody else needs
                ahead = min(self._draft_room, sequence.tokens_left - 1)
                self.pool.grow(table, length + ahead, spare=len(self.running))
            while table.pages and not sequence.is_idle and not self.pool.grow(table, length):
                room = self._compress_for(sequence, 0, compressor)
                if room is Room.SOON:
                    held_back.append(sequence)
                    break
                if room is Room.NONE:
                    self.preempt(self._newest_stalled() or self.running[-1])
        return held_back

    def _compress_for(self, sequence: Sequence, spare: int, compressor: Compressor | None) -> Room:
        if compressor is None or self._newest_stalled():
            return Room.NONE
        tables = [each.table for each in self.running]
        if sequence.table not in tables:
            tables.append(sequence.table)
        return compressor.make_room(self.pool.shortfall(sequence.table, len(sequence.tokens), spare), tables)

    def _start_waiting(self, compressor: Compressor | None, budget: Budget) -> None:
        while sequence := next((each for each in self.waiting if not each.is_idle), None):
            if not budget.afford_start(sequence):
                return
            while not self._start(sequence, compressor):
                if not (stalled := self._newest_stalled()):
                    self._may_start = False
                    return  # nothing overtakes it, however small
                self.preempt(stalled)
        self._may_start = False

    def _start(self, sequence: Sequence, compressor: Compressor | None) -> bool:
        if len(self.running) == self._most_running:
            return False
        reused = self.pool.reuse(sequence.table, sequence.tokens, sequence.first_drawn)
        # A page is left for each of the others, or their next tokens would preempt this one again.
        spare = len(self.running)
        while not self.pool.grow(sequence.table, len(sequence.tokens), spare):
            if self._compress_for(sequence, spare, compressor) is not Room.MADE:
                self.pool.release(sequence.table)
                return False
        self.skip_to(sequence, reused)
        self.waiting.remove(sequence)
        insort(self.running, sequence, key=_RANK)
        request = sequence.request
        if sequence.index and not sequence.was_preempted:
            self.add_choice(request)
        if request.queued:
            self._leave_queue(request)
            waited = time.perf_counter() - request.admitted_at
            self.tally.queue_seconds.append(waited)
            self.tally.prompt_tokens += len(request.prompt)
            request.log.debug("prefill started", queue_seconds=round(waited, 6), cached_tokens=reused)
        for follower in self.followers:
            follower.follow(sequence)
        return True

    def _leave_queue(self, request: Request) -> None:
        if request.queued:
            request.queued = False
            self._count_in_queue(request, -1)

    def _count_in_queue(self, request: Request, sign: int) -> None:
        before, pixels = self._backlog, request.gallery.pixels if request.gallery else 0
        self._backlog = Backlog(
            before.requests + sign, before.tokens + sign * len(request.prompt), before.pixels + sign * pixels
        )

    def _newest_stalled(self) -> Sequence | None:
        return next((each for each in reversed(self.running) if each.request.paused or each.is_stuck), None)

    def _withdraw(self, sequence: Sequence) -> None:
        (self.running if sequence.table.pages else self.waiting).remove(sequence)
        sequence.request.kv_loss = max(sequence.request.kv_loss, sequence.table.loss)
        for follower in self.followers:
            follower.leave(sequence)
        self.pool.release(sequence.table)
        self._may_start = True
