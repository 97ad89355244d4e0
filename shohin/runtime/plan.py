"""The work of one step, and its outcome."""

from collections.abc import Iterator

import msgspec

from shohin.errors import ShohinError
from shohin.grammar import Matcher
from shohin.kernels.batch import NO_TOKEN, Span
from shohin.runtime.allocator import Move
from shohin.runtime.constraining import Verdict
from shohin.runtime.pages import PagePool
from shohin.runtime.results import TokenLogprob
from shohin.runtime.sampling import GREEDY
from shohin.runtime.sequence import Sequence
from shohin.runtime.sizing import SCORING_DRAWS
from shohin.runtime.speculation.draft import Draft


class Plan(msgspec.Struct):
    """The planner, the drafter, the target and the masker each fill in a part. Keys are indices of spans."""

    sequences: list[Sequence] = []
    spans: list[Span] = []  # one for each sequence
    moves: list[Move] | None = None  # of KV pages, to be made before the spans are computed
    matchers: dict[int, Matcher] = {}  # of the sequences that draw a token under one
    has_prompts: bool = False
    wants_logprobs: bool = False
    scoring_draws_left: int = SCORING_DRAWS

    drafts: dict[int, Draft] = {}

    drawn: list[list[int]] = []  # for each span, the tokens that stand
    logprobs: dict[int, list[TokenLogprob]] = {}  # one for each of those, where they are wanted

    verdicts: dict[int, Verdict | ShohinError | None] = {}  # on the last of a span's tokens

    def add(self, sequence: Sequence, budget: int, pool: PagePool) -> int:
        """Close up to `budget` tokens of the sequence's lag, and return how many."""
        tokens, start, first = sequence.tokens, sequence.computed, sequence.first_drawn
        end = min(start + budget, len(tokens), first + 1 + self.scoring_draws_left)
        if slot := pool.commit(sequence.table, end):
            end = min(end, slot.reach)
        draws = []
        for position in range(first + 1, end + 1):
            draws.append(sequence.draws.next if position == len(tokens) else GREEDY)
        if sequence.matcher and end == len(tokens):
            draws[-1] = sequence.next_draw([])
            self.matchers[len(self.spans)] = sequence.matcher
        self.wants_logprobs |= sequence.wants_logprobs
        self.scoring_draws_left -= max(0, len(draws) - 1)
        self.sequences.append(sequence)
        self.spans.append(Span(tokens[start:end], start, sequence.table.references, draws, slot))
        return end - start

    def take_drawn(self, tokens: list[int]) -> None:
        """Share out a token for each draw among the spans, and drop those behind a rejected draft."""
        end = 0
        for span in self.spans:
            start, end = end, end + len(span.draws)
            self.drawn.append(tokens[start:end])
        for index, draft in self.drafts.items():
            draft.verify(self.drawn[index])

    def probes(self) -> Iterator[tuple[int, int, int]]:
        """A span's index, a draw of the step, and the token to score there: a prompt's, or the drawn one."""
        row = 0
        for index, (sequence, span) in enumerate(zip(self.sequences, self.spans, strict=True)):
            if sequence.wants_logprobs and NO_TOKEN not in self.drawn[index]:
                known = sequence.tokens[first_drawn_position(span) :]
                for offset, token in enumerate(self.drawn[index]):
                    yield index, row + offset, known[offset] if offset < len(known) else token
            row += len(span.draws)


def first_drawn_position(span: Span) -> int:
    return span.start + len(span.tokens) - len(span.draws) + 1
