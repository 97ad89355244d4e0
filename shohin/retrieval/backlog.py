"""The inputs that wait to be computed, and how they are dealt into batches."""

import threading
from collections import deque
from collections.abc import Sequence
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress

from shohin.kernels.weights import Floats
from shohin.models.architectures.encoding import Input


class Job:
    """One request's inputs. Cancelling its `future` drops those that have not been dealt."""

    def __init__(self, inputs: Sequence[Input]) -> None:
        self.future: Future[list[Floats]] = Future()
        self.waiting = deque(inputs)
        self._count = len(inputs)
        self._outputs: list[Floats] = []

    def give(self, output: Floats) -> None:
        self._outputs.append(output)
        if len(self._outputs) == self._count:
            with suppress(InvalidStateError):
                self.future.set_result(self._outputs)

    def fail(self, error: BaseException) -> None:
        with suppress(InvalidStateError):
            self.future.set_exception(error)


class Backlog:
    """Jobs take turns, an input each, so a query is not held behind a corpus. Any thread may add one."""

    def __init__(self) -> None:
        self._jobs: deque[Job] = deque()
        self._lock = threading.Lock()
        self._is_served = False

    def add(self, job: Job) -> bool:
        """Whether the caller must start to `deal`, since nobody is."""
        with self._lock:
            self._jobs.append(job)
            was_served, self._is_served = self._is_served, True
        return not was_served

    def deal(self, tokens: int) -> list[tuple[Job, Input]]:
        """Inputs of up to `tokens` in all, or one longer. Go on dealing until there are none."""
        batch: list[tuple[Job, Input]] = []
        with self._lock:
            while self._jobs:
                job = self._jobs[0]
                if not job.waiting or job.future.done():
                    self._jobs.popleft()
                    continue
                tokens -= len(job.waiting[0].ids)
                if tokens < 0 and batch:
                    break
                batch.append((job, job.waiting.popleft()))
                self._jobs.rotate(-1)
            self._is_served = bool(batch)
        return batch
