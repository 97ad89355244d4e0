"""From a step's shares to the spans that an executor takes, and from the tokens that it draws to gains."""

from collections.abc import Callable, Sequence

from shohin.grammar.vocabulary import Mask
from shohin.kernels.batch import NO_TOKEN, Draw, Span
from shohin.kernels.weights import Floats
from shohin.runtime.logprobs import score
from shohin.runtime.plan import Gain, Newcomer, Proposal, Share
from shohin.runtime.sampling import GREEDY


class Drawer:
    """How one sequence's tokens are drawn: its sampler, its penalties so far, and what is reported."""

    def __init__(self, newcomer: Newcomer, token_bytes: Sequence[bytes]) -> None:
        self._draws = newcomer.open_draws()
        self._top = newcomer.terms.top_logprobs
        self._gallery = newcomer.terms.gallery
        self._token_bytes = token_bytes

    def span(self, share: Share, mask: Mask | None, proposal: Proposal | None) -> Span:
        tokens, draws = share.tokens, [GREEDY] * len(share.scored)
        if share.draws:
            draws.append(_masked(self._draws.next, mask))
        if proposal:
            tokens = [*tokens, *proposal.tokens]
            for count, later_mask in enumerate(proposal.masks, 1):
                draws.append(_masked(self._draws.after(proposal.tokens[:count]), later_mask))
        inputs = self._gallery.inputs(share.start, len(tokens), share.rows) if self._gallery else None
        return Span(tokens, share.start, share.pages, draws, share.slot, inputs)

    def take(
        self,
        share: Share,
        proposal: Proposal | None,
        drawn: list[int],
        logits: Callable[[int], Floats],
        row: int,
    ) -> Gain:
        """Keep the drawn tokens up to the first that differs from its guess. Their logits start at `row`."""
        count = len(share.scored) + share.draws
        for guess in proposal.tokens if proposal else ():
            if drawn[count - 1] != guess:
                break
            count += 1
        if NO_TOKEN in drawn[:count]:
            return Gain(is_damaged=True)
        tokens = drawn[len(share.scored) : count]
        for token in tokens:
            self._draws.record(token)
        if self._top is None:
            return Gain(tokens)
        wanted = enumerate([*share.scored, *tokens], row)
        return Gain(tokens, [score(logits(at), token, self._top, self._token_bytes) for at, token in wanted])


def _masked(draw: Draw, mask: Mask | None) -> Draw:
    return draw if mask is None else Draw(draw.sampler, draw.adjustments, mask)
