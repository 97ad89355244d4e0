"""The actor that owns the model's weights and KV bytes. All of it runs on the device thread."""

import time

from shohin.actors.messages import Stage, Step
from shohin.kernels.backend import Backend, Progress
from shohin.kernels.batch import Limits
from shohin.models import Model
from shohin.runtime.logprobs import score


class Target:
    def __init__(self, model: Model, backend: Backend, limits: Limits, progress: Progress) -> None:
        self._executor = backend.load(model.network, limits, progress)
        self._token_bytes = model.tokenizer.token_bytes

    def compute(self, step: Step, next_stage: Stage) -> None:
        started = time.perf_counter()
        try:
            if step.plan.moves:
                self._executor.move_pages(step.plan.moves)
            step.tokens = self._executor.run(step.plan.spans)
            for probe in step.plan.probes:
                token = step.tokens[probe.draw] if probe.token is None else probe.token
                step.logprobs.append(
                    score(self._executor.logits(probe.draw), token, probe.top, self._token_bytes)
                )
        except BaseException as error:  # the step must come back, or the scheduler would wait for ever
            step.error = error
        step.seconds = time.perf_counter() - started
        next_stage(step)

    def close(self) -> None:
        self._executor.close()
