"""The actor that owns the model's weights and KV bytes. All of it runs on the device thread."""

from shohin.kernels.backend import Backend, Progress
from shohin.kernels.batch import Limits
from shohin.models import Model
from shohin.runtime.logprobs import score
from shohin.runtime.plan import Plan


class Target:
    def __init__(self, model: Model, backend: Backend, limits: Limits, progress: Progress) -> None:
        self._executor = backend.load(model.network, limits, progress)
        self._token_bytes = model.tokenizer.token_bytes

    def compute(self, plan: Plan) -> None:
        if plan.moves:
            self._executor.move_pages(plan.moves)
        plan.take_drawn(self._executor.run(plan.spans))
        if plan.wants_logprobs:
            for index, draw, token in plan.probes():
                top = plan.sequences[index].request.options.top_logprobs
                scored = score(self._executor.logits(draw), token, top, self._token_bytes)
                plan.logprobs.setdefault(index, []).append(scored)

    def close(self) -> None:
        self._executor.close()
