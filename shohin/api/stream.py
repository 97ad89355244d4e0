"""The reading end of one request."""

from collections.abc import Sequence
from typing import Any, Self

import msgspec

from shohin.actors.outbox import Outbox
from shohin.api.portal import Portal
from shohin.chat.calls import CallSplitter
from shohin.runtime.kv_policy import KvCacheLevel
from shohin.runtime.rates import RequestRates
from shohin.runtime.request_id import RequestId
from shohin.runtime.results import Choice, Delta, GenerationMetrics, Result, Usage
from shohin.runtime.sequence import Request
from shohin.sampling import Sampling


class _RequestView:
    """What can be known of a request without reading its answer."""

    def __init__(self, request_id: RequestId, request: Request) -> None:
        self.request_id = request_id
        self._request = request

    @property
    def prompt_tokens(self) -> Sequence[int]:
        """The prompt as the model sees it."""
        return self._request.prompt

    @property
    def sampling(self) -> Sampling:
        """The request's sampling options, and the model's own for those that it left out."""
        return self._request.sampling

    @property
    def usage(self) -> Usage:
        """The tokens so far, whether read or not."""
        return self._request.usage

    @property
    def rates(self) -> RequestRates:
        return self._request.final_rates or self._request.rates.snapshot()

    @property
    def kv_precision(self) -> KvCacheLevel:
        """The lowest precision among the KV pages that have shaped the answer so far."""
        return self._request.kv_precision

    @property
    def metrics(self) -> GenerationMetrics:
        return self._request.metrics


class Stream(_RequestView):
    """An async iterator of deltas. Reading raises EngineError if the request could not be finished."""

    def __init__(
        self, request_id: RequestId, request: Request, outbox: Outbox, splitters: Sequence[CallSplitter] = ()
    ) -> None:
        """There is a splitter for each choice, if the model may make calls."""
        super().__init__(request_id, request)
        self._outbox = outbox
        self._splitters = splitters
        self._ends: dict[int, Delta] = {}  # the last delta of each choice that has been read to its end

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Delta:
        if deltas := await self._outbox.receive(just_one=True):
            return self._split(deltas)[0]
        raise StopAsyncIteration

    async def receive(self) -> list[Delta]:
        """Wait for a delta, and return all that have arrived. The list is empty only at the end."""
        return self._split(await self._outbox.receive())

    async def result(self) -> Result:
        """Read to the end, and join the deltas that had not been read yet. A choice with none is empty."""
        choices: dict[int, list[Delta]] = {}
        for delta in await self._outbox.receive_rest():
            choices.setdefault(delta.index, []).append(delta)
        joined = [
            Delta(index, "", (), None, end.finish_reason, end.stop_reason)
            for index, end in self._ends.items()
        ]
        joined += self._split([_join(deltas) for deltas in choices.values()])
        joined.sort(key=lambda delta: delta.index)
        whole = tuple(Choice(**msgspec.structs.asdict(delta)) for delta in joined)
        return Result(whole, self.usage, self.request_id, self.rates, self.kv_precision, self.metrics)

    def _split(self, deltas: list[Delta]) -> list[Delta]:
        if self._splitters:
            deltas = [self._splitters[delta.index].split(delta) for delta in deltas]
        for delta in deltas:
            if delta.finish_reason:
                self._ends[delta.index] = delta
        return deltas


class SyncStream(_RequestView):
    """A `Stream` as a plain iterator."""

    def __init__(self, stream: Stream, portal: Portal[Any]) -> None:
        super().__init__(stream.request_id, stream._request)
        self._stream, self._portal = stream, portal

    @property
    def rates(self) -> RequestRates:
        return self._portal.read(lambda: self._stream.rates)

    @property
    def metrics(self) -> GenerationMetrics:
        return self._portal.read(lambda: self._stream.metrics)

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Delta:
        if (delta := self._portal.call(lambda: anext(self._stream, None))) is None:
            raise StopIteration
        return delta

    def receive(self) -> list[Delta]:
        return self._portal.call(self._stream.receive)

    def result(self) -> Result:
        return self._portal.call(self._stream.result)


def _join(deltas: list[Delta]) -> Delta:
    last = deltas[-1]
    logprobs = tuple(logprob for delta in deltas for logprob in delta.logprobs or ())
    return msgspec.structs.replace(
        last,
        text="".join(delta.text for delta in deltas),
        reasoning="".join(delta.reasoning for delta in deltas),
        tokens=tuple(token for delta in deltas for token in delta.tokens),
        logprobs=None if last.logprobs is None else logprobs,
    )
