"""What embedding and reranking return."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from shohin.kernels.weights import Floats


@dataclass(frozen=True, eq=False)
class Embeddings:
    vectors: Floats  # a row for each input
    tokens: int  # read in all


@dataclass(frozen=True)
class Ranked:
    index: int  # of the document
    score: float


@dataclass(frozen=True)
class Ranking:
    results: list[Ranked]  # the best first
    tokens: int


def to_vectors(outputs: Sequence[Floats], dimensions: int, normalize: bool) -> Floats:
    vectors = np.array([output[:dimensions] for output in outputs], np.float32).reshape(-1, dimensions)
    if normalize:
        vectors /= np.maximum(np.linalg.norm(vectors, axis=1, keepdims=True), 1e-12)
    return vectors


def to_ranks(outputs: Sequence[Floats], sigmoid: bool) -> list[Ranked]:
    """They are ordered by their logits, since a sigmoid may round several to 1."""
    logits = np.array(outputs, np.float64).ravel()
    scores = np.exp(-np.logaddexp(0, -logits)) if sigmoid else logits
    return [Ranked(index, float(scores[index])) for index in np.argsort(-logits, kind="stable").tolist()]
