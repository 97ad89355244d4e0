"""What passes between the scheduler and the reader of one request."""

from collections.abc import Callable

from shohin.actors.mailbox import Mailbox
from shohin.runtime.results import Delta


class Outbox:
    """The scheduler pauses a request whose outbox is `backed_up`, so none of its deltas is ever dropped."""

    def __init__(
        self, limit: int, overshoot: int, tell_scheduler: Callable[[], None], check_loop: Callable[[], None]
    ) -> None:
        self.abandoned = False
        self._limit = limit
        self._deltas: Mailbox[Delta] = Mailbox(limit + overshoot)
        self._tell_scheduler = tell_scheduler
        self._check_loop = check_loop
        self._gathered: list[Delta] | None = None
        self._closed = False
        self._error: Exception | None = None

    @property
    def backed_up(self) -> bool:
        return len(self._deltas) >= self._limit

    def put(self, delta: Delta) -> None:
        if self._gathered is not None:
            self._gathered.append(delta)
        elif not self._closed:
            self._deltas.put(delta)

    def close(self, error: Exception | None = None) -> None:
        """The reader gets what is already here, and then `error` or the end."""
        if not self._closed:
            self._closed, self._error = True, error
            self._deltas.wake()

    def abandon(self, error: Exception) -> None:
        """Cancel the request, if it is still open. A flag and a wake-up cannot be lost, as a message can."""
        if not self._closed:
            self.abandoned = True
            self.close(error)
            self._tell_scheduler()

    async def receive(self, *, just_one: bool = False) -> list[Delta]:
        """Wait for deltas. There are none only at the end."""
        while not self._deltas:
            if self._error:
                raise self._error
            if self._closed:
                return []
            self._check_loop()
            await self._deltas.wait()
        if self.backed_up:
            self._tell_scheduler()
        return [self._deltas.take()] if just_one else self._deltas.take_all()

    async def receive_rest(self) -> list[Delta]:
        """Every delta that is left, without waking for each one."""
        self._gathered = rest = await self.receive()
        try:
            await self.receive()
        finally:
            self._gathered = None
        return rest
