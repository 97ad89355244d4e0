"""Conversations to token ids, through the model's chat template."""

import re
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from typing import Any

import jinja2

from shohin.errors import ModelError, RequestError
from shohin.models.sandbox import compile_template, render
from shohin.models.tokenizer import PLAIN_MARK, Tokenizer, any_of

Message = Mapping[str, Any]

_REASONING_TAGS = {"<think>", "</think>"}
_PROBE = "probe-text"


class ChatTemplate:
    """Only the template's own markup yields control tokens; what a message says is always plain text."""

    def __init__(
        self, sources: Mapping[str, str], tokenizer: Tokenizer, named_tokens: Mapping[str, str]
    ) -> None:
        """`sources` has a "default" template, and perhaps a "tool_use" one."""
        self._templates = {name: compiled(source) for name, source in sources.items()}
        self.source = sources["default"]
        self._tokenizer = tokenizer
        self.named_tokens = named_tokens
        control = {text for text, token in tokenizer.added_tokens.items() if token.special}
        tags = {text for text in tokenizer.added_tokens if text[0] + text[-1] in ("<>", "[]")}
        self.quoted_tokens = control | tags
        # The model wrote its own reasoning and tool-call tags as tokens, and templates look for them.
        self.quoted_reply_tokens = control - _REASONING_TAGS
        self._quoted, self._quoted_reply = _Quoter(self.quoted_tokens), _Quoter(self.quoted_reply_tokens)

    def encode(
        self,
        messages: Sequence[Message],
        *,
        tools: Sequence[Mapping[str, Any]] | None = None,
        variables: Mapping[str, Any] | None = None,
    ) -> list[int]:
        """The prompt for the assistant's next turn. `variables`, like enable_thinking, go to Jinja."""
        text = self.render(messages, tools, variables)
        return self._tokenizer.encode(text, add_bos=True, parse_control=True)

    def render(
        self,
        messages: Sequence[Message],
        tools: Sequence[Mapping[str, Any]] | None,
        variables: Mapping[str, Any] | None,
    ) -> str:
        """The text that `encode` tokenizes. It may hold PLAIN_MARKs, so it is not for showing."""
        try:
            prepared = [self._quote(message) for message in messages]
            return self._render(prepared, self._quoted(tools or None), self._quoted(variables or {}))
        except RecursionError as error:
            raise RequestError("the messages or tools are nested too deeply", param="messages") from error

    def end_of_turn(self) -> int | None:
        """The control token that the template puts after the assistant's text."""
        turns = [("user", "a"), ("assistant", _PROBE), ("user", "b")]
        after = self._probe(turns).partition(_PROBE)[2].lstrip()
        first = self._tokenizer.encode(after, parse_control=True)[:1]
        return first[0] if first and first[0] in self._tokenizer.control_tokens else None

    @cached_property
    def pads_answer(self) -> bool:
        """Whether the prompt stops short of a space that the template puts before the assistant's text."""
        question = [("user", "a")]
        prompt, answered = self._probe(question), self._probe([*question, ("assistant", _PROBE)])
        return answered.startswith(f"{prompt} {_PROBE}")

    def _probe(self, turns: list[tuple[str, str]]) -> str:
        try:
            return self._render([{"role": role, "content": content} for role, content in turns], None, {})
        except RequestError:
            return ""

    @cached_property
    def _wants_parts(self) -> bool:
        """Some templates for pictures take content only as a list of parts, and drop a plain string."""

        def keeps(message: dict[str, Any]) -> bool:
            with suppress(RequestError):
                return _PROBE in self._run([message], None, {})
            return False

        plain = {"role": "user", "content": _PROBE}
        return "image" in self.source and not keeps(plain) and keeps(_in_parts(plain))

    def _render(self, messages: list[dict[str, Any]], tools: Any, variables: Mapping[str, Any]) -> str:
        return self._run(list(map(_in_parts, messages)) if self._wants_parts else messages, tools, variables)

    def _run(self, messages: list[dict[str, Any]], tools: Any, variables: Mapping[str, Any]) -> str:
        name = "tool_use" if tools and "tool_use" in self._templates else "default"
        defaults = {"add_generation_prompt": True, "documents": None}
        inputs = {"messages": messages, "tools": tools, **self.named_tokens}
        try:
            return render(self._templates[name], {**defaults, **variables, **inputs})
        except Exception as error:  # a template is a program, and can fail in any way that Python can
            reason = _one_line(error)
            raise RequestError(
                f"the chat template refused the messages: {reason}", param="messages"
            ) from error

    def _quote(self, message: Message) -> dict[str, Any]:
        quoted = self._quoted_reply if message["role"] == "assistant" else self._quoted
        return {key: (quoted if key == "content" else self._quoted)(value) for key, value in message.items()}


def _in_parts(message: dict[str, Any]) -> dict[str, Any]:
    text = message.get("content")
    return message | {"content": [{"type": "text", "text": text}]} if isinstance(text, str) else message


def compiled(source: str) -> jinja2.Template:
    try:
        return compile_template(source)
    except (jinja2.TemplateError, SyntaxError, RecursionError) as error:
        raise ModelError(f"the chat template is invalid: {_one_line(error)}") from error


class _Quoter:
    """Marks each of some tokens as plain text, wherever it appears in a JSON value."""

    def __init__(self, tokens: Iterable[str]) -> None:
        texts = sorted(tokens)
        self._whole = re.compile(f"(?={any_of(texts)}).", re.DOTALL)
        self._beginnings = {text[:length] for text in texts for length in range(1, len(text))}
        self._longest = max(map(len, texts), default=0)

    def __call__(self, value: Any) -> Any:
        if isinstance(value, str):
            return self._whole.sub(rf"\g<0>{PLAIN_MARK}", self._mark_ending(value))
        if isinstance(value, Mapping):
            return {self(key): self(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [self(item) for item in value]
        return value

    def _mark_ending(self, text: str) -> str:
        """A text may end in the first half of a token, for whatever follows it to complete."""
        end = len(text.rstrip())
        for start in range(end - 1, max(end - self._longest, -1), -1):
            if text[start:end] in self._beginnings:
                return text[: start + 1] + PLAIN_MARK + text[start + 1 :]
        return text


def _one_line(error: Exception) -> str:
    text = (str(error) or type(error).__name__).replace(PLAIN_MARK, "")[:300]
    return "".join(character if character.isprintable() else " " for character in text)
