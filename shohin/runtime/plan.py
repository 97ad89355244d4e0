"""The work of one step, and its outcome. Nothing here changes once it is made."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from concurrent.futures import Future
from typing import Literal

import msgspec

from shohin.errors import ShohinError
from shohin.grammar import Matcher
from shohin.grammar.vocabulary import Mask
from shohin.kernels.batch import Slot
from shohin.kernels.kv import PAGE_TOKENS, PENDING_TOKENS
from shohin.kernels.weights import Bytes, Floats
from shohin.runtime.allocator import Move
from shohin.runtime.gallery import Gallery
from shohin.runtime.logs import Log
from shohin.runtime.results import TokenLogprob
from shohin.runtime.sampling import Draws

Clock = Callable[[], float]  # seconds; it decides what is drafted, so tests bring their own
NgramIndex = dict[tuple[int, ...], int]  # the position after each n-gram's latest occurrence

Source = Literal["grammar", "lookup", "model", "mtp"]
Verdict = Literal["complete", "cut short"]  # on an answer that is over; steering counts as cutting short


class Terms(msgspec.Struct, frozen=True, eq=False):
    """What the choices of a request share, and all that the device's actors know of it."""

    prompt: Sequence[int]
    index_prompt: Callable[[], NgramIndex]  # does its work at most once
    max_tokens: int
    stop_tokens: frozenset[int]
    stops: tuple[str, ...]  # that could cut a constrained answer short
    top_logprobs: int | None  # None if no log-probability is wanted
    salt: Hashable
    landmarks: tuple[int, ...]
    log: Log
    gallery: Gallery | None


class Newcomer(msgspec.Struct, frozen=True):
    """A sequence's first appearance. From then on, each actor follows its tokens from the steps."""

    sequence: int
    terms: Terms
    open_draws: Callable[[], Draws]
    matcher: Matcher | None  # the masker's from now on


class Share(msgspec.Struct, frozen=True):
    """One sequence's part in a step: `tokens` take the positions from `start` on."""

    sequence: int
    tokens: Sequence[int]
    start: int
    pages: tuple[int, ...]  # the same object from step to step, until a page changes
    slot: Slot | None
    scored: Sequence[int]  # the prompt's next tokens after the last few of these, for their log-probabilities
    draws: bool  # whether it reaches the sequence's end, so that a new token follows
    rows: Mapping[int, Floats] = {}  # of pictures, in place of some tokens, by their index

    @property
    def room(self) -> int:
        """How many more tokens it could take, as a draft."""
        end = len(self.pages) * PAGE_TOKENS
        if self.slot:
            end = min(end, self.slot.commits + PENDING_TOKENS)
        return end - self.start - len(self.tokens)


class Fill(msgspec.Struct, frozen=True):
    """Bytes from the disk, a row for each of some pages."""

    pages: tuple[int, ...]
    rows: Bytes


class Save(msgspec.Struct, frozen=True):
    """Pages whose bytes the disk is waiting for."""

    pages: tuple[int, ...]
    arithmetic: str  # if the executor's is another by now, `rows` is cancelled
    rows: Future[Bytes]


class Plan(msgspec.Struct, frozen=True):
    shares: tuple[Share, ...]  # none, if it only moves or copies pages, or says who has left
    moves: tuple[Move, ...]  # of pages, to be made before the shares are computed
    newcomers: tuple[Newcomer, ...]
    leavers: tuple[int, ...]
    has_prompts: bool
    copies: tuple[Fill | Save, ...] = ()  # to be made after the moves


class Proposal(msgspec.Struct, frozen=True):
    """Guesses at a sequence's next tokens, each with the mask that would follow it."""

    tokens: tuple[int, ...]
    masks: tuple[Mask | None, ...]
    sources: tuple[Source, ...]
    lookahead: int


class Gain(msgspec.Struct, frozen=True):
    """What a share brought."""

    tokens: Sequence[int] = ()  # the accepted guesses and one more; none if it had no draw, or a late mask
    logprobs: Sequence[TokenLogprob] = ()  # of the scored tokens and then of those, if they are wanted
    is_damaged: bool = False  # its logits were not finite
    hidden: Floats | None = None  # for a draft head: the state of each computed token that stands


class Ruling(msgspec.Struct, frozen=True):
    """What a sequence's constraint makes of its newest tokens."""

    mask: Mask | None = None  # for the next
    verdict: Verdict | None = None
    whole_before: frozenset[str] = frozenset()  # the stop strings at which the answer could rightly end
    error: ShohinError | None = None

    @property
    def goes_on(self) -> bool:
        return self.verdict is None and self.error is None


class Deferred(msgspec.Struct, frozen=True):
    """A ruling that another thread is making."""

    ruling: Future[Ruling]
    is_late: bool  # it will probably miss the next step's draw, so the sequence should sit that out
