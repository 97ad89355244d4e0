"""From a request's options to its matchers."""

from collections.abc import Sequence
from typing import Any

from shohin.errors import RequestError
from shohin.grammar import (
    AllowListConstraint,
    Compiler,
    Constraint,
    GrammarVocabulary,
    LengthConstraint,
    Matcher,
    Spec,
    TokenConstraint,
)
from shohin.runtime.language import Language
from shohin.runtime.options import GenerationOptions


class Constrainer:
    """Its methods block while a grammar compiles, so they are for a thread that nothing else needs."""

    def __init__(self, language: Language, *, is_shared: bool) -> None:
        """Indexing the vocabulary holds the GIL, so it is done now if it could later stall a stream."""
        self._language, tokenizer = language, language.tokenizer
        vocabulary = GrammarVocabulary(
            tokenizer.token_bytes,
            tokenizer.control_tokens,
            language.stop_tokens,
            tokenizer.encode,
            language.think_open,
            language.think_close,
        )
        self._compiler = Compiler(vocabulary)
        if is_shared:
            vocabulary.engine  # noqa: B018 - it is cached

    def matchers(
        self,
        options: GenerationOptions,
        constraints: Sequence[Constraint],
        prompt: Sequence[int],
        max_tokens: int,
        *,
        is_chat: bool,
    ) -> list[Matcher]:
        """One for each choice, or none if nothing is constrained."""
        reasoning = self._language.reasoning_after(prompt, is_chat=is_chat)
        if options.ignore_eos and not (options.describes_output or constraints):
            if options.thinking_budget is not None and reasoning != "off":
                raise RequestError("thinking_budget: it cannot go with ignore_eos", param="thinking_budget")
            return []  # an answer that ignores end tokens has its minimum anyway
        spec = Spec(
            regex=options.regex,
            choice=options.choice,
            grammar=options.grammar,
            json_schema=options.json_schema,
            json_object=options.json_object,
            min_tokens=options.min_tokens,
            constraints=constraints,
        )
        first = self._compiler.matcher(
            spec,
            max_tokens=max_tokens,
            close_on_length=options.close_on_length,
            reasoning=reasoning,
            thinking_budget=options.thinking_budget,
        )
        if first is None:
            return []
        first.mask()  # now, so that a failure is a refusal
        return [first, *(first.twin() for _ in range(options.n - 1))]


def as_constraints(given: Any) -> tuple[Constraint, ...]:
    """None, one constraint or several. The compiler refuses whatever among them is not a constraint."""
    if given is None:
        return ()
    return tuple(given) if isinstance(given, list | tuple) else (given,)


def shapes_output(options: GenerationOptions, constraints: Sequence[Constraint]) -> bool:
    """Whether more than the length of the answer is constrained."""
    return options.describes_output or not all(isinstance(each, LengthConstraint) for each in constraints)


def calls_out(constraints: Sequence[Constraint]) -> bool:
    """Whether any is the caller's own code, which may take any time."""
    return any(
        isinstance(each, TokenConstraint) and not isinstance(each, AllowListConstraint)
        for each in constraints
    )
