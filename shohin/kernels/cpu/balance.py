"""Evening out the channels of queries and keys, before they are rounded to 16 bits."""

import numpy as np

from shohin.kernels.layers import Attention, Norm

_MOST_DOUBLINGS = 6


def balanced_norms(layer: Attention) -> tuple[Norm | None, Norm | None]:
    """The query's and the key's norms, with gains that are alike in size and give the same scores.

    A head's codes share a scale, so a channel that is huge in keys and tiny in queries would blunt both.
    """
    query, key, pairs = layer.query_norm, layer.key_norm, len(layer.rope.frequencies)
    if query is None or key is None:
        return query, key
    partners = np.r_[pairs : 2 * pairs, :pairs, 2 * pairs : layer.head_size]  # which rope mixes with each
    query_size, key_size = (np.frexp(np.hypot(norm.gain, norm.gain[partners]))[1] for norm in (query, key))
    doublings = np.clip((key_size - query_size) // 2, -_MOST_DOUBLINGS, _MOST_DOUBLINGS)
    return Norm(np.ldexp(query.gain, doublings), query.epsilon), Norm(
        np.ldexp(key.gain, -doublings), key.epsilon
    )
