"""How actors on the event loop hear from one another. Sending never waits."""

from collections import deque
from typing import Generic, TypeVar

import anyio

Message = TypeVar("Message")


class Mailbox(Generic[Message]):
    """A bounded queue that hands over all its messages at once, and can be woken without one."""

    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self._messages: deque[Message] = deque()
        self._woken = False
        self._waiter: anyio.Event | None = None

    def __len__(self) -> int:
        return len(self._messages)

    @property
    def full(self) -> bool:
        return len(self._messages) >= self._capacity

    def put(self, message: Message) -> None:
        """Raises WouldBlock if the mailbox is full."""
        if self.full:
            raise anyio.WouldBlock
        self._messages.append(message)
        self.wake()

    def wake(self) -> None:
        self._woken = True
        if self._waiter is not None:
            self._waiter.set()
            self._waiter = None

    async def wait(self) -> None:
        """Return once there is a message, or `wake` has been called since the last return."""
        if not self._woken and not self._messages:
            self._waiter = self._waiter or anyio.Event()
            await self._waiter.wait()
        self._woken = False

    def take(self) -> Message:
        return self._messages.popleft()

    def take_all(self) -> list[Message]:
        return [self._messages.popleft() for _ in range(len(self._messages))]


class Reply(Generic[Message]):
    """A single answer, or an error. The first one given stands."""

    def __init__(self) -> None:
        self._given = anyio.Event()
        self._answer: Message | BaseException

    @property
    def succeeded(self) -> bool:
        return self._given.is_set() and not isinstance(self._answer, BaseException)

    def give(self, answer: Message | BaseException) -> None:
        if not self._given.is_set():
            self._answer = answer
            self._given.set()

    async def wait(self) -> Message:
        await self._given.wait()
        if isinstance(self._answer, BaseException):
            raise self._answer
        return self._answer
