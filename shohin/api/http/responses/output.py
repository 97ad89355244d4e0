"""A response, and the events that tell of its growth."""

from typing import Any, Literal
from uuid import uuid4

import msgspec

from shohin.api.http.events import event
from shohin.chat.tools.toolbox import Json
from shohin.runtime.kv_policy import KvCacheLevel
from shohin.runtime.results import Choice, Delta, GenerationMetrics
from shohin.sampling import Sampling

Status = Literal["in_progress", "completed", "incomplete"]


class OutputText(msgspec.Struct, tag="output_text"):
    text: str = ""
    annotations: tuple[()] = ()


class ReasoningText(msgspec.Struct, tag="reasoning_text"):
    text: str = ""


class OutputItem(msgspec.Struct):
    id: str
    status: Status = "in_progress"


class MessageItem(OutputItem, tag="message"):
    role: Literal["assistant"] = "assistant"
    content: list[OutputText] = []


class ReasoningItem(OutputItem, tag="reasoning"):
    summary: tuple[()] = ()
    content: list[ReasoningText] = []


class FunctionCallItem(OutputItem, tag="function_call"):
    call_id: str = ""
    name: str = ""
    arguments: str = ""


Item = MessageItem | ReasoningItem | FunctionCallItem


class InputTokensDetails(msgspec.Struct):
    cached_tokens: int
    cache_write_tokens: int = 0  # OpenAI's SDK requires it; writing is not billed here


class OutputTokensDetails(msgspec.Struct):
    reasoning_tokens: int


class ResponseUsage(msgspec.Struct):
    input_tokens: int
    output_tokens: int
    total_tokens: int
    input_tokens_details: InputTokensDetails
    output_tokens_details: OutputTokensDetails


class Response(msgspec.Struct, kw_only=True):
    id: str
    object: Literal["response"] = "response"
    created_at: int
    model: str
    status: Status | Literal["failed"] = "in_progress"
    error: dict[str, str] | None = None
    incomplete_details: dict[str, str] | None = None
    output: list[Item] = []
    instructions: str | None
    max_output_tokens: int | None
    parallel_tool_calls: bool
    temperature: float = 1.0
    tool_choice: str | Json
    tools: list[Json]
    top_p: float = 1.0
    store: bool = False
    usage: ResponseUsage | None = None
    shohin_metrics: GenerationMetrics | None = None
    kv_precision: KvCacheLevel | None = None


class ResponseWriter:
    """Grows a response delta by delta. If it is `streamed`, each change is also an event for `take`."""

    def __init__(self, response: Response, *, streamed: bool) -> None:
        self.response = response
        self._streamed = streamed
        self._events: list[bytes] = []
        self._count = 0
        self._open: Item | None = None
        self._texts: list[str] = []  # of the open item

    def start(self, sampling: Sampling) -> None:
        self.response.temperature, self.response.top_p = sampling.temperature, sampling.top_p
        self.emit("response.created", response=self.response)
        self.emit("response.in_progress", response=self.response)

    def add(self, delta: Delta | Choice) -> None:
        if delta.reasoning and not isinstance(self._open, ReasoningItem):
            self._begin(ReasoningItem(f"rs_{uuid4().hex}"))
        self._extend(delta.reasoning)
        if delta.text and not isinstance(self._open, MessageItem):
            self._begin(MessageItem(f"msg_{uuid4().hex}"))
        self._extend(delta.text)
        for call in delta.tool_calls:
            if not (isinstance(self._open, FunctionCallItem) and self._open.call_id == call.id):
                self._begin(FunctionCallItem(f"fc_{uuid4().hex}", call_id=call.id, name=call.name))
            self._extend(call.arguments_json)

    def end(self, status: Literal["completed", "incomplete", "failed"]) -> None:
        if not self.response.output and status == "completed":
            self._begin(MessageItem(f"msg_{uuid4().hex}"))
        self._close("completed" if status == "completed" else "incomplete")
        self.response.status = status
        self.emit(f"response.{status}", response=self.response)

    def emit(self, kind: str, **fields: Any) -> None:
        if self._streamed:
            payload = {"type": kind, "sequence_number": self._count, **fields}
            self._events.append(b"event: %b\n%b" % (kind.encode(), event(payload)))
            self._count += 1

    def take(self) -> bytes:
        events, self._events = self._events, []
        return b"".join(events)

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

    def _emit_text(self, stage: str, **fields: Any) -> None:
        if isinstance(self._open, MessageItem):
            self._emit_inside(f"output_text.{stage}", content_index=0, logprobs=(), **fields)
        elif isinstance(self._open, ReasoningItem):
            self._emit_inside(f"reasoning_text.{stage}", content_index=0, **fields)
        else:
            self._emit_inside(f"function_call_arguments.{stage}", **fields)

    def _emit_inside(self, kind: str, **fields: Any) -> None:
        output = self.response.output
        self.emit(f"response.{kind}", item_id=output[-1].id, output_index=len(output) - 1, **fields)
