"""The draft head's bookkeeping, on a toy that checks every hidden state that it is given."""

import time
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from shohin import EngineSettings
from shohin.kernels.kv import PAGE_TOKENS
from shohin.kernels.layers import Norm
from shohin.models.draft_head import DraftHead
from shohin.runtime.sizing import choose_capacity
from tests.runtime.speculation.test_answers import EVENTS, few_words, finish, play
from tests.runtime.speculation.test_gate import SCRIPT, reciting, tiled
from tests.support.clock import Clock
from tests.support.rig import Rig, prompt
from tests.support.toy_model import END, HYBRID_SHAPE, KV_SHAPE, VOCAB_SIZE, ToyBackend, babble, toy_model

TRUE, GUESSED = 1, -1


class Revealing(ToyBackend):
    """A hidden state says whose it is, and its token. It is read by ratios, which a norm keeps."""

    whose = TRUE

    def hidden(self):
        return np.float32([[self.whose, token + 1] for token in self._hidden])

    def compute(self, spans):
        self._hidden = [token for span in spans for token in span.tokens]
        super().compute(spans)

    def load_beside(self, network, limits, progress):
        self.head = Head(self.model_logits)
        self.head.clock = self.clock
        return self.head.load(network, limits)


class Head(Revealing):
    whose = GUESSED

    def __init__(self, logits):
        super().__init__(logits)
        self._guessed = set()  # the places in its pages that were made of its own states

    def compute(self, spans):
        super().compute(spans)
        self._hidden = [span.tokens[-1] for span in spans if span.draws]
        for span in spans:
            end = span.start + len(span.tokens)
            places = [(span.pages[at // PAGE_TOKENS], at % PAGE_TOKENS) for at in range(end)]
            for at, (whose, token) in enumerate(span.hidden, span.start):
                (self._guessed.add if whose < 0 else self._guessed.discard)(places[at])
                if whose:
                    page, index = places[at - 1]
                    assert round(token / abs(whose)) - 1 == self._pages[page][index], "another token's state"
                else:
                    assert at % PAGE_TOKENS == 0, "a state is lost only where a prefix ends"
            assert span.hidden[0, 0] < 0 or self._guessed.isdisjoint(places), "a drafted row has stayed"


def with_head(shape=HYBRID_SHAPE):
    model, norm = toy_model(4096, shape), Norm(np.ones(2, np.float32), 1e-6)
    network = SimpleNamespace(vocab_size=VOCAB_SIZE, kv_shape=KV_SHAPE)
    model.network.head = network.output = SimpleNamespace(norm=norm)
    model.draft_head = DraftHead(model.network, network, None, 1 << 20)
    return model


class HeadRig(Rig):
    backend_type = Revealing

    def __init__(self, pages=200, logits=few_words, **values):
        super().__init__(2 * pages, model=with_head(), logits=logits, **values)

    def run_without_a_miss(self):
        while plan := self.step():
            for share, gain in zip(plan.shares, self.stepped.gains, strict=True):
                if proposal := self.stepped.proposals.get(share.sequence):
                    assert proposal.sources[len(gain.tokens) - 1 :][:1] != ("mtp",)
        return self.roster.tally


@settings(max_examples=10)
@given(
    st.lists(EVENTS, min_size=4, max_size=10),
    st.integers(14, 28),
    st.sampled_from([1, 4, 15]),
    st.sampled_from([7, 64]),
    st.booleans(),
)
def test_no_schedule_changes_an_answer(events, pages, draft_tokens, step_tokens, prefix_cache):
    values = {"draft_tokens": draft_tokens, "step_tokens": step_tokens, "prefix_cache": prefix_cache}
    play(HeadRig(pages, context_length=256, **values), events)


def test_a_perfect_head_stays_so_through_preemption_and_hits():
    rig = HeadRig(20, draft_tokens=4, context_length=256)
    for first in 1, 2, 3:
        rig.add(prompt(70) + prompt(3, first), 150, ignore_eos=True, presence_penalty=0.5)
    tally = rig.run_without_a_miss()
    assert tally.preemptions and tally.cached_tokens and tally.accepted.count("mtp") > 200


def test_more_sequences_than_fit_in_its_step_all_get_guesses():
    rig = HeadRig(400, babble, draft_tokens=2)
    for first in range(20):
        rig.add(prompt(10, first), 4, ignore_eos=True)
    rig.step(), rig.step()
    assert [len(gain.tokens) for gain in rig.stepped.gains] == [3] * 20


def test_after_a_hit_that_its_own_cache_lacks_it_begins_afresh_with_the_targets_noise():
    rig = HeadRig(logits=lambda context: few_words(context[-1:]) / 4, draft_tokens=3)
    finish(rig, prompt(100), 40, ignore_eos=True)
    tokens = prompt(100) + tuple(delta.tokens[0] for delta in next(iter(rig.deltas.values())))
    rig.crew.guesser._pool._tree.clear()
    rig.backend.head.steps.clear()
    before, request = rig.roster.tally.accepted.count("mtp"), rig.add(tokens, 60, ignore_eos=True)
    assert rig.run_without_a_miss().accepted.count("mtp") > before + 30
    assert request.cached_tokens == 128 and rig.backend.head.steps[0] == [(0, len(tokens) - 128 + 1)]


def test_the_grammar_masks_it():
    rig = HeadRig(draft_tokens=3)
    rig.add(prompt(5), 60, regex="[0-9]{40}")  # blind, it would guess letters
    assert rig.run_without_a_miss().accepted.count("mtp") > 15


def test_it_keeps_its_place_when_a_late_mask_has_a_step_repeated():
    class Slow:
        def allowed_tokens(self, output):
            time.sleep(0.02 * (len(output) == 5))

        def is_satisfied(self, output):
            return True

    rig = HeadRig(draft_tokens=3)
    finish(rig, prompt(20), 50, constraints=[Slow()], ignore_eos=True, logit_bias={END: -100})
    assert rig.backend.steps.count([(24, 1)]) == 2
    assert rig.backend.head.steps == [[(0, 32)], [(32, 32)]]


@pytest.mark.parametrize(("is_right", "least"), [(True, 2), (False, 0.97)])
def test_the_gate_uses_a_good_head_and_pays_little_for_a_useless_one(is_right, least):
    """A guess costs 8% of a step, and a row that is only read 1%."""
    clock = Clock()
    rig = HeadRig(600, reciting(SCRIPT), clock=clock)
    target, head = rig.backend, rig.backend.head
    head.model_logits = reciting(SCRIPT, lambda position: is_right)

    def charging(cost):
        return SimpleNamespace(charge=lambda spans: setattr(clock, "now", clock.now + sum(map(cost, spans))))

    target.clock = charging(lambda span: tiled(len(span.tokens)))
    head.clock = charging(lambda span: 0.07 * len(span.draws) + 0.01 * len(span.tokens))
    for tokens in 60, 200:
        rig.add(prompt(20), tokens + 1, temperature=0, cache_salt=str(tokens))
        rig.step()
        started = clock.now
        rig.run()
    assert 200 / (clock.now - started) > least


@pytest.mark.parametrize(
    ("spare_pages", "values", "is_used"),
    [
        (8000, {}, True),
        (8000, {"speculation": "off"}, False),
        (100, {}, False),  # its weights do not fit
        (600, {}, False),  # they would leave a sixth of the context
        (8000, {"context_length": 640, "kv_memory": str(HYBRID_SHAPE.sequence_bytes(640))}, False),
    ],
)
def test_it_is_left_out_where_memory_is_short(spare_pages, values, is_used):
    model, chosen = with_head(), EngineSettings.parse(values)
    backend = ToyBackend(free=model.weight_bytes + spare_pages * KV_SHAPE.page_bytes)
    capacity = choose_capacity(chosen, model, backend)
    plain = choose_capacity(chosen, toy_model(4096, HYBRID_SHAPE), backend)
    assert (capacity != plain) == (capacity.head is not None) == is_used
    if is_used:
        assert capacity.footprint.weights == 2 << 20
        assert capacity.kv_bytes + capacity.for_head().kv_bytes <= plain.kv_bytes
