"""A conversation's messages, read liberally from the shape that OpenAI's chat API gives them."""

import json
import re
from collections import defaultdict, deque
from collections.abc import Mapping, Sequence
from typing import Any

import msgspec
from msgspec.structs import replace

from shohin.chat.pictures.reader import PictureReader
from shohin.chat.pictures.sources import image_parts, listed, source_in
from shohin.chat.tools.toolbox import Json, convert
from shohin.errors import RequestError
from shohin.models.picture import Picture

Part = str | Picture  # of a message's content

_ROLE = re.compile(r"[\w .-]{1,64}")
_ROLES = {role: role for role in ("system", "developer", "user", "assistant", "tool")} | {"function": "tool"}
_MEDIA = re.compile(r"image|audio|video|file|document")
_PAYLOAD = re.compile(r"data|source|file|image|audio|video")  # the key under which such a part has its bytes
_NO_RESULT = "(no result)"


class Call(msgspec.Struct, frozen=True):
    id: str
    name: str
    arguments: Json


class Message(msgspec.Struct, frozen=True):
    role: str
    parts: tuple[Part, ...] = ()
    reasoning: str = ""
    calls: tuple[Call, ...] = ()
    call_id: str = ""  # of the call that a tool's message answers
    name: str = ""  # of the speaker, or of the tool
    extras: Json = {}  # fields that only a template may know

    @property
    def text(self) -> str:
        return "\n".join(part for part in self.parts if isinstance(part, str))

    @property
    def pictures(self) -> list[Picture]:
        return [part for part in self.parts if isinstance(part, Picture)]

    def joined(self, *others: "Message") -> "Message":
        """One message that says them all, a blank line apart."""
        every = self, *others
        return replace(
            self,
            parts=tuple(part for each in every if each.parts for part in ("", *each.parts))[1:],
            reasoning="\n\n".join(each.reasoning for each in every if each.reasoning),
            calls=tuple(call for each in every for call in each.calls),
        )


class _Function(msgspec.Struct):
    name: str
    arguments: Any = None


class _Call(msgspec.Struct):
    function: _Function
    id: str | int | None = None


class _Sent(msgspec.Struct):
    role: str
    content: Any = None
    images: Any = None  # they come before the content
    refusal: str | None = None
    reasoning_content: str | None = None
    reasoning: Any = None  # some clients keep an object of their own here
    tool_calls: list[_Call] | None = None
    function_call: _Function | None = None
    tool_call_id: str | int | None = None
    name: str | None = None


def read_messages(sent: Sequence[Mapping[str, Any]], reader: PictureReader) -> list[Message]:
    """Each tool's result comes straight after its call, in the order of the calls."""
    every: list[Json] = convert(sent, list[Json], "messages")
    if not every:
        raise RequestError("there must be at least one message", param="messages")
    return _paired([_read(fields, f"messages[{index}]", reader) for index, fields in enumerate(every)])


def _read(fields: Json, place: str, reader: PictureReader) -> Message:
    sent: _Sent = convert(fields, _Sent, "messages", place)
    if not _ROLE.fullmatch(sent.role):
        raise RequestError(f"{place}.role: {sent.role[:80]!r} is not the name of a role", param="messages")
    role = _ROLES.get(sent.role.lower(), sent.role)
    pictures, _ = _content(image_parts(sent.images), role, f"{place}.images", reader)
    parts, thoughts = _content(sent.content or sent.refusal or sent.content, role, f"{place}.content", reader)
    reasoning = sent.reasoning_content or (sent.reasoning if isinstance(sent.reasoning, str) else "")
    calls = sent.tool_calls or ([_Call(sent.function_call)] if sent.function_call else [])
    if calls and role != "assistant":
        raise RequestError(f"{place}: only the assistant makes calls", param="messages")
    return Message(
        role,
        pictures + parts,
        reasoning or "\n".join(thoughts),
        tuple(Call(_id(each.id), each.function.name, _arguments(each.function.arguments)) for each in calls),
        _id(sent.tool_call_id),
        sent.name or "",
        {key: value for key, value in fields.items() if value is not None and not hasattr(sent, key)},
    )


def _id(sent: str | int | None) -> str:
    return "" if sent is None else str(sent)


