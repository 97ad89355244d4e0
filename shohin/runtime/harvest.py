"""Taking in what a step has brought: tokens join their sequences, and become deltas."""

from collections.abc import Iterable, Mapping
from concurrent.futures import Future
from time import monotonic

from shohin.errors import EngineError, ShohinError
from shohin.runtime.plan import Deferred, Gain, Proposal, Ruling, Share
from shohin.runtime.results import Delta, TokenLogprob
from shohin.runtime.roster import Roster
from shohin.runtime.sequence import Held, Request, Sequence

_NOT_FINITE = "the model's logits are not finite; `shohin validate` may find the damaged tensor"
_UNCONSTRAINED = Ruling()
_STUCK_SECONDS = 0.5


class Harvest:
    """None of it may be called while a step is out, since it ends sequences and frees their pages."""

    def __init__(self, roster: Roster) -> None:
        self._roster = roster
        self._holding: list[Sequence] = []
        self._output: dict[Request, list[Delta]] = {}

    @property
    def awaited(self) -> list[Future[Ruling]]:
        return [sequence.held.ruling for sequence in self._holding if sequence.held]

    def take_step(
        self,
        parts: Iterable[tuple[Sequence, Share, Gain]],
        proposals: Mapping[int, Proposal],
        rulings: Mapping[int, Ruling | Deferred],
    ) -> None:
        self.take_rulings()  # they are on the tokens before this step's
        for sequence, share, gain in parts:
            if proposals and (proposal := proposals.get(sequence.number)):
                self._count_draft(sequence.request, proposal, len(gain.tokens[1:]))
            if not sequence.is_over:
                self._advance(sequence, share, gain, rulings.get(sequence.number, _UNCONSTRAINED))
        if proposals:
            self._roster.tally.lookahead = sum(each.lookahead for each in proposals.values()) / len(proposals)

    def take_rulings(self) -> None:
        """Let go of each held token whose ruling has come."""
        holding, self._holding = self._holding, []
        for sequence in holding:
            if sequence.is_over or not (held := sequence.held):
                continue
            if not held.ruling.done():
                self._holding.append(sequence)
                if not sequence.is_stuck and monotonic() > held.since + _STUCK_SECONDS:
                    sequence.is_stuck = sequence.sits_out = True
                    self._roster.wake()
                continue
            sequence.held, sequence.sits_out, sequence.is_stuck = None, False, False
            self._roster.wake()
            self._extend(sequence, sequence.tokens.pop(), held.logprob, held.ruling.result())

    def take_output(self) -> dict[Request, list[Delta]]:
        """The deltas since the last call. A request that has finished or failed has no sequences."""
        output, self._output = self._output, {}
        for request in output:
            self._time_tokens(request)
        return output

    def fail(self, request: Request, error: ShohinError) -> None:
        request.error = error
        self._output.setdefault(request, [])
        self._roster.remove(request)

    def _advance(self, sequence: Sequence, share: Share, gain: Gain, ruling: Ruling | Deferred) -> None:
        """A rejected draft needs no undoing: all that it left lies past `computed`, and gets overwritten."""
        if gain.is_damaged:
            self.fail(sequence.request, EngineError(_NOT_FINITE))
            return
        end, scored = share.start + len(share.tokens), len(share.scored)
        if scored:
            sequence.request.prompt_logprobs += gain.logprobs[:scored]
        if not share.draws:
            self._mark_computed(sequence, end)
        elif not gain.tokens:  # its mask was late
            sequence.sits_out = sequence.held is not None
        for offset, token in enumerate(gain.tokens):
            self._mark_computed(sequence, end + offset)
            logprob = gain.logprobs[scored + offset] if gain.logprobs else None
            if isinstance(ruling, Deferred):
                self._hold(sequence, token, Held(logprob, ruling.ruling, monotonic()), is_late=ruling.is_late)
            elif offset < len(gain.tokens) - 1:
                self._extend(sequence, token, logprob, Ruling(whole_before=ruling.whole_before))
            else:
                self._extend(sequence, token, logprob, ruling)
            if sequence.is_over:
                break

    def _mark_computed(self, sequence: Sequence, count: int) -> None:
        sequence.computed = count
        self._roster.pool.seal(sequence.table, sequence.tokens, count)

    def _hold(self, sequence: Sequence, token: int, held: Held, *, is_late: bool) -> None:
        """The next step may go on from the token, but its delta waits to know if the answer ends there."""
        sequence.tokens.append(token)
        sequence.held = held
        sequence.sits_out = is_late or sequence.tokens_left <= 0 or token in sequence.request.stop_tokens
        self._holding.append(sequence)

    def _extend(self, sequence: Sequence, token: int, logprob: TokenLogprob | None, ruling: Ruling) -> None:
        request = sequence.request
        if ruling.error:
            self.fail(request, ruling.error)
            return
        deltas = self._output.setdefault(request, [])
        if not sequence.generated:
            if sequence.index == 0:  # the other choices begin now, when the prompt's pages can be shared
                self._roster.add_choice(request)
            if request.options.echo:
                deltas.append(sequence.echo())
        deltas.append(delta := sequence.append(token, logprob, ruling))
        if delta.finish_reason:
            self._roster.retire(sequence)

    def _count_draft(self, request: Request, proposal: Proposal, accepted: int) -> None:
        request.drafts += 1
        request.drafted_tokens += len(proposal.tokens)
        request.accepted_tokens += accepted
        self._roster.tally.drafted += proposal.sources
        self._roster.tally.accepted += proposal.sources[:accepted]

    def _time_tokens(self, request: Request) -> None:
        timed, tally = request.rates.tokens_emitted, self._roster.tally
        if count := request.completion_tokens - timed:
            tally.generated_tokens += count
            seconds = request.rates.record_tokens(count)
            if timed:
                tally.token_gap_seconds.append(seconds)
            else:
                tally.first_token_seconds.append(seconds)
                request.log.debug("first token", first_token_seconds=round(seconds, 6))
