"""A step's budget, which counts all its work in tokens' worth. So no request can make a step long."""

import math

from shohin.runtime.sequence import Sequence
from shohin.runtime.sizing import SCORING_DRAWS, Capacity

# As measured beside a token of a 135M model, the smallest for which any of this matters.
_LOGPROBS = 0.5
_AN_ADJUSTED_LOGIT = 2**-16
_A_TOKEN_OF_A_START = 2**-12  # copying it, and looking it up in the prefix cache


class Budget:
    """Each decoding sequence has its token. Half of the rest may go on extras, and prompts get the rest."""

    def __init__(self, capacity: Capacity, *, is_contested: bool) -> None:
        """A request that runs alone has nobody to delay, so its extras have no limit."""
        self.scoring_draws = SCORING_DRAWS
        self._capacity = capacity
        self._most_extras = capacity.streaming_step_tokens / 2 if is_contested else math.inf
        self._extras = 0.0
        self._kinds: set[str] = set()

    def afford_start(self, sequence: Sequence) -> bool:
        return self._afford(
            "start", _A_TOKEN_OF_A_START * (len(sequence.tokens) + len(sequence.request.draws))
        )

    def afford_draw(self, sequence: Sequence) -> bool:
        request = sequence.request
        return self._afford(
            "draw", _LOGPROBS * request.options.wants_logprobs + _AN_ADJUSTED_LOGIT * len(request.draws)
        )

    def prompt_tokens(self, *, is_streaming: bool) -> int:
        if not is_streaming:
            return self._capacity.step_tokens
        tokens = self._capacity.streaming_step_tokens
        return tokens - int(min(self._extras, tokens / 2))

    def _afford(self, kind: str, work: float) -> bool:
        """The first of its kind always is, so that everyone's turn comes."""
        if kind in self._kinds and self._extras + work > self._most_extras:
            return False
        self._kinds.add(kind)
        self._extras += work
        return True
