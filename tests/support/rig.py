"""The scheduler's logic and the device's three actors on the toy model, stepped by hand on one thread."""

from collections import defaultdict
from concurrent.futures import wait
from functools import cache
from types import SimpleNamespace

from shohin import EngineSettings, GenerationOptions
from shohin.actors.crew import Crew
from shohin.actors.messages import Failed, Planned
from shohin.actors.post import Post
from shohin.runtime.admission import Admission
from shohin.runtime.harvest import Harvest
from shohin.runtime.kv_policy import policy_for
from shohin.runtime.language import Language
from shohin.runtime.logs import get_log
from shohin.runtime.planner import Planner
from shohin.runtime.roster import Roster
from shohin.runtime.sizing import choose_capacity
from shohin.runtime.tally import Backlog
from tests.support.toy_model import KV_SHAPE, ToyBackend, babble, toy_model


class Rig:
    backend_type = ToyBackend

    def __init__(
        self, pages=200, *, draft=None, logits=babble, clock=None, shape=KV_SHAPE, model=None, **values
    ):
        """`draft` is a toy model and its own back end."""
        chosen = EngineSettings.parse({"kv_memory": str(pages * KV_SHAPE.page_bytes), **values})
        model, self.backend = model or toy_model(4096, shape), self.backend_type(logits)
        draft_model, self.backend.draft = draft or (None, None)
        self.capacity = capacity = choose_capacity(chosen, model, self.backend, draft_model)
        self.roster = Roster(capacity, prefix_cache=chosen.prefix_cache)
        self.planner, self.harvest = Planner(self.roster, capacity), Harvest(self.roster)
        self.roster.set_level(policy_for(chosen.kv_precision).level)
        self.admission = Admission(Language.of(model), chosen, capacity.context)
        self._post, here = Post(), SimpleNamespace(is_current=True)
        clock = clock or self.backend.clock
        self.crew = Crew(self._post, model, draft_model, self.backend, capacity, chosen, None, clock)
        self.crew.seat(here)
        self._post.seat("scheduler", lambda message: setattr(self, "stepped", message), here)
        self.deltas = defaultdict(list)
        self.finished = []

    def add(self, prompt, max_tokens=8, constraints=(), **options):
        parsed = GenerationOptions.parse({"seed": 1, "max_tokens": max_tokens, **options})
        request = self.admission.prepare(prompt, parsed, get_log("shohin.test"), constraints)
        self.roster.add(request)
        return request

    def step(self, *, waits=True):
        """The plan, or None if there is nothing to compute. It `waits` for a ruling if that is all."""
        while True:
            self.harvest.take_rulings()
            if planned := self.planner.plan():
                self._go_round(*planned)
            for request, deltas in self.harvest.take_output().items():
                self.deltas[request] += deltas
                if not request.sequences:
                    self.finished.append(request)
            self.roster.audit()
            if self.crew.guesser:
                self.crew.guesser.audit()
            if planned and planned[0].shares:
                return planned[0]
            if planned:
                continue
            if not (waits and self.harvest.awaited):
                return None
            assert wait(self.harvest.awaited, 60, "FIRST_COMPLETED").done

    def _go_round(self, plan, sequences):
        self._post.send(Planned(plan))
        if isinstance(step := self.stepped, Failed):
            raise step.error
        self.harvest.take_step(
            zip(sequences, plan.shares, step.gains, strict=True), step.proposals, step.rulings
        )

    def run(self):
        while self.step():
            pass
        assert self.roster.pool.used_bytes == 0
        assert (self.roster.waiting, self.roster.load().backlog) == ([], Backlog())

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
