"""Guessing the next step, so that the GPU can start on it while the host is still busy with this one.

In plain decoding the next step is known but for its tokens, which the device has, and for any new page, in
whose stead the step writes a spare one. A wrong guess costs time alone, since it writes only past the end of
each sequence.
"""

from collections.abc import Sequence

from shohin.kernels.batch import Draw, Span
from shohin.kernels.kv import PAGE_TOKENS, pages_for


class Guess:
    def __init__(self, spans: list[Span]) -> None:
        self.spans = spans

    @classmethod
    def after(cls, spans: Sequence[Span], context: int, spare_pages: Sequence[int]) -> "Guess | None":
        """The step in which each of `spans` goes on with the token that it draws, if all simply can."""
        following, spares = [], list(spare_pages)
        for index, span in enumerate(spans):
            start = span.start + 1
            if not _is_plain(span) or start >= context:
                return None
            pages = list(span.pages[: pages_for(start)])
            if start % PAGE_TOKENS == 0:
                if not spares:
                    return None
                pages.append(spares.pop())
            following.append(Span([~index], start, pages, [Draw(span.draws[0].sampler)]))
        return cls(following)

    def matches(self, spans: Sequence[Span], drawn: Sequence[int]) -> bool:
        """Whether `spans` are the guessed step, given the tokens that the step before it drew."""
        if len(spans) != len(self.spans):
            return False
        for span, guess, token in zip(spans, self.spans, drawn, strict=True):
            known = pages_for(guess.start)
            if not (
                _is_plain(span)
                and (span.start, span.tokens[0]) == (guess.start, token)
                and span.draws[0].sampler == guess.draws[0].sampler
                and list(span.pages[:known]) == guess.pages[:known]
            ):
                return False
        return True

    def new_pages(self, spans: Sequence[Span]) -> list[tuple[int, int]]:
        """Each spare page that was written, with the page that the matching `spans` have in its place."""
        return [
            (guess.pages[-1], span.pages[len(guess.pages) - 1])
            for span, guess in zip(spans, self.spans, strict=True)
            if guess.start % PAGE_TOKENS == 0
        ]


def _is_plain(span: Span) -> bool:
    draws = span.draws
    return len(span.tokens) == len(draws) == 1 and draws[0].mask is None and draws[0].adjustments is None
