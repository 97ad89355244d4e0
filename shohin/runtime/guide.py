"""One sequence's matcher, kept in step with its tokens. Whatever it raises ends only its own request."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import TypeVar

from shohin.errors import EngineError, RequestError, ShohinError
from shohin.grammar import Matcher
from shohin.grammar.vocabulary import Mask
from shohin.runtime.plan import Clock, Ruling, Terms, Verdict

Value = TypeVar("Value")

_FADING = 0.5  # of a slow mask's weight in `seconds`, with each ruling
_LONGEST_FOR_A_GUESS = 0.02  # seconds; after a mask that took more, a draft goes no further


class Guide:
    """For one thread at a time: the masker's, a helper's, or on loan the drafter's."""

    def __init__(self, matcher: Matcher, terms: Terms, token_bytes: Sequence[bytes], clock: Clock) -> None:
        self.terms = terms
        self.mask = matcher.mask()  # for the token after those that stand; admission has made the first
        self.seconds = 0.0  # that the next mask may take, judging by the last few
        self._matcher, self._token_bytes, self._clock = matcher, token_bytes, clock
        self._stops = {stop: stop.encode() for stop in terms.stops}
        self._tail = b""  # of the answer, as far back as a stop string could begin
        self._guesses = 0
        self._fault: BaseException | None = None

    @property
    def may_be_slow(self) -> bool:
        return self._matcher.may_be_slow

    def rule(self, tokens: Sequence[int]) -> Ruling:
        """Take the tokens that stand, all but the last of which were guessed, and make the next mask."""
        self.seconds *= _FADING
        try:
            if self._fault:
                raise self._fault
            self.keep_guesses(len(tokens) - 1)
            self._guesses = 0
            verdict = self._timed(self._advance, tokens[-1])
            self.mask = self._matcher.mask()
            return Ruling(self.mask, verdict, self._whole_before(tokens) if self._stops else frozenset())
        except ShohinError as error:
            return Ruling(error=error)
        except BaseException as error:  # a panic in native code is not an Exception
            self.terms.log.exception("masking failed")
            return Ruling(error=EngineError(f"the constraint could not be applied: {error!r}"))

    def guess(self, token: int) -> bool:
        """Take a drafted token, if it is allowed and the answer can go on after it."""
        before = self._guesses
        if self.seconds <= _LONGEST_FOR_A_GUESS:
            with self._confined():
                if self._timed(self._try, token):
                    return True
        self.keep_guesses(before)
        return False

    def mask_after_guesses(self) -> Mask | None:
        return self._matcher.mask()

    def keep_guesses(self, count: int) -> None:
        with self._confined():
            self._matcher.rollback(self._guesses - count)
        self._guesses = count

    def forced_token(self) -> int | None:
        """The next token of the text that the grammar forces, if there is any."""
        with self._confined():
            return next(iter(self._matcher.forced_tokens(1)), None)
        return None

    def _advance(self, token: int) -> Verdict | None:
        matcher = self._matcher
        if not matcher.consume(token):
            raise EngineError("the model gave no usable logit for any token that the constraint allows")
        if not matcher.is_complete:
            return None
        return "cut short" if matcher.was_steered else "complete"

    def _try(self, token: int) -> bool:
        if not self._matcher.consume(token):
            return False
        self._guesses += 1
        return not self._matcher.is_complete

    def _timed(self, step: Callable[[int], Value], token: int) -> Value:
        began = self._clock()
        outcome = step(token)
        self.seconds = max(self.seconds, self._clock() - began)
        return outcome

    def _whole_before(self, tokens: Sequence[int]) -> frozenset[str]:
        text = self._tail + b"".join(self._token_bytes[token] for token in tokens)
        self._tail = text[-max(map(len, self._stops.values())) :]
        found = (stop for stop, spelling in self._stops.items() if spelling in text)
        return frozenset(filter(self._matcher.is_satisfied_before, found))

    @contextmanager
    def _confined(self) -> Iterator[None]:
        try:
            yield
        except RequestError:
            pass  # the request fails only if the target comes this way too
        except BaseException as error:
            self._fault = self._fault or error
