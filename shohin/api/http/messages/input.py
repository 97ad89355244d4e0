"""Content blocks, as the messages of a chat."""

import json
from collections.abc import Iterator
from typing import Any

import msgspec

from shohin.api.http.messages.request import MessagesRequest, Sent
from shohin.chat.tools.toolbox import Json, convert

# Claude Code begins its system prompt with this. It differs in each request, and would void the cache.
_BILLING = "x-anthropic-billing-header:"


class _Use(msgspec.Struct):
    id: str
    name: str
    input: Json = {}


class _Result(msgspec.Struct):
    tool_use_id: str
    content: str | list[Json] | None = None
    is_error: bool | None = None


class Transcript:
    def __init__(self, request: MessagesRequest) -> None:
        self.left_out = [f"tools.{tool.type}" for tool in request.tools if tool.is_hosted]
        system = [
            block for block in _blocks(request.system) if not str(block.get("text")).startswith(_BILLING)
        ]
        self.messages: list[Json] = [{"role": "system", "content": system}] if system else []
        for index, sent in enumerate(request.messages):
            self._add(sent, f"messages[{index}].content")

    @property
    def is_continued(self) -> bool:
        return self.messages[-1]["role"] == "assistant" and not self.messages[-1]["tool_calls"]

    def _add(self, sent: Sent, place: str) -> None:
        parts: list[object] = []
        calls, results = [], []
        for index, block in enumerate(_blocks(sent.content)):
            kind = str(block.get("type"))
            if kind == "tool_use":
                use: _Use = convert(block, _Use, "messages", f"{place}[{index}]")
                calls.append({"id": use.id, "function": {"name": use.name, "arguments": use.input}})
            elif kind == "tool_result":
                results.append(_result(convert(block, _Result, "messages", f"{place}[{index}]")))
            elif kind.endswith(("_tool_use", "_tool_result")):  # of a hosted tool, on another server
                self.left_out.append(f"messages.{kind}")
            else:
                parts += _parts(block)
        self.messages += results
        if self.messages and self.messages[-1]["role"] == sent.role:  # this protocol makes them one turn
            self.messages[-1]["content"] += parts
            self.messages[-1].setdefault("tool_calls", []).extend(calls)
        elif parts or calls or not results:
            self.messages.append({"role": sent.role, "content": parts, "tool_calls": calls})


def _blocks(content: str | list[Json] | None) -> list[Json]:
    if isinstance(content, str):
        return [{"type": "text", "text": content}] if content else []
    return content or []


def _result(result: _Result) -> Json:
    parts = [part for block in _blocks(result.content) for part in _parts(block)]
    content = ["The tool failed:", *parts] if result.is_error else parts
    return {"role": "tool", "tool_call_id": result.tool_use_id, "content": content}


def _parts(block: Any) -> Iterator[object]:
    """A chat takes text, thinking and pictures as they are, and decides what becomes of files."""
    match block:
        case {"type": "document", "source": {"type": "text", "data": content} | {"content": content}} | {
            "type": "search_result",
            "content": content,
        }:
            yield from (label for key in ("title", "context") if (label := block.get(key)))
            for inner in content if isinstance(content, list) else [content]:
                yield from _parts(inner)
        case {"type": "tool_reference" | "browser_state"}:
            yield json.dumps(block, ensure_ascii=False)
        case _:
            yield block
