"""The actor that owns the draft model and the cost gate. All of it runs on the device thread."""

from shohin.kernels.backend import Backend, Progress
from shohin.models import Model
from shohin.runtime.sizing import Capacity
from shohin.runtime.speculation.costs import Clock
from shohin.runtime.speculation.draft_model import DraftModel
from shohin.runtime.speculation.speculator import Speculator


class Drafter(Speculator):
    def __init__(
        self,
        draft: Model | None,
        target: Model,
        backend: Backend,
        capacity: Capacity,
        fixed: int | None,
        progress: Progress,
        clock: Clock,
    ) -> None:
        model = None
        if draft:
            own = capacity.for_draft(draft)
            executor = backend.load(draft.network, own.limits, progress)
            model = DraftModel(executor, draft.network.vocab_size, own, target.network.vocab_size, clock)
        super().__init__(model, fixed, clock)

    def close(self) -> None:
        if self.model:
            self.model.close()
