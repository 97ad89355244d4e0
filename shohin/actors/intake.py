"""The actor that validates, renders, tokenizes, compiles and admits requests."""

from collections.abc import Awaitable, Callable
from time import perf_counter
from typing import Any, Literal, get_args

import anyio

from shohin.actors.mailbox import Mailbox
from shohin.actors.messages import Admit, Report, Send, Submit
from shohin.errors import EngineError, OverloadedError, ShohinError
from shohin.runtime.admission import Admission
from shohin.runtime.constraining import calls_out
from shohin.runtime.sequence import Request
from shohin.runtime.tally import Backlog
from shohin.runtime.trail import Visit

# Each kind queues apart, so that a slow grammar, picture or caller's constraint keeps no other kind waiting.
Lane = Literal["plain", "constrained", "with pictures", "calling out"]
RunOnThread = Callable[..., Awaitable[Any]]


class Intake:
    def __init__(self, send: Send, admission: Admission, places: int) -> None:
        """Each lane has that many `places`."""
        self._send, self._admission = send, admission
        lanes: tuple[Lane, ...] = get_args(Lane)
        self._lanes: dict[Lane, Mailbox[Submit]] = {lane: Mailbox(places) for lane in lanes}
        self._places = {lane: anyio.Semaphore(places, fast_acquire=True) for lane in lanes}
        self._backlog = Backlog()
        self._reports: Mailbox[None] = Mailbox(0)

    def __len__(self) -> int:
        return sum(map(len, self._lanes.values()))

    async def find_place(self, message: Submit) -> None:
        """The caller does this before it sends, and so it is the caller who waits or is refused."""
        places = self._places[_lane(message)]
        if message.when_full == "refuse":
            if error := self._admission.lack_of_room(self._backlog):
                raise error
            if not places.value:
                raise OverloadedError(f"the queue is full: {len(self)} requests are waiting")
        await places.acquire()

    def put(self, message: Submit | Report) -> None:
        if isinstance(message, Submit):
            self._lanes[_lane(message)].put(message)
        elif message.load.backlog is not self._backlog:
            self._backlog = message.load.backlog
            self._reports.wake()

    def release_callers(self) -> None:
        """Once the engine has stopped, none must go on waiting for a place."""
        for places in self._places.values():
            for _ in range(places.statistics().tasks_waiting):
                places.release()

    async def run(self, lane: Lane, run_on_thread: RunOnThread) -> None:
        """It may run several times over for one lane."""
        mailbox = self._lanes[lane]
        while True:
            await mailbox.wait()
            while mailbox:
                message = mailbox.take()
                self._places[lane].release()
                await self._handle(message, run_on_thread)

    async def _handle(self, message: Submit, run_on_thread: RunOnThread) -> None:
        began = perf_counter()
        try:
            if not await self._find_room(message, 0):  # before the work of tokenizing
                return
            request: Request = await run_on_thread(self._prepare, message)
            if not await self._find_room(message, len(request.prompt)):
                return
        except ShohinError as refusal:
            message.admitted.give(refusal)
            return
        message.trail.visit(Visit("intake", message.sent_at, began, perf_counter()))
        request.log.info("request admitted", prompt_tokens=len(request.prompt), max_tokens=request.max_tokens)
        message.admitted.give(request)
        self._send(Admit(request, message.trail, message.outbox))

    async def _find_room(self, message: Submit, tokens: int) -> bool:
        """False if the caller has left meanwhile."""
        while not message.outbox.abandoned:
            if message.when_full == "join" or not (
                error := self._admission.lack_of_room(self._backlog, tokens)
            ):
                return True
            if message.when_full == "refuse":
                raise error
            await self._reports.wait()
        return False

    def _prepare(self, message: Submit) -> Request:
        """Faults are caught on this thread, where none can be the loop's own cancellation or interrupt."""
        log = message.trail.log
        try:
            return self._admission.prepare(message.prompt, message.options, log, message.constraints)
        except ShohinError:
            raise
        except BaseException as error:  # even a panic in native code ends that request alone
            log.exception("preparing a request failed")
            raise EngineError(f"the request could not be prepared: {error!r}") from None


def _lane(message: Submit) -> Lane:
    if calls_out(message.constraints):
        return "calling out"
    if message.has_pictures:
        return "with pictures"
    return "constrained" if message.constraints or message.options.needs_matcher else "plain"
