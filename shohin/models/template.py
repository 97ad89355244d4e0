"""Conversations to token ids, through the model's chat template."""

import json
import re
from collections.abc import Iterable, Mapping, Sequence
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
        try:
            self._templates = {name: compile_template(source) for name, source in sources.items()}
        except (jinja2.TemplateError, SyntaxError, RecursionError) as error:
            raise ModelError(f"the chat template is invalid: {_one_line(error)}") from error
        self.source = sources["default"]
        self._tokenizer = tokenizer
        self._named_tokens = named_tokens
        self._knows_developer = re.search(r"""["']developer["']""", self.source) is not None
        control = {text for text, token in tokenizer.added_tokens.items() if token.special}
        tags = {text for text in tokenizer.added_tokens if text[0] + text[-1] in ("<>", "[]")}
        self._quoted = _Quoter(control | tags)
        # The model wrote its own reasoning and tool-call tags as tokens, and templates look for them.
        self._quoted_reply = _Quoter(control - _REASONING_TAGS)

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
        if not messages:
            raise RequestError("there must be at least one message", param="messages")
        try:
            prepared = [self._prepare(message) for message in messages]
            if any(message["role"] == "system" for message in prepared[1:]) and not self._takes_later_system:
                prepared = _merge_system(prepared)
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
    def _takes_later_system(self) -> bool:
        """Some templates refuse a system message that is not the first message, and some drop it."""
        turns = [("system", _PROBE), ("system", _PROBE), ("user", "a"), ("assistant", "b")]
        return self._probe([*turns, ("system", _PROBE), ("user", "c")]).count(_PROBE) == 3

    def _probe(self, turns: list[tuple[str, str]]) -> str:
        try:
            return self._render([{"role": role, "content": content} for role, content in turns], None, {})
        except RequestError:
            return ""

    def _render(self, messages: list[dict[str, Any]], tools: Any, variables: Mapping[str, Any]) -> str:
        name = "tool_use" if tools and "tool_use" in self._templates else "default"
        defaults = {"add_generation_prompt": True, "documents": None}
        inputs = {"messages": messages, "tools": tools, **self._named_tokens}
        try:
            return render(self._templates[name], {**defaults, **variables, **inputs})
        except Exception as error:  # a template is a program, and can fail in any way that Python can
            reason = _one_line(error)
            raise RequestError(
                f"the chat template refused the messages: {reason}", param="messages"
            ) from error

    def _prepare(self, message: Message) -> dict[str, Any]:
        role = message.get("role") if isinstance(message, Mapping) else None
        if not isinstance(role, str):
            raise RequestError("each message must have a role", param="messages")
        fields = {key: value for key, value in message.items() if value is not None and key != "content"}
        if role == "developer" and not self._knows_developer:
            fields["role"] = "system"
        if isinstance(calls := fields.get("tool_calls"), list | tuple):
            fields["tool_calls"] = [_with_parsed_arguments(call) for call in calls]
            if not calls:  # templates test for the key
                del fields["tool_calls"]
        quoted = self._quoted_reply if role == "assistant" else self._quoted
        return {**self._quoted(fields), "content": quoted(_text_of(message.get("content")))}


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


def _text_of(content: Any) -> str:
    if content is None or isinstance(content, str):
        return content or ""
    if isinstance(content, list | tuple):
        texts = [part.get("text") if isinstance(part, Mapping) else None for part in content]
        if all(isinstance(text, str) for text in texts):
            return "\n".join(map(str, texts))
    raise RequestError("a message's content must be text, or a list of text parts", param="messages")


def _with_parsed_arguments(call: Any) -> Any:
    """OpenAI's API carries a call's arguments as JSON in a string, and templates expect the object."""
    try:
        arguments = json.loads(call["function"]["arguments"] or "{}")
    except (KeyError, TypeError, ValueError):
        return call
    return {**call, "function": {**call["function"], "arguments": arguments}}


def _merge_system(messages: list[dict[str, Any]]) -> list[dict[str, Any]]:
    content = "\n\n".join(message["content"] for message in messages if message["role"] == "system")
    return [{"role": "system", "content": content}, *(each for each in messages if each["role"] != "system")]


def _one_line(error: Exception) -> str:
    text = (str(error) or type(error).__name__).replace(PLAIN_MARK, "")[:300]
    return "".join(character if character.isprintable() else " " for character in text)
