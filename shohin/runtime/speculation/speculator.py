"""Choosing each step's drafts, from the grammar, from lookup and from a draft model or head."""

from collections import Counter
from collections.abc import Mapping, Sequence

from shohin.runtime.guide import Guide
from shohin.runtime.plan import Clock, Gain, Newcomer, Plan, Proposal
from shohin.runtime.settings import LONGEST_DRAFT
from shohin.runtime.sizing import DRAFT_TOKENS
from shohin.runtime.speculation.draft import SURE, Draft
from shohin.runtime.speculation.gate import Gate
from shohin.runtime.speculation.guesser import Answer, Guesser
from shohin.runtime.speculation.history import History
from shohin.runtime.speculation.lookahead import AdaptiveLookahead, AdaptiveLookaheadConfig
from shohin.runtime.speculation.odds import Odds

_LOOKAHEAD = AdaptiveLookaheadConfig(min=3)  # three drafted tokens fill the smallest full tile
_CONFIDENCE_BANDS = 8
_HOPED_FOR_TOKENS = 64  # an answer is expected to go on for this long, or for as long again as it has
_TOKENS_A_STEP = 2


class Speculator:
    """Call `draft`, run the plan, then call `learn`. With `fixed`, drafts have that length, paying or not."""

    def __init__(self, guesser: Guesser | None, fixed: int | None, clock: Clock) -> None:
        self._guesser = guesser
        self._clock = clock
        self._fixed = fixed
        self._gate = Gate()
        self._guesser_odds = Odds(0.65)
        self._odds_by_kind: dict[tuple[bool, bool, int], Odds] = {}
        self._histories: dict[int, History] = {}
        self._drafts: dict[int, Draft] = {}  # of the step that is out
        self._guessing_seconds = 0.0

    def draft(self, plan: Plan, guides: Mapping[int, Guide | None]) -> dict[int, Proposal]:
        """`guides` has each constrained sequence. One whose guide is not lent gets no draft."""
        self._follow(plan)
        self._drafts, self._guessing_seconds = {}, 0.0
        if plan.has_prompts or not plan.shares:  # a step that reads a prompt has no arithmetic to spare
            return {}
        least_reach = 0.0 if self._fixed else self._gate.open(len(plan.shares))
        if least_reach >= 1:
            return {}
        for share in plan.shares:
            history, guide = self._histories[share.sequence], guides.get(share.sequence)
            is_promising = history.lookup.catch_up() > least_reach or self._guesser
            if guide or (is_promising and share.sequence not in guides):
                longest = min(self._fixed or LONGEST_DRAFT, share.room)
                self._drafts[share.sequence] = Draft(history, guide, longest, history.lookahead.k)
        return self._propose(least_reach) if self._drafts else {}

    def learn(self, plan: Plan, gains: Sequence[Gain], seconds: float) -> None:
        """Note the outcome, and that the whole step, drafting included, took `seconds`."""
        drafted = accepted = 0
        readings = []
        for share, gain in zip(plan.shares, gains, strict=True):
            history = self._histories[share.sequence]
            history.extend(gain.tokens)
            if gain.hidden is not None:
                readings.append(history.reading(share.start, gain.hidden))
            if draft := self._drafts.pop(share.sequence, None):
                draft.learn(gain.tokens)
                drafted += len(draft.tokens)
                accepted += len(gain.tokens[1:])
        if plan.shares and not (plan.has_prompts or self._fixed):
            self._gate.observe(len(plan.shares), drafted, accepted, seconds, self._guessing_seconds)
        if self._guesser and readings:
            self._guesser.follow(readings)

    def _follow(self, plan: Plan) -> None:
        for sequence in plan.leavers:
            history = self._histories.pop(sequence)
            if self._guesser:
                self._guesser.forget(history.kv)
        for newcomer in plan.newcomers:
            self._histories[newcomer.sequence] = self._begin(newcomer)

    def _begin(self, newcomer: Newcomer) -> History:
        k = self._fixed
        lookahead = AdaptiveLookahead(AdaptiveLookaheadConfig(initial=k, min=k, max=k) if k else _LOOKAHEAD)
        return History(
            newcomer, lookahead, Odds(self._guesser_odds.chance), has_guesser=self._guesser is not None
        )

    def _propose(self, least_reach: float) -> dict[int, Proposal]:
        drafts = list(self._drafts.values())
        if self._guesser:
            self._consult(self._guesser, drafts, least_reach)
        for draft in drafts:
            draft.extend(0.0, least_reach)
        ranked = [(reach, draft) for draft in drafts for reach in draft.reaches]
        ranked.sort(key=lambda each: each[0], reverse=True)
        count = DRAFT_TOKENS if self._fixed else self._gate.choose(reach for reach, _ in ranked)[0]
        counts = Counter(draft for _, draft in ranked[:count])
        proposals = {sequence: draft.propose(counts[draft]) for sequence, draft in self._drafts.items()}
        return {sequence: proposal for sequence, proposal in proposals.items() if proposal.tokens}

    def _consult(self, guesser: Guesser, drafts: list[Draft], least_reach: float) -> None:
        """Run rounds of the guesser, for all sequences at once, while they should pay."""
        for draft in drafts:
            guesser.recall(draft.history.kv, draft.history.tokens)
            draft.extend(SURE, least_reach)
        asking = drafts
        while asking := self._choose_askers(guesser, asking, drafts, least_reach):
            started = self._clock()
            answers = guesser.answer(questions := [draft.question() for draft in asking])
            self._guessing_seconds += self._clock() - started
            for draft, question, answer in zip(asking, questions, answers, strict=True):
                if answer:
                    odds = self._odds_of(answer, draft, is_sampled=question.draw.sampler.temperature > 0)
                    draft.offer(
                        answer.token, guesser.source, odds, draft.history.guesser_odds, self._guesser_odds
                    )
                    draft.extend(SURE, least_reach)
            asking = [draft for draft, answer in zip(asking, answers, strict=True) if answer]

    def _choose_askers(
        self, guesser: Guesser, candidates: list[Draft], drafts: list[Draft], least_reach: float
    ) -> list[Draft]:
        able = [
            draft
            for draft in candidates
            if draft.room > 0 and draft.unsure_left and guesser.can_answer(draft.history.kv, draft.length)
        ]
        if self._fixed or not able:
            return able
        hopeful = [draft for draft in able if draft.reach * draft.history.guesser_odds.chance > least_reach]
        caught_up = [draft for draft in hopeful if draft.lag <= LONGEST_DRAFT + 1]
        in_hand = [reach for draft in drafts for reach in draft.reaches]
        for group in (hopeful, caught_up) if caught_up != hopeful else (hopeful,):
            if group and self._gate.worth_guessing(in_hand, _prospects(group), *_seconds(guesser, group)):
                return group
        if self._guessing_seconds:
            return []
        nearest = min(able, key=lambda draft: draft.lag)
        return [nearest] if self._gate.afford_probe(guesser.seconds(nearest.lag)) else []

    def _odds_of(self, answer: Answer, draft: Draft, *, is_sampled: bool) -> Odds:
        """Guesses are told apart by their confidence, by sampling, and by a free guess that agrees."""
        band = min(int(answer.confidence * _CONFIDENCE_BANDS), _CONFIDENCE_BANDS - 1)
        seconded = draft.seconds_guess(answer.token)
        kind = is_sampled, seconded, band
        if kind not in self._odds_by_kind:
            doubt = 0.75 - 0.7 * band / (_CONFIDENCE_BANDS - 1)
            self._odds_by_kind[kind] = Odds(1 - doubt * (0.7 if seconded else 1))
        return self._odds_by_kind[kind]


def _prospects(drafts: list[Draft]) -> list[list[float]]:
    """For each further round, the reaches that its guesses should have."""
    rounds: list[list[float]] = [[] for _ in range(LONGEST_DRAFT)]
    for draft in drafts:
        for depth in range(min(draft.room, draft.unsure_left)):
            rounds[depth].append(draft.reach * draft.history.guesser_odds.chance ** (depth + 1))
    return [reaches for reaches in rounds if reaches]


def _seconds(guesser: Guesser, drafts: list[Draft]) -> tuple[float, float]:
    """The time of one round, and this step's share of the time for reading what the guesser has not."""
    one_round = guesser.seconds(len(drafts))
    reading = guesser.seconds(sum(draft.lag for draft in drafts)) - one_round
    tokens_to_come = max(
        min(draft.history.tokens_left, max(_HOPED_FOR_TOKENS, draft.history.generated)) for draft in drafts
    )
    return one_round, max(0.0, reading) * min(1, _TOKENS_A_STEP / tokens_to_come)
