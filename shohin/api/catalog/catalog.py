"""Models that load on first use, and give way to each other on one device."""

import math
from collections import Counter
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import AsyncExitStack, asynccontextmanager, contextmanager, nullcontext
from typing import TypeVar

import anyio
from structlog.contextvars import bind_contextvars, bound_contextvars

from shohin import host
from shohin.api.catalog.entry import Entry, Loaded, Stay
from shohin.api.catalog.facts import Ability, Facts
from shohin.api.catalog.lineup import Lineup
from shohin.api.catalog.names import Names
from shohin.api.catalog.room import Room
from shohin.api.engine import Device, Engine
from shohin.api.progress import ProgressLines
from shohin.errors import EngineError, OverloadedError, ShohinError
from shohin.kernels.backend import Backend, Progress
from shohin.models.hub.offline import cached_only
from shohin.runtime.logs import get_log

Kind = TypeVar("Kind", bound=Loaded)

log = get_log(__name__)


class Catalog:
    """Within `async with catalog.running()`, await `start`, and then `find` and `borrow`.

    Each model has a task that loads and unloads it, since an engine is closed by the task that opened it,
    and so that a request which is cancelled does not waste a load. Loads take turns, in the order asked.
    """

    def __init__(
        self, lineup: Lineup, device: Device, kv_memory: Callable[[], str | None] = lambda: None
    ) -> None:
        """`kv_memory` is asked as an engine loads whose settings have none."""
        self.entries = [Entry(offer) for offer in lineup.offers]
        self.has_several = lineup.has_several
        self._device, self._kv_memory = device, kv_memory
        self._names = Names(self.entries, is_strict=self.has_several)
        self._room = Room(device, self.entries)
        self._turn, self._examining = anyio.Lock(), anyio.Lock()
        self._unloaded: dict[Entry, anyio.CancelScope] = {}  # the tasks that closing may interrupt
        self._starting: Progress | None = None
        self._closed = False

    @property
    def healthy(self) -> bool:
        return all(engine.healthy for engine in self.loaded(Engine).values())

    @property
    def backends_in_use(self) -> list[Backend]:
        return self._device.backends_in_use()

    def loaded(self, kind: type[Kind]) -> dict[Entry, Kind]:
        models = {entry: entry.present.model for entry in self.entries if entry.present}
        return {entry: model for entry, model in models.items() if isinstance(model, kind)}

    def find(self, kind: type[Loaded] | None, name: str, ability: Ability | None = None) -> Entry:
        """Raises RequestError, with the code `model_not_found` for a name that is nobody's."""
        return self._names.find(kind, name, ability)

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        tasks = await anyio.create_task_group().__aenter__()
        try:
            for entry in self.entries:
                tasks.start_soon(self._keep, entry)
            yield
        finally:
            self._closed = True
            for scope in self._unloaded.values():
                scope.cancel()
            for entry in self.entries:
                (entry.present or entry.stay).wake()
            # The group is not shown the caller's exception, which it would wrap in an ExceptionGroup.
            await tasks.__aexit__(None, None, None)

    async def start(self, progress: Progress) -> None:
        """Fetch all the models, since nothing is fetched later. Then load the image model and the first.

        Of several models, one that fails is logged, and this raises only if they all do.
        """
        failures: dict[Entry, Exception] = {}

        @contextmanager
        def trying(entry: Entry) -> Iterator[None]:
            try:
                yield
            except Exception as error:
                failures[entry] = error
                if not self.has_several:
                    raise

        self._starting = progress
        await self._room.measure(self.entries[0])  # a back end that is missing is refused before any download
        for entry in self.entries:
            with trying(entry), bound_contextvars(model=entry.name), self._noting_failure(entry):
                await entry.fetch(progress)
                if len(self.entries) > 1:
                    await entry.examine(self._device)
        self._names = Names(self.entries, is_strict=self.has_several)
        # The image model's size is known only once it has loaded, and a KV pool must leave room for it.
        for entry in (*(each for each in self.entries if each.offer.is_image), self.entries[0]):
            if entry not in failures:
                with trying(entry):
                    async with self._joined(entry, None) as stay:
                        if stay.failure:
                            raise stay.failure
        self._starting = None
        if len(failures) == len(self.entries):
            raise failures[self.entries[0]]

    @asynccontextmanager
    async def borrow(
        self, kind: type[Kind], entry: Entry, keep_alive: float | None = None
    ) -> AsyncIterator[Kind]:
        """The model, which stays loaded within the block. From now on it leaves if idle for `keep_alive` s.

        Raises EngineError if it cannot be loaded, and OverloadedError if too many are waiting for that.
        """
        async with self._joined(entry, keep_alive) as stay:
            if stay.model is None:
                raise _unusable(entry, stay.failure)
            if not isinstance(stay.model, kind):  # its files were missing when it was named
                raise self._names.wrong_kind(entry, kind)
            yield stay.model

    def dismiss(self, entry: Entry) -> None:
        """Unload it once it is idle."""
        if entry.stay.users or entry.stay.model:
            entry.stay.keep_alive = 0
            entry.stay.wake()

    async def facts(self, entry: Entry) -> Facts | None:
        """Raises EngineError if its files cannot be read."""
        async with self._examining:
            try:
                if entry.facts is None:
                    await entry.examine(self._device)
            except ShohinError as error:
                raise _unusable(entry, error) from None
        return entry.facts

    @asynccontextmanager
    async def _joined(self, entry: Entry, keep_alive: float | None) -> AsyncIterator[Stay]:
        """A stay that has its model, or a failure. If one is called off, its requests join the next."""
        most_waiting = entry.settings.get("max_queued_requests", math.inf)  # pictures have their own queue
        while True:
            stay = entry.stay
            if stay.model is None and stay.users >= most_waiting:
                raise OverloadedError(f"{stay.users} requests are waiting for {entry.name} to load")
            with stay.joined(keep_alive):
                if stay.model is None:
                    stay.wake()
                    await stay.arrived.wait()
                if stay.model or stay.failure:
                    yield stay
                    return

    async def _keep(self, entry: Entry) -> None:
        while not self._closed:
            stay = entry.stay
            try:
                with anyio.CancelScope() as self._unloaded[entry]:
                    while not stay.users:
                        await stay.wait()
                    bind_contextvars(model=entry.name)
                    with self._noting_failure(entry):
                        await self._host(entry, stay)
            except Exception as error:
                stay.failure = error
            finally:
                entry.turn_away(stay)
                entry.present = stay.model = None
                stay.arrived.set()
                stay.gone.set()
            host.release_free_memory()
        entry.stay.failure = EngineError("the server is shutting down")
        entry.stay.arrived.set()

    async def _host(self, entry: Entry, stay: Stay) -> None:
        async with AsyncExitStack() as stack:
            async with self._turn:
                if not (stay.users and await self._room.make_for(entry)):
                    return  # its requests have left
                async with self._room.left_for_others(entry):
                    await self._load(entry, stay, stack)
            del self._unloaded[entry]
            while not self._closed and (stay.users or (not stay.is_leaving and stay.seconds_left > 0)):
                await stay.wait(math.inf if stay.users else stay.seconds_left)
            reason = "closing" if self._closed else "memory" if stay.is_leaving else "keep_alive"
            entry.turn_away(stay)
            stay.model = None
        log.info("model unloaded", reason=reason)

    async def _load(self, entry: Entry, stay: Stay, stack: AsyncExitStack) -> None:
        assert entry.kind is not None
        device, progress = self._device, self._starting or ProgressLines(log.info)
        settings = entry.own_settings
        if entry.has_default_pool:
            settings["kv_memory"] = self._kv_memory()
        others = device.claims()
        with nullcontext() if self._starting and entry.offer.is_image else cached_only():
            opening = entry.kind(device=device, progress=progress, notify=log.info, **settings)
            stay.model = await stack.enter_async_context(opening)
        own = (size for claimant, size in device.claims().items() if claimant not in others)
        stay.claimed = sum(own, Counter())
        stay.last_used = anyio.current_time()
        entry.present, entry.last_claimed = stay, stay.claimed.total()
        entry.learn_from_model()
        entry.loads["loaded"] += 1
        log.info("model loaded", bytes=entry.last_claimed)
        stay.arrived.set()

    @contextmanager
    def _noting_failure(self, entry: Entry) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            entry.loads["failed"] += 1
            if self.has_several or not self._starting:  # otherwise the error ends the server
                log.error("model failed", error=str(error), exc_info=not isinstance(error, ShohinError))
            raise


def _unusable(entry: Entry, failure: Exception | None) -> EngineError:
    cause = failure if isinstance(failure, ShohinError) else "the server's log says why"
    return EngineError(f"{entry.name} could not be loaded: {cause}")
