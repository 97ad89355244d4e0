"""The work of one step, and the count of work done."""

from dataclasses import dataclass, field

import msgspec

from shohin.kernels.batch import Span
from shohin.runtime.allocator import Move
from shohin.runtime.logprobs import Probe
from shohin.runtime.sampling import GREEDY
from shohin.runtime.sequence import Sequence
from shohin.runtime.sizing import SCORING_DRAWS


@dataclass(slots=True)
class Plan:
    sequences: list[Sequence] = field(default_factory=list)  # the planner's alone
    spans: list[Span] = field(default_factory=list)  # one for each sequence
    probes: list[Probe] = field(default_factory=list)
    moves: list[Move] | None = None  # of KV pages, to be made before the spans are computed
    _draws: int = 0
    _scoring_draws_left: int = SCORING_DRAWS

    def add(self, sequence: Sequence, budget: int) -> int:
        """Close up to `budget` tokens of the sequence's lag, and return how many."""
        tokens, start, first = sequence.tokens, sequence.computed, sequence.first_drawn
        end = min(start + budget, len(tokens), first + 1 + self._scoring_draws_left)
        draws = []
        for position in range(first + 1, end + 1):
            known = tokens[position] if position < len(tokens) else None
            draws.append(sequence.draws.next if known is None else GREEDY)
            if sequence.wants_logprobs:
                self.probes.append(Probe(self._draws, known, sequence.request.options.top_logprobs))
            self._draws += 1
        self._scoring_draws_left -= max(0, len(draws) - 1)
        self.sequences.append(sequence)
        self.spans.append(Span(tokens[start:end], start, sequence.table.references, draws))
        return end - start


class Tally(msgspec.Struct):
    """What has happened since the metrics last heard."""

    prompt_tokens: int = 0
    cached_tokens: int = 0
    generated_tokens: int = 0
    preemptions: int = 0
    queue_seconds: list[float] = []
    first_token_seconds: list[float] = []
    token_gap_seconds: list[float] = []
