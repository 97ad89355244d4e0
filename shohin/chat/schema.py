"""Showing a model the schema of its answer. A grammar enforces the shape, but cannot say what is meant."""

import json
import re
from typing import Any

from shohin.chat.messages import Message
from shohin.chat.prompt import instructed
from shohin.chat.tools.toolbox import mend
from shohin.models import Tokenizer

_INSTRUCTION = "Answer in JSON that fits this schema:\n{schema}"
_LAYOUT = re.compile(r"""[\s"'\\]+""")
_MOST_CHARACTERS_PER_TOKEN = 16


def with_schema(messages: list[Message], schema: Any, tokenizer: Tokenizer, room: int) -> list[Message]:
    """Unless the schema says nothing, a message already holds it, or it takes more than `room` tokens."""
    try:
        schema = json.loads(schema.removeprefix("\ufeff")) if isinstance(schema, str) else schema
        text = json.dumps(schema, ensure_ascii=False, default=dict)
    except (TypeError, ValueError, RecursionError):
        return messages  # compiling it will say what is wrong
    if not isinstance(schema, dict) or schema in ({}, {"type": "object"}):
        return messages
    if len(text) > room * _MOST_CHARACTERS_PER_TOKEN or len(tokenizer.encode(mend(text))) > room:
        return messages
    # Clients that show a schema themselves lay it out in their own ways, and drop its outer keys.
    core = _bare(json.dumps(schema.get("properties") or schema, ensure_ascii=False, default=dict))
    if any(core in _bare(message.text) for message in messages if message.role != "assistant"):
        return messages
    return instructed(messages, _INSTRUCTION.format(schema=text))


def _bare(text: str) -> str:
    return _LAYOUT.sub("", text).lower()
