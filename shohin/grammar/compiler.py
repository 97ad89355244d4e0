"""From what a request asks for to a matcher for one of its sequences."""

import threading
from collections import OrderedDict
from collections.abc import Hashable, Mapping, Sequence
from concurrent.futures import Future
from typing import Any

import msgspec

from shohin.errors import RequestError
from shohin.grammar.constraints import (
    AllowListConstraint,
    Constraint,
    GrammarConstraint,
    LengthConstraint,
    TokenConstraint,
)
from shohin.grammar.cursor import Cursor
from shohin.grammar.language import (
    CompiledLanguage,
    Source,
    from_choice,
    from_grammar,
    from_regex,
    from_schema,
)
from shohin.grammar.matcher import Matcher, Reasoning, Rulebook
from shohin.grammar.tags import Tag
from shohin.grammar.vocabulary import GrammarVocabulary

_MAX_RESERVED_FOR_ANSWER = 1024


class Spec(msgspec.Struct, frozen=True, kw_only=True):
    """What the output must satisfy. Only one of the fields may describe its text."""

    regex: str | None = None
    choice: Sequence[str] | None = None
    grammar: str | None = None
    json_schema: Mapping[str, Any] | bool | str | None = None  # a schema, or its JSON text
    json_object: bool = False
    min_tokens: int = 0
    constraints: Sequence[Constraint] = ()


