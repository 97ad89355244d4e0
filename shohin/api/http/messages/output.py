"""A message, and the events that tell of its growth."""

from contextlib import suppress
from typing import Literal

import msgspec

from shohin.api.engine import Stream
from shohin.api.http.items import ItemWriter
from shohin.chat.tools.toolbox import Json
from shohin.runtime.results import GRAMMAR_COMPLETE, Choice, Delta

StopReason = Literal["end_turn", "max_tokens", "stop_sequence", "tool_use"]

_SIGNATURE = "unsigned"  # some clients drop thinking whose signature is empty


class TextBlock(msgspec.Struct, tag="text"):
    text: str = ""


class ThinkingBlock(msgspec.Struct, tag="thinking"):
    thinking: str = ""
    signature: str = ""


class ToolUseBlock(msgspec.Struct, tag="tool_use"):
    id: str
    name: str
    input: Json = {}


Block = TextBlock | ThinkingBlock | ToolUseBlock


class ThinkingTokens(msgspec.Struct):
    thinking_tokens: int = 0


class MessageUsage(msgspec.Struct):
    input_tokens: int  # without those that were read from the cache
    output_tokens: int
    cache_read_input_tokens: int
    output_tokens_details: ThinkingTokens
    cache_creation_input_tokens: int = 0


class Message(msgspec.Struct, tag="message"):
    id: str
    model: str
    role: Literal["assistant"] = "assistant"
    content: list[Block] = []
    stop_reason: StopReason | None = None
    stop_sequence: str | None = None
    usage: MessageUsage | None = None


class TokenCount(msgspec.Struct):
    input_tokens: int


class MessageWriter(ItemWriter):
    def __init__(self, message: Message, *, streamed: bool) -> None:
        super().__init__(streamed=streamed)
        self._message = message
        self._open: Block | None = None
        self._texts: list[str] = []  # of the open block

    def start(self, stream: Stream) -> None:
        self._stream = stream

    def add(self, delta: Delta | Choice) -> None:
        if self._message.usage is None:  # only now is it known how much of the prompt the cache had
            usage = self._usage()
            self._message.usage = MessageUsage(
                usage.input_tokens, 0, usage.cache_read_input_tokens, ThinkingTokens()
            )
            self.emit("message_start", message=self._message)
        if delta.reasoning and not isinstance(self._open, ThinkingBlock):
            self._begin(ThinkingBlock())
        self._extend("thinking_delta", "thinking", delta.reasoning)
        if delta.text and not isinstance(self._open, TextBlock):
            self._begin(TextBlock())
        self._extend("text_delta", "text", delta.text)
        for call in delta.tool_calls:
            if not (isinstance(self._open, ToolUseBlock) and self._open.id == call.id):
                self._begin(ToolUseBlock(call.id, call.name))
            self._extend("input_json_delta", "partial_json", call.arguments_json)

    def finish(self, last: Delta | Choice) -> Message:
        self._close()
        message = self._message
        if last.finish_reason != "stop":
            message.stop_reason = "max_tokens" if last.finish_reason == "length" else "tool_use"
        elif last.stop_reason in (None, GRAMMAR_COMPLETE):
            message.stop_reason = "end_turn"
        else:
            message.stop_reason, message.stop_sequence = "stop_sequence", last.stop_reason
        message.usage = self._usage()
        ending = {"stop_reason": message.stop_reason, "stop_sequence": message.stop_sequence}
        self.emit("message_delta", delta=ending, usage=message.usage)
        self.emit("message_stop")
        return message

    def _usage(self) -> MessageUsage:
        usage = self._stream.usage
        cached, thought = usage.cached_tokens, ThinkingTokens(usage.reasoning_tokens)
        return MessageUsage(usage.prompt_tokens - cached, usage.completion_tokens, cached, thought)

    def _begin(self, block: Block) -> None:
        self._close()
        self._open = block
        self._message.content.append(block)
        self._emit_block("start", content_block=block)

    def _extend(self, kind: str, key: str, text: str) -> None:
        if text:
            self._texts.append(text)
            self._emit_block("delta", delta={"type": kind, key: text})

    def _close(self) -> None:
        block, text = self._open, "".join(self._texts)
        if block is None:
            return
        if isinstance(block, TextBlock):
            block.text = text
        elif isinstance(block, ThinkingBlock):
            block.thinking, block.signature = text, _SIGNATURE
            self._emit_block("delta", delta={"type": "signature_delta", "signature": _SIGNATURE})
        else:
            with suppress(msgspec.DecodeError):  # a call that was cut off has no input
                block.input = msgspec.json.decode(text)
        self._emit_block("stop")
        self._open, self._texts = None, []

    def _emit_block(self, stage: str, **fields: object) -> None:
        self.emit(f"content_block_{stage}", index=len(self._message.content) - 1, **fields)
