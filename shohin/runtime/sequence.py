"""An admitted request, and the sequence of tokens behind each of its choices."""

from __future__ import annotations

import time
from collections.abc import Hashable
from concurrent.futures import Future
from dataclasses import dataclass, field
from functools import cache, partial
from typing import NamedTuple

import msgspec

from shohin.errors import ShohinError
from shohin.grammar import Matcher
from shohin.kernels.kv import KvPrecision
from shohin.runtime.gallery import Gallery
from shohin.runtime.kv_policy import LEVELS, KvCacheLevel
from shohin.runtime.language import Language
from shohin.runtime.logs import Log
from shohin.runtime.options import GenerationOptions
from shohin.runtime.pages import PageTable
from shohin.runtime.plan import Newcomer, Ruling, Terms, Verdict
from shohin.runtime.rates import RequestRates, RequestRateTracker
from shohin.runtime.results import (
    GRAMMAR_COMPLETE,
    Delta,
    FinishReason,
    GenerationMetrics,
    TokenLogprob,
    Usage,
)
from shohin.runtime.sampling import Draws, make_sampler
from shohin.runtime.speculation.lookup import index_prompt
from shohin.runtime.text import OutputText, Stops
from shohin.runtime.thinking import Thinking
from shohin.sampling import Sampling


@dataclass(eq=False, slots=True)
class Request:
    language: Language
    prompt: list[int]
    echo: str  # the prompt as text, if it is to be echoed
    options: GenerationOptions
    sampling: Sampling  # the options' own, and the model's for the rest
    draws: Draws  # for each choice to fork
    max_tokens: int  # within every ceiling, and the context
    seed: int
    stops: Stops
    drops_space: bool  # whether a space before the answer is only padding
    thinking: list[Thinking]  # one for each choice of a chat in which the model may think, or none
    salt: Hashable
    landmarks: tuple[int, ...]  # of the prompt, if a later one may want to resume there
    log: Log
    matchers: list[Matcher]  # one for each choice, or none
    shaped: bool  # whether they constrain more than the answer's length
    gallery: Gallery | None  # if it has pictures
    admitted_at: float = field(default_factory=time.perf_counter)
    rates: RequestRateTracker = field(default_factory=RequestRateTracker)
    stop_tokens: frozenset[int] = field(init=False)
    has_costly_draws: bool = field(init=False)
    terms: Terms = field(init=False)

    # The scheduler keeps the rest.
    arrival: int = 0
    begun_choices: int = 0
    queued: bool = True  # until it first runs
    paused: bool = False
    sequences: list[Sequence] = field(default_factory=list)  # the unfinished ones
    prompt_logprobs: list[TokenLogprob] = field(default_factory=list)
    echoed: Delta | None = None
    cached_tokens: int = 0
    completion_tokens: int = 0
    kv_loss: KvPrecision = KvPrecision.F16  # of the page tables that it has given up
    drafts: int = 0
    drafted_tokens: int = 0
    accepted_tokens: int = 0
    error: ShohinError | None = None  # of its constraint, or of its logits
    final_rates: RequestRates | None = None

    def __post_init__(self) -> None:
        options = self.options
        self.stop_tokens = frozenset() if options.ignore_eos else self.language.stop_tokens
        if self.matchers:  # a constraint outranks ignore_eos
            self.stop_tokens = self.matchers[0].stop_tokens
        self.has_costly_draws = options.wants_logprobs or len(self.draws) > 0
        self.terms = Terms(
            prompt=self.prompt,
            index_prompt=cache(partial(index_prompt, self.prompt)),
            max_tokens=self.max_tokens,
            stop_tokens=self.stop_tokens,
            stops=options.stop if self.shaped else (),
            top_logprobs=options.top_logprobs if options.wants_logprobs else None,
            salt=self.salt,
            landmarks=self.landmarks,
            log=self.log,
            gallery=self.gallery,
        )

    @property
    def usage(self) -> Usage:
        thought = sum(each.tokens for each in self.thinking)
        return Usage(len(self.prompt), self.completion_tokens, self.cached_tokens, thought)

    @property
    def kv_precision(self) -> KvCacheLevel:
        """The lowest that has shaped the answer so far."""
        return LEVELS[max([self.kv_loss, *(sequence.table.loss for sequence in self.sequences)])]

    @property
    def metrics(self) -> GenerationMetrics:
        rates = self.rates.snapshot()
        return GenerationMetrics(
            tokens_per_second=rates.tokens_per_second,
            acceptance_rate=100 * self.accepted_tokens / max(1, self.drafted_tokens),
            ttft_ms=1000 * (rates.queue_wait_seconds or 0.0),
            grammar_constrained=self.shaped,
            speculative_iterations=self.drafts,
        )

    def finish(self, outcome: str) -> RequestRates:
        """Stop the clock and log the end."""
        rates = self.final_rates = self.rates.snapshot()
        self.log.info(
            "request ended",
            outcome=outcome,
            prompt_tokens=len(self.prompt),
            cached_tokens=self.cached_tokens,
            completion_tokens=self.completion_tokens,
            kv_precision=self.kv_precision.value,
            first_token_seconds=rates.queue_wait_seconds and round(rates.queue_wait_seconds, 6),
            tokens_per_second=round(rates.tokens_per_second, 1),
            seconds=round(rates.elapsed_seconds, 6),
        )
        return rates


