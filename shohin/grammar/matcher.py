"""What one sequence may generate next, under all of its constraints."""

import operator
from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple, TypeVar

import msgspec
import numpy as np

from shohin.errors import RequestError
from shohin.grammar.constraints import AllowListConstraint, TokenConstraint
from shohin.grammar.cursor import Cursor
from shohin.grammar.tags import Tag
from shohin.grammar.vocabulary import GrammarVocabulary, Mask, allows

Reasoning = Literal["off", "optional", "open"]
# While a spelt tag is half written, the text is "undecided" if it could be an answer too, else "opening".
_Phase = Literal["undecided", "opening", "thinking", "answering", "stopped"]
_FIRST_PHASE: dict[Reasoning, _Phase] = {"off": "answering", "optional": "undecided", "open": "thinking"}
_REMEMBERED = 24  # masks kept, so that going back over a draft computes none twice
_MAX_PROPOSED_CHARACTERS = 256
_T = TypeVar("_T")


class Rulebook(msgspec.Struct, frozen=True):
    """A request's constraints, checked against each other and against its budget."""

    vocabulary: GrammarVocabulary
    start: Cursor | None  # it never moves
    constraints: Sequence[TokenConstraint]
    stop_tokens: frozenset[int]
    max_tokens: int  # thinking included
    min_answer: int
    max_answer: int
    steer: bool
    fitting: AllowListConstraint | None  # those of an allow list's sequences that there is room for
    never_closed: bytes | None  # see Source
    reasoning: Reasoning
    opening: Tag | None
    closing: Tag | None
    last_thought: int  # the position at which thinking must begin to close


class _Stage(NamedTuple):
    """The situation after some tokens."""

    phase: _Phase
    answered: int  # tokens, without a stop token
    steered: bool
    begun: bytes = b""  # of the tag that would end this phase
    answer: tuple[int, ...] = ()  # while undecided, since thinking may yet take its place


class _Options(NamedTuple):
    mask: Mask | None
    complete: bool = False
    narrowed: bool = False  # for lack of budget


