"""Choosing each step's drafts, from the grammar, from lookup and from the draft model."""

from collections import Counter

from shohin.runtime.plan import Plan
from shohin.runtime.sequence import Sequence
from shohin.runtime.settings import LONGEST_DRAFT
from shohin.runtime.sizing import DRAFT_TOKENS
from shohin.runtime.speculation.costs import Clock
from shohin.runtime.speculation.draft import SURE, Draft
from shohin.runtime.speculation.draft_model import Answer, DraftKv, DraftModel
from shohin.runtime.speculation.gate import Gate
from shohin.runtime.speculation.history import History
from shohin.runtime.speculation.lookahead import AdaptiveLookahead, AdaptiveLookaheadConfig
from shohin.runtime.speculation.lookup import Lookup, index_prompt
from shohin.runtime.speculation.odds import Odds

_LOOKAHEAD = AdaptiveLookaheadConfig(min=3)  # three drafted tokens fill the smallest full tile
_CONFIDENCE_BANDS = 8
_HOPED_FOR_TOKENS = 64  # an answer is expected to go on for this long, or for as long again as it has
_TOKENS_A_STEP = 2


class Speculator:
    """Call `draft`, run the plan, then call `learn`. With `fixed`, drafts have that length, paying or not."""

    def __init__(self, model: DraftModel | None, fixed: int | None, clock: Clock) -> None:
        self.model = model
        self._clock = clock
        self._fixed = fixed
        self._gate = Gate()
        self._model_odds = Odds(0.65)
        self._odds_by_kind: dict[tuple[bool, bool, int], Odds] = {}
        self._guessing_seconds = 0.0

    def draft(self, plan: Plan) -> None:
        """Lengthen the plan's spans. A step that reads a prompt has no arithmetic to spare for a draft."""
        self._guessing_seconds = 0.0
        if plan.has_prompts:
            return
        least_reach = 0.0 if self._fixed else self._gate.open(len(plan.spans))
        if least_reach >= 1:
            return
        drafts = plan.drafts
        for index, sequence in enumerate(plan.sequences):
            history = sequence.history or self._begin(sequence)
            if history.lookup.catch_up() > least_reach or self.model or sequence.matcher:
                longest, unsure = self._fixed or LONGEST_DRAFT, history.lookahead.k
                drafts[index] = Draft(sequence, history, plan.spans[index], longest, unsure)
        if drafts:
            self._fill(list(drafts.values()), least_reach)

    def learn(self, plan: Plan, seconds: float) -> None:
        """Note that the whole step, drafting included, took `seconds`."""
        if plan.has_prompts or self._fixed:
            return
        drafted = accepted = 0
        for draft in plan.drafts.values():
            drafted += len(draft.tokens)
            accepted += draft.accepted
        self._gate.observe(len(plan.spans), drafted, accepted, seconds, self._guessing_seconds)

    def _begin(self, sequence: Sequence) -> History:
        request, k = sequence.request, self._fixed
        if request.prompt_index is None:
            request.prompt_index = index_prompt(request.prompt)
        sequence.history = History(
            Lookup(sequence.tokens, len(request.prompt), request.prompt_index),
            AdaptiveLookahead(AdaptiveLookaheadConfig(initial=k, min=k, max=k) if k else _LOOKAHEAD),
            DraftKv(request.salt, request.landmarks),
            Odds(self._model_odds.chance),
        )
        return sequence.history

    def _fill(self, drafts: list[Draft], least_reach: float) -> None:
        if self.model:
            self._consult(self.model, drafts, least_reach)
        for draft in drafts:
            draft.extend(0.0, least_reach)
        ranked = [(reach, draft) for draft in drafts for reach in draft.reaches]
        ranked.sort(key=lambda each: each[0], reverse=True)
        count = DRAFT_TOKENS if self._fixed else self._gate.choose(reach for reach, _ in ranked)[0]
        counts = Counter(draft for _, draft in ranked[:count])
        for draft in drafts:
            draft.submit(counts[draft])

    def _consult(self, model: DraftModel, drafts: list[Draft], least_reach: float) -> None:
        """Run rounds of the draft model, for all sequences at once, while they should pay."""
        for draft in drafts:
            model.recall(draft.history.kv, draft.sequence.tokens)
            draft.extend(SURE, least_reach)
        asking = drafts
        while asking := self._choose_askers(model, asking, drafts, least_reach):
            started = self._clock()
            answers = model.answer([draft.question for draft in asking])
            self._guessing_seconds += self._clock() - started
            for draft, answer in zip(asking, answers, strict=True):
                if answer:
                    odds = self._odds_of(answer, draft)
                    draft.offer(answer.token, odds, draft.history.model_odds, self._model_odds)
                    draft.extend(SURE, least_reach)
            asking = [draft for draft, answer in zip(asking, answers, strict=True) if answer]

    def _choose_askers(
        self, model: DraftModel, candidates: list[Draft], drafts: list[Draft], least_reach: float
    ) -> list[Draft]:
        able = [
            draft
            for draft in candidates
            if draft.room > 0 and draft.unsure_left and draft.question.length <= model.context
        ]
        if self._fixed or not able:
            return able
        hopeful = [draft for draft in able if draft.reach * draft.history.model_odds.chance > least_reach]
        caught_up = [draft for draft in hopeful if draft.question.lag <= LONGEST_DRAFT + 1]
        in_hand = [reach for draft in drafts for reach in draft.reaches]
        for group in (hopeful, caught_up) if caught_up != hopeful else (hopeful,):
            if group and self._gate.worth_guessing(in_hand, _prospects(group), *_seconds(model, group)):
                return group
        if self._guessing_seconds:
            return []
        nearest = min(able, key=lambda draft: draft.question.lag)
        return [nearest] if self._gate.afford_probe(model.seconds(nearest.question.lag)) else []

    def _odds_of(self, answer: Answer, draft: Draft) -> Odds:
        """Guesses are told apart by the model's confidence, by sampling, and by a free guess that agrees."""
        band = min(int(answer.confidence * _CONFIDENCE_BANDS), _CONFIDENCE_BANDS - 1)
        seconded = draft.seconds_guess(answer.token)
        kind = bool(draft.question.draw.sampler.temperature), seconded, band
        if kind not in self._odds_by_kind:
            doubt = 0.75 - 0.7 * band / (_CONFIDENCE_BANDS - 1)
            self._odds_by_kind[kind] = Odds(1 - doubt * (0.7 if seconded else 1))
        return self._odds_by_kind[kind]


def _prospects(drafts: list[Draft]) -> list[list[float]]:
    """For each further round, the reaches that its guesses should have."""
    rounds: list[list[float]] = [[] for _ in range(LONGEST_DRAFT)]
    for draft in drafts:
        for depth in range(min(draft.room, draft.unsure_left)):
            rounds[depth].append(draft.reach * draft.history.model_odds.chance ** (depth + 1))
    return [reaches for reaches in rounds if reaches]


def _seconds(model: DraftModel, drafts: list[Draft]) -> tuple[float, float]:
    """The time of one round, and this step's share of the time for reading what the model has not."""
    one_round = model.seconds(len(drafts))
    reading = model.seconds(sum(draft.question.lag for draft in drafts)) - one_round
    tokens_to_come = max(
        min(draft.sequence.tokens_left, max(_HOPED_FOR_TOKENS, draft.sequence.generated)) for draft in drafts
    )
    return one_round, max(0.0, reading) * min(1, _TOKENS_A_STEP / tokens_to_come)
