"""Carrying each message to the mailboxes that it names, across threads where it must."""

import os
import threading
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from time import perf_counter
from typing import Any, Protocol

import anyio

from shohin.actors.messages import Actor, Drafted, Drawn, Failed, Masked, Message, Planned, Stepped
from shohin.actors.worker import way_back
from shohin.errors import EngineError
from shohin.runtime.trail import Visit

_CAPACITY = 4  # the step, and the little that can arrive while its actor is busy
_RING = Planned, Masked, Drafted, Drawn, Stepped
_VISITS_IN_A_STEP = 6


class Recipient(Protocol):
    def put(self, message: Any) -> None: ...

    def __len__(self) -> int: ...


class Thread(Protocol):
    @property
    def is_current(self) -> bool: ...

    def submit(self, job: Callable[..., None]) -> None: ...


class Loop:
    """The present event loop, as a thread that takes jobs."""

    def __init__(self) -> None:
        self._thread, self._call = threading.get_ident(), way_back()
        self._token, self._process = anyio.lowlevel.current_token(), os.getpid()

    def check(self) -> None:
        """Raise unless the caller is on this loop, since nothing would ever wake it."""
        if os.getpid() != self._process:
            raise EngineError("the engine was opened before this process forked; open one after the fork")
        if anyio.lowlevel.current_token() != self._token:
            raise EngineError("the engine was opened on another event loop; use it from that one")

    @property
    def is_current(self) -> bool:
        return threading.get_ident() == self._thread

    def submit(self, job: Callable[..., None]) -> None:
        with suppress(RuntimeError):  # the loop is gone
            self._call(job)


class Post:
    def __init__(self) -> None:
        self.mailboxes: dict[Actor, Recipient] = {}
        self._visits: deque[tuple[Actor, float, float]] = deque(maxlen=_VISITS_IN_A_STEP)

    def send(self, message: Message) -> None:
        for actor in message.to:
            if (mailbox := self.mailboxes.get(actor)) is not None:  # none is left once the engine has closed
                mailbox.put(message)

    def seat(self, actor: Actor, receive: Callable[[Any], None], thread: Thread) -> None:
        """Give a mailbox to an actor that has no task, and is called on `thread` with each message."""

        def deliver(message: Message, arrived: float) -> None:
            if isinstance(message, _RING):
                self._visits.append((actor, arrived, perf_counter()))
            try:
                receive(message)
            except BaseException as error:  # a panic in native code is not an Exception
                self.send(Failed(actor, error))

        self.mailboxes[actor] = _Seat(deliver, thread)

    def last_visits(self) -> list[Visit]:
        """Those of the step that has just come back. Each ended as the next actor's mailbox got the step."""
        visits = list(self._visits)
        ends = [arrived for _, arrived, _ in visits[1:]] + [perf_counter()]
        return [Visit(*visit, ended) for visit, ended in zip(visits, ends, strict=False)]


class _Seat:
    """Actors on one thread hand a message over at once, since a crossing would cost more than they do."""

    def __init__(self, deliver: Callable[[Message, float], None], thread: Thread) -> None:
        self._deliver, self._thread = deliver, thread
        self._messages: deque[tuple[Message, float]] = deque()
        self._is_busy = False

    def __len__(self) -> int:
        return len(self._messages)

    def put(self, message: Message) -> None:
        assert len(self._messages) < _CAPACITY, "more than one step is going round"
        self._messages.append((message, perf_counter()))
        if self._thread.is_current:
            self._empty()
        else:
            self._thread.submit(self._empty)

    def _empty(self) -> None:
        if self._is_busy:  # the actor has been sent something in answer to what it is handling
            return
        self._is_busy = True
        try:
            while self._messages:
                self._deliver(*self._messages.popleft())
        finally:
            self._is_busy = False