class Matcher:
    """Everything it says depends on the consumed tokens alone. For one thread at a time.

    Any method may raise RequestError, if a caller's constraint fails or a grammar proves too complex.
    """

    def __init__(self, rules: Rulebook) -> None:
        self._rules = rules
        self._vocabulary = rules.vocabulary
        self._cursor = rules.start and rules.start.twin()
        self._answer: list[int] = []
        self._stages = [_Stage(_FIRST_PHASE[rules.reasoning], 0, False)]
        self._known: dict[int, _Options] = {}  # by position, for the last few
        self._stop_bits = [(token >> 5, 1 << (token & 31)) for token in rules.stop_tokens]

    def twin(self) -> "Matcher":
        """For another choice of the request. This one must have consumed nothing; they share its mask."""
        twin = Matcher(self._rules)
        twin._known[0] = self._options()
        return twin

    @property
    def stop_tokens(self) -> frozenset[int]:
        """The vocabulary's, and any that a LengthConstraint adds."""
        return self._rules.stop_tokens

    @property
    def may_be_slow(self) -> bool:
        """Whether the next mask could take much longer than usual. It is quick to ask."""
        if not all(isinstance(each, AllowListConstraint) for each in self._rules.constraints):
            return True
        if self._cursor is None or self._stages[-1].phase == "thinking":
            return False
        return self._cursor.may_be_slow(self._tokens_left() - 1 if self._steers() else None)

    @property
    def is_thinking(self) -> bool:
        return self._stages[-1].phase == "thinking"

    @property
    def is_complete(self) -> bool:
        """Whether the sequence is over: it took a stop token, or only a stop token could follow."""
        return self._options().complete

    @property
    def is_satisfied(self) -> bool:
        """Whether the answer so far meets the constraints."""
        if self._cursor and not self._cursor.is_accepting:
            return False
        return all(_ask(each, each.is_satisfied, self._answer, bool) for each in self._rules.constraints)

    def is_satisfied_before(self, stop: str) -> bool:
        """Whether the answer would meet the constraints if it ended where `stop` first appears in it."""
        rules, texts = self._rules, self._vocabulary.texts
        kept = b"".join(texts[token] for token in self._answer).partition(stop.encode())[0]
        tokens, length = [], 0
        for token in self._answer:
            if length + len(texts[token]) > len(kept):
                break
            tokens.append(token)
            length += len(texts[token])
        spelt = self._vocabulary.tokens
        tokens += [spelt[byte] for byte in (bytes([value]) for value in kept[length:]) if byte in spelt]
        cursor = rules.start and rules.start.twin()
        if cursor and not (all(map(cursor.consume, tokens)) and cursor.is_accepting):
            return False
        return all(_ask(each, each.is_satisfied, tokens, bool) for each in rules.constraints)

    @property
    def was_steered(self) -> bool:
        """Whether the budget ruled out some token of the answer, which may then have been closed early."""
        return self._stages[-1].steered or (self.is_complete and self._options().narrowed)

    def mask(self) -> Mask | None:
        """The tokens that may come next, or None for all. It is never empty, and must not be changed."""
        return self._options().mask

    def consume(self, token: int) -> bool:
        """Take a token if the mask allows it. Otherwise return False and change nothing."""
        stage = self._stages[-1]
        options = self._options()
        if stage.phase == "stopped" or not 0 <= token < self._vocabulary.size:
            return False
        if options.mask is not None and not allows(options.mask, token):
            return False
        steered = stage.steered or options.narrowed
        if token in self._rules.stop_tokens:
            stage = _Stage("stopped", stage.answered, steered)
        elif stage.phase == "thinking":
            assert self._rules.closing
            stage = self._after_thought(stage.begun + self._rules.closing.spell(token))
        elif stage.phase != "answering" and (opening := self._after_opening(stage, token, steered)):
            stage = opening
        elif self._take(token):
            stage = _Stage("answering", stage.answered + 1, steered)
        else:
            return False
        self._known.pop(len(self._stages) - _REMEMBERED, None)
        self._stages.append(stage)
        return True

    def rollback(self, count: int) -> None:
        """Undo the last `count` consumed tokens."""
        if not 0 <= count < len(self._stages):
            raise ValueError(f"cannot roll back {count} of {len(self._stages) - 1} tokens")
        for _ in range(count):
            self._stages.pop()
            self._known.pop(len(self._stages), None)
        stage = self._stages[-1]
        self._cut(0 if stage.answer else stage.answered)
        for token in stage.answer:
            self._take(token)

    def forced_tokens(self, limit: int) -> list[int]:
        """Up to `limit` tokens that spell what must come next, for a draft. They are not consumed.

        Each is allowed in its turn, though the model may choose to spell the same text with other tokens.
        """
        forced: list[int] = []
        try:
            while len(forced) < limit and not self.is_complete:
                before = len(forced)
                for token in self._propose()[: limit - before]:
                    if not self.consume(token):
                        break
                    forced.append(token)
                if len(forced) == before:
                    break
        finally:
            self.rollback(len(forced))
        return forced

    def _take(self, token: int) -> bool:
        if taken := self._cursor is None or self._cursor.consume(token):
            self._answer.append(token)
        return taken

    def _cut(self, length: int) -> None:
        del self._answer[length:]
        if self._cursor:
            self._cursor.rewind(length)

    def _after_thought(self, text: bytes) -> _Stage:
        """`text` is how the thinking now ends."""
        tag = self._rules.closing
        assert tag
        return (
            _Stage("answering", 0, False)
            if tag.text in text
            else _Stage("thinking", 0, False, tag.begun_by(text))
        )

    def _after_opening(self, stage: _Stage, token: int, steered: bool) -> _Stage | None:
        """None if the token has no part in the opening tag."""
        if (tag := self._rules.opening) is None:
            return None
        if (text := stage.begun + tag.spell(token)).startswith(tag.text):
            self._cut(0)
            return self._after_thought(text.removeprefix(tag.text))
        if not tag.text.startswith(text):
            return None
        if stage.phase == "undecided":
            mask = self._answer_options().mask
            if (mask is None or allows(mask, token)) and self._take(token):
                return _Stage("undecided", stage.answered + 1, steered, text, tuple(self._answer))
        self._cut(0)
        return _Stage("opening", 0, False, text)

    def _propose(self) -> Sequence[int]:
        if self._cursor and self._stages[-1].phase == "answering" and not self._rules.constraints:
            text = self._cursor.forced_bytes().decode(errors="ignore")
            return self._vocabulary.encode(text[:_MAX_PROPOSED_CHARACTERS]) if text else ()
        if (mask := self.mask()) is None or np.count_nonzero(mask) != 1:
            return ()
        word = int(mask.argmax())
        bits = mask.item(word)
        return () if bits & bits - 1 else [32 * word + bits.bit_length() - 1]

    def _options(self) -> _Options:
        position = len(self._stages) - 1
        if position not in self._known:
            self._known[position] = self._find_options(position)
        return self._known[position]

    def _find_options(self, position: int) -> _Options:
        rules, vocabulary, stage = self._rules, self._vocabulary, self._stages[-1]
        if stage.phase == "stopped":
            return _Options(vocabulary.mask_of(rules.stop_tokens), complete=True)
        if stage.phase == "thinking":
            assert rules.closing
            if position >= rules.last_thought:
                return _Options(rules.closing.onward(stage.begun, rules.closing.cost(stage.begun)))
            if not (self._cursor or rules.constraints or rules.min_answer):
                return _Options(None)
            return _Options(
                self._set_stops(vocabulary.everything() & ~rules.closing.overrunning(stage.begun), False)
            )
        if stage.phase == "answering" or (tag := rules.opening) is None:
            return self._answer_options()
        opening = tag.onward(stage.begun, min(max(rules.last_thought - position, 0), tag.most_tokens + 1))
        if stage.phase == "opening":
            return _Options(opening)
        options = self._answer_options()
        if options.mask is None and rules.last_thought >= len(tag.text):
            return options
        mask = vocabulary.everything() if options.mask is None else options.mask
        finishing = tag.onward(stage.begun, 1) | tag.overrunning(stage.begun)
        return options._replace(mask=mask & ~finishing | opening)

    def _tokens_left(self) -> int:
        return min(self._rules.max_tokens - len(self._stages) + 1, self._rules.max_answer - len(self._answer))

    def _answer_options(self) -> _Options:
        rules, answered = self._rules, len(self._answer)
        mask, narrowed = None, False
        if self._cursor:
            mask = self._cursor.mask()
            if (
                self._steers()
                and (affordable := self._cursor.affordable(mask, self._tokens_left())) is not None
            ):
                mask, narrowed = affordable, True
        for each in rules.constraints:
            if (allowed := _ask(each, each.allowed_tokens, self._answer, self._to_mask)) is not None:
                mask = allowed if mask is None else mask & allowed
        if rules.fitting and mask is not None:
            fitting = mask & self._vocabulary.mask_of(rules.fitting.allowed_tokens(self._answer))
            mask, narrowed = fitting, not np.array_equal(fitting, mask)
        satisfied = self.is_satisfied
        if answered >= rules.max_answer:
            return _Options(self._vocabulary.mask_of(rules.stop_tokens), complete=True, narrowed=True)
        may_stop = satisfied and answered >= rules.min_answer
        if mask is None and may_stop:
            return _Options(None)
        mask = self._set_stops(self._vocabulary.everything() if mask is None else mask, False)
        if np.count_nonzero(mask):
            return _Options(self._set_stops(mask, True) if may_stop else mask, narrowed=narrowed)
        if not satisfied:
            problem = f"no token can follow the first {answered} of the answer, which may not end there"
            raise RequestError(f"constraints: {problem}", param="constraints", code="constraint_failed")
        return _Options(self._set_stops(mask, True), complete=True, narrowed=narrowed)

    def _steers(self) -> bool:
        if (exempt := self._rules.never_closed) is None or not self._rules.steer:
            return self._rules.steer
        beginning = b"".join(self._vocabulary.texts[token] for token in self._answer[: len(exempt)])
        return not beginning.startswith(exempt)

    def _set_stops(self, mask: Mask, allowed: bool) -> Mask:
        for word, bit in self._stop_bits:
            mask[word] = mask.item(word) | bit if allowed else mask.item(word) & ~bit
        return mask

    def _to_mask(self, allowed: Any) -> Mask | None:
        size = self._vocabulary.size
        if allowed is None:
            return None
        if isinstance(allowed, np.ndarray) and allowed.dtype == np.bool_:
            if allowed.shape != (size,):
                raise ValueError(f"flags of shape {allowed.shape} do not fit {size} tokens")
            return self._vocabulary.pack(allowed)
        tokens = list(map(operator.index, allowed))
        if tokens and not 0 <= min(tokens) <= max(tokens) < size:
            raise ValueError(f"a token id is outside the vocabulary of {size}")
        return self._vocabulary.mask_of(tokens)


def _ask(
    constraint: TokenConstraint,
    question: Callable[[Sequence[int]], object],
    output: Sequence[int],
    convert: Callable[[Any], _T],
) -> _T:
    try:
        return convert(question(tuple(output)))
    except Exception as error:
        cause = f"{type(constraint).__name__} failed: {error!r}"
        raise RequestError(f"constraints: {cause}", param="constraints", code="constraint_failed") from error
