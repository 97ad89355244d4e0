"""The `context` of /api/generate: numbers that a client hands back to go on with a conversation.

Ollama's are token ids. Ours spell the conversation itself, so that the next turn is a chat like any other.
"""

import json
import struct
from collections.abc import Sequence
from typing import Literal, Self

import msgspec

from shohin.chat.tools.toolbox import Json
from shohin.errors import RequestError


class Context(msgspec.Struct, frozen=True, array_like=True):
    version: Literal[1] = 1
    system: str = ""
    turns: tuple[tuple[str, str], ...] = ()  # each is a prompt and its answer

    @classmethod
    def unpack(cls, numbers: Sequence[int]) -> Self:
        try:
            return msgspec.json.decode(struct.pack(f"<{len(numbers)}i", *numbers) or b"[]", type=cls)
        except (struct.error, msgspec.DecodeError, UnicodeError):
            raise RequestError("context: it is not one that this server gave", param="context") from None

    def pack(self) -> list[int]:
        """Four ASCII characters to a number, which thus fits any client's integers."""
        text = json.dumps(msgspec.to_builtins(self), separators=(",", ":")).encode()
        count = -(-len(text) // 4)
        return list(struct.unpack(f"<{count}i", text.ljust(4 * count)))

    def messages(self) -> list[Json]:
        messages = [{"role": "system", "content": self.system}] if self.system else []
        for prompt, answer in self.turns:
            messages += [{"role": "user", "content": prompt}, {"role": "assistant", "content": answer}]
        return messages
