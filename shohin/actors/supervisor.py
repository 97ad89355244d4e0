"""Starts an engine's seven actors, gives each its mailbox, and ends them together."""

from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import AsyncExitStack, asynccontextmanager
from functools import partial
from time import perf_counter
from typing import get_args

import anyio
from anyio.abc import TaskGroup

from shohin.actors.device import Device
from shohin.actors.disk import Disk
from shohin.actors.intake import Intake
from shohin.actors.mailbox import Reply
from shohin.actors.messages import Ended, Outcome, Submit, WhenFull
from shohin.actors.metrics import Metrics
from shohin.actors.outbox import Outbox
from shohin.actors.post import Loop, Post
from shohin.actors.pressure import Pressure
from shohin.actors.scheduler import Scheduler
from shohin.actors.tenant import Notify, Tenant
from shohin.actors.worker import Worker, run_apart
from shohin.errors import EngineError, OverloadedError, RequestError
from shohin.kernels.backend import Progress
from shohin.runtime.admission import Admission, Prompt
from shohin.runtime.constraining import as_constraints
from shohin.runtime.kv_policy import policy_for
from shohin.runtime.logs import get_log
from shohin.runtime.options import GenerationOptions
from shohin.runtime.sequence import Request
from shohin.runtime.settings import EngineSettings
from shohin.runtime.sizing import Capacity
from shohin.runtime.trail import Trail
from shohin.runtime.viewer import Encode

_log = get_log("shohin.engine")
_COMPILERS = 3  # so that a slow grammar does not keep a cached one waiting
_MOST_CALLING_OUT = 64  # requests that are prepared at once, each on a thread of its own

_REFUSALS: dict[type[BaseException], Outcome] = {
    RequestError: "invalid",
    OverloadedError: "overloaded",
    Exception: "error",
    BaseException: "cancelled",
}


