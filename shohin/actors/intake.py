"""The actor that validates, renders, tokenizes, compiles and admits requests."""

from shohin.actors.mailbox import Mailbox
from shohin.actors.messages import Admit, Submit
from shohin.actors.scheduler import Scheduler
from shohin.actors.worker import Worker
from shohin.errors import EngineError, OverloadedError, ShohinError
from shohin.runtime.admission import Admission
from shohin.runtime.sequence import Request


class Intake:
    def __init__(self, admission: Admission, scheduler: Scheduler, capacity: int) -> None:
        self.mailbox: Mailbox[Submit] = Mailbox(capacity)
        self._admission = admission
        self._scheduler = scheduler

    def send(self, message: Submit) -> None:
        if self.mailbox.full:
            raise OverloadedError(f"the queue is full: {len(self.mailbox)} requests are waiting")
        self.mailbox.put(message)

    async def run(self, worker: Worker) -> None:
        """It may run once for each of several workers, which then share the mailbox."""
        while True:
            await self.mailbox.wait()
            while self.mailbox:
                await self._handle(self.mailbox.take(), worker)

    async def _handle(self, message: Submit, worker: Worker) -> None:
        if message.outbox.abandoned:
            return
        try:
            request = await self._prepare(message, worker)
        except ShohinError as refusal:
            message.admitted.give(refusal)
        else:
            if not message.outbox.abandoned:
                request.log.info(
                    "request admitted", prompt_tokens=len(request.prompt), max_tokens=request.max_tokens
                )
                self._scheduler.mailbox.put(Admit(request, message.outbox))
                message.admitted.give(request)

    async def _prepare(self, message: Submit, worker: Worker) -> Request:
        self._admission.check_room(self._scheduler.backlog)  # before the work of tokenizing
        request = await worker.run(self._prepare_on_thread, message)
        self._admission.check_room(self._scheduler.backlog, len(request.prompt))
        return request

    def _prepare_on_thread(self, message: Submit) -> Request:
        """Faults are caught here, where none can be the loop's own cancellation or interrupt."""
        try:
            return self._admission.prepare(message.prompt, message.options, message.log, message.constraints)
        except ShohinError:
            raise
        except BaseException as error:  # even a panic in native code ends that request alone
            message.log.exception("preparing a request failed")
            raise EngineError(f"the request could not be prepared: {error!r}") from None
