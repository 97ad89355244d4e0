"""Recurrent layers, gates, partial rope and rotation on each back end, against the reference."""

from contextlib import closing

import numpy as np
import pytest

from shohin.kernels.batch import Inputs, Slot, Span
from shohin.kernels.formats import FORMATS
from shohin.kernels.kv import PENDING_TOKENS
from shohin.kernels.reference import ReferenceBackend
from shohin.kernels.reference.eager import ReferenceOps
from tests.support.conformance import GREEDY, MARKS, TOKENS, error, logits_alone, only_on
from tests.support.networks import LIMITS, tiny_hybrid

HYBRID_BACKENDS = ("cpu", "cuda", "mlx", "metal")
# Rounding the reference's own weights and activations to half precision costs these networks 0.005 to 0.02.
HALF_PRECISION = 0.02


def on_hybrid_backends(argument, cases):
    """`cases` maps an id to its value and its marks on the CPU, which compiles kernels for each."""
    parameters = [
        pytest.param(name, case, marks=MARKS[name] or cpu_marks, id=f"{name}-{label}")
        for name in HYBRID_BACKENDS
        for label, (case, cpu_marks) in cases.items()
    ]
    return pytest.mark.parametrize(("backend", argument), parameters, indirect=["backend"])


@on_hybrid_backends(
    "options",
    {
        "plain": ({}, pytest.mark.tier),
        "tiled": ({"tiled": True, "block": 0}, ()),
        "small": ({"block": 8, "sharing": 1, "state_size": 16}, pytest.mark.slow),
        "large": ({"block": 256, "sharing": 3, "state_size": 128, "head_size": 256}, pytest.mark.slow),
    },
)
def test_a_hybrid_matches_the_reference(backend, options):
    network = tiny_hybrid(**options)
    worst = error(logits_alone(backend, network), logits_alone(ReferenceBackend(), network))
    assert worst < (HALF_PRECISION if backend.name == "cuda" else 2e-3)


@on_hybrid_backends(
    "case",
    {
        "Q2_0": (("Q2_0", "DA", 0.08), ()),
        "PTQ1_0": (("PTQ1_0", "DA", 0.08), ()),
        # With a D this one is ill-conditioned: 1% of noise moves the reference's first logits by up to 0.6.
        "Q1_0": (("Q1_0", "A", 0.04), pytest.mark.slow),
    },
)
def test_rotated_codes_match_the_reference(backend, case):
    name, kinds, eight_bit_bound = case
    network = tiny_hybrid(FORMATS[name].layout, kinds=kinds)
    bound = eight_bit_bound if backend.name == "cpu" else 0.01
    assert error(logits_alone(backend, network), logits_alone(ReferenceBackend(), network)) < bound


@only_on("reference", *HYBRID_BACKENDS)
@pytest.mark.parametrize("seed", range(4))
def test_logits_do_not_depend_on_chunks_neighbours_rejected_tokens_or_when_state_is_committed(backend, seed):
    network, rng = tiny_hybrid(), np.random.default_rng(seed)
    kv, expected = network.kv_shape, logits_alone(backend, network)
    places = (rng.permutation(2 * kv.slot_pages + 8) * kv.page_bytes).reshape(2, -1).tolist()
    (pages, slot), (other_pages, other_slot) = ((each[:4], each[4:]) for each in places)
    done = committed = 0
    with closing(backend.load(network, LIMITS)) as executor:
        while done < len(TOKENS):
            part, rejected = TOKENS[done : done + rng.integers(1, 25)], [7] * rng.integers(0, 6)
            end = done + len(part)
            commits = int(rng.integers(max(committed, end + len(rejected) - PENDING_TOKENS), end + 1))
            draws = [GREEDY] * len(part + rejected)
            other = Span(TOKENS[::-9], 0, other_pages, slot=Slot(other_slot, 0, 3))
            if rng.integers(2):  # it sits a step out
                executor.run([other])
            executor.run([other, Span(part + rejected, done, pages, draws, Slot(slot, committed, commits))])
            actual = np.array([executor.logits(row) for row in range(len(part))])
            if backend.name in ("cpu", "cuda"):
                assert np.array_equal(actual, expected[done:end])
            else:  # BLAS and MLX order their sums by the batch
                assert error(actual, expected[done:end]) < 2e-3
            done, committed = end, commits


@only_on(*HYBRID_BACKENDS)
def test_a_checkpoint_is_a_copy_of_the_committed_pages(backend, twins):
    network = tiny_hybrid(kinds="DA")
    pair, kv = twins(network), network.kv_shape
    pages, slot, resumed = pair.pages(2), pair.pages(kv.slot_pages), pair.pages(kv.slot_pages)
    replaced = Span(pair.tokens(9), 0, pair.pages(1), slot=Slot(resumed, 0, 9))
    pair.run([Span(pair.tokens(35), 0, pages, [GREEDY], Slot(slot, 0, 32)), replaced])
    pair.move_pages(list(zip(slot[: kv.committed_pages], resumed, strict=False)))
    pair.run(
        [
            Span([2], 35, pages, [GREEDY], Slot(slot, 32, 36)),
            Span([3, 4], 32, [pages[0], *pair.pages(1)], [GREEDY] * 2, Slot(resumed, 32, 34)),
        ]
    )


@only_on("reference", *HYBRID_BACKENDS)
def test_a_span_may_bring_its_own_rows_and_rope_positions_and_read_its_hidden_states(backend):
    network, ops = tiny_hybrid(), ReferenceOps()
    table, along = ops.dense(network.embedding), np.arange(20)[:, None]

    def last_logits(tokens, inputs):
        span = Span.alone(network.kv_shape, tokens, 0, [GREEDY])
        span.inputs = inputs
        executor.run([span])
        return executor.logits(0)

    with closing(backend.load(network, LIMITS)) as executor:
        plain = last_logits(TOKENS[:20], None)
        one_product, whole = (1e-3, HALF_PRECISION / 4) if backend.name == "cuda" else (1e-4, 1e-3)
        assert error(ops.linear(executor.hidden(), network.head), plain) < one_product
        rows = {index: table[TOKENS[index]] for index in range(5, 12)}
        padded = [0 if index in rows else token for index, token in enumerate(TOKENS[:20])]
        assert error(last_logits(padded, Inputs(rows, along)), plain) < whole
        # Attention sees only differences of position, on each axis.
        shifted, stretched = along + np.array([7, 0, 300]), along * np.array([1, 3, 1])
        assert error(last_logits(TOKENS[:20], Inputs({}, shifted)), plain) < 2 * whole
        assert error(last_logits(TOKENS[:20], Inputs({}, stretched)), plain) > 2e-2


@only_on(*HYBRID_BACKENDS)
def test_a_picture_may_share_its_step_with_text(backend, twins):
    network, rng = tiny_hybrid(kinds="DA"), np.random.default_rng(0)
    pair = twins(network)

    def span(count, inputs):
        return Span(pair.tokens(count), 0, pair.pages(1), [GREEDY] * 2, pair.slot(count), inputs)

    rows = dict(enumerate(rng.normal(0, 0.1, (12, 256)).astype(np.float32), 4))
    lagging = Inputs({}, np.arange(3)[:, None] + np.array([5, 5, 5]))
    pair.run([span(20, Inputs(rows, rng.integers(40, size=(20, 3)))), span(4, None), span(3, lagging)])
    pair.run([span(4, None), span(3, lagging)])
