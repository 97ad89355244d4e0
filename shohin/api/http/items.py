"""Replies that are one answer in items or blocks, which a stream opens, fills and closes."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

import msgspec

from shohin.api.engine import Stream
from shohin.api.http.events import named_event, open_event_stream
from shohin.api.http.generation import Generation, Request
from shohin.runtime.results import Choice, Delta


class ItemWriter(ABC):
    """Grows a reply delta by delta. If it is `streamed`, each change is also an event for `take`."""

    def __init__(self, *, streamed: bool) -> None:
        self._streamed = streamed
        self._events: list[bytes] = []

    @abstractmethod
    def start(self, stream: Stream) -> None: ...

    @abstractmethod
    def add(self, delta: Delta | Choice) -> None: ...

    @abstractmethod
    def finish(self, last: Delta | Choice) -> msgspec.Struct:
        """The whole reply."""

    def emit(self, kind: str, **fields: object) -> None:
        if self._streamed:
            self._events.append(named_event(kind, **fields))

    def take(self) -> bytes:
        events, self._events = self._events, []
        return b"".join(events)


class ItemGeneration(Generation[Request]):
    writer: ItemWriter

    def finish(self, last: Delta | Choice) -> msgspec.Struct:
        return self.writer.finish(last)

    async def collect(self, streams: Sequence[Stream]) -> msgspec.Struct:
        [stream] = streams
        self.writer.start(stream)
        [choice] = (await stream.result()).choices
        self.writer.add(choice)
        return self.finish(choice)

    async def relay(self, streams: Sequence[Stream]) -> bytes:
        [stream] = streams
        self.writer.start(stream)
        async with open_event_stream(self.service.settings.keep_alive) as write:
            while True:
                if events := self.writer.take():
                    await write(events)
                for delta in (deltas := await stream.receive()):
                    self.writer.add(delta)
                if deltas[-1].finish_reason:
                    break
        self.finish(deltas[-1])
        return self.writer.take()
