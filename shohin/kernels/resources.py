"""What the models on a device draw on: its back ends, each opened once, and one budget for each memory."""

from collections import Counter
from collections.abc import Callable

from shohin.kernels.backend import Backend
from shohin.kernels.registry import open_backend
from shohin.kernels.turns import Turns


class Resources(Turns):
    """A KV pool takes its memory only as it fills, so what is free says too little. Models claim theirs."""

    def __init__(self, threads: int | None = None) -> None:
        self.threads = threads
        self._backends: dict[str, Backend] = {}
        self._budgets: Counter[bool] = Counter()  # the most that has been free, by `in_main_memory`
        self._claims: dict[object, Counter[bool]] = {}
        self._in_use: dict[object, Backend] = {}  # by claimant

    def backend(self, name: str, notify: Callable[[str], None]) -> Backend:
        if name not in self._backends:
            opened = open_backend(name, self.threads, notify, self)
            self._backends[name] = self._backends.setdefault(opened.name, opened)
        return self._backends[name]

    def unclaimed(self, backend: Backend) -> int:
        """What no model has claimed of the memory that `backend` uses."""
        memory = backend.in_main_memory
        self._budgets[memory] = max(self._budgets[memory], backend.free_memory())
        return max(0, self._budgets[memory] - sum(claim[memory] for claim in self._claims.values()))

    def promised(self, backend: Backend, *, alone: bool = False) -> int:
        """What looks free but has been claimed. For a model `alone`, minus what the others would free."""
        unclaimed, free = self.unclaimed(backend), backend.free_memory()
        return free - self._budgets[backend.in_main_memory] if alone else max(0, free - unclaimed)

    def claim(self, claimant: object, backend: Backend, size: int) -> None:
        """Call it before any of that memory is taken. It is for the claimant to check that there is room."""
        self.unclaimed(backend)
        self._claims.setdefault(claimant, Counter())[backend.in_main_memory] += size
        self._in_use[claimant] = backend

    def claims(self) -> dict[object, Counter[bool]]:
        """Each claimant's bytes, by `in_main_memory`. Any thread may ask."""
        return self._claims.copy()

    def backends_in_use(self) -> list[Backend]:
        """Those that hold a model. Any thread may ask."""
        return list(dict.fromkeys(self._in_use.copy().values()))

    def release(self, claimant: object) -> None:
        self._in_use.pop(claimant, None)
        self._claims.pop(claimant, None)
        if not self._claims:
            self._budgets.clear()  # other programs may have come or gone
