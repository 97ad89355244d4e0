"""A fast runtime for sub-2-bit language models."""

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
from shohin.runtime.results import Choice, Delta, KvCacheStats, Result, TokenLogprob, Usage, WorkloadStats
from shohin.runtime.settings import EngineSettings

__all__ = [
    "AggregateRates",
    "BackendError",
    "Choice",
    "Delta",
    "Engine",
    "EngineError",
    "EngineSettings",
    "GenerationOptions",
    "KvCacheLevel",
    "KvCachePolicy",
    "KvCacheStats",
    "ModelError",
    "OverloadedError",
    "RequestError",
    "RequestId",
    "RequestRateAggregator",
    "RequestRateTracker",
    "RequestRates",
    "Result",
    "SettingsError",
    "ShohinError",
    "Stream",
    "TokenLogprob",
    "Usage",
    "WorkloadStats",
]

if TYPE_CHECKING:
    from shohin.api.engine import Engine, Stream
else:

    def __getattr__(name):
        # The engine brings in every layer below it, which importing one of those layers should not do.
        if name in ("Engine", "Stream"):
            from shohin.api import engine

            return getattr(engine, name)
        raise AttributeError(f"module 'shohin' has no attribute {name!r}")