class Compiler:
    """Thread-safe. Compiling blocks, though never for the sake of another thread's different grammar."""

    def __init__(self, vocabulary: GrammarVocabulary, *, cache_size: int = 32) -> None:
        self.vocabulary = vocabulary
        tags = vocabulary.think_open, vocabulary.think_close
        self._opening, self._closing = (None if tag is None else Tag(tag, vocabulary) for tag in tags)
        self._cache_size = cache_size
        self._cache: OrderedDict[Hashable, Future[CompiledLanguage]] = OrderedDict()
        self._lock = threading.Lock()

    def matcher(
        self,
        spec: Spec,
        *,
        max_tokens: int,
        close_on_length: bool = True,
        reasoning: Reasoning = "off",
        thinking_budget: int | None = None,
    ) -> Matcher | None:
        """None if nothing is constrained. Raises RequestError if the spec is bad or cannot fit.

        `reasoning` says whether the prompt has left thinking "open", or the first token may open it
        ("optional"). `max_tokens` covers thinking and answer together.
        """
        source = _source(spec)
        if self._closing is None:
            reasoning = "off"
        limits_thinking = thinking_budget is not None and reasoning != "off"
        if not (source or spec.min_tokens or spec.constraints or limits_thinking):
            return None
        language = source and self._language(source)
        start = Cursor(language, self.vocabulary, language.new_parser()) if language else None
        lengths = [each for each in spec.constraints if isinstance(each, LengthConstraint)]
        min_answer = max([spec.min_tokens, *(each.minimum for each in lengths)])
        max_answer = min([max_tokens + 1, *(each.maximum for each in lengths if each.maximum is not None)])
        stops = [each.stop_token for each in lengths if each.stop_token is not None]
        self._check_ids(stops)
        stop_tokens = self.vocabulary.stop_tokens.union(stops)

        constraints, allowed = self._token_constraints(spec, start, stop_tokens, min_answer)
        fewest = min(map(len, allowed)) if allowed else language.closer.fewest_tokens if language else 0
        to_close = self._closing.most_tokens if self._closing and reasoning != "off" else 0
        owed = to_close if reasoning == "open" else 0
        room = min(max_tokens - owed, max_answer)
        if min_answer > min(max_tokens, max_answer):
            raise _too_few_tokens("min_tokens asks for", min_answer, min(max_tokens, max_answer))
        never_closed = source.never_closed if source else None
        if close_on_length and fewest > room and never_closed != b"":
            needed, limit = (fewest + owed, max_tokens) if fewest + owed > max_tokens else (fewest, room)
            raise _too_few_tokens("the shortest valid output found takes", needed, limit)

        last_thought = max_tokens
        if close_on_length and (language or constraints or allowed):
            # The shortest answer is seldom a useful one, so thinking leaves it a share of the budget.
            share = min(max_tokens // 4, _MAX_RESERVED_FOR_ANSWER, max_answer)
            longest = max(map(len, allowed), default=0)
            last_thought = max_tokens - to_close - max(fewest, min_answer, share, min(longest, room))
        if thinking_budget is not None:
            to_open = self._opening.fewest_tokens if self._opening and reasoning == "optional" else 0
            last_thought = min(last_thought, thinking_budget + to_open)
        fitting = None
        if allowed:
            constraints.append(AllowListConstraint(allowed))
            if close_on_length and max(map(len, allowed)) > room:
                fitting = AllowListConstraint(each for each in allowed if len(each) <= room)
        rules = Rulebook(
            vocabulary=self.vocabulary,
            start=start,
            constraints=constraints,
            stop_tokens=stop_tokens,
            max_tokens=max_tokens,
            min_answer=min_answer,
            max_answer=max_answer,
            steer=close_on_length and not allowed,
            fitting=fitting,
            never_closed=never_closed,
            reasoning=reasoning,
            opening=self._opening,
            closing=self._closing,
            last_thought=last_thought,
        )
        return Matcher(rules)

    def _token_constraints(
        self, spec: Spec, start: Cursor | None, stop_tokens: frozenset[int], min_answer: int
    ) -> tuple[list[TokenConstraint], list[tuple[int, ...]]]:
        """The callers' own constraints; and, if there are allow lists, the sequences that suit them all."""
        own: list[TokenConstraint] = []
        lists = []
        for each in spec.constraints:
            if isinstance(each, AllowListConstraint):
                lists.append(each.sequences)
            elif isinstance(each, TokenConstraint):
                own.append(each)
            elif not isinstance(each, GrammarConstraint | LengthConstraint | Source):
                problem = f"{type(each).__name__} lacks allowed_tokens() or is_satisfied()"
                raise RequestError(f"constraints: {problem}", param="constraints")
        if not lists:
            return own, []
        cursor = start and start.twin()
        allowed = []
        for sequence in frozenset.intersection(*lists):
            self._check_ids(sequence)
            tokens = sequence[:-1] if sequence and sequence[-1] in stop_tokens else sequence
            if cursor:
                cursor.rewind(0)
            spelled = not cursor or (all(map(cursor.consume, tokens)) and cursor.is_accepting)
            if spelled and len(tokens) >= min_answer and stop_tokens.isdisjoint(tokens):
                allowed.append(tokens)
        if not allowed:
            message = "constraints: no allowed sequence satisfies all the constraints"
            raise RequestError(message, param="constraints", code="unsatisfiable")
        return own, allowed

    def _check_ids(self, tokens: Sequence[int]) -> None:
        if not all(0 <= token < self.vocabulary.size for token in tokens):
            problem = f"a token id is outside the vocabulary of {self.vocabulary.size}"
            raise RequestError(f"constraints: {problem}", param="constraints")

    def _language(self, source: Source) -> CompiledLanguage:
        key = source.param, source.key
        fresh: Future[CompiledLanguage] = Future()
        with self._lock:
            future = self._cache.setdefault(key, fresh)
            self._cache.move_to_end(key)
            if len(self._cache) > self._cache_size:
                self._cache.popitem(last=False)
        if future is fresh:
            try:
                future.set_result(CompiledLanguage(source, self.vocabulary))
            except BaseException as error:
                # Refusals are not kept, or bad requests could push out the grammars in use.
                with self._lock:
                    self._cache.pop(key, None)
                future.set_exception(error)
        return future.result()


def _source(spec: Spec) -> Source | None:
    grammars = [each.grammar for each in spec.constraints if isinstance(each, GrammarConstraint)]
    sources = [
        *([] if spec.regex is None else [from_regex(spec.regex)]),
        *([] if spec.choice is None else [from_choice(spec.choice)]),
        *map(from_grammar, grammars if spec.grammar is None else [spec.grammar, *grammars]),
        *([] if spec.json_schema is None else [from_schema(spec.json_schema)]),
        *([from_schema({"type": "object"})] if spec.json_object and spec.json_schema is None else []),
        *(each for each in spec.constraints if isinstance(each, Source)),
    ]
    if len(sources) > 1:
        first, second = (source.param for source in sources[:2])
        raise RequestError(f"{first} and {second} both describe the output; give only one", param=second)
    return sources[0] if sources else None


def _too_few_tokens(what: str, needed: int, limit: int) -> RequestError:
    message = f"{what} {needed} tokens, but at most {limit} may be generated"
    return RequestError(message, param="max_tokens", code="max_tokens_too_small")
