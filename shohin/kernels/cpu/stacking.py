"""Making one matrix of a layer's several, so that threads meet at fewer barriers and share more strips."""

from dataclasses import replace
from itertools import accumulate

import numpy as np

from shohin.kernels.layers import Linear
from shohin.kernels.trace import Node
from shohin.kernels.weights import Blocks, Weight


def stack_weights(nodes: list[Node]) -> None:
    for node in nodes:
        kinds = {(weight.layout, weight.rotation) for weight in node.weights}
        if isinstance(node.layer, Linear) and not node.layer.gated and len(node.weights) > len(kinds) == 1:
            node.layer = replace(node.layer, weights=(_stacked(node.weights),))


def _stacked(weights: tuple[Weight, ...]) -> Weight:
    *firsts, rows = accumulate((weight.rows for weight in weights), initial=0)

    def read(start: int, stop: int) -> Blocks:
        parts = [
            weight.read(max(start - first, 0), min(stop - first, weight.rows))
            for weight, first in zip(weights, firsts, strict=True)
            if first < stop and start < first + weight.rows
        ]
        planes, *factors = zip(*parts, strict=True)
        return Blocks(
            tuple(map(np.concatenate, zip(*planes, strict=True))),
            *(None if each[0] is None else np.concatenate(each) for each in factors),
        )

    return replace(weights[0], rows=rows, read=read)
