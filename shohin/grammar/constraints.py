"""Constraints that callers build or implement. Any number of them apply together."""

from collections.abc import Collection, Iterable, Sequence
from typing import Protocol, runtime_checkable

import msgspec
import numpy as np
from numpy.typing import NDArray

from shohin.errors import RequestError
from shohin.grammar.language import Source


@runtime_checkable
class TokenConstraint(Protocol):
    """A rule about tokens. `output` is the answer so far, without the prompt or any thinking.

    Answer from `output` alone, and neither keep nor change it, since one object may serve many sequences.
    An exception ends only that request.
    """

    def allowed_tokens(self, output: Sequence[int]) -> Collection[int] | NDArray[np.bool_] | None:
        """What may come next: ids, a flag for each token, or None for any. Stop tokens are ignored."""

    def is_satisfied(self, output: Sequence[int]) -> bool:
        """Whether the output may end here."""


class AllowListConstraint:
    """The output is one of these token sequences."""

    def __init__(self, sequences: Iterable[Sequence[int]]) -> None:
        self.sequences = frozenset(tuple(sequence) for sequence in sequences)
        if not self.sequences:
            raise RequestError("an allow list needs at least one sequence", param="constraints")
        self._children: list[dict[int, int]] = [{}]
        self._ends: set[int] = set()
        for sequence in self.sequences:
            node = 0
            for token in sequence:
                node = self._children[node].setdefault(token, len(self._children))
                if node == len(self._children):
                    self._children.append({})
            self._ends.add(node)

    def allowed_tokens(self, output: Sequence[int]) -> Collection[int]:
        node = self._find(output)
        return () if node is None else self._children[node].keys()

    def is_satisfied(self, output: Sequence[int]) -> bool:
        return self._find(output) in self._ends

    def _find(self, output: Sequence[int]) -> int | None:
        node = 0
        for token in output:
            if token not in self._children[node]:
                return None
            node = self._children[node][token]
        return node


class SequenceConstraint(AllowListConstraint):
    """The output is exactly these tokens."""

    def __init__(self, tokens: Sequence[int]) -> None:
        super().__init__([tokens])


class GrammarConstraint(msgspec.Struct, frozen=True):
    """The output is a sentence of this GBNF or BNF grammar."""

    grammar: str


class LengthConstraint(msgspec.Struct, frozen=True):
    """The answer has no stop token before `minimum` tokens, and ends by `maximum`.

    `stop_token` ends the output just as the model's own stop tokens do.
    """

    minimum: int = 0
    maximum: int | None = None
    stop_token: int | None = None

    def __post_init__(self) -> None:
        if self.minimum < 0 or (self.maximum is not None and self.maximum < self.minimum):
            raise RequestError(f"no length is from {self.minimum} to {self.maximum}", param="constraints")


Constraint = TokenConstraint | GrammarConstraint | LengthConstraint | Source
