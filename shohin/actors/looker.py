"""A model's vision tower on its device. It loads with the first picture, and gives way to steps."""

from concurrent.futures import Future
from functools import partial
from threading import Event
from typing import Any

import numpy as np
from PIL.Image import Image

from shohin.actors.device import Device
from shohin.actors.worker import until_done
from shohin.errors import EngineError, ModelError
from shohin.kernels.backend import Backend
from shohin.kernels.eager import EagerOps
from shohin.kernels.weights import Floats
from shohin.models.architectures.vit import Tower


class Looker:
    def __init__(self, device: Device, backend: Backend, tower: Tower) -> None:
        self._device, self._backend, self._tower = device, backend, tower
        self._ops: EagerOps[Any] | None = None
        self._stopped = Event()
        self._last: Future[Floats] | None = None

    def encode(self, view: Image, dropped: Event) -> Future[Floats]:
        """One at a time. Its own lease makes the device a shared one, so kernels run in short parts."""
        lease = self._device.lease()
        self._last = lease.start(partial(self._encode, view, dropped), brief=True)
        self._last.add_done_callback(lambda _: lease.end())
        return self._last

    async def stop(self) -> None:
        """A view ends at its next pause."""
        self._stopped.set()
        if self._last:
            await until_done(self._last)

    def close(self) -> None:
        """On the device's thread, where a view may be giving way at this moment."""
        self._stopped.set()
        if self._last:
            self._last.add_done_callback(lambda _: self._unload())

    def _encode(self, view: Image, dropped: Event) -> Floats:
        if self._ops is None:
            self._ops = self._backend.load_layers(self._tower.layers, lambda *_: self._pause(self._stopped))
        rows = self._tower.encode(self._ops, view, partial(self._pause, dropped))
        if not np.isfinite(rows).all():
            raise ModelError("the vision tower gave values that are not finite; its weights may be corrupt")
        return rows

    def _pause(self, dropped: Event) -> None:
        if dropped.is_set() or self._stopped.is_set():
            raise EngineError("the picture is no longer wanted")
        self._device.give_way()

    def _unload(self) -> None:
        ops, self._ops, self._last = self._ops, None, None
        if ops:
            ops.close()
