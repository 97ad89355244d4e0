"""A model that embeds texts or reranks documents."""

import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, Self

import anyio
from prometheus_client import CollectorRegistry

from shohin.actors.batcher import Batcher
from shohin.actors.device import Device
from shohin.errors import EngineError, OverloadedError, RequestError
from shohin.kernels.backend import Progress, no_progress
from shohin.kernels.weights import Floats
from shohin.models.architectures.encoding import Input
from shohin.models.encoder import Task
from shohin.retrieval.meters import EncoderMeters
from shohin.retrieval.results import Embeddings, Ranked, Ranking, to_ranks, to_vectors
from shohin.retrieval.runner import Runner
from shohin.retrieval.settings import EmbedOptions, EncoderSettings, RerankOptions
from shohin.runtime.fields import Fields, bad_request, bad_setting, parse_fields
from shohin.runtime.logs import log_notice

__all__ = ["Embeddings", "Encoder", "Ranked", "Ranking"]


class _Open(NamedTuple):
    batcher: Batcher
    runner: Runner
    places: anyio.Semaphore  # one for each request under way


class Encoder:
    """`async with Encoder(model, **settings)` loads the model, and leaving the block releases everything.

    `settings` are the fields of `EncoderSettings`, and `device`, `progress` and `notify` are as for `Engine`.
    Use it from the event loop that opened it. Requests that are under way together share their batches.

    A request raises RequestError if it is invalid, and EngineError if the encoder has been closed. If the
    queue is full it waits for room or, with `when_full="refuse"`, raises OverloadedError.
    """

    def __init__(
        self,
        model: str | os.PathLike[str],
        *,
        device: Device | None = None,
        progress: Progress = no_progress,
        notify: Callable[[str], None] | None = None,
        **settings: Any,
    ) -> None:
        values = {"model": os.fspath(model) if isinstance(model, os.PathLike) else model, **settings}
        self.settings = parse_fields(EncoderSettings, values, bad_setting)
        self._device = Device.for_model(device, self.settings.threads)
        self._progress, self._notify = progress, notify or log_notice
        self._meters = EncoderMeters(self.settings.metrics_prefix)
        self._batcher: Batcher | None = None
        self._open: _Open | None = None

    async def __aenter__(self) -> Self:
        if self._batcher is not None:
            raise EngineError("the encoder is already open")
        self._batcher = batcher = Batcher(self._device)
        try:
            runner = await batcher.load(self.settings, self._progress, self._notify)
        except BaseException:
            await self.__aexit__()
            raise
        self._open = _Open(batcher, runner, anyio.Semaphore(self.settings.max_queued_requests))
        return self

    async def __aexit__(self, *exception: object) -> None:
        batcher, self._batcher, self._open = self._batcher, None, None
        if batcher is not None:
            await batcher.close()

    @property
    def model_name(self) -> str:
        return self._opened().runner.model.name

    @property
    def task(self) -> Task:
        """Which of `embed` and `rerank` the model does."""
        return self._opened().runner.model.task

    @property
    def dimensions(self) -> int:
        return self._opened().runner.model.dimensions

    @property
    def context_length(self) -> int:
        """The most tokens in one input, or in a query and a document together."""
        return self._opened().runner.context_length

    @property
    def metrics_registry(self) -> CollectorRegistry:
        return self._meters.registry

    def describe(self) -> dict[str, Any]:
        """Facts for people, as JSON values."""
        return self._opened().runner.model.describe() | {"context_length": self.context_length}

    async def embed(self, inputs: str | Iterable[str | Sequence[int]], **options: Any) -> Embeddings:
        """A vector for each text or list of token ids. `options` are the fields of `EmbedOptions`."""
        with self._meters.request():
            runner, chosen = self._runner_for("embed"), _parse(EmbedOptions, options)
            model = runner.model
            if (dimensions := chosen.dimensions or model.dimensions) > model.dimensions:
                problem = f"dimensions: {model.name} has only {model.dimensions}"
                raise RequestError(problem, param="dimensions")
            outputs, tokens = await self._compute(runner.reader.texts(inputs, chosen), chosen.when_full)
        normalize = model.recipe.normalises if chosen.normalize is None else chosen.normalize
        return Embeddings(to_vectors(outputs, dimensions, normalize), tokens)

    async def rerank(self, query: str, documents: Iterable[str], **options: Any) -> Ranking:
        """Each document's score, the best first. `options` are the fields of `RerankOptions`."""
        with self._meters.request():
            runner, chosen = self._runner_for("rerank"), _parse(RerankOptions, options)
            pairs = runner.reader.pairs(query, documents, chosen)
            outputs, tokens = await self._compute(pairs, chosen.when_full)
        return Ranking(to_ranks(outputs, runner.model.recipe.sigmoid)[: chosen.top_n], tokens)

    async def _compute(self, reading: Iterator[Input], when_full: str) -> tuple[list[Floats], int]:
        """Every input is read before any is computed, so a refusal wastes no work."""
        batcher, _, places = self._opened()
        if when_full == "refuse" and not places.value:
            raise OverloadedError(
                f"{self.settings.max_queued_requests} requests are under way; try again soon"
            )
        async with places:
            inputs = await anyio.to_thread.run_sync(_read, reading)
            outputs, tokens = await batcher.compute(inputs), sum(len(each.ids) for each in inputs)
        self._meters.record_work(len(inputs), tokens)
        return outputs, tokens

    def _runner_for(self, task: Task) -> Runner:
        if task != self.task:
            raise RequestError(f"{self.model_name} cannot {task}; it {self.task}s", param="model")
        return self._opened().runner

    def _opened(self) -> _Open:
        if self._open is None:
            raise EngineError("the encoder is not open; use it inside `async with`")
        return self._open


def _read(reading: Iterator[Input]) -> list[Input]:
    inputs = []
    for each in reading:
        anyio.from_thread.check_cancelled()
        inputs.append(each)
    return inputs


def _parse(kind: type[Fields], values: Mapping[str, object]) -> Fields:
    return parse_fields(kind, values, bad_request)
