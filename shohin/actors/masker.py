"""The actor that owns each constrained sequence's matcher.

A mask that is known to be cheap is made in line, on the device thread, where a crossing would cost more.
Only such a matcher is lent to the drafter. Any other is made on a thread of its request's own, while the
next forward pass runs. If that would take longer than the pass, the sequence sits steps out until it is done.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Sequence
from concurrent.futures import Future

from shohin.actors.messages import Drawn, Masked, Masks, Planned, Send, Stepped
from shohin.actors.worker import Worker
from shohin.runtime.guide import Guide
from shohin.runtime.plan import Clock, Deferred, Plan, Ruling, Terms

_IN_LINE_SHARE = 0.5  # of a step's time
_CROSSING_SECONDS = 0.00025  # a mask that takes less is always made in line
_LEAST_PATIENCE = 0.002
_CLOSING_SECONDS = 1.0  # a caller's constraint may never return


class Masker:
    def __init__(self, send: Send, token_bytes: Sequence[bytes], clock: Clock) -> None:
        self._send, self._token_bytes, self._clock = send, token_bytes, clock
        self._guides: dict[int, Guide] = {}
        self._deferred: dict[int, Future[Ruling]] = {}
        self._in_line: dict[int, Guide | None] = {}  # for each one in the step that is out
        self._choices: Counter[Terms] = Counter()
        self._helpers: dict[Terms, Worker] = {}
        self._dismissed: list[Worker] = []
        self._began = 0.0
        self._pace = math.inf  # the seconds that a step of decoding takes

    def receive(self, message: Planned | Drawn) -> None:
        if isinstance(message, Planned):
            self._began = self._clock()
            self._follow(message.plan)
            self._send(self._mask(message.plan))
        else:
            self._send(self._rule(message))

    def close(self) -> None:
        for sequence in list(self._guides):
            self._forget(sequence)
        for helper in self._dismissed:
            helper.join(_CLOSING_SECONDS)

    def _follow(self, plan: Plan) -> None:
        for sequence in plan.leavers:
            if sequence in self._guides:
                self._forget(sequence)
        for each in plan.newcomers:
            if each.matcher:
                self._guides[each.sequence] = Guide(each.matcher, each.terms, self._token_bytes, self._clock)
                self._choices[each.terms] += 1

    def _forget(self, sequence: int) -> None:
        terms = self._guides.pop(sequence).terms
        if ruling := self._deferred.pop(sequence, None):
            ruling.cancel()
        self._choices -= Counter([terms])
        if terms not in self._choices and (helper := self._helpers.pop(terms, None)) is not None:
            helper.stop()
            self._dismissed = [each for each in self._dismissed if each.is_alive] + [helper]

    def _mask(self, plan: Plan) -> Masked:
        ready, awaited, allowance = {}, {}, _IN_LINE_SHARE * self._pace
        self._in_line = {}
        # A request's choices share a lexer, whose lock a busy helper holds.
        busy = {self._guides[each].terms for each, ruling in self._deferred.items() if not ruling.done()}
        for share in plan.shares if self._guides else ():
            if not share.draws or (guide := self._guides.get(sequence := share.sequence)) is None:
                continue
            self._in_line[sequence] = None
            if (ruling := self._deferred.get(sequence)) and not (ruling.done() and ruling.result().goes_on):
                awaited[sequence] = ruling
                continue
            ready[sequence] = guide.mask
            is_cheap = guide.terms not in busy and guide.seconds <= max(allowance, _CROSSING_SECONDS)
            if is_cheap and not guide.may_be_slow:
                self._in_line[sequence] = guide
                allowance -= guide.seconds
        patience = max(_IN_LINE_SHARE * self._pace, _LEAST_PATIENCE)
        return Masked(plan, Masks(ready, awaited, patience), self._in_line)

    def _rule(self, drawn: Drawn) -> Stepped:
        plan, seconds = drawn.plan, self._clock() - self._began
        if plan.shares:
            self._pace = min(self._pace, seconds) if plan.has_prompts else seconds
        rulings: dict[int, Ruling | Deferred] = {}
        others: list[tuple[int, Sequence[int]]] = []
        spent: defaultdict[Terms, float] = defaultdict(float)  # a request's choices may all turn slow at once
        for share, gain in zip(plan.shares, drawn.gains, strict=True) if self._in_line else ():
            if gain.tokens and (sequence := share.sequence) in self._in_line:
                self._deferred.pop(sequence, None)
                guide, is_drafted = self._in_line[sequence], len(gain.tokens) > 1
                if guide and (is_drafted or spent[guide.terms] <= _IN_LINE_SHARE * self._pace):
                    rulings[sequence] = guide.rule(gain.tokens)
                    if guide.seconds > _CROSSING_SECONDS:
                        spent[guide.terms] += guide.seconds
                else:
                    others.append((sequence, gain.tokens))
        queued: defaultdict[Terms, float] = defaultdict(float)  # seconds of work for each helper
        for sequence, tokens in others:
            guide = self._guides[sequence]
            queued[guide.terms] += guide.seconds
            rulings[sequence] = Deferred(
                self._defer(sequence, guide, tokens), queued[guide.terms] > self._pace
            )
        return Stepped(plan, drawn.proposals, drawn.gains, rulings, self._clock() - self._began)

    def _defer(self, sequence: int, guide: Guide, tokens: Sequence[int]) -> Future[Ruling]:
        """A request's choices share one helper, or their threads would crowd everyone out of the GIL."""
        ruling = self._deferred[sequence] = Future()

        def rule() -> None:
            if ruling.set_running_or_notify_cancel():
                ruling.set_result(guide.rule(tokens))

        if guide.terms not in self._helpers:
            self._helpers[guide.terms] = Worker("shohin-masker")
        self._helpers[guide.terms].submit(rule)
        return ruling