class Held(NamedTuple):
    """What is known of a sequence's last token while its ruling is being made."""

    logprob: TokenLogprob | None
    ruling: Future[Ruling]
    since: float


class Sequence:
    """Some tokens, of which the first `computed` have their keys and values in `table`'s pages.

    It is the scheduler's alone. The other actors know it by its number.
    """

    def __init__(self, request: Request, index: int, number: int) -> None:
        options, language = request.options, request.language
        self.request = request
        self.index = index
        self.number = number
        self.rank = request.arrival, index  # the lowest runs first and is preempted last
        self.tokens = request.gallery.stamped(request.prompt) if request.gallery else request.prompt.copy()
        self.computed = 0
        self.table = PageTable(request.salt, options.pin_fp16, request.landmarks)
        self.was_preempted = self.is_over = False
        self.last_step: int | None = None  # that it had a share in
        self.held: Held | None = None
        self.sits_out = False  # until that ruling comes
        self.is_stuck = False  # it has waited so long that it gives way, as a paused request does
        self.wants_logprobs = options.wants_logprobs
        self._tokenizer = language.tokenizer
        self._text = OutputText(request.stops, drop_space=request.drops_space)
        self._thinking = request.thinking[index] if request.thinking else None
        if options.echo and self.wants_logprobs and not request.prompt_logprobs:
            first = request.prompt[0]
            request.prompt_logprobs.append(TokenLogprob(first, self._tokenizer.token_bytes[first], None))

    @property
    def lag(self) -> int:
        return len(self.tokens) - self.computed

    @property
    def generated(self) -> int:
        return len(self.tokens) - len(self.request.prompt)

    @property
    def tokens_left(self) -> int:
        return self.request.max_tokens - self.generated

    @property
    def first_drawn(self) -> int:
        """The first position whose logits are still needed, so that no cache can stand in for it."""
        scored = len(self.request.prompt_logprobs)
        return (scored if 0 < scored < len(self.request.prompt) else len(self.tokens)) - 1

    @property
    def is_idle(self) -> bool:
        return self.sits_out or self.request.paused

    def introduce(self) -> Newcomer:
        request = self.request
        sampler = make_sampler(request.sampling, request.seed, self.index, self._tokenizer.vocab_size)
        matcher = request.matchers[self.index] if request.matchers else None
        return Newcomer(self.number, request.terms, partial(request.draws.fork, sampler), matcher)

    def echo(self) -> Delta:
        request = self.request
        if request.echoed is None:  # the choices share it
            logprobs = tuple(request.prompt_logprobs) if self.wants_logprobs else None
            request.echoed = Delta(0, request.echo, tuple(request.prompt), logprobs)
        return msgspec.structs.replace(request.echoed, index=self.index)

    def append(self, token: int, logprob: TokenLogprob | None, ruling: Ruling) -> Delta:
        """Take the token that was drawn after the last one."""
        request, verdict = self.request, ruling.verdict
        if not request.max_tokens:
            return self._end("cut short", ruling)
        request.completion_tokens += 1
        if token in request.stop_tokens:
            return self._end(verdict or "complete", ruling, token)
        self.tokens.append(token)
        last = verdict is not None or self.generated == request.max_tokens
        control = token if token in self._tokenizer.control_tokens else None
        thought, data = "", self._tokenizer.token_bytes[token] if control is None else b""
        if self._thinking and not self._thinking.is_over:  # stop strings never see the thinking
            thought, data = self._thinking.feed(token, data, last=last)
            control = control if self._thinking.is_over else None
        text = self._text.feed(data, control=control, last=last)
        reason, stop = self._reasons(verdict, ruling) if last or self._text.stopped_by else (None, None)
        return Delta(self.index, text, (token,), (logprob,) if logprob else None, reason, stop, thought)

    def _end(self, verdict: Verdict, ruling: Ruling, token: int | None = None) -> Delta:
        thought, data = self._thinking.feed(None, b"", last=True) if self._thinking else ("", b"")
        text = self._text.feed(data, control=token, last=True)
        return Delta(
            self.index,
            text,
            (),
            () if self.wants_logprobs else None,
            *self._reasons(verdict, ruling),
            thought,
        )

    def _reasons(self, verdict: Verdict | None, ruling: Ruling) -> tuple[FinishReason, str | None]:
        if stop := self._text.stopped_by:
            is_constrained = self.request.shaped and self.request.matchers
            is_whole = not is_constrained or (verdict != "cut short" and stop in ruling.whole_before)
            return "stop" if is_whole else "length", stop
        if verdict == "complete":
            return "stop", GRAMMAR_COMPLETE if self.request.shaped else None
        return "length", None
