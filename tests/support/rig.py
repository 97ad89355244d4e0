"""A planner and the toy model, stepped by hand."""

from collections import defaultdict
from functools import cache

from shohin import EngineSettings, GenerationOptions
from shohin.actors.messages import Step
from shohin.actors.stages import DeviceStages
from shohin.runtime.admission import Admission, Backlog
from shohin.runtime.kv_policy import policy_for
from shohin.runtime.language import Language
from shohin.runtime.logs import get_log
from shohin.runtime.planner import Planner
from shohin.runtime.sizing import choose_capacity
from tests.support.toy_model import KV_SHAPE, ToyBackend, babble, toy_model


class Rig:
    def __init__(self, pages=200, *, draft=None, logits=babble, clock=None, shape=KV_SHAPE, **values):
        """`draft` is a toy model and its own back end."""
        chosen = EngineSettings.parse({"kv_memory": str(pages * KV_SHAPE.page_bytes), **values})
        model, self.backend = toy_model(4096, shape), ToyBackend(logits)
        draft_model, self.backend.draft = draft or (None, None)
        capacity = choose_capacity(chosen, model, self.backend, draft_model)
        self.planner = Planner(capacity, prefix_cache=chosen.prefix_cache)
        self.planner.set_level(policy_for(chosen.kv_precision).level)
        self.admission = Admission(Language.of(model), chosen, capacity.context)
        self.stages = DeviceStages(
            model, draft_model, self.backend, capacity, chosen, None, clock or self.backend.clock
        )
        self.deltas = defaultdict(list)
        self.finished = []

    def add(self, prompt, max_tokens=8, constraints=(), **options):
        parsed = GenerationOptions.parse({"seed": 1, "max_tokens": max_tokens, **options})
        request = self.admission.prepare(prompt, parsed, get_log("shohin.test"), constraints)
        self.planner.add(request)
        return request

    def step(self):
        if plan := self.planner.plan():
            self.stages.compute(Step(plan), self._apply)
        self.planner.audit()
        if self.backend.draft:
            self.stages.drafter.model.audit()
        return plan

    def _apply(self, step):
        if step.error:
            raise step.error
        for request, deltas in self.planner.apply(step.plan).items():
            self.deltas[request] += deltas
            if not request.sequences:
                self.finished.append(request)

    def run(self):
        while self.step():
            pass
        assert self.planner.pool.used_bytes == 0
        assert (self.planner.waiting, self.planner.backlog) == ([], Backlog())

    def answer(self, request):
        return [
            [delta for delta in self.deltas[request] if delta.index == i] for i in range(request.options.n)
        ]


def prompt(length, first=0):
    return tuple((first + 7 * position) % 251 for position in range(length))


@cache
def alone(tokens, max_tokens=8, **options):
    rig = Rig(speculation="off")
    request = rig.add(tokens, max_tokens, **options)
    rig.run()
    return rig.answer(request)
