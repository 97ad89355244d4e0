"""Deciding what each step computes, and taking in its results.

Call `plan`, run the plan, then call `apply`. While a plan is out, only `add`, `set_paused` and
`set_level` may be called, since they free no page.
"""

import itertools
import time
from bisect import insort
from collections.abc import Iterable
from operator import attrgetter

from shohin.errors import EngineError, ShohinError
from shohin.kernels.batch import NO_TOKEN
from shohin.kernels.kv import PAGE_TOKENS, KvPrecision
from shohin.runtime.admission import Backlog
from shohin.runtime.checkpoints import open_pool
from shohin.runtime.compression import Compressor, Room
from shohin.runtime.constraining import Verdict
from shohin.runtime.kv_policy import KvCacheLevel
from shohin.runtime.plan import Plan, first_drawn_position
from shohin.runtime.results import Delta, TokenLogprob
from shohin.runtime.sequence import Request, Sequence
from shohin.runtime.settings import LONGEST_DRAFT
from shohin.runtime.sizing import Capacity
from shohin.runtime.speculation.draft import Draft
from shohin.runtime.tally import Tally

_RANK = attrgetter("rank")
_NOT_FINITE = "the model's logits are not finite; `shohin validate` may find the damaged tensor"


class Planner:
    """Sequences start in order of arrival and the newest gives way first, so none of them starves."""

    def __init__(self, capacity: Capacity, *, prefix_cache: bool = True) -> None:
        self.pool = open_pool(capacity.kv_bytes, capacity.kv_shape, keep_released=prefix_cache)
        self.running: list[Sequence] = []  # by rank; these hold pages
        self.waiting: list[Sequence] = []  # by rank; these hold none
        self.backlog = Backlog()
        self._capacity = capacity
        self._draft_room = LONGEST_DRAFT if capacity.drafted else 0
        self._tally = Tally()
        self._arrivals = itertools.count()
        self._may_start = False  # whether anything has changed since a start was last refused
        self._short_prompts_first = False

    def add(self, request: Request) -> None:
        request.arrival = next(self._arrivals)
        self.backlog = Backlog(self.backlog.requests + 1, self.backlog.tokens + len(request.prompt))
        self._enqueue(request, [0])
        if len(self.waiting) == 1:  # a request with room to run takes no place in the queue
            self._start(self.waiting[0], None)

    def set_paused(self, request: Request, paused: bool) -> None:
        """A paused request computes nothing, and keeps its place and pages only while nobody needs them."""
        request.paused = paused
        self._may_start = True

    def set_level(self, level: KvCacheLevel) -> None:
        """The lowest precision to which pages may be compressed, and at which cached ones may be reused."""
        self.pool.level = KvPrecision(level.ordinal)

    def pressure(self) -> float:
        """The share of the pool that the present tokens of every sequence would take at F16."""
        return self.pool.pressure(sum(self.pool.pages_needed(len(each.tokens)) for each in self.waiting))

    def remove(self, request: Request) -> None:
        self._leave_queue(request)
        for sequence in request.sequences.copy():
            self._retire(sequence)

    def plan(self) -> Plan | None:
        """A token for every sequence that is decoding, then a share of the prompts. None if idle."""
        compressor = Compressor(self.pool) if self.pool.level else None
        held_back = self._make_room_to_decode(compressor)
        if self._may_start or compressor:  # any step may have filled a page that can now be compressed
            self._start_waiting(compressor)
        plan, prompts = Plan(), []
        for sequence in self.running:
            if sequence.request.paused or sequence in held_back:
                continue
            if sequence.lag == 1:
                plan.add(sequence, 1, self.pool)
            else:
                prompts.append(sequence)
        if prompts:
            self._add_prompts(plan, prompts)
        if not plan.spans:
            return None
        if self.pool.allocator.moves:
            plan.moves = self.pool.take_moves(sequence.table for sequence in self.running)
        return plan

    def apply(self, plan: Plan) -> dict[Request, list[Delta]]:
        """Take in a plan that has been run. A request that has finished or failed has no sequences."""
        output: dict[Request, list[Delta]] = {}
        for index, sequence in enumerate(plan.sequences):
            if not sequence.request.error:
                self._advance(sequence, plan, index, output)
        if plan.drafts:
            self._count_drafts([draft for draft in plan.drafts.values() if draft.tokens])
        for request in output:
            self._time_tokens(request)
        return output

    def take_tally(self) -> Tally:
        tally, self._tally = self._tally, Tally()
        return tally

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
            while table.pages and not sequence.request.paused and not self.pool.grow(table, length):
                room = self._compress_for(sequence, 0, compressor)
                if room is Room.SOON:
                    held_back.append(sequence)
                    break
                if room is Room.NONE:
                    self._preempt(self._newest_paused() or self.running[-1])
        return held_back

    def _compress_for(self, sequence: Sequence, spare: int, compressor: Compressor | None) -> Room:
        if compressor is None:
            return Room.NONE
        tables = [each.table for each in self.running]
        if sequence.table not in tables:
            tables.append(sequence.table)
        return compressor.make_room(self.pool.shortfall(sequence.table, len(sequence.tokens), spare), tables)

    def _start_waiting(self, compressor: Compressor | None) -> None:
        for sequence in self.waiting.copy():
            while not sequence.request.paused and not self._start(sequence, compressor):
                if not (paused := self._newest_paused()):
                    self._may_start = False
                    return  # nothing overtakes it, however small
                self._preempt(paused)
        self._may_start = False

    def _start(self, sequence: Sequence, compressor: Compressor | None) -> bool:
        if len(self.running) == self._capacity.sequences:
            return False
        reused = self.pool.reuse(sequence.table, sequence.tokens, sequence.first_drawn)
        # A page is left for each of the others, or their next tokens would preempt this one again.
        spare = len(self.running)
        while not self.pool.grow(sequence.table, len(sequence.tokens), spare):
            if self._compress_for(sequence, spare, compressor) is not Room.MADE:
                self.pool.release(sequence.table)
                return False
        self._skip_to(sequence, reused)
        self.waiting.remove(sequence)
        insort(self.running, sequence, key=_RANK)
        if (request := sequence.request).queued:
            self._leave_queue(request)
            waited = time.perf_counter() - request.admitted_at
            self._tally.queue_seconds.append(waited)
            self._tally.prompt_tokens += len(request.prompt)
            request.log.debug("prefill started", queue_seconds=round(waited, 6), cached_tokens=reused)
        return True

    def _add_prompts(self, plan: Plan, prompts: list[Sequence]) -> None:
        capacity, plan.has_prompts = self._capacity, True
        budget = capacity.streaming_step_tokens if plan.spans else capacity.step_tokens
        # Short prompts lead every other step: they get past a long one, and cannot starve it.
        if self._short_prompts_first:
            prompts.sort(key=lambda sequence: sequence.lag > capacity.step_tokens)
        self._short_prompts_first = not self._short_prompts_first
        for sequence in prompts:
            # Another sequence may have computed more of the same prefix since this one started.
            self._skip_to(sequence, self.pool.reuse(sequence.table, sequence.tokens, sequence.first_drawn))
            if not self._can_wait_for_checkpoint(sequence, prompts):
                budget -= plan.add(sequence, budget, self.pool)
            if not budget:
                break

    def _can_wait_for_checkpoint(self, sequence: Sequence, prompts: list[Sequence]) -> bool:
        """Whether an older prompt is on its way to one that this can skip to."""
        for other in prompts:
            if other.rank < sequence.rank and other.table.salt == sequence.table.salt:
                end = self.pool.next_checkpoint(other.table)
                if (
                    sequence.computed < end <= sequence.first_drawn
                    and other.tokens[:end] == sequence.tokens[:end]
                ):
                    return True
        return False

    def _skip_to(self, sequence: Sequence, position: int) -> None:
        if (skipped := position - sequence.computed) > 0:
            sequence.computed = position
            if sequence.index == 0 and not sequence.was_preempted:
                sequence.request.cached_tokens += skipped
                self._tally.cached_tokens += skipped

    def _advance(
        self, sequence: Sequence, plan: Plan, index: int, output: dict[Request, list[Delta]]
    ) -> None:
        """A rejected draft needs no undoing: all that it left lies past `computed`, and gets overwritten."""
        request, drawn, logprobs = sequence.request, plan.drawn[index], plan.logprobs.get(index)
        first = first_drawn_position(plan.spans[index])
        if NO_TOKEN in drawn:
            self._fail(request, EngineError(_NOT_FINITE), output)
            return
        if not drawn:
            self._mark_computed(sequence, first - 1)
        for offset, token in enumerate(drawn):
            self._mark_computed(sequence, first + offset)
            logprob = logprobs[offset] if logprobs else None
            if first + offset < len(sequence.tokens):
                request.prompt_logprobs += [logprob] if logprob else []
                continue
            deltas = output.setdefault(request, [])
            verdict = plan.verdicts.get(index) if offset == len(drawn) - 1 else None
            if isinstance(verdict, ShohinError):
                self._fail(request, verdict, output)
            elif not self._extend(sequence, token, logprob, verdict, deltas):
                break

    def _fail(self, request: Request, error: ShohinError, output: dict[Request, list[Delta]]) -> None:
        request.error = error
        output.setdefault(request, [])
        self.remove(request)

    def _mark_computed(self, sequence: Sequence, count: int) -> None:
        sequence.computed = count
        self.pool.seal(sequence.table, sequence.tokens, count)

    def _extend(
        self,
        sequence: Sequence,
        token: int,
        logprob: TokenLogprob | None,
        verdict: Verdict | None,
        deltas: list[Delta],
    ) -> bool:
        """Return whether the sequence goes on."""
        request = sequence.request
        if not sequence.generated:
            if sequence.index == 0:  # the other choices begin now, when the prompt's pages can be shared
                self._enqueue(request, range(1, request.options.n))
            if request.options.echo:
                deltas.append(sequence.echo())
        deltas.append(delta := sequence.append(token, logprob, verdict))
        if delta.finish_reason:
            self._retire(sequence)
        return not delta.finish_reason

    def _count_drafts(self, drafts: list[Draft]) -> None:
        for draft in drafts:
            request = draft.sequence.request
            request.drafts += 1
            request.drafted_tokens += len(draft.tokens)
            request.accepted_tokens += draft.accepted
            self._tally.drafted += draft.sources
            self._tally.accepted += draft.sources[: draft.accepted]
        if drafts:
            self._tally.lookahead = sum(draft.history.lookahead.k for draft in drafts) / len(drafts)

    def _time_tokens(self, request: Request) -> None:
        timed = request.rates.tokens_emitted
        if count := request.completion_tokens - timed:
            self._tally.generated_tokens += count
            seconds = request.rates.record_tokens(count)
            if timed:
                self._tally.token_gap_seconds.append(seconds)
            else:
                self._tally.first_token_seconds.append(seconds)
                request.log.debug("first token", first_token_seconds=round(seconds, 6))

    def _enqueue(self, request: Request, choices: Iterable[int]) -> None:
        for index in choices:
            request.sequences.append(Sequence(request, index))
            insort(self.waiting, request.sequences[-1], key=_RANK)
            self._may_start = True

    def _leave_queue(self, request: Request) -> None:
        if request.queued:
            request.queued = False
            self.backlog = Backlog(self.backlog.requests - 1, self.backlog.tokens - len(request.prompt))

    def _newest_paused(self) -> Sequence | None:
        return next((sequence for sequence in reversed(self.running) if sequence.request.paused), None)

    def _preempt(self, sequence: Sequence) -> None:
        """Give up its pages. On its next turn it computes again whatever the cache has not kept."""
        self._withdraw(sequence)
        sequence.computed, sequence.was_preempted = 0, True
        insort(self.waiting, sequence, key=_RANK)
        self._tally.preemptions += 1
        sequence.request.log.debug("preempted", choice=sequence.index, tokens=len(sequence.tokens))

    def _retire(self, sequence: Sequence) -> None:
        self._withdraw(sequence)
        sequence.request.sequences.remove(sequence)

    def _withdraw(self, sequence: Sequence) -> None:
        (self.running if sequence.table.pages else self.waiting).remove(sequence)
        sequence.request.kv_loss = max(sequence.request.kv_loss, sequence.table.loss)
        self.pool.release(sequence.table)
        self._may_start = True