class Supervisor:
    """If any actor dies, the rest are stopped and every open request ends with an error."""

    def __init__(
        self,
        post: Post,
        settings: EngineSettings,
        admission: Admission,
        capacity: Capacity,
        disk: Disk | None,
        encode: Encode | None,
    ) -> None:
        """The masker, the drafter and the target have their mailboxes in `post` already."""
        self.language = admission.language
        self.context_length = capacity.context
        self.failure: str | None = None  # why no more requests are taken
        self._post, self._loop, self._stream_buffer = post, Loop(), settings.stream_buffer
        self._open: set[Submit] = set()
        self._scopes: list[anyio.CancelScope] = []

        self._intake = Intake(post.send, admission, settings.max_queued_requests + capacity.sequences)
        self.scheduler = Scheduler(post.send, post.last_visits, capacity, settings, disk, encode)
        self._pressure = Pressure(post.send, policy_for(settings.kv_precision))
        self.metrics = Metrics(settings.metrics_prefix, capacity.kv_bytes, post.mailboxes)
        post.seat("scheduler", self.scheduler.receive, self._loop)
        post.mailboxes.update({"intake": self._intake, "pressure": self._pressure, "metrics": self.metrics})
        self._pressure.advise()

    def start(self, tasks: TaskGroup, reader: Worker, compilers: Sequence[Worker]) -> None:
        intake, apart = self._intake.run, partial(run_apart, "shohin-constraint")
        bodies: list[tuple[str, Callable[[], Awaitable[None]]]] = [
            ("intake", partial(intake, "plain", reader.run)),
            *[("intake", partial(intake, "constrained", compiler.run)) for compiler in compilers],
            # One at a time, since a photograph takes hundreds of megabytes while it is decoded.
            ("intake", partial(intake, "with pictures", partial(run_apart, "shohin-pictures"))),
            *[("intake", partial(intake, "calling out", apart))] * _MOST_CALLING_OUT,
            ("scheduler", self.scheduler.run),
            ("pressure", self._pressure.run),
            ("metrics", self.metrics.run),
        ]
        for name, body in bodies:
            self._scopes.append(anyio.CancelScope())
            tasks.start_soon(self._watch, name, body, self._scopes[-1])

    def stop(self, reason: str = "the engine is closed") -> None:
        if self.failure:
            return
        self.failure = reason
        for scope in self._scopes:
            scope.cancel()
        self._intake.release_callers()
        for message in self._open:
            message.admitted.give(EngineError(reason))
            message.outbox.close(EngineError(reason))

    @asynccontextmanager
    async def submit(
        self, prompt: Prompt, values: dict[str, object], trail: Trail, *, has_pictures: bool
    ) -> AsyncIterator[tuple[Request, Outbox]]:
        """Entering validates and admits the request, and leaving cancels whatever remains of it."""
        try:
            self._loop.check()
        except EngineError:
            trail.end("error")  # it is not counted, since no message may be sent from here
            raise
        try:
            if self.failure:
                raise EngineError(self.failure)
            message = self._message(prompt, has_pictures, values, trail)
        except Exception as error:
            self._count_refusal(error, trail)
            raise
        self._open.add(message)
        try:
            await self._intake.find_place(message)
            if not self.failure:
                self._post.send(message)
            yield await message.admitted.wait(), message.outbox
        except BaseException as error:
            if not message.admitted.succeeded:  # from then on, the scheduler does the counting
                self._count_refusal(error, trail)
            raise
        finally:
            self._open.remove(message)
            message.outbox.abandon(EngineError("the stream was closed before its end"))

    def _message(self, prompt: Prompt, has_pictures: bool, values: dict[str, object], trail: Trail) -> Submit:
        constraints = as_constraints(values.pop("constraints", None))
        asked = values.pop("when_full", None) or "wait"
        when_full: WhenFull | None = next((each for each in get_args(WhenFull) if each == asked), None)
        if when_full is None:
            raise RequestError("when_full: expected 'wait', 'refuse' or 'join'", param="when_full")
        options = GenerationOptions.parse(values)
        outbox = Outbox(self._stream_buffer, self.scheduler.notice_reader, self._loop.check)
        return Submit(
            prompt, has_pictures, options, constraints, when_full, perf_counter(), trail, outbox, Reply()
        )

    def _count_refusal(self, error: BaseException, trail: Trail) -> None:
        outcome = next(outcome for kind, outcome in _REFUSALS.items() if isinstance(error, kind))
        # The error's own words stay out of the log, since a template's may quote the prompt.
        fields = {name: getattr(error, name, None) for name in ("code", "param")}
        trail.log.info("request not admitted", outcome=outcome, **fields)
        trail.end(outcome)
        self._post.send(Ended(outcome))

    async def _watch(self, name: str, body: Callable[[], Awaitable[None]], scope: anyio.CancelScope) -> None:
        try:
            with scope:  # an asyncio task that ends cancelled keeps its frames until the collector runs
                await body()
        except Exception as error:
            _log.exception("engine failed", actor=name)
            self.stop(f"the engine failed: {error}")
        finally:
            self.stop()


@asynccontextmanager
async def open_supervisor(
    settings: EngineSettings, device: Device, progress: Progress, notify: Notify | None
) -> AsyncIterator[Supervisor]:
    async with AsyncExitStack() as stack:
        post = Post()
        stack.callback(post.mailboxes.clear)  # the actors and the post hold each other
        tenant, reader = Tenant(device, post), Worker("shohin-intake")
        compilers = [Worker("shohin-compiler") for _ in range(_COMPILERS)]
        stack.push_async_callback(tenant.close)
        for worker in (reader, *compilers):
            stack.push_async_callback(worker.close)
        language, capacity = await tenant.load(settings, progress, notify)
        admission = await reader.run(Admission, language, settings, capacity.context)
        if disk := Disk(tenant.store) if tenant.store else None:
            stack.push_async_callback(disk.close)
        encode = tenant.looker.encode if tenant.looker else None
        supervisor = Supervisor(post, settings, admission, capacity, disk, encode)
        tenant.watchdog = supervisor.scheduler.watchdog
        tasks = await anyio.create_task_group().__aenter__()
        # The group is not shown the caller's exception, which it would wrap in an ExceptionGroup.
        stack.push_async_callback(tasks.__aexit__, None, None, None)
        stack.callback(supervisor.stop)
        supervisor.start(tasks, reader, compilers)
        yield supervisor
