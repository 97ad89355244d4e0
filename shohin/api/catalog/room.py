"""Making room on the device for a model that is about to load."""

from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager

from shohin.api.catalog.entry import Entry, Stay
from shohin.api.engine import Device
from shohin.kernels.backend import Backend
from shohin.runtime.logs import get_log

log = get_log(__name__)


class Room:
    def __init__(self, device: Device, entries: Sequence[Entry]) -> None:
        self._device, self._entries = device, entries

    async def measure(self, entry: Entry) -> tuple[Backend, int]:
        """The back end that would run it, and the bytes that it could have there."""

        def measure() -> tuple[Backend, int]:
            facts, name = entry.facts, entry.settings["backend"]
            backend = facts.backend if facts else self._device.backend(name, log.info)
            return backend, min(backend.free_memory(), self._device.unclaimed(backend))

        with self._device.visit() as worker:
            return await worker.run(measure)

    async def make_for(self, entry: Entry) -> bool:
        """Unload others until it fits, or none could help. False if its requests leave while it waits."""
        if len(self._entries) == 1:
            return True
        backend, room = await self.measure(entry)
        if entry.facts is None or room < entry.wanted_bytes:
            await entry.examine(self._device)  # nothing is unloaded for a model whose files have gone bad
            backend, room = await self.measure(entry)
        while room < entry.wanted_bytes and (leaver := self._next_to_leave(entry, backend, room)):
            other, stay = leaver
            if stay.users:
                log.info("waiting for memory", held_by=other.name)
            other.turn_away(stay)
            with entry.stay.while_wanted():
                await stay.gone.wait()
            if not entry.stay.users:
                other.recall(stay)
                return False
            backend, room = await self.measure(entry)
        return True

    @asynccontextmanager
    async def left_for_others(self, entry: Entry) -> AsyncIterator[None]:
        """Within the block, what it must leave for the rest counts as taken."""
        if len(self._entries) == 1:
            yield
            return
        backend, room = await self.measure(entry)
        with self._device.visit() as worker:
            try:
                await worker.run(self._device.claim, self, backend, self._for_others(entry, backend, room))
                yield
            finally:
                worker.submit(self._device.release, self)

    def _next_to_leave(self, entry: Entry, backend: Backend, room: int) -> tuple[Entry, Stay] | None:
        """An idle one before one in use, and then the least recently used. None if that could not help."""
        memory = backend.in_main_memory
        stays = [(other, stay) for other in self._entries if (stay := other.present) and stay.claimed[memory]]
        if room + sum(stay.claimed[memory] for _, stay in stays) < entry.least_bytes:
            return None
        return min(
            stays,
            key=lambda each: (not each[1].is_leaving, each[1].users > 0, each[1].last_used),
            default=None,
        )

    def _for_others(self, entry: Entry, backend: Backend, room: int) -> int:
        """A default pool leaves room for each absent model that fits, and shares the rest with theirs."""
        if not entry.has_default_pool:
            return 0
        spare, reserved, pools = max(0, room - entry.wanted_bytes), 0, 1
        for other in self._entries:
            is_elsewhere = other.facts and other.facts.backend.in_main_memory != backend.in_main_memory
            is_absent = other is not entry and not other.present and not is_elsewhere
            if is_absent and 0 < other.wanted_bytes <= spare - reserved:
                reserved += other.wanted_bytes
                pools += other.has_default_pool
        return reserved + (spare - reserved) * (pools - 1) // pools
