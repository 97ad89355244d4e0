"""The actor that owns the sequences, their pages and their outboxes, and keeps a step going round."""

import time
from collections.abc import Callable

import anyio

from shohin.actors.mailbox import Mailbox
from shohin.actors.messages import Admit, Ended, Outcome, Stage, Step, Stepped
from shohin.actors.outbox import Outbox
from shohin.errors import EngineError, RequestError
from shohin.runtime.admission import Backlog
from shohin.runtime.kv_policy import KvCacheLevel
from shohin.runtime.planner import Planner
from shohin.runtime.results import Delta
from shohin.runtime.sequence import Request
from shohin.runtime.settings import LONGEST_DRAFT, EngineSettings


class Scheduler:
    def __init__(
        self,
        planner: Planner,
        settings: EngineSettings,
        report: Callable[[Stepped | Ended], None],
        on_arrival: Callable[[], None],
    ) -> None:
        self.mailbox: Mailbox[Admit] = Mailbox(settings.max_queued_requests + settings.max_sequences)
        self._planner = planner
        self._settings = settings
        self._report = report
        self._on_arrival = on_arrival
        self._outboxes: dict[Request, Outbox] = {}
        self._deadlines: dict[Request, float] = {}  # of the paused requests, earliest first
        self._readers_moved = False
        self._step_is_out = False
        self._first_stage: Stage | None = None  # set while it runs
        self._fault: Exception | None = None

    @property
    def backlog(self) -> Backlog:
        return self._planner.backlog

    def open_outbox(self, choices: int) -> Outbox:
        # A pause takes hold after the step that is already out. Each may add an echo, a draft and a token.
        overshoot = 2 * (LONGEST_DRAFT + 2) * choices
        return Outbox(self._settings.stream_buffer, overshoot, self._notice_reader)

    def advise(self, level: KvCacheLevel) -> None:
        """It holds from the next step. Nobody waits for it, since the oldest sequence can always go on."""
        self._planner.set_level(level)

    async def run(self, first_stage: Stage) -> None:
        self._first_stage = first_stage
        try:
            while self._fault is None:
                self._turn(None)
                with anyio.move_on_after(self._seconds_to_deadline()):
                    await self.mailbox.wait()
            raise self._fault
        except Exception:
            self._stop("error")
            raise
        finally:
            self._stop("cancelled")

    def take_back(self, step: Step) -> None:
        """The end of the ring, called on the loop. The device would stand idle while `run` was woken."""
        try:
            self._step_is_out = False
            self._turn(step)
        except Exception as error:
            self._first_stage, self._fault = None, error
        if self._fault or not self._step_is_out:
            self.mailbox.wake()  # only `run` can raise a fault or wait for a deadline

    def _turn(self, step: Step | None) -> None:
        if self._first_stage is None:
            return
        for message in self.mailbox.take_all():
            self._outboxes[message.request] = message.outbox
            self._planner.add(message.request)
            self._on_arrival()
            self._readers_moved |= message.outbox.abandoned
        if self._step_is_out:
            return  # its pages are being written, so nothing may end yet
        if step and step.error:
            raise EngineError(f"the back end raised {step.error!r}") from step.error
        output = self._planner.apply(step.plan) if step else {}
        self._attend_to_readers()
        if plan := self._planner.plan():
            self._step_is_out = True
            self._first_stage(Step(plan))
        for request, deltas in output.items():
            self._deliver(request, deltas)
        if step:
            self._report(Stepped(step.seconds, self._planner.take_tally()))

    def _seconds_to_deadline(self) -> float | None:
        if self._step_is_out or not self._deadlines:
            return None
        return max(0, next(iter(self._deadlines.values())) - time.monotonic())

    def _notice_reader(self) -> None:
        self._readers_moved = True
        self.mailbox.wake()

    def _attend_to_readers(self) -> None:
        if self._readers_moved:
            self._readers_moved = False
            for request, outbox in list(self._outboxes.items()):
                if outbox.abandoned:
                    self._end(request, "cancelled")
                elif request.paused and not outbox.backed_up:
                    del self._deadlines[request]
                    self._planner.set_paused(request, False)
        for request, deadline in list(self._deadlines.items()):
            if deadline > time.monotonic():
                break
            seconds = self._settings.reader_timeout
            error = EngineError(f"the stream was dropped: its reader stayed behind for {seconds:g} seconds")
            self._outboxes[request].close(error)
            self._end(request, "stalled")

    def _deliver(self, request: Request, deltas: list[Delta]) -> None:
        if (outbox := self._outboxes.get(request)) is None:
            return
        for delta in deltas:
            outbox.put(delta)
        if request.error:
            self._end(request, "invalid" if isinstance(request.error, RequestError) else "error")
            outbox.close(request.error)
        elif not request.sequences:
            self._end(request, "length" if deltas[-1].finish_reason == "length" else "stop")
            outbox.close()
        elif outbox.backed_up and not request.paused:
            self._deadlines[request] = time.monotonic() + self._settings.reader_timeout
            self._planner.set_paused(request, True)

    def _stop(self, outcome: Outcome) -> None:
        """No step is planned after this, so the pages of one that is still out cannot be given away."""
        self._first_stage = None
        for request in list(self._outboxes):
            self._end(request, outcome)

    def _end(self, request: Request, outcome: Outcome) -> None:
        del self._outboxes[request]
        self._deadlines.pop(request, None)
        self._planner.remove(request)
        self._report(Ended(outcome, request.finish(outcome)))