def _content(
    content: Any, role: str, place: str, reader: PictureReader
) -> tuple[tuple[Part, ...], list[str]]:
    """What was said, and what was thought."""
    if isinstance(content, str | None):
        return (content,) if content else (), []
    if role == "tool":
        return tuple(_result_part(part, reader) for part in listed(content)), []
    if not isinstance(content, list | tuple | Mapping) and source_in(content) is None:
        raise RequestError(f"{place}: it must be text, or a list of parts", param="messages")
    parts: list[Part] = []
    thoughts: list[str] = []
    for index, part in enumerate(listed(content)):
        match part:
            case _ if (source := source_in(part)) is not None:
                if role == "assistant":
                    raise RequestError(f"{place}[{index}]: the assistant shows no pictures", param="messages")
                parts.append(reader.asked_about(source, f"{place}[{index}]", _detail(part)))
            case {"type": "thinking", "thinking": str(text)} | {"type": "reasoning", "text": str(text)}:
                thoughts.append(text)
            case str(text) | {"text": str(text)} | {"refusal": str(text)}:
                parts.append(text)
            case {"type": "redacted_thinking"}:
                pass  # only the model that wrote it could read it
            case {"type": str(kind)} if _MEDIA.search(kind):
                problem = f"{reader.limitation}, not {kind[:80]!r}"
                raise RequestError(f"{place}[{index}]: {problem}", param="messages")
            case _:
                raise RequestError(f"{place}[{index}]: a part must have text", param="messages")
    return tuple(parts), thoughts


def _result_part(part: Any, reader: PictureReader) -> Part:
    """Nothing is refused: an agent cannot take a result out of its history, so its session would end."""
    match part:
        case str(text) | {"type": "text" | "input_text" | "output_text", "text": str(text)}:
            return text
        case _ if source := source_in(part):
            return reader.returned(source, _detail(part))
        case {"type": str(kind)} if (medium := _MEDIA.search(kind)) and any(
            map(_PAYLOAD.match, map(str, part))
        ):
            return f"({medium[0]} left out: {reader.limitation})"
    return json.dumps(part, ensure_ascii=False, default=str)


def _detail(part: Any) -> object:
    match part:
        case {"image_url": {"detail": detail}} | {"detail": detail}:
            return detail
    return None


def _arguments(sent: Any) -> Json:
    """Templates expect an object. A call that was cut off has none, and may still be sent back."""
    try:
        arguments = json.loads(sent.strip() or "{}") if isinstance(sent, str) else sent
    except (ValueError, RecursionError):
        arguments = sent
    return dict(arguments or {}) if isinstance(arguments, Mapping | None) else {"invalid_arguments": sent}


class _Round:
    """A message, and the results of any calls that it made."""

    def __init__(self, message: Message) -> None:
        self._message = message
        self._results: dict[int, Message] = {}
        self._waiting: defaultdict[tuple[str, str], deque[int]] = defaultdict(deque)
        for index, call in enumerate(message.calls):
            for key in ("id", call.id), ("name", call.name), ("any", ""):
                self._waiting[key].append(index)

    def take(self, result: Message, key: tuple[str, str]) -> bool:
        """Give `result` to the first call under `key` that lacks one."""
        waiting = self._waiting.get(key, deque())
        while waiting:
            if (index := waiting.popleft()) not in self._results:
                self._results[index] = result
                return True
        return False

    def messages(self) -> list[Message]:
        """Most templates write no ids, so a gap would give the later results to the wrong calls."""
        calls = self._message.calls[: max(self._results, default=-1) + 1]
        missing = Message("tool", (_NO_RESULT,))
        results = (
            replace(self._results.get(index, missing), call_id=call.id, name=call.name)
            for index, call in enumerate(calls)
        )
        return [self._message, *results]


def _paired(messages: list[Message]) -> list[Message]:
    """Results go by id, then by their tool's name, then by order. One that answers no call stays put."""
    rounds: dict[int, _Round] = {}
    unclaimed: list[tuple[int, _Round]] = []  # each with the calls before it
    latest: _Round | None = None
    by_id: dict[str, _Round] = {}  # some clients number their calls afresh in each turn
    for index, message in enumerate(messages):
        if message.role == "tool" and (caller := by_id.get(message.call_id)):
            if caller.take(message, ("id", message.call_id)):
                continue
        elif message.role == "tool" and latest:
            unclaimed.append((index, latest))
        rounds[index] = _Round(message)
        if message.calls:
            latest = rounds[index]
            by_id |= {call.id: latest for call in message.calls if call.id}
    for index, caller in sorted(unclaimed, key=lambda each: not messages[each[0]].name):
        result = messages[index]
        if caller.take(result, ("name", result.name)) or caller.take(result, ("any", "")):
            del rounds[index]
    return [message for each in rounds.values() for message in each.messages()]
