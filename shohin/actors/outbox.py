"""What passes between the scheduler and the reader of one request."""

from collections import deque
from collections.abc import Callable

from shohin.actors.mailbox import Mailbox
from shohin.runtime.results import Delta


class Outbox:
    """The scheduler pauses a request whose outbox is `backed_up`, so none of its deltas is ever dropped.

    That is its bound. A pause takes hold after the step that is already out, so two steps may pass the limit.
    """

    def __init__(
        self, limit: int, tell_scheduler: Callable[[], None], check_loop: Callable[[], None]
    ) -> None:
        self.abandoned = False
        self._limit = limit
        self._deltas: deque[Delta] = deque()
        self._news: Mailbox[None] = Mailbox(0)
        self._tell_scheduler = tell_scheduler
        self._check_loop = check_loop
        self._is_gathering = False
        self._closed = False
        self._error: Exception | None = None

    @property
    def backed_up(self) -> bool:
        return len(self._deltas) >= self._limit and not self._is_gathering

    def put(self, delta: Delta) -> None:
        if not self._closed:
            self._deltas.append(delta)
            if not self._is_gathering:
                self._news.wake()

    def close(self, error: Exception | None = None) -> None:
        """The reader gets what is already here, and then `error` or the end."""
        if not self._closed:
            self._closed, self._error = True, error
            self._news.wake()

    def abandon(self, error: Exception) -> None:
        """Cancel the request, if it is still open. A flag and a wake-up cannot be lost, as a message can."""
        if not self._closed:
            self.abandoned = True
            self.close(error)
            self._tell_scheduler()

    async def receive(self, *, just_one: bool = False) -> list[Delta]:
        """Wait for deltas. There are none only at the end."""
        while not (self._deltas or self._closed):
            await self._wait()
        if self._error and not self._deltas:
            raise self._error
        if self.backed_up:
            self._tell_scheduler()
        count = min(1, len(self._deltas)) if just_one else len(self._deltas)
        return [self._deltas.popleft() for _ in range(count)]

    async def receive_rest(self) -> list[Delta]:
        """Every delta that is left, without waking for each one. If it is cancelled, they stay here."""
        if self.backed_up:
            self._tell_scheduler()
        self._is_gathering = True
        try:
            while not self._closed:
                await self._wait()
        finally:
            self._is_gathering = False
        if self._error:
            raise self._error
        return await self.receive()

    async def _wait(self) -> None:
        self._check_loop()
        await self._news.wait()
