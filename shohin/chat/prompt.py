"""From messages to the text of a prompt, in the shape that the model's template can render."""

import json
import secrets
from collections.abc import Iterator, Sequence
from itertools import groupby

from msgspec.structs import replace

from shohin.chat.dialect import Dialect
from shohin.chat.messages import Message, Part
from shohin.chat.tools.formats import CallFormat
from shohin.chat.tools.toolbox import Json, mend
from shohin.errors import RequestError
from shohin.models.picture import Picture
from shohin.runtime.thinking import CLOSING, OPENING

_TOOLS = """\
You can call these functions:
{tools}

If a function would help, call it as below, then stop and wait for its result. Otherwise just answer.
{example}"""
_RESULT_END = "</tool_response>"
_INSTRUCTING = ("system", "developer")
_STANDARD = (*_INSTRUCTING, "user", "assistant", "tool")
_CUT = f"{secrets.randbits(96):029}"  # digits pass unchanged through whatever a template does to a string


def write_prompt(
    dialect: Dialect,
    messages: list[Message],
    tools: Sequence[Json],
    form: CallFormat,
    variables: Json,
    *,
    continued: bool = False,
) -> tuple[str, tuple[Picture, ...]]:
    """The prompt ends where the assistant's next turn begins or, if `continued`, inside its last message."""
    template = dialect.template
    for role in {message.role for message in messages}.difference(_STANDARD):
        if not dialect.renders(role):
            raise RequestError(f"this model's chat template has no role {role!r}", param="messages")
    if dialect.reads_reasoning:
        messages = list(map(_with_reasoning_apart, messages))
    if continued:
        messages = [*messages[:-1], _marked(messages[-1])]
    if not form.in_template:
        messages = list(_as_plain_messages(messages, form))
        messages = instructed(messages, _instructions(tools, form)) if tools else messages
    elif not form.tag:
        messages = list(_one_call_each(messages))
    messages = _in_known_roles(messages, dialect)
    text = template.render(list(map(_fields, messages)), tools if form.in_template else None, variables)
    if continued and _CUT not in text:
        problem = "this model's chat template leaves out the last message"
        raise RequestError(f"continue_final_message: {problem}", param="continue_final_message")
    return mend(text.partition(_CUT)[0]), tuple(picture for each in messages for picture in each.pictures)


def instructed(messages: list[Message], text: str) -> list[Message]:
    """With `text` at the end of the system message, where it stays put from turn to turn."""
    note = Message("system", (text,))
    if messages[0].role in _INSTRUCTING:
        return [messages[0].joined(note), *messages[1:]]
    return [note, *messages]


def _with_reasoning_apart(message: Message) -> Message:
    """Some clients keep thinking in the content, between its tags."""
    if message.role != "assistant" or message.reasoning or not message.text.startswith(OPENING):
        return message
    thought, _, answer = message.text.removeprefix(OPENING).partition(CLOSING)
    answer = answer.lstrip("\n")
    return replace(message, parts=(answer,) if answer else (), reasoning=thought.strip("\n"))


def _marked(message: Message) -> Message:
    """With `_CUT` where the model is to go on: in its thinking, if it has said nothing yet."""
    if message.text:
        return replace(message, parts=(message.text + _CUT,))
    return replace(message, reasoning=message.reasoning + _CUT)


def _instructions(tools: Sequence[Json], form: CallFormat) -> str:
    listed = "\n".join(json.dumps(tool["function"], ensure_ascii=False) for tool in tools)
    return _TOOLS.format(tools=listed, example=form.write("NAME", '{"KEY": VALUE}'))


def _as_plain_messages(messages: list[Message], form: CallFormat) -> Iterator[Message]:
    """For a template that knows nothing of tools."""
    for are_results, run in groupby(messages, lambda message: message.role == "tool"):
        if are_results:
            yield Message("user", tuple(part for result in run for part in _tagged(result)))
            continue
        for message in run:
            written = (
                form.write(call.name, json.dumps(call.arguments, ensure_ascii=False, default=str))
                for call in message.calls
            )
            yield replace(message, parts=(*message.parts, *written), calls=())


def _tagged(result: Message) -> tuple[Part, ...]:
    """The tags are plain text to this model, so a result must not be able to close its own."""
    parts = (
        part.replace(_RESULT_END, r"<\/tool_response>") if isinstance(part, str) else part
        for part in result.parts
    )
    return "<tool_response>", *parts, _RESULT_END


def _one_call_each(messages: list[Message]) -> Iterator[Message]:
    """Each call is a message that says nothing else, and is followed by its own result."""
    waiting: list[Message] = []
    for message in messages:
        if message.role != "tool":
            yield from reversed(waiting)
            waiting = [Message(message.role, calls=(call,)) for call in reversed(message.calls)]
        elif waiting:
            yield waiting.pop()
        if message.text or not message.calls:
            yield replace(message, calls=())
    yield from reversed(waiting)


def _in_known_roles(messages: list[Message], dialect: Dialect) -> list[Message]:
    """A later system message stays where it is, if need be as the user's: moving it would void the cache."""
    start = next((at for at, each in enumerate(messages) if each.role not in _INSTRUCTING), len(messages))
    cast: list[Message] = []
    for index, message in enumerate(messages):
        if message.role == "system" or (message.role == "developer" and not dialect.has_developer):
            is_kept = dialect.has_system if index < start else dialect.has_later_system
            message = replace(message, role="system" if is_kept else "user")
        cast.append(message)
    start = start if dialect.has_system else 0
    roles = [message.role for message in cast[start:]]
    if (roles[:1] == ["assistant"] and dialect.alternates) or ("user" not in roles and dialect.needs_user):
        cast.insert(start, Message("user"))
    single = {"user", "assistant"} if dialect.alternates else set()
    single |= set() if dialect.has_later_system else {"system"}
    merged: list[Message] = []
    for role, run in groupby(cast, lambda message: message.role):
        same = list(run)
        merged += [Message.joined(*same)] if role in single else same
    return merged


def _fields(message: Message) -> Json:
    """Templates test for keys, so an empty one is left out. They know past thinking by either name."""
    calls = [
        {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}
        for call in message.calls
    ]
    optional = {
        "name": message.name,
        "reasoning_content": message.reasoning,
        "reasoning": message.reasoning,
        "tool_calls": calls,
        "tool_call_id": message.call_id,
    }
    given = {key: value for key, value in optional.items() if value}
    return {"role": message.role, "content": _content(message), **given, **message.extras}


def _content(message: Message) -> str | list[Json]:
    """With pictures, it is a list of parts, as transformers gives it to a template."""
    if not message.pictures:
        return message.text
    content: list[Json] = []
    for are_pictures, run in groupby(message.parts, lambda part: isinstance(part, Picture)):
        if are_pictures:
            content += ({"type": "image"} for _ in run)
        else:
            content.append({"type": "text", "text": "\n".join(map(str, run))})
    return content
