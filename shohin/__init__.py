"""A fast runtime for sub-2-bit language models."""

from importlib import import_module
from typing import TYPE_CHECKING

from shohin.errors import (
    BackendError,
    EngineError,
    ModelError,
    OverloadedError,
    RequestError,
    SettingsError,
    ShohinError,
)
from shohin.runtime.kv_policy import KvCacheLevel, KvCachePolicy
from shohin.runtime.options import GenerationOptions
from shohin.runtime.rates import AggregateRates, RequestRateAggregator, RequestRates, RequestRateTracker
from shohin.runtime.request_id import RequestId
from shohin.runtime.results import (
    Choice,
    Delta,
    GenerationMetrics,
    KvCacheStats,
    Result,
    TokenLogprob,
    ToolCall,
    Usage,
    WorkloadStats,
)
from shohin.runtime.settings import EngineSettings
from shohin.runtime.speculation.lookahead import AdaptiveLookahead, AdaptiveLookaheadConfig
from shohin.runtime.typed import OutputError

__all__ = [
    "AdaptiveLookahead",
    "AdaptiveLookaheadConfig",
    "AggregateRates",
    "AllowListConstraint",
    "BackendError",
    "Choice",
    "Delta",
    "Device",
    "Engine",
    "EngineError",
    "EngineSettings",
    "GenerationMetrics",
    "GenerationOptions",
    "GrammarConstraint",
    "ImageSession",
    "KvCacheLevel",
    "KvCachePolicy",
    "KvCacheStats",
    "LengthConstraint",
    "ModelError",
    "OutputError",
    "OverloadedError",
    "Recognizer",
    "RenderOutcome",
    "RequestError",
    "RequestId",
    "RequestRateAggregator",
    "RequestRateTracker",
    "RequestRates",
    "Result",
    "SequenceConstraint",
    "SettingsError",
    "ShohinError",
    "StageTimings",
    "Stream",
    "TokenConstraint",
    "TokenLogprob",
    "ToolCall",
    "Usage",
    "WorkloadStats",
]

if TYPE_CHECKING:
    from shohin.api.engine import Device, Engine, Stream
    from shohin.api.images import ImageSession, RenderOutcome, StageTimings
    from shohin.grammar import (
        AllowListConstraint,
        GrammarConstraint,
        LengthConstraint,
        Recognizer,
        SequenceConstraint,
        TokenConstraint,
    )
else:
    _HOMES = dict.fromkeys(("Device", "Engine", "Stream"), "shohin.api.engine")
    _HOMES |= dict.fromkeys(("ImageSession", "RenderOutcome", "StageTimings"), "shohin.api.images")

    def __getattr__(name):
        # These bring in whole layers and their libraries, which importing another layer should not do.
        if name in __all__:
            return getattr(import_module(_HOMES.get(name, "shohin.grammar")), name)
        raise AttributeError(f"module 'shohin' has no attribute {name!r}")
