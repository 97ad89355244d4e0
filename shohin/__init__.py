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

__all__ = [
    "AdaptiveLookahead",
    "AdaptiveLookaheadConfig",
    "AggregateRates",
    "AllowListConstraint",
    "BackendError",
    "Choice",
    "Delta",
    "Device",
    "Embeddings",
    "Encoder",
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
    "Ranked",
    "Ranking",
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
    "SyncEncoder",
    "SyncEngine",
    "SyncStream",
    "TokenConstraint",
    "TokenLogprob",
    "ToolCall",
    "Usage",
    "WorkloadStats",
]

if TYPE_CHECKING:
    __version__: str

    from shohin.api.encoder import Embeddings, Encoder, Ranked, Ranking
    from shohin.api.engine import Device, Engine, Stream
    from shohin.api.images import ImageSession, RenderOutcome, StageTimings
    from shohin.api.sync import SyncEncoder, SyncEngine, SyncStream
    from shohin.grammar import (
        AllowListConstraint,
        GrammarConstraint,
        LengthConstraint,
        Recognizer,
        SequenceConstraint,
        TokenConstraint,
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
else:
    _HOMES = dict.fromkeys(("Device", "Engine", "Stream"), ("api.engine",))
    _HOMES |= dict.fromkeys(("ImageSession", "RenderOutcome", "StageTimings"), ("api.images",))
    _HOMES |= dict.fromkeys(("Embeddings", "Encoder", "Ranked", "Ranking"), ("api.encoder",))
    _HOMES |= dict.fromkeys(("SyncEncoder", "SyncEngine", "SyncStream"), ("api.sync",))
    _RUNTIME = (
        "kv_policy",
        "request_id",
        "rates",
        "results",
        "options",
        "settings",
        "speculation.lookahead",
        "typed",
    )
    _OTHER_HOMES = (*(f"runtime.{module}" for module in _RUNTIME), "grammar")

    def __getattr__(name):
        # Importing one layer should not bring in the others, and the command must start at once.
        if name == "__version__":
            return import_module("importlib.metadata").version("shohin")
        if name not in __all__:
            raise AttributeError(f"module 'shohin' has no attribute {name!r}")
        homes = (import_module(f"shohin.{home}") for home in _HOMES.get(name, _OTHER_HOMES))
        return next(getattr(home, name) for home in homes if hasattr(home, name))

    def __dir__():
        return [*globals(), *__all__, "__version__"]
