"""Checking text against a grammar, a byte at a time, with no model involved."""

from collections.abc import Mapping
from typing import Any, Self

from shohin.grammar.budget import budget
from shohin.grammar.language import (
    COMPILE_STEPS,
    Source,
    blaming,
    from_grammar,
    from_regex,
    from_schema,
    start_rule,
)
from shohin.grammar.parser import Parser

_MAX_REMEMBERED = 100_000


class Recognizer:
    """Recognizes the sentences of a GBNF or BNF grammar. Raises RequestError if the grammar is bad."""

    def __init__(self, grammar: str | Source) -> None:
        source = from_grammar(grammar) if isinstance(grammar, str) else grammar
        with blaming(source.param), budget(COMPILE_STEPS):
            self._parser = Parser(start_rule(source))
        self._state = self._parser.start

    @classmethod
    def from_regex(cls, pattern: str) -> Self:
        return cls(from_regex(pattern))

    @classmethod
    def from_json_schema(cls, schema: Mapping[str, Any] | bool | str) -> Self:
        return cls(from_schema(schema))

    def feed(self, data: bytes | str | int) -> bool:
        """Take bytes, text or one byte if some sentence goes on that way; else return False and stay."""
        if len(self._parser) > _MAX_REMEMBERED:
            self._parser.forget()
        data = data.encode() if isinstance(data, str) else bytes([data]) if isinstance(data, int) else data
        state = self._parser.feed(self._state, data)
        if state.ending is not None:
            self._state = state
        return state is self._state

    def is_accepting(self) -> bool:
        """Whether what was fed is a whole sentence."""
        return self._state.accepting

    def next_byte_set(self) -> frozenset[int]:
        """The bytes that `feed` would take now."""
        allowed = self._parser.next_bytes(self._state)
        return frozenset(byte for byte in range(256) if allowed >> byte & 1)

    def reset(self) -> None:
        self._state = self._parser.start
