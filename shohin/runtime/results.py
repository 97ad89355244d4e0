"""What an engine gives back."""

import json
from typing import Any, Literal

import msgspec

from shohin.runtime.kv_policy import KvCacheLevel
from shohin.runtime.rates import AggregateRates, RequestRates
from shohin.runtime.request_id import RequestId

FinishReason = Literal["stop", "length", "tool_calls"]

GRAMMAR_COMPLETE = "grammar_complete"
IMPOSSIBLE_LOGPROB = -9999.0  # JSON has no infinity


class TokenLogprob(msgspec.Struct, frozen=True):
    """A token under the model's own distribution, before temperature, filters, penalties and biases."""

    token: int
    bytes: bytes  # may be part of a character
    logprob: float | None  # None for the first token of an echoed prompt, which nothing predicts
    top: tuple["TokenLogprob", ...] = ()  # the likeliest tokens at this position, likeliest first

    @property
    def text(self) -> str:
        return self.bytes.decode(errors="replace")


class ToolCall(msgspec.Struct, frozen=True):
    """A call that the model makes. In a delta it is the next piece of one, with only the new text."""

    index: int  # among the choice's calls
    id: str
    name: str
    arguments_json: str = ""  # exactly as far as it was written

    @property
    def arguments(self) -> dict[str, Any]:
        """Raises ValueError for a piece of a call, or a call that was cut off."""
        arguments: dict[str, Any] = json.loads(self.arguments_json)
        return arguments


class Delta(msgspec.Struct, frozen=True):
    """The next piece of one choice. Text may lag its tokens, while a character or stop string is open."""

    index: int  # of the choice
    text: str
    tokens: tuple[int, ...] = ()
    logprobs: tuple[TokenLogprob, ...] | None = None  # one for each of `tokens`, if asked for
    finish_reason: FinishReason | None = None  # set on the choice's last delta
    stop_reason: str | None = None  # the stop string that ended the choice, or "grammar_complete"
    reasoning: str = ""  # in a chat, it comes before any text, and the calls after
    tool_calls: tuple[ToolCall, ...] = ()


class Choice(msgspec.Struct, frozen=True):
    """One answer: the sum of its deltas."""

    index: int
    text: str
    tokens: tuple[int, ...]
    logprobs: tuple[TokenLogprob, ...] | None
    finish_reason: FinishReason
    stop_reason: str | None
    reasoning: str = ""
    tool_calls: tuple[ToolCall, ...] = ()

    @property
    def message(self) -> dict[str, Any]:
        """The answer as a message, for the conversation to go on from."""
        calls = [
            {
                "id": call.id,
                "type": "function",
                "function": {"name": call.name, "arguments": call.arguments_json},
            }
            for call in self.tool_calls
        ]
        optional = {"reasoning_content": self.reasoning, "tool_calls": calls}
        return {"role": "assistant", "content": self.text} | {k: v for k, v in optional.items() if v}


class Usage(msgspec.Struct, frozen=True):
    prompt_tokens: int
    completion_tokens: int  # of all choices, with the tokens that ended them
    cached_tokens: int = 0  # prompt tokens that came from the prefix cache
    reasoning_tokens: int = 0  # completion tokens of a chat's thinking, with its tags

    @property
    def total_tokens(self) -> int:
        return self.prompt_tokens + self.completion_tokens


class GenerationMetrics(msgspec.Struct, frozen=True):
    tokens_per_second: float  # from the first token to the last
    acceptance_rate: float  # of drafted tokens, in percent; 0 if there were none
    ttft_ms: float  # from admission to the first token
    grammar_constrained: bool
    speculative_iterations: int  # drafts that the model checked


class Result(msgspec.Struct, frozen=True):
    choices: tuple[Choice, ...]
    usage: Usage
    request_id: RequestId
    rates: RequestRates
    kv_precision: KvCacheLevel  # the lowest among the KV pages that shaped it
    metrics: GenerationMetrics

    @property
    def text(self) -> str:
        """Of the first choice, as are the three below."""
        return self.choices[0].text

    @property
    def reasoning(self) -> str:
        return self.choices[0].reasoning

    @property
    def tool_calls(self) -> tuple[ToolCall, ...]:
        return self.choices[0].tool_calls

    @property
    def message(self) -> dict[str, Any]:
        return self.choices[0].message


class KvCacheStats(msgspec.Struct, frozen=True):
    capacity_bytes: int
    used_bytes: int  # held by live sequences
    cached_bytes: int  # kept for reuse, and given up on demand
    pages: dict[KvCacheLevel, int]  # held or cached, at each precision
    level: KvCacheLevel  # the lowest precision that is allowed now
    memory_factor: float  # the level's nominal size beside FP16
    pressure_ewma: float
    samples: int
    upgrades: int  # changes of level to more compression
    downgrades: int


class WorkloadStats(msgspec.Struct, frozen=True):
    running_sequences: int
    queued_requests: int
    queued_tokens: int
    request_rate: AggregateRates
    kv_cache: KvCacheStats
