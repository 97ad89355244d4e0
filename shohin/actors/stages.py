"""The part of the ring that lies on the device thread: the drafter, the target and the masker."""

from contextlib import ExitStack

from shohin.actors.drafter import Drafter
from shohin.actors.masker import advance_matchers
from shohin.actors.messages import Stage, Step
from shohin.actors.target import Target
from shohin.kernels.backend import Backend, Progress
from shohin.models import Model
from shohin.runtime.settings import EngineSettings
from shohin.runtime.sizing import Capacity
from shohin.runtime.speculation.costs import Clock


class DeviceStages:
    def __init__(
        self,
        model: Model,
        draft: Model | None,
        backend: Backend,
        capacity: Capacity,
        settings: EngineSettings,
        progress: Progress,
        clock: Clock,
    ) -> None:
        self._clock = clock
        with ExitStack() as stack:
            self.target = Target(model, backend, capacity.limits, progress)
            stack.callback(self.target.close)
            self.drafter: Drafter | None = None
            if capacity.drafted:
                self.drafter = Drafter(
                    draft, model, backend, capacity, settings.draft_tokens, progress, clock
                )
                stack.callback(self.drafter.close)
            self.close = stack.pop_all().close

    def compute(self, step: Step, next_stage: Stage) -> None:
        plan, drafter, started = step.plan, self.drafter, self._clock()
        try:
            if drafter:
                drafter.draft(plan)
            self.target.compute(plan)
            if plan.matchers:
                advance_matchers(plan)
            step.seconds = self._clock() - started
            if drafter:
                drafter.learn(plan, step.seconds)
        except BaseException as error:  # the step must come back, or the scheduler would wait for ever
            step.error = error
        next_stage(step)
