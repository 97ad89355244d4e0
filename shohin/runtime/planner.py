"""Deciding what each step computes."""

import msgspec

from shohin.runtime.budget import Budget
from shohin.runtime.disk.cache import DiskCache
from shohin.runtime.gallery import unstamped
from shohin.runtime.plan import Plan, Share
from shohin.runtime.roster import Roster
from shohin.runtime.sequence import Sequence
from shohin.runtime.sizing import Capacity
from shohin.runtime.viewer import Viewer


class Planner:
    """A token for every sequence that is decoding, and then a share of the prompts."""

    def __init__(
        self, roster: Roster, capacity: Capacity, disk: DiskCache | None = None, viewer: Viewer | None = None
    ) -> None:
        self._roster, self._pool, self._capacity, self._disk = roster, roster.pool, capacity, disk
        self._viewer = viewer
        self._steps = 0
        self._short_prompts_first = False

    def plan(self) -> tuple[Plan, list[Sequence]] | None:
        """With it comes the sequence of each share. None if there is nothing to do or to tell."""
        running, disk = self._roster.running, self._disk
        if disk:
            disk.restorer.advance()
        is_contested = bool(running) and running[0].request is not running[-1].request
        budget = Budget(self._capacity, is_contested=is_contested)
        able = self._roster.make_room(budget)
        if disk:
            able = disk.restorer.choose(able)
        prompts = [sequence for sequence in able if sequence.lag > 1]
        decoding = [sequence for sequence in able if sequence.lag == 1] if prompts else able
        ends = {sequence: len(sequence.tokens) for sequence in _affordable(decoding, budget)}
        if prompts:
            ends |= self._share_out(prompts, budget, is_streaming=bool(ends))
        leavers, copies = self._roster.take_leavers(), disk.take_copies() if disk else ()
        if not (ends or leavers or copies or self._pool.allocator.moves):  # compressing takes several steps
            return None
        moves = self._pool.take_moves(each.table for each in running) if self._pool.allocator.moves else []
        newcomers = tuple(sequence.introduce() for sequence in ends if sequence.last_step is None)
        self._steps += 1
        shares = tuple([self._share(sequence, end) for sequence, end in ends.items()])
        return Plan(shares, tuple(moves), newcomers, leavers, bool(prompts), copies), list(ends)

    def _share(self, sequence: Sequence, end: int) -> Share:
        tokens, start, table = sequence.tokens, sequence.computed, sequence.table
        sequence.last_step = self._steps
        # Should its mask prove late, the last token is computed again, so that one is not committed.
        slot = self._pool.commit(table, end - (sequence.held is not None))
        scored = tokens[sequence.first_drawn + 1 : end + 1]
        share = Share(
            sequence.number, tokens[start:end], start, table.references, slot, scored, end == len(tokens)
        )
        if sequence.request.gallery and self._viewer and sequence.lag > 1:
            rows = self._viewer.take_rows(sequence, end)
            return msgspec.structs.replace(
                share, tokens=unstamped(share.tokens), scored=unstamped(scored), rows=rows
            )
        return share

    def _share_out(
        self, prompts: list[Sequence], budget: Budget, *, is_streaming: bool
    ) -> dict[Sequence, int]:
        """The position that each prompt reaches in this step, if it has a share."""
        ends, tokens = {}, budget.prompt_tokens(is_streaming=is_streaming)
        # Short prompts lead every other step: they get past a long one, and cannot starve it.
        if self._short_prompts_first:
            prompts.sort(key=lambda sequence: sequence.lag > self._capacity.step_tokens)
        self._short_prompts_first = not self._short_prompts_first
        for sequence in prompts:
            self._roster.skip_ahead(sequence)
            if self._can_wait_for_checkpoint(sequence, prompts):
                continue
            start, first = sequence.computed, sequence.first_drawn
            end = min(start + tokens, len(sequence.tokens), first + 1 + budget.scoring_draws)
            end = self._pool.reach(sequence.table, end)
            if self._viewer and not self._viewer.has_rows(sequence, end):
                continue
            ends[sequence] = end
            budget.scoring_draws -= max(0, end - first - 1)
            if not (tokens := tokens - (end - start)):
                break
        return ends

    def _can_wait_for_checkpoint(self, sequence: Sequence, prompts: list[Sequence]) -> bool:
        """Whether an older prompt is on its way to one that this can skip to."""
        for other in prompts:
            if other.rank < sequence.rank and other.table.salt == sequence.table.salt:
                end = self._pool.next_checkpoint(other.table)
                if (
                    sequence.computed < end <= sequence.first_drawn
                    and other.tokens[:end] == sequence.tokens[:end]
                ):
                    return True
        return False


def _affordable(decoding: list[Sequence], budget: Budget) -> list[Sequence]:
    """If the costly draws do not all fit, they take turns."""
    if not (costly := [sequence for sequence in decoding if sequence.request.has_costly_draws]):
        return decoding
    costly.sort(key=lambda sequence: sequence.last_step or 0)
    passed_over = {sequence for sequence in costly if not budget.afford_draw(sequence)}
    return [sequence for sequence in decoding if sequence not in passed_over]
