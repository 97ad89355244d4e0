"""An admitted request, and the sequence of tokens behind each of its choices."""

from __future__ import annotations

import time
from collections.abc import Hashable
from dataclasses import dataclass, field

from shohin.errors import ShohinError
from shohin.grammar import Matcher
from shohin.kernels.batch import Draw
from shohin.kernels.kv import KvPrecision
from shohin.runtime.constraining import Verdict
from shohin.runtime.kv_policy import LEVELS, KvCacheLevel
from shohin.runtime.language import Language
from shohin.runtime.logs import Log
from shohin.runtime.options import GenerationOptions
from shohin.runtime.pages import PageTable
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
from shohin.runtime.speculation.history import History
from shohin.runtime.speculation.lookup import NgramIndex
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
    max_tokens: int  # within every ceiling, and the context
    seed: int
    stops: Stops
    drops_space: bool  # whether a space before the answer is only the tokenizer's padding
    thinking: list[Thinking]  # one for each choice of a chat in which the model may think, or none
    salt: Hashable
    landmarks: tuple[int, ...]  # of the prompt, if a later one may want to resume there
    log: Log
    matchers: list[Matcher]  # one for each choice, or none
    shaped: bool  # whether they constrain more than the answer's length
    admitted_at: float = field(default_factory=time.perf_counter)
    rates: RequestRateTracker = field(default_factory=RequestRateTracker)
    prompt_index: NgramIndex | None = None  # the drafter's

    # The planner keeps the rest.
    arrival: int = 0
    queued: bool = True  # until it first runs
    paused: bool = False
    sequences: list[Sequence] = field(default_factory=list)  # the unfinished ones
    prompt_logprobs: list[TokenLogprob] = field(default_factory=list)
    cached_tokens: int = 0
    completion_tokens: int = 0
    kv_loss: KvPrecision = KvPrecision.F16  # of the page tables that it has given up
    drafts: int = 0
    drafted_tokens: int = 0
    accepted_tokens: int = 0
    error: ShohinError | None = None  # of its constraint, or of its logits
    final_rates: RequestRates | None = None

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


class Sequence:
    """Some tokens, of which the first `computed` have their keys and values in `table`'s pages.

    A plan lends it to the device's actors, which change only its matcher and its history.
    """

    def __init__(self, request: Request, index: int) -> None:
        options, language = request.options, request.language
        self.request = request
        self.index = index
        self.rank = request.arrival, index  # the lowest runs first and is preempted last
        self.tokens = request.prompt.copy()
        self.computed = 0
        self.table = PageTable(request.salt, options.pin_fp16, request.landmarks)
        self.was_preempted = False
        sampler = make_sampler(request.sampling, request.seed, index, language.tokenizer.vocab_size)
        self.draws = Draws(sampler, request.sampling, options.logit_bias or {}, request.prompt)
        self.wants_logprobs = options.wants_logprobs
        self._tokenizer = language.tokenizer
        self.matcher = request.matchers[index] if request.matchers else None
        self.history: History | None = None
        self.stop_tokens = frozenset() if options.ignore_eos else language.stop_tokens
        if self.matcher:  # a constraint outranks ignore_eos
            self.stop_tokens = self.matcher.stop_tokens
        self._text = OutputText(request.stops, drop_space=request.drops_space)
        self._thinking = request.thinking[index] if request.thinking else None
        if options.echo and self.wants_logprobs and not request.prompt_logprobs:
            first = self.tokens[0]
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

    def next_draw(self, drafted: list[int]) -> Draw:
        """For the token after `drafted`, which the matcher must have consumed."""
        draw = self.draws.after(drafted)
        return Draw(draw.sampler, draw.adjustments, self.matcher.mask()) if self.matcher else draw

    def echo(self) -> Delta:
        request = self.request
        logprobs = tuple(request.prompt_logprobs) if self.wants_logprobs else None
        return Delta(self.index, request.echo, tuple(request.prompt), logprobs)

    def append(self, token: int, logprob: TokenLogprob | None, verdict: Verdict | None) -> Delta:
        """Take the token that was drawn after the last one. `verdict` is the matcher's, if it ends there."""
        request = self.request
        if not request.max_tokens:
            return self._end("cut short")
        request.completion_tokens += 1
        if token in self.stop_tokens:
            return self._end(verdict or "complete", token)
        self.tokens.append(token)
        self.draws.record(token)
        last = verdict is not None or self.generated == request.max_tokens
        control = token if token in self._tokenizer.control_tokens else None
        thought, data = "", self._tokenizer.token_bytes[token] if control is None else b""
        if self._thinking and not self._thinking.is_over:  # stop strings never see the thinking
            thought, data = self._thinking.feed(token, data, last=last)
            control = control if self._thinking.is_over else None
        text = self._text.feed(data, control=control, last=last)
        reason, stop = self._reasons(verdict) if last or self._text.stopped_by else (None, None)
        return Delta(self.index, text, (token,), (logprob,) if logprob else None, reason, stop, thought)

    def _end(self, verdict: Verdict, token: int | None = None) -> Delta:
        thought, data = self._thinking.feed(None, b"", last=True) if self._thinking else ("", b"")
        text = self._text.feed(data, control=token, last=True)
        return Delta(
            self.index, text, (), () if self.wants_logprobs else None, *self._reasons(verdict), thought
        )

    def _reasons(self, verdict: Verdict | None) -> tuple[FinishReason, str | None]:
        if stop := self._text.stopped_by:
            matcher = self.matcher if self.request.shaped else None
            is_whole = matcher is None or (verdict != "cut short" and matcher.is_satisfied_before(stop))
            return "stop" if is_whole else "length", stop
        if verdict == "complete":
            return "stop", GRAMMAR_COMPLETE if self.request.shaped else None
        return "length", None
