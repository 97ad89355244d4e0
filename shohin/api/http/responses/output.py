"""The shape of a response."""

from typing import Literal

import msgspec

from shohin.api.http.responses.request import ReasoningOptions
from shohin.chat.tools.toolbox import Json
from shohin.runtime.kv_policy import KvCacheLevel
from shohin.runtime.results import GenerationMetrics

Status = Literal["in_progress", "completed", "incomplete"]


class OutputText(msgspec.Struct, tag="output_text"):
    text: str = ""
    annotations: tuple[()] = ()
    logprobs: tuple[()] = ()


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


class CallItem(OutputItem):
    call_id: str = ""
    name: str = ""
    namespace: str | msgspec.UnsetType = msgspec.UNSET


class FunctionCallItem(CallItem, tag="function_call"):
    arguments: str = ""


class CustomCallItem(CallItem, tag="custom_tool_call"):
    input: str = ""


Item = MessageItem | ReasoningItem | FunctionCallItem | CustomCallItem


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
    completed_at: int | None = None
    model: str
    status: Status | Literal["failed"] = "in_progress"
    error: dict[str, str] | None = None
    incomplete_details: dict[str, str] | None = None
    output: list[Item] = []
    usage: ResponseUsage | None = None
    shohin_metrics: GenerationMetrics | None = None
    kv_precision: KvCacheLevel | None = None

    # As the request gave them.
    instructions: str | None
    max_tool_calls: int | None
    metadata: Json
    parallel_tool_calls: bool
    previous_response_id: str | None
    prompt_cache_key: str | None
    reasoning: ReasoningOptions
    safety_identifier: str | None
    tool_choice: str | Json
    tools: list[Json]
    user: str | None

    # As the server settled them.
    max_output_tokens: int | None
    store: bool
    text: Json
    temperature: float | None = None
    top_p: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    background: bool = False
    service_tier: str = "default"
    top_logprobs: int = 0
    truncation: str = "disabled"


class Deletion(msgspec.Struct):
    id: str
    object: str = "response"
    deleted: bool = True
