"""A conversation with tools, in a shape that the model's template can render."""

import json
from collections.abc import Iterator, Sequence
from typing import Any

import msgspec

from shohin.chat.tools.formats import CallFormat
from shohin.chat.tools.toolbox import Json, convert

_INSTRUCTIONS = """\
You can call these functions:
{tools}

If a function would help, call it as below, then stop and wait for its result. Otherwise just answer.
{example}"""
_RESULT_END = "</tool_response>"


class _Function(msgspec.Struct):
    name: str
    arguments: str | Json | None = None


class _Call(msgspec.Struct):
    function: _Function


def adapt(messages: Sequence[Json], tools: Sequence[Json], form: CallFormat) -> list[Json]:
    """A malformed role or content is passed on, for the template to refuse."""
    adapted: list[Json] = []
    follows_result = False
    for index, message in enumerate(map(_with_reasoning, messages)):
        role, sent = message.get("role"), message.get("tool_calls")
        calls: list[_Call] = (
            convert(sent, list[_Call], "messages", f"messages[{index}].tool_calls") if sent else []
        )
        if form.in_template:
            adapted += _one_call_each(message) if calls and not form.tag else [message]
        elif role == "tool" or (role == "user" and follows_result):
            # Some templates insist that the user and the assistant take turns.
            if not follows_result:
                adapted.append({"role": "user", "content": []})
            adapted[-1]["content"] += _result(message) if role == "tool" else _parts(message)
        elif calls:
            written = [_text(form.write(call.function.name, _arguments(call.function))) for call in calls]
            adapted.append(message | {"content": [*_parts(message), *written], "tool_calls": None})
        else:
            adapted.append(message)
        follows_result = role == "tool"
    return _with_instructions(adapted, tools, form) if tools and not form.in_template else adapted


def _with_reasoning(message: Json) -> Json:
    """Clients and templates are split between two names."""
    thought = message.get("reasoning_content") or message.get("reasoning")
    if thought and isinstance(thought, str):
        return message | {"reasoning_content": thought, "reasoning": thought}
    return message


def _one_call_each(message: Json) -> Iterator[Json]:
    return (message | {"tool_calls": [call]} for call in message["tool_calls"])


def _with_instructions(messages: list[Json], tools: Sequence[Json], form: CallFormat) -> list[Json]:
    listed = "\n".join(json.dumps(tool["function"], ensure_ascii=False) for tool in tools)
    text = _INSTRUCTIONS.format(tools=listed, example=form.write("NAME", '{"KEY": VALUE}'))
    if messages and messages[0].get("role") in ("system", "developer"):
        return [messages[0] | {"content": [*_parts(messages[0]), _text("\n" + text)]}, *messages[1:]]
    return [{"role": "system", "content": text}, *messages]


def _arguments(function: _Function) -> str:
    given = function.arguments or "{}"
    return given if isinstance(given, str) else json.dumps(given, ensure_ascii=False)


def _result(message: Json) -> list[Any]:
    """The tags are plain text to this model, so a result must not be able to close its own."""
    parts = [
        _text(part["text"].replace(_RESULT_END, r"<\/tool_response>"))
        if isinstance(part, dict) and isinstance(part.get("text"), str)
        else part
        for part in _parts(message)
    ]
    return [_text("<tool_response>"), *parts, _text(_RESULT_END)]


def _parts(message: Json) -> list[Any]:
    """The template joins text parts with newlines."""
    content = message.get("content") or []
    return content if isinstance(content, list) else [_text(content)]


def _text(text: str) -> Json:
    return {"type": "text", "text": text}
