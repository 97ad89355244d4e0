"""Which replica gets a request: the one that has seen most of its prompt, unless that one is overloaded."""

import hashlib
import itertools
import math
import time
from collections import Counter, OrderedDict
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field

import msgspec

REMEMBERED_PREFIXES = 1 << 15  # for each replica
UNCONFIRMED_SECONDS = 10.0

_SHORTEST_STEP = 128  # bytes; about one KV page of English
_SPARE_REQUESTS = 2
_SPARE_SHARE = 0.25


def prefix_keys(prompt: object) -> tuple[bytes, ...]:
    """Digests of ever longer prefixes of a request's prompt. The steps grow, so a long prompt has few."""
    text = memoryview(msgspec.json.encode(prompt))
    digest, keys, start = hashlib.sha256(), [], 0
    while (end := start + max(_SHORTEST_STEP, start // 16)) <= len(text):
        digest.update(text[start:end])
        keys.append(digest.digest()[:8])
        start = end
    return tuple(keys)


@dataclass
class _History:
    prefixes: OrderedDict[bytes, None] = field(default_factory=OrderedDict)  # least recently used first
    last_turn: int = 0

    def shared(self, keys: Sequence[bytes]) -> int:
        return sum(1 for _ in itertools.takewhile(self.prefixes.__contains__, keys))

    def remember(self, keys: Sequence[bytes]) -> None:
        for key in reversed(keys):  # so that a prompt's end is forgotten before its beginning
            self.prefixes[key] = None
            self.prefixes.move_to_end(key)
        while len(self.prefixes) > REMEMBERED_PREFIXES:
            self.prefixes.popitem(last=False)


class Affinity:
    """A request counts as load from `place` until `finish`. `places` is how many a replica runs at once.

    Ray does not report a request that is cancelled between being placed and being sent, so a placement
    lapses unless `confirm` follows it.
    """

    def __init__(self, places: int, clock: Callable[[], float] = time.monotonic) -> None:
        self._places = places
        self._clock = clock
        self._histories: dict[str, _History] = {}
        self._open: dict[str, tuple[str, float]] = {}  # each request's replica, and when that lapses
        self._turns = itertools.count(1)

    def place(
        self, request: str, keys: Sequence[bytes], replicas: Collection[str], home: str | None = None
    ) -> list[str]:
        """`replicas`, which are all that are alive, from best to worst. The first is taken as chosen.

        If the request's `home` is among them, no other will do.
        """
        now = self._clock()
        self._open = {name: at for name, at in self._open.items() if name != request and at[1] > now}
        self._histories = {replica: self._histories.get(replica) or _History() for replica in replicas}
        loads = Counter(replica for replica, _ in self._open.values())
        least = min(loads[replica] for replica in replicas)
        most = min(least * (1 + _SPARE_SHARE) + _SPARE_REQUESTS, max(least, self._places - 1))

        def rank(replica: str) -> tuple[int, int, int]:
            history, load = self._histories[replica], loads[replica]
            return -history.shared(keys) if load <= most else 0, load, history.last_turn

        ranked = [home] if home and home in replicas else sorted(replicas, key=rank)
        chosen = self._histories[ranked[0]]
        chosen.remember(keys)  # at once, so that requests which arrive together find each other
        chosen.last_turn = next(self._turns)
        self._open[request] = ranked[0], now + UNCONFIRMED_SECONDS
        return ranked

    def confirm(self, request: str, replica: str) -> None:
        if request in self._open:  # a quick one may have finished already
            self._open[request] = replica, math.inf

    def finish(self, request: str) -> None:
        self._open.pop(request, None)
