"""Recurrent layers, gates, partial rope and rotation on the CPU, against the reference and against itself."""

from contextlib import closing
from dataclasses import replace

import numpy as np
import pytest

from shohin.kernels.batch import Draw, Inputs, Sampler, Slot, Span
from shohin.kernels.cpu import CpuBackend
from shohin.kernels.cpu.recorder import Recorder
from shohin.kernels.formats import FORMATS
from shohin.kernels.kv import PENDING_TOKENS
from shohin.kernels.reference import ReferenceBackend
from shohin.kernels.reference.eager import ReferenceOps
from shohin.kernels.trace import trace
from tests.support.networks import LIMITS, random_weight, tiny_decoder, tiny_hybrid

GREEDY = Draw(Sampler())
TOKENS = np.random.default_rng(0).integers(0, 301, 90).tolist()


def logits_alone(backend, network, tokens=TOKENS):
    with closing(backend.load(network, LIMITS)) as executor:
        executor.run([Span.alone(network.kv_shape, tokens, 0, [GREEDY] * len(tokens))])
        return np.array([executor.logits(row) for row in range(len(tokens))])


def error(actual, expected):
    return (np.linalg.norm(actual - expected, axis=-1) / np.linalg.norm(expected, axis=-1)).max()


@pytest.mark.parametrize(
    "options",
    [
        pytest.param({}, marks=pytest.mark.tier),
        {"tiled": True, "block": 0},
        pytest.param({"block": 8, "sharing": 1, "state_size": 16}, marks=pytest.mark.slow),
        pytest.param(
            {"block": 256, "sharing": 3, "state_size": 128, "head_size": 256}, marks=pytest.mark.slow
        ),
    ],
    ids=str,
)
def test_a_hybrid_matches_the_reference(options):
    network = tiny_hybrid(**options)
    assert error(logits_alone(CpuBackend(2), network), logits_alone(ReferenceBackend(), network)) < 2e-3


@pytest.mark.parametrize(
    ("name", "kinds", "bound"),
    [
        ("Q2_0", "DA", 0.08),
        ("PTQ1_0", "DA", 0.08),
        # With a D this one is ill-conditioned: 1% of noise moves the reference's first logits by up to 0.6.
        pytest.param("Q1_0", "A", 0.04, marks=pytest.mark.slow),
    ],
)
def test_rotated_codes_match_the_reference(name, kinds, bound):
    network = tiny_hybrid(FORMATS[name].layout, kinds=kinds)
    assert error(logits_alone(CpuBackend(2), network), logits_alone(ReferenceBackend(), network)) < bound


def with_each_scale_twice(weight):
    def read(start, stop):
        blocks = weight.read(start, stop)
        return blocks._replace(scales=blocks.scales.repeat(2, axis=1))

    return replace(weight, layout=FORMATS["Q2_0"].layout, read=read)


def test_rotated_weights_give_the_same_bits_in_q2_0_as_in_pq2_0(monkeypatch):
    def twice(rng, layout, *size):
        weight = random_weight(rng, layout, *size)
        return with_each_scale_twice(weight) if layout.block else weight

    layout = FORMATS["Q2_0_G128"].layout
    expected = logits_alone(CpuBackend(2), tiny_hybrid(layout, kinds="DA"))
    monkeypatch.setattr("tests.support.networks.random_weight", twice)
    assert np.array_equal(logits_alone(CpuBackend(2), tiny_hybrid(layout, kinds="DA")), expected)


def test_scales_are_not_merged_if_the_very_last_one_differs(monkeypatch):
    monkeypatch.setattr("shohin.kernels.weights._WEIGHTS_PER_READ", 256)
    weight = with_each_scale_twice(
        random_weight(np.random.default_rng(0), FORMATS["Q2_0_G128"].layout, 5, 256)
    )

    def read(start, stop):
        blocks = weight.read(start, stop)
        blocks.scales[-1, -1] *= 1 + (stop == weight.rows)
        return blocks

    uneven = replace(weight, read=read)
    assert weight.without_repeated_scales().layout.block == 128
    assert uneven.without_repeated_scales() is uneven


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("name", ["cpu", "reference"])
def test_logits_do_not_depend_on_chunks_neighbours_rejected_tokens_or_when_state_is_committed(name, seed):
    network, rng = tiny_hybrid(), np.random.default_rng(seed)
    backend, kv = CpuBackend(3) if name == "cpu" else ReferenceBackend(), network.kv_shape
    expected = logits_alone(CpuBackend(1) if name == "cpu" else backend, network)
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
            executor.run([other, Span(part + rejected, done, pages, draws, Slot(slot, committed, commits))])
            actual = np.array([executor.logits(row) for row in range(len(part))])
            if name == "cpu":
                assert np.array_equal(actual, expected[done:end])
            else:  # BLAS orders its sums by the batch
                assert error(actual, expected[done:end]) < 2e-3
            done, committed = end, commits


@pytest.mark.parametrize(
    ("start", "slot", "message"),
    [
        (0, None, "slot is missing"),
        (0, Slot([0], 0, 1), "slot is missing"),
        (0, Slot([LIMITS.kv_bytes] * 12, 0, 1), "outside the pool"),
        (0, Slot([1] * 12, 0, 1), "compressed"),
        (5, Slot([0] * 12, 6, 6), "cannot commit"),
        (5, Slot([0] * 12, 5, 4), "cannot commit"),
        (5, Slot([0] * 12, 5, 7), "cannot commit"),
        (17, Slot([0] * 12, 0, 18), "cannot commit"),
        (16, Slot([0] * 12, 0, 0), "cannot commit"),
    ],
)
def test_a_slot_that_a_kernel_could_not_use_is_refused(start, slot, message):
    with pytest.raises(ValueError, match=message):
        ReferenceBackend().load(tiny_hybrid(), LIMITS).run([Span([1], start, [0], slot=slot)])


def test_the_calls_in_a_layer():
    def calls(network):
        recorder = Recorder(CpuBackend().isa, 2, LIMITS, network.kv_shape, 0)
        recorder.record(trace(network, all_drawn=True))
        return " ".join(call.kernel.factory.partition("make_")[2] for call in recorder.calls)

    layout, rest = FORMATS["Q2_0"].layout, "prepare matmul prepare matmul matmul prepare matmul"
    head = "prepare matmul sample"
    assert (
        calls(tiny_decoder(layout, layers=1))
        == f"embed prepare matmul matmul matmul store attend {rest} {head}"
    )
    assert calls(tiny_hybrid(layout, kinds="DA")) == (
        f"embed unrotate prepare prepare matmul matmul recur {rest} prepare matmul store attend {rest} {head}"
    )


@pytest.mark.parametrize("backend", [CpuBackend(2), ReferenceBackend()], ids=["cpu", "reference"])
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
        assert error(ops.linear(executor.hidden(0)[None], network.head), plain) < 1e-4
        rows = {index: table[TOKENS[index]] for index in range(5, 12)}
        padded = [0 if index in rows else token for index, token in enumerate(TOKENS[:20])]
        assert error(last_logits(padded, Inputs(rows, along)), plain) < 1e-3
        # Attention sees only differences of position, on each axis.
        shifted, stretched = along + np.array([7, 0, 300]), along * np.array([1, 3, 1])
        assert error(last_logits(TOKENS[:20], Inputs({}, shifted)), plain) < 2e-3
        assert error(last_logits(TOKENS[:20], Inputs({}, stretched)), plain) > 2e-2
