"""From what a caller sent to a request that the planner can run, or to the reason why not."""

import operator
import secrets
from collections.abc import Callable, Hashable, Sequence
from functools import cached_property, partial

import msgspec

from shohin.errors import OverloadedError, RequestError
from shohin.grammar import Constraint, Reasoning
from shohin.models.picture import Picture
from shohin.models.tokenizer import PLAIN_MARK
from shohin.runtime.album import RECENT_PIXELS, Album
from shohin.runtime.checkpoints import landmarks
from shohin.runtime.constraining import Constrainer, shapes_output
from shohin.runtime.gallery import Gallery, with_places
from shohin.runtime.gap import Gap
from shohin.runtime.language import Language
from shohin.runtime.logs import Log
from shohin.runtime.options import GenerationOptions
from shohin.runtime.sampling import Draws
from shohin.runtime.sequence import Request
from shohin.runtime.settings import EngineSettings
from shohin.runtime.tally import Backlog
from shohin.runtime.text import Stops
from shohin.runtime.thinking import Thinking

MOST_ECHOED = 1 << 20  # tokens and their alternatives, over all choices
MOST_QUEUED_PIXELS = 1 << 28  # a gibibyte, as Pillow holds them


class ChatPrompt(msgspec.Struct, frozen=True):
    """A rendered conversation."""

    text: str
    is_continued: bool = False  # it ends inside the assistant's message, and not before it
    is_exact: bool = False  # the caller constrains the answer, so no padding is taken from it
    pictures: tuple[Picture, ...] = ()  # in the order in which the template was given them

    def in_full(self, language: Language) -> str:
        """With a token for each place that its pictures take."""
        return (
            with_places(self.text, self.pictures, language.sight)
            if language.sight and self.pictures
            else self.text
        )


WasDecoded = Callable[[Picture], bool]
# A chat is rendered where it is tokenized, given the context's length and the pictures that are at hand.
Prompt = str | Sequence[int] | Gap | Callable[[int, WasDecoded], ChatPrompt]


