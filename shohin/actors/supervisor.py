"""Starts an engine's actors, wires them together, and ends them together."""

from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import AsyncExitStack, asynccontextmanager
from functools import partial

import anyio
from anyio.abc import TaskGroup

from shohin.actors.device import Device
from shohin.actors.intake import Intake
from shohin.actors.mailbox import Reply
from shohin.actors.messages import Ended, Outcome, Submit
from shohin.actors.metrics import Metrics
from shohin.actors.outbox import Outbox
from shohin.actors.pressure import Pressure
from shohin.actors.scheduler import Scheduler
from shohin.actors.tenant import Notify, Tenant
from shohin.actors.worker import Worker
from shohin.errors import EngineError, OverloadedError, RequestError
from shohin.kernels.backend import Progress
from shohin.runtime.admission import Admission, Prompt
from shohin.runtime.constraining import as_constraints
from shohin.runtime.kv_policy import policy_for
from shohin.runtime.language import Language
from shohin.runtime.logs import Log, get_log
from shohin.runtime.options import GenerationOptions
from shohin.runtime.planner import Planner
from shohin.runtime.sequence import Request
from shohin.runtime.settings import EngineSettings
from shohin.runtime.sizing import Capacity

_log = get_log("shohin.engine")
_COMPILERS = 3  # so that a slow grammar does not keep a cached one waiting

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
        settings: EngineSettings,
        language: Language,
        capacity: Capacity,
        tenant: Tenant,
        reader: Worker,
        compilers: Sequence[Worker],
    ) -> None:
        self.language = language
        self.context_length = capacity.context
        self.failure: str | None = None  # why no more requests are taken
        self._open: set[Submit] = set()
        self._scopes: list[anyio.CancelScope] = []

        planner = Planner(capacity, prefix_cache=settings.prefix_cache)
        policy = policy_for(settings.kv_precision)
        planner.set_level(policy.level)
        self._pressure = Pressure(policy, planner.pressure)
        self.metrics = Metrics(settings.metrics_prefix, planner, policy)
        self._scheduler = Scheduler(planner, settings, self.metrics.report, self._pressure.wake)
        admission = Admission(language, settings, capacity.context)
        places = settings.max_queued_requests + capacity.sequences
        self._intake = Intake(admission, self._scheduler, places)
        # Constrained requests queue apart, so that a slow grammar keeps no other kind waiting.
        self._constrained_intake = Intake(admission, self._scheduler, places)
        self._reader, self._compilers = reader, compilers
        self.metrics.watched |= {
            "intake": self._intake.mailbox,
            "constrained_intake": self._constrained_intake.mailbox,
            "scheduler": self._scheduler.mailbox,
            "target": tenant.worker,
        }
        self._first_stage = tenant.stage(self._scheduler.take_back)  # the ring, built from its end

    def start(self, tasks: TaskGroup) -> None:
        bodies: dict[str, Callable[[], Awaitable[None]]] = {
            "intake": partial(self._intake.run, self._reader),
            "scheduler": partial(self._scheduler.run, self._first_stage),
            "pressure": partial(self._pressure.run, self._scheduler.advise),
            "metrics": self.metrics.run,
        }
        for index, compiler in enumerate(self._compilers):
            bodies[f"constrained_intake {index}"] = partial(self._constrained_intake.run, compiler)
        for name, body in bodies.items():
            self._scopes.append(anyio.CancelScope())
            tasks.start_soon(self._watch, name, body, self._scopes[-1])

    def stop(self, reason: str = "the engine is closed") -> None:
        self.failure = self.failure or reason
        for scope in self._scopes:
            scope.cancel()
        for message in self._open:
            message.admitted.give(EngineError(self.failure))
            message.outbox.close(EngineError(self.failure))

    @asynccontextmanager
    async def submit(
        self, prompt: Prompt, values: dict[str, object], log: Log
    ) -> AsyncIterator[tuple[Request, Outbox]]:
        """Entering validates and admits the request, and leaving cancels whatever remains of it."""
        if self.failure:
            raise EngineError(self.failure)
        try:
            constraints = as_constraints(values.pop("constraints", None))
            options = GenerationOptions.parse(values)
        except RequestError as error:
            self._count_refusal(error, log)
            raise
        message = Submit(prompt, options, constraints, log, self._scheduler.open_outbox(options.n), Reply())
        self._open.add(message)
        try:
            (self._constrained_intake if constraints or options.needs_matcher else self._intake).send(message)
            yield await message.admitted.wait(), message.outbox
        except BaseException as error:
            if not message.admitted.succeeded:  # from then on, the scheduler does the counting
                self._count_refusal(error, log)
            raise
        finally:
            self._open.remove(message)
            message.outbox.abandon(EngineError("the stream was closed before its end"))

    def _count_refusal(self, error: BaseException, log: Log) -> None:
        outcome = next(outcome for kind, outcome in _REFUSALS.items() if isinstance(error, kind))
        # The error's own words stay out of the log, since a template's may quote the prompt.
        log.info("request not admitted", outcome=outcome, param=getattr(error, "param", None))
        self.metrics.report(Ended(outcome))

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
        tenant, reader = Tenant(device), Worker("shohin-intake")
        compilers = [Worker("shohin-compiler") for _ in range(_COMPILERS)]
        stack.push_async_callback(tenant.close)
        for worker in (reader, *compilers):
            stack.push_async_callback(worker.close)
        language, capacity = await tenant.load(settings, progress, notify)
        supervisor = Supervisor(settings, language, capacity, tenant, reader, compilers)
        tasks = await anyio.create_task_group().__aenter__()
        # The group is not shown the caller's exception, which it would wrap in an ExceptionGroup.
        stack.push_async_callback(tasks.__aexit__, None, None, None)
        stack.callback(supervisor.stop)
        supervisor.start(tasks)
        yield supervisor
