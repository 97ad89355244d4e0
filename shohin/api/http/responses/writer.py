"""The events that tell of a response's growth."""

import itertools
import time
from collections.abc import Mapping
from typing import Literal

import msgspec

from shohin.api.engine import Stream
from shohin.api.http.errors import HttpError
from shohin.api.http.items import ItemWriter
from shohin.api.http.responses.errors import error_fields
from shohin.api.http.responses.output import (
    CallItem,
    CustomCallItem,
    FunctionCallItem,
    InputTokensDetails,
    Item,
    MessageItem,
    OutputText,
    OutputTokensDetails,
    ReasoningItem,
    ReasoningText,
    Response,
    ResponseUsage,
    Status,
)
from shohin.api.http.responses.tools import Callee, FreeText
from shohin.runtime.results import Choice, Delta, ToolCall


class ResponseWriter(ItemWriter):
    def __init__(self, response: Response, callees: Mapping[str, Callee], *, streamed: bool) -> None:
        super().__init__(streamed=streamed)
        self.response = response
        self._callees = callees
        self._numbers = itertools.count()
        self._open: Item | None = None
        self._texts: list[str] = []  # of the open item
        self._free_text: FreeText | None = None  # if that is a custom tool's call

    def start(self, stream: Stream) -> None:
        self._stream = stream
        for name in ("temperature", "top_p", "presence_penalty", "frequency_penalty"):
            setattr(self.response, name, getattr(stream.sampling, name))
        self.emit("response.created", response=self.response)
        self.emit("response.in_progress", response=self.response)

    def add(self, delta: Delta | Choice) -> None:
        if delta.reasoning and not isinstance(self._open, ReasoningItem):
            self._begin(ReasoningItem(self._next_id("rs")))
        self._extend(delta.reasoning)
        if delta.text and not isinstance(self._open, MessageItem):
            self._begin(MessageItem(self._next_id("msg")))
        self._extend(delta.text)
        for call in delta.tool_calls:
            if not (isinstance(self._open, CallItem) and self._open.call_id == call.id):
                self._begin_call(call)
            self._extend(
                self._free_text.feed(call.arguments_json) if self._free_text else call.arguments_json
            )

    def finish(self, last: Delta | Choice) -> Response:
        response, usage = self.response, self._stream.usage
        response.shohin_metrics, response.kv_precision = self._stream.metrics, self._stream.kv_precision
        response.usage = ResponseUsage(
            usage.prompt_tokens,
            usage.completion_tokens,
            usage.total_tokens,
            InputTokensDetails(usage.cached_tokens),
            OutputTokensDetails(usage.reasoning_tokens),
        )
        if last.finish_reason == "length":
            response.incomplete_details = {"reason": "max_output_tokens"}
            return self._end("incomplete")
        if not response.output:
            self._begin(MessageItem(self._next_id("msg")))
        response.completed_at = int(time.time())
        return self._end("completed")

    def fail(self, failure: HttpError) -> None:
        self.emit("error", **error_fields(failure))
        self.response.error = {"code": "server_error", "message": str(failure)}
        self._end("failed")

    def emit(self, kind: str, **fields: object) -> None:
        super().emit(kind, sequence_number=next(self._numbers), **fields)

    def _end(self, status: Literal["completed", "incomplete", "failed"]) -> Response:
        self._close("completed" if status == "completed" else "incomplete")
        self.response.status = status
        self.emit(f"response.{status}", response=self.response)
        return self.response

    def _next_id(self, prefix: str) -> str:
        """The store finds an item by this."""
        return f"{prefix}{self.response.id.removeprefix('resp')}_{len(self.response.output)}"

    def _begin_call(self, call: ToolCall) -> None:
        name, namespace, is_custom = self._callees[call.name]
        kind, prefix = (CustomCallItem, "ctc") if is_custom else (FunctionCallItem, "fc")
        self._begin(
            kind(self._next_id(prefix), call_id=call.id, name=name, namespace=namespace or msgspec.UNSET)
        )
        self._free_text = FreeText() if is_custom else None

    def _begin(self, item: Item) -> None:
        self._close("completed")
        self._open = item
        self.response.output.append(item)
        self._emit_item("added")
        if isinstance(item, MessageItem):
            item.content.append(OutputText())
        elif isinstance(item, ReasoningItem):
            item.content.append(ReasoningText())
        self._emit_part("added")

    def _extend(self, text: str) -> None:
        if text:
            self._texts.append(text)
            self._emit_text("delta", delta=text)

    def _close(self, status: Status) -> None:
        if (item := self._open) is None:
            return
        item.status, text = status, "".join(self._texts)
        if isinstance(item, FunctionCallItem):
            item.arguments = text
            self._emit_text("done", arguments=text, name=item.name)
        elif isinstance(item, CustomCallItem):
            item.input = text
            self._emit_text("done", input=text)
        else:
            item.content[0].text = text
            self._emit_text("done", text=text)
        self._emit_part("done")
        self._emit_item("done")
        self._open, self._texts = None, []

    def _emit_item(self, stage: str) -> None:
        index = len(self.response.output) - 1
        self.emit(f"response.output_item.{stage}", output_index=index, item=self._open)

    def _emit_part(self, stage: str) -> None:
        if isinstance(self._open, MessageItem | ReasoningItem):
            self._emit_inside(f"content_part.{stage}", content_index=0, part=self._open.content[0])

    def _emit_text(self, stage: str, **fields: object) -> None:
        if isinstance(self._open, MessageItem):
            self._emit_inside(f"output_text.{stage}", content_index=0, logprobs=(), **fields)
        elif isinstance(self._open, ReasoningItem):
            self._emit_inside(f"reasoning_text.{stage}", content_index=0, **fields)
        elif isinstance(self._open, CustomCallItem):
            self._emit_inside(f"custom_tool_call_input.{stage}", **fields)
        else:
            self._emit_inside(f"function_call_arguments.{stage}", **fields)

    def _emit_inside(self, kind: str, **fields: object) -> None:
        output = self.response.output
        self.emit(f"response.{kind}", item_id=output[-1].id, output_index=len(output) - 1, **fields)
