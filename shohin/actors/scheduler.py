"""The actor that owns the sequences, their pages and their outboxes, and keeps a step going round."""

import time
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial

import anyio

from shohin.actors.disk import Disk
from shohin.actors.mailbox import Mailbox
from shohin.actors.messages import Admit, Advice, Ended, Failed, Outcome, Planned, Report, Send, Stepped
from shohin.actors.post import Loop
from shohin.actors.watchdog import TICK_SECONDS, Watchdog
from shohin.errors import EngineError, RequestError
from shohin.runtime.disk.saver import Saver
from shohin.runtime.harvest import Harvest
from shohin.runtime.plan import Ruling
from shohin.runtime.planner import Planner
from shohin.runtime.results import Delta
from shohin.runtime.roster import Roster
from shohin.runtime.sequence import Request, Sequence
from shohin.runtime.settings import EngineSettings
from shohin.runtime.sizing import Capacity
from shohin.runtime.tally import Tally
from shohin.runtime.trail import Visit
from shohin.runtime.viewer import RECENT_BYTES, Encode, Viewer

_SAVING_SECONDS = 20.0  # that closing may take, on a slow disk


class Scheduler:
    """It takes each message as the loop brings it: the device would stand idle while a task was woken."""

    def __init__(
        self,
        send: Send,
        last_visits: Callable[[], list[Visit]],
        capacity: Capacity,
        settings: EngineSettings,
        disk: Disk | None,
        encode: Encode | None,
    ) -> None:
        self._alarm: Mailbox[None] = Mailbox(0)
        self._wake = partial(Loop().submit, self._alarm.wake)  # from any thread
        self.roster = Roster(capacity, prefix_cache=settings.prefix_cache)
        self.watchdog = Watchdog()
        self._disk = disk.cache_for(self.roster, self._wake) if disk else None
        self._viewer = encode and Viewer(encode, self._wake, RECENT_BYTES if settings.prefix_cache else 0)
        self.roster.followers += [self._viewer] if self._viewer else []
        self._planner = Planner(self.roster, capacity, self._disk, self._viewer)
        self._harvest = Harvest(self.roster)
        self._send, self._last_visits, self._reader_timeout = send, last_visits, settings.reader_timeout
        self._open: dict[Request, Admit] = {}
        self._followed: set[Request] = set()  # by someone who reads their trails
        self._deadlines: dict[Request, float] = {}  # of the paused requests, earliest first
        self._watched: set[Future[Ruling]] = set()  # each wakes it when it comes
        self._readers_moved = False
        self._out: list[Sequence] | None = None  # those in the step that is going round
        self._has_stopped = self._is_saving = False
        self._fault: BaseException | None = None

    def notice_reader(self) -> None:
        """One has left, or caught up. A flag and a wake-up cannot be lost or refused, as a message can."""
        self._readers_moved = True
        self._alarm.wake()

    def receive(self, message: Admit | Stepped | Advice | Failed) -> None:
        if self._has_stopped and not (self._is_saving and isinstance(message, Stepped | Failed)):
            return
        match message:
            case Stepped():
                self._turn(message)
            case Admit(request, trail, outbox):
                self._open[request] = message
                if trail.is_followed:
                    self._followed.add(request)
                self.roster.add(request)
                self._readers_moved |= outbox.abandoned
                self._report(None)
                self._alarm.wake()  # and not at once, so that arrivals in one turn of the loop share a step
            case Advice(level):
                if self.roster.set_level(level):  # a newcomer may be waiting, while all who run sit out
                    self._alarm.wake()
            case Failed(actor, error):
                self._has_stopped, self._fault = True, EngineError(f"the {actor} raised {error!r}")
                self._fault.__cause__ = error
                self._alarm.wake()

    async def run(self) -> None:
        """Only this can raise a fault or wait for a deadline."""
        try:
            while self._fault is None:
                if self._out is None:
                    self._turn(None)
                with anyio.move_on_after(self._seconds_to_sleep()):
                    await self._alarm.wait()
                self.watchdog.check()
            raise self._fault
        except Exception:
            self._stop("error")
            raise
        except anyio.get_cancelled_exc_class():
            if self._disk:
                self._stop("cancelled")
                await self._finish_saving(self._disk.saver)
            raise
        finally:
            self._stop("cancelled")
            if self._disk:
                self._disk.close()

    async def _finish_saving(self, saver: Saver) -> None:
        """Every request has ended, so these steps only copy pages."""
        self._is_saving = True
        try:
            with anyio.move_on_after(_SAVING_SECONDS, shield=True):
                while self._fault is None:
                    if self._out is None:
                        self._turn(None)
                    if not saver.is_busy:
                        return
                    await self._alarm.wait()
        finally:
            self._is_saving = False

    def _turn(self, step: Stepped | None) -> None:
        """No step is out, so pages may be freed. The next goes out before the last one's deltas do."""
        if step:
            self._take_in(step)
        else:
            self._harvest.take_rulings()
        if self._viewer:
            self._viewer.collect(self._harvest.fail)
        output = self._harvest.take_output()
        self._attend_to_readers()
        if planned := self._planner.plan():
            plan, self._out = planned
            self.watchdog.begin(sum(len(share.tokens) for share in plan.shares))
            self._send(Planned(plan))
        else:
            awaited = set(self._harvest.awaited)
            for ruling in awaited - self._watched:
                ruling.add_done_callback(lambda _: self._wake())
            self._watched = awaited
            if step:
                self._alarm.wake()
        for request, deltas in output.items():
            self._deliver(request, deltas)
        self._report(step.seconds if step and step.plan.shares else None)

    def _take_in(self, step: Stepped) -> None:
        sequences, self._out = self._out or [], None
        self.watchdog.end()
        if self._followed:
            visits = self._last_visits()
            for request in self._followed.intersection(sequence.request for sequence in sequences):
                self._open[request].trail.step(visits)
        parts = zip(sequences, step.plan.shares, step.gains, strict=True)
        self._harvest.take_step(parts, step.proposals, step.rulings)

    def _report(self, step_seconds: float | None) -> None:
        tally, self.roster.tally = self.roster.tally, Tally()
        self._send(Report(self.roster.load(), tally, step_seconds))

    def _seconds_to_sleep(self) -> float | None:
        if self._out is not None or self._harvest.awaited or (self._disk and self._disk.restorer.restoring):
            return TICK_SECONDS
        return max(0, next(iter(self._deadlines.values())) - time.monotonic()) if self._deadlines else None

    def _attend_to_readers(self) -> None:
        if self._readers_moved:
            self._readers_moved = False
            for request, admit in list(self._open.items()):
                if admit.outbox.abandoned:
                    self._end(request, "cancelled")
                elif request.paused and not admit.outbox.backed_up:
                    del self._deadlines[request]
                    self.roster.set_paused(request, False)
        for request, deadline in list(self._deadlines.items()):
            if deadline > time.monotonic():
                break
            seconds = self._reader_timeout
            error = EngineError(f"the stream was dropped: its reader stayed behind for {seconds:g} seconds")
            self._open[request].outbox.close(error)
            self._end(request, "stalled")

    def _deliver(self, request: Request, deltas: list[Delta]) -> None:
        if request not in self._open:
            return
        outbox = self._open[request].outbox
        for delta in deltas:
            outbox.put(delta)
        if request.error:
            self._end(request, "invalid" if isinstance(request.error, RequestError) else "error")
            outbox.close(request.error)
        elif not request.sequences:
            self._end(request, "length" if deltas[-1].finish_reason == "length" else "stop")
            outbox.close()
        elif outbox.backed_up and not request.paused:
            self._deadlines[request] = time.monotonic() + self._reader_timeout
            self.roster.set_paused(request, True)

    def _stop(self, outcome: Outcome) -> None:
        """No sequence starts after this, so the pages of a step that is still out cannot be given away."""
        self._has_stopped = True
        for request in list(self._open):
            self._end(request, outcome)
        self._report(None)

    def _end(self, request: Request, outcome: Outcome) -> None:
        self._open.pop(request).trail.end(outcome)
        self._followed.discard(request)
        self._deadlines.pop(request, None)
        self.roster.remove(request)
        self._send(Ended(outcome, request.finish(outcome)))
