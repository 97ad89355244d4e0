"""A set of texts: where it comes from, and its compiled form."""

import json
import threading
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any, NamedTuple

import llguidance

from shohin.errors import RequestError
from shohin.grammar.bnf import parse_grammar
from shohin.grammar.budget import TooComplex, budget
from shohin.grammar.closing import NEVER, ChoiceCloser, Closer, GrammarCloser
from shohin.grammar.expressions import Expr, Rule, Sealed, either, literal, order_rules
from shohin.grammar.lark import definitions, name_of, to_lark
from shohin.grammar.lexemes import ends_inside_words, has_unclear_loops, separate_lexemes
from shohin.grammar.regex import PatternError, full_match
from shohin.grammar.schema.document import MAX_SCHEMA_CHARACTERS
from shohin.grammar.schema.writer import json_value
from shohin.grammar.shortest import settle
from shohin.grammar.vocabulary import GrammarVocabulary

COMPILE_STEPS = 500_000
MAX_CHOICES, MAX_CHOICE_CHARACTERS = 25_000, 1_000_000
_MAX_LEXER_STATES = 250_000
_RULES_PER_MEGABYTE = 128
_LARGE = 20_000  # bytes of an ending, or of Lark, where that is about 150 choices of four words
_stack_size_lock = threading.Lock()

# Single-byte lexemes make a row for every token of the vocabulary, far more than llguidance expects.
_ITEMS_PER_TOKEN, _LEAST_ITEMS = 80, 2_000_000


class Source(NamedTuple):
    """Equal `param` and `key` mean the same texts. `param` is the request's field, which errors name."""

    param: str
    key: Hashable
    build: Callable[[], Expr]
    never_closed: bytes | None = None  # a text that begins with this is cut off by the budget, not steered
    steps: int = COMPILE_STEPS
    choices: Sequence[str] = ()  # all of its texts, where they were listed


def from_regex(pattern: str) -> Source:
    return Source("regex", pattern, lambda: full_match(pattern))


def from_choice(choices: Sequence[str]) -> Source:
    if len(choices) > MAX_CHOICES or sum(map(len, choices)) + len(choices) > MAX_CHOICE_CHARACTERS:
        limits = f"{MAX_CHOICES:,} strings, or {MAX_CHOICE_CHARACTERS:,} characters in all"
        raise RequestError(f"choice: longer than {limits}", param="choice")
    steps = 2 * COMPILE_STEPS  # enough for any list within those limits
    return Source("choice", tuple(choices), lambda: either(*map(literal, choices)), None, steps, choices)


def from_grammar(text: str) -> Source:
    return Source("grammar", text, lambda: parse_grammar(text))


def from_schema(schema: Mapping[str, Any] | bool | str) -> Source:
    """From a schema or from its JSON text."""
    try:
        text = schema if isinstance(schema, str) else json.dumps(schema, default=dict)
    except (TypeError, ValueError, RecursionError):
        raise RequestError(
            "json_schema: it is not JSON, or is nested too deeply", param="json_schema"
        ) from None
    return Source("json_schema", text, lambda: json_value(_decode(text)))


@contextmanager
def blaming(param: str) -> Iterator[None]:
    """Turn the failures inside into errors about `param`."""
    try:
        yield
    except TooComplex as error:
        raise RequestError(
            f"{param}: too complex: {error}", param=param, code="constraint_too_complex"
        ) from None
    except PatternError as error:
        raise RequestError(f"{param}: {error}", param=param) from None
    except UnicodeEncodeError:
        raise RequestError(f"{param}: it holds a lone surrogate, which is not text", param=param) from None


def start_rule(source: Source) -> Rule:
    start = Rule(source.build())
    settle(order_rules(start)[0])
    if start.shortest is None:
        raise RequestError(f"{source.param}: no text satisfies it", param=source.param, code="unsatisfiable")
    return start


def seal(source: Source) -> Sealed:
    with blaming(source.param), budget(source.steps):
        start = start_rule(source)
        safe = separate_lexemes(start)
        return Sealed(start, name_of(safe.call), definitions(safe))


class CompiledLanguage:
    """Compiled for one vocabulary, and shared by all the sequences that use it."""

    def __init__(self, source: Source, vocabulary: GrammarVocabulary) -> None:
        self.param = source.param
        self.closer: Closer[Any]
        with blaming(self.param):
            with budget(source.steps):
                start = start_rule(source)
                self._lark = to_lark(safe := separate_lexemes(start))
                if not source.choices:
                    self.closer = GrammarCloser(start, vocabulary)
            if source.choices:
                self.closer = ChoiceCloser(source.choices, vocabulary)
        if self.closer.fewest_tokens == NEVER:
            raise RequestError(f"{self.param}: this model's tokens cannot spell it", param=self.param)
        self.masks_slowly = ends_inside_words(safe)
        self.steers_slowly = max(len(self._lark), self.closer.slack) > _LARGE or has_unclear_loops(start)
        self._tokenizer = vocabulary.engine
        self._unused = [self._new_parser()]

    def new_parser(self) -> llguidance.LLMatcher:
        """Never a copy: copies share a lexer, and with it a lock, a count of work and any failure."""
        try:
            return self._unused.pop()
        except IndexError:
            return self._new_parser()

    def check(self, parser: llguidance.LLMatcher) -> None:
        if parser.is_error():
            with blaming(self.param):
                raise TooComplex(parser.get_error().partition("\n")[0].partition(";")[0][:200])

    def _new_parser(self) -> llguidance.LLMatcher:
        parser = _load(self._lark, self._tokenizer)
        parser.compute_bitmask()
        self.check(parser)
        return parser


def _load(lark: str, tokenizer: llguidance.LLTokenizer) -> llguidance.LLMatcher:
    # llguidance recurses from rule to rule, so a long chain of them would overflow an ordinary stack.
    megabytes = 16 + lark.count("\n") // _RULES_PER_MEGABYTE
    limits = llguidance.LLParserLimits(
        max_items_in_row=20_000,
        step_max_items=max(_ITEMS_PER_TOKEN * tokenizer.vocab_size, _LEAST_ITEMS),
        step_lexer_fuel=2_000_000,
        max_lexer_states=_MAX_LEXER_STATES,
        verbose_errors=False,
    )
    with ThreadPoolExecutor(1, "shohin-grammar") as pool:
        with _stack_size_lock:
            previous = threading.stack_size(megabytes << 20)
            try:
                loading = pool.submit(llguidance.LLMatcher, tokenizer, lark, log_level=0, limits=limits)
            finally:
                threading.stack_size(previous)
        return loading.result()


def _decode(text: str) -> Any:
    def finite(spelling: str) -> float:
        if abs(value := float(spelling)) < float("inf"):
            return value
        raise ValueError(f"{spelling[:40]} is not a finite number")

    if len(text) > MAX_SCHEMA_CHARACTERS:
        raise TooComplex(f"it is longer than {MAX_SCHEMA_CHARACTERS:,} characters")
    try:
        return json.loads(text.removeprefix("\ufeff"), parse_float=finite, parse_constant=finite)
    except ValueError as error:
        raise RequestError(f"json_schema: it is not JSON: {error}", param="json_schema") from None
