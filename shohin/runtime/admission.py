"""From what a caller sent to a request that the planner can run, or to the reason why not."""

import operator
import secrets
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

import msgspec

from shohin.errors import OverloadedError, RequestError
from shohin.grammar import Constraint
from shohin.models.tokenizer import PLAIN_MARK
from shohin.runtime.constraining import Constrainer, shapes_output
from shohin.runtime.language import Language
from shohin.runtime.logs import Log
from shohin.runtime.options import GenerationOptions
from shohin.runtime.sequence import Request
from shohin.runtime.settings import EngineSettings
from shohin.runtime.text import Stops


class Conversation(msgspec.Struct, frozen=True):
    messages: Sequence[Mapping[str, Any]]
    tools: Sequence[Mapping[str, Any]] | None = None
    variables: Mapping[str, Any] | None = None


Prompt = str | Sequence[int] | Conversation


class Backlog(msgspec.Struct, frozen=True):
    """The requests that have yet to run, and their prompt tokens."""

    requests: int = 0
    tokens: int = 0


class Admission:
    def __init__(self, language: Language, settings: EngineSettings, context: int) -> None:
        self._language = language
        self._settings = settings
        self._context = context
        self._constrainer = Constrainer(language)

    def check_room(self, backlog: Backlog, tokens: int = 0) -> None:
        """An empty queue takes any prompt, since one that it refused could never succeed."""
        if backlog.requests >= self._settings.max_queued_requests:
            raise OverloadedError(f"the queue is full: {backlog.requests} requests are waiting")
        if backlog.requests and backlog.tokens + tokens > self._settings.max_queued_tokens:
            raise OverloadedError(f"the queue is full: {backlog.tokens} prompt tokens are waiting")

    def prepare(
        self, prompt: Prompt, options: GenerationOptions, log: Log, constraints: Sequence[Constraint] = ()
    ) -> Request:
        """Render, tokenize, check and compile. This can take a while, and is safe on any thread."""
        self._language.check_ids(options.logit_bias or (), "logit_bias")
        param = "messages" if isinstance(prompt, Conversation) else "prompt"
        try:
            tokens = self._encode(prompt)
        except UnicodeEncodeError:
            raise RequestError(f"{param}: a lone surrogate is not valid text", param=param) from None
        if not tokens:
            raise RequestError("the prompt is empty", param=param)
        room = self._context - len(tokens)
        if room < (options.max_tokens != 0):
            raise self._too_long(str(len(tokens)), param)
        ceilings = room, options.max_tokens, self._settings.max_tokens
        max_tokens = min(ceiling for ceiling in ceilings if ceiling is not None)
        is_chat = isinstance(prompt, Conversation)
        is_thinking = self._language.reasoning_after(tokens, is_chat=is_chat) == "open"
        matchers = []
        if constraints or options.needs_matcher:
            matchers = self._constrainer.matchers(options, constraints, tokens, max_tokens, is_chat=is_chat)
        shaped = shapes_output(options, constraints)
        echo = ""
        if options.echo:
            echo = prompt if isinstance(prompt, str) else self._language.detokenize(tokens)
        return Request(
            language=self._language,
            prompt=tokens,
            echo=echo,
            options=options,
            sampling=self._language.profiles.settle(options, is_thinking=is_thinking),
            max_tokens=max_tokens,
            seed=secrets.randbits(64) if options.seed is None else options.seed,
            stops=Stops(options.stop, self._language.control_ids),
            # A completion continues its prompt, and a constraint gives the exact text.
            drops_space=isinstance(prompt, Conversation) and not shaped and self._language.pads_text,
            # Without the cache, a salt that equals no other still lets the choices share their prompt.
            salt=options.cache_salt if self._settings.prefix_cache else object(),
            log=log,
            matchers=matchers,
            shaped=shaped,
        )

    def _encode(self, prompt: Prompt) -> list[int]:
        if isinstance(prompt, Conversation):
            if self._language.template is None:
                raise RequestError(f"{self._language.model_name} has no chat template", param="messages")
            text = self._language.template.render(prompt.messages, prompt.tools, prompt.variables)
            return self._tokenize(text, "messages")
        if isinstance(prompt, str):
            return self._tokenize(prompt, "prompt")
        try:
            if len(prompt) > self._context:
                raise self._too_long(str(len(prompt)), "prompt")
            tokens = [operator.index(token) for token in prompt]
        except TypeError:
            raise RequestError("prompt: expected text or a list of token ids", param="prompt") from None
        self._language.check_ids(tokens, "prompt")
        return tokens

    def _tokenize(self, text: str, param: str) -> list[int]:
        """Text that cannot fit however it is cut is refused before the work of cutting it."""
        if (fewest := len(text.replace(PLAIN_MARK, "").encode()) // self._longest_token) > self._context:
            raise self._too_long(f"at least {fewest}", param)
        return self._language.tokenizer.encode(text, add_bos=True, parse_control=True)

    @cached_property
    def _longest_token(self) -> int:
        return max(map(len, self._language.tokenizer.token_bytes))

    def _too_long(self, count: str, param: str) -> RequestError:
        # Clients such as LiteLLM recognise this error by its first words.
        return RequestError(
            f"This model's maximum context length is {self._context} tokens. However, the prompt has "
            f"{count} tokens, which leaves no room for an answer.",
            param=param,
            code="context_length_exceeded",
        )