class Admission:
    def __init__(self, language: Language, settings: EngineSettings, context: int) -> None:
        self.language = language
        self._settings = settings
        self._context = context
        self._constrainer = Constrainer(language, is_shared=settings.max_sequences != 1)
        self._album = Album(RECENT_PIXELS if settings.prefix_cache else 0)

    def lack_of_room(self, backlog: Backlog, tokens: int = 0) -> OverloadedError | None:
        """An empty queue takes any prompt, since one that it refused could never succeed."""
        if backlog.requests >= self._settings.max_queued_requests:
            return OverloadedError(f"the queue is full: {backlog.requests} requests are waiting")
        if backlog.requests and backlog.tokens + tokens > self._settings.max_queued_tokens:
            return OverloadedError(f"the queue is full: {backlog.tokens} prompt tokens are waiting")
        if backlog.pixels >= MOST_QUEUED_PIXELS:
            return OverloadedError(f"the queue is full: pictures of {backlog.pixels} pixels are waiting")
        return None

    def prepare(
        self, prompt: Prompt, options: GenerationOptions, log: Log, constraints: Sequence[Constraint] = ()
    ) -> Request:
        """Render, tokenize, check and compile. This can take a while, and is safe on any thread."""
        self.language.check_ids(options.logit_bias or (), "logit_bias")
        if isinstance(prompt, Gap):
            if options.echo:
                raise RequestError("echo: it cannot go with a suffix", param="echo")
            prompt = prompt.write(self.language)
        was_decoded = partial(self._album.has, options.cache_salt)
        written = prompt(self._context, was_decoded) if callable(prompt) else prompt
        chat = written if isinstance(written, ChatPrompt) else None
        begins_turn = chat is not None and not chat.is_continued
        param = "messages" if chat else "prompt"
        try:
            tokens = self._encode(written)
        except UnicodeEncodeError:
            raise RequestError(f"{param}: a lone surrogate is not valid text", param=param) from None
        if not tokens:
            raise RequestError("the prompt is empty", param=param)
        room = self._context - len(tokens)
        if room < (options.max_tokens != 0):
            raise self._too_long(str(len(tokens)), param)
        if options.echo and (echoed := options.n * len(tokens) * (1 + options.top_logprobs)) > MOST_ECHOED:
            problem = (
                f"the choices would repeat {echoed:,} tokens and alternatives; the limit is {MOST_ECHOED:,}"
            )
            raise RequestError(f"echo: {problem}", param="echo", code="reply_too_large")
        ceilings = room, options.max_tokens, self._settings.max_tokens
        max_tokens = min(ceiling for ceiling in ceilings if ceiling is not None)
        reasoning = self.language.reasoning_after(tokens, is_chat=begins_turn)
        matchers = []
        if constraints or options.needs_matcher:
            matchers = self._constrainer.matchers(
                options, constraints, tokens, max_tokens, is_chat=begins_turn
            )
        echo = ""
        if options.echo:
            echo = prompt if isinstance(prompt, str) else self.language.detokenize(tokens)
        is_shared = self._settings.prefix_cache or options.n > 1
        sampling = self.language.profiles.settle(options, is_thinking=reasoning == "open")
        return Request(
            language=self.language,
            prompt=tokens,
            echo=echo,
            options=options,
            sampling=sampling,
            draws=Draws(sampling, options.logit_bias or {}, tokens),
            max_tokens=max_tokens,
            seed=secrets.randbits(64) if options.seed is None else options.seed,
            stops=Stops(options.stop, self.language.control_ids),
            drops_space=begins_turn and not (chat and chat.is_exact) and self.language.pads_answer,
            thinking=[
                self._thinking(chat, reasoning) for _ in range(options.n) if chat and reasoning != "off"
            ],
            # Without the cache, a salt that equals no other still lets the choices share their prompt.
            salt=options.cache_salt if self._settings.prefix_cache else object(),
            landmarks=landmarks(tokens, self.language.stop_tokens, self.language.think_open)
            if is_shared
            else (),
            log=log,
            matchers=matchers,
            shaped=shapes_output(options, constraints),
            gallery=self._gallery(tokens, chat.pictures, options.cache_salt) if chat else None,
        )

    def _gallery(self, tokens: list[int], pictures: Sequence[Picture], salt: Hashable) -> Gallery | None:
        """This decodes them, so it comes after every check."""
        if not (pictures and (sight := self.language.sight)):
            return None
        views = (view for picture in pictures for view in self._album.views(salt, picture, sight))
        return Gallery(tokens, self.language.tokenizer.added_tokens[sight.placeholder].id, views, sight)

    def _thinking(self, chat: ChatPrompt, reasoning: Reasoning) -> Thinking:
        tags = self.language.think_open, self.language.think_close
        return Thinking(*tags, is_open=reasoning == "open", exact=chat.is_exact)

    def _encode(self, prompt: str | Sequence[int] | ChatPrompt) -> list[int]:
        if isinstance(prompt, ChatPrompt):
            return self._tokenize(prompt.in_full(self.language), "messages")
        if isinstance(prompt, str):
            return self._tokenize(prompt, "prompt")
        try:
            if len(prompt) > self._context:
                raise self._too_long(str(len(prompt)), "prompt")
            tokens = [operator.index(token) for token in prompt]
        except TypeError:
            raise RequestError("prompt: expected text or a list of token ids", param="prompt") from None
        self.language.check_ids(tokens, "prompt")
        return tokens

    def _tokenize(self, text: str, param: str) -> list[int]:
        """Text that cannot fit however it is cut is refused before the work of cutting it."""
        if (fewest := len(text.replace(PLAIN_MARK, "").encode()) // self._longest_token) > self._context:
            raise self._too_long(f"at least {fewest}", param)
        return self.language.tokenizer.encode(text, add_bos=True, parse_control=True)

    @cached_property
    def _longest_token(self) -> int:
        return max(map(len, self.language.tokenizer.token_bytes))

    def _too_long(self, count: str, param: str) -> RequestError:
        # Clients such as LiteLLM recognise this error by its first words.
        return RequestError(
            f"This model's maximum context length is {self._context} tokens. However, the prompt has "
            f"{count} tokens, which leaves no room for an answer.",
            param=param,
            code="context_length_exceeded",
        )
