"""Log-probabilities under the model's own distribution."""

from collections.abc import Sequence

import numpy as np

from shohin.kernels.weights import Floats
from shohin.runtime.results import IMPOSSIBLE_LOGPROB, TokenLogprob


def score(logits: Floats, token: int, top: int, token_bytes: Sequence[bytes]) -> TokenLogprob:
    shifted = logits - logits.max()
    normaliser = float(np.log(np.exp(shifted).sum()))

    def entry(token: int, alternatives: tuple[TokenLogprob, ...] = ()) -> TokenLogprob:
        logprob = float(shifted[token]) - normaliser
        finite = logprob if logprob > IMPOSSIBLE_LOGPROB else IMPOSSIBLE_LOGPROB  # NaN fails the test too
        return TokenLogprob(token, token_bytes[token], finite, alternatives)

    return entry(token, tuple(map(entry, _likeliest(logits, min(top, len(logits))))))


def _likeliest(logits: Floats, count: int) -> list[int]:
    """The ids of the highest logits, with the lowest id first among equals."""
    if not count:
        return []
    candidates = np.flatnonzero(logits >= np.partition(logits, -count)[-count])
    ranked: list[int] = candidates[np.argsort(-logits[candidates], kind="stable")[:count]].tolist()
    return ranked
