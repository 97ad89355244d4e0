"""The views of recent pictures. A chat sends its pictures again with each turn, and none is decoded twice."""

import hashlib
import threading
from collections import OrderedDict
from collections.abc import Hashable
from typing import NamedTuple

from PIL.Image import Image

from shohin.models.architectures.vit import Sight
from shohin.models.picture import Picture

RECENT_PIXELS = 1 << 25  # 128 MiB, as Pillow holds them


class View(NamedTuple):
    image: Image
    digest: bytes  # of its shape and pixels


class Album:
    """Safe on any thread. Like the other caches, it shares nothing between salts."""

    def __init__(self, most_pixels: int) -> None:
        self._room = most_pixels
        self._recent: OrderedDict[tuple[Hashable, Hashable], list[View]] = OrderedDict()
        self._lock = threading.Lock()

    def has(self, salt: Hashable, picture: Picture) -> bool:
        return (salt, picture.key) in self._recent

    def views(self, salt: Hashable, picture: Picture, sight: Sight) -> list[View]:
        key = salt, picture.key
        views = self._recent.get(key) or list(map(_with_digest, sight.views(picture)))
        if picture.key is not None:
            self._keep(key, views)
        return views

    def _keep(self, key: tuple[Hashable, Hashable], views: list[View]) -> None:
        with self._lock:
            self._room += _pixels(self._recent.pop(key, [])) - _pixels(views)
            self._recent[key] = views
            while self._room < 0:
                self._room += _pixels(self._recent.popitem(last=False)[1])


def _with_digest(image: Image) -> View:
    return View(image, hashlib.sha256(b"%d %d " % image.size + image.tobytes()).digest())


def _pixels(views: list[View]) -> int:
    return sum(view.image.width * view.image.height for view in views)
