"""What is MLX's own about hybrids: state that stays in a step's arrays, and the ways out of its kernels."""

from dataclasses import replace

import mlx.core as mx
import numpy as np
import pytest

from shohin.kernels.batch import Slot, Span
from shohin.kernels.layers import Rope
from shohin.kernels.mlx import attention
from shohin.kernels.mlx.pool import Pool
from tests.kernels.cuda.layouts import LAYOUTS
from tests.kernels.mlx.metal import crash
from tests.support.conformance import GREEDY
from tests.support.networks import tiny_hybrid
from tests.support.twins import HYBRID_SURPRISES, Generation, one_sits_out, slot_moved

pytestmark = pytest.mark.mlx

SIZES = {"hidden": 64, "vocab_size": 45, "kinds": "DA", "head_size": 32, "state_size": 16}
SMALL = tiny_hybrid(**SIZES)


@pytest.fixture
def backend(metal):
    return metal.backend


def with_block(network, index, **changes):
    blocks = list(network.blocks)
    blocks[index] = replace(blocks[index], **changes)
    return replace(network, blocks=tuple(blocks))


def test_steady_decoding_runs_ahead_past_a_checkpoint_and_copies_no_other_state(
    twins, early_steps, monkeypatch
):
    pair, touched, page = twins(SMALL), set(), Pool.page
    generation = Generation(pair, 24, 3)
    generation.step()
    first, second = (span.slot.pages for span in generation.spans)
    monkeypatch.setattr(Pool, "page", lambda pool, which: (touched.add(which), page(pool, which))[1])
    generation.step(8)
    checkpoint = pair.slot(0).pages
    pair.move_pages(list(zip(first[: SMALL.kv_shape.committed_pages], checkpoint, strict=False)))
    generation.step(3)
    assert early_steps == [False] * 6 + [True] * 7
    assert touched.isdisjoint(second)
    pages = [generation.spans[0].pages[0], *pair.pages(1)]
    pair.run([Span([1], 32, pages, [GREEDY], Slot(checkpoint, 32, 33))])


@pytest.mark.parametrize("change", HYBRID_SURPRISES)
def test_a_wrong_forecast_changes_nothing(twins, early_steps, metal, change):
    metal.backend.device.custom_kernels = False
    generation = Generation(twins(SMALL), 30, 31)
    generation.step(7)
    assert early_steps[-1]
    change(generation)
    generation.step(3)


def test_a_state_that_is_left_behind_does_not_spoil_what_takes_its_pages(twins):
    pair = twins(SMALL)
    ended = pair.slot(5)
    pair.run([Span(pair.tokens(5), 0, pair.pages(1), slot=ended)])
    generation = Generation(pair, 7)
    generation.spans[0].pages = [ended.pages[0]]
    generation.step(3)


def test_a_sequence_goes_on_from_pages_that_another_executor_gave(twins):
    first, second = twins(SMALL), twins(SMALL)
    generation = Generation(first, 20)
    generation.step(7)
    Generation(second, 9).step(7)  # in the very same pages
    pages = [*generation.spans[0].pages, *generation.spans[0].slot.pages]
    second.tested.write_pages(pages, first.tested.read_pages(pages))
    first.tested = second.tested
    generation.step(2)


def test_a_step_that_fails_is_run_again_from_the_same_state(twins, metal):
    pair = twins(SMALL)
    generation, arithmetic = Generation(pair, 5, 3), pair.tested.arithmetic
    generation.step(7)
    metal.faults["attend"] = crash
    generation.step(3)
    assert len(metal.notices) == 1
    assert pair.tested.arithmetic != arithmetic


def test_an_overflow_leaves_no_trace_in_the_state(twins, metal):
    """It comes in a step with no draws, after the last attention."""
    network = tiny_hybrid(LAYOUTS["Q8_0"], **SIZES | {"kinds": "AD", "block": 0, "sharing": 1})
    [down] = network.blocks[0].down.weights
    blocks = down.read(0, down.rows)
    loud = replace(down, read=lambda *_: blocks._replace(scales=np.full_like(blocks.scales, 500)))
    pair = twins(with_block(network, 0, down=replace(network.blocks[0].down, weights=(loud,))))
    pages, slot, arithmetic = pair.pages(1), pair.slot(5), pair.tested.arithmetic
    pair.run([Span(pair.tokens(5), 0, pages, slot=slot)])
    assert metal.notices == ["Using float32, which is slower, because the model overflows float16."]
    assert pair.tested.arithmetic != arithmetic
    pair.run([Span([1], 5, pages, [GREEDY], Slot(slot.pages, 5, 6))])


@pytest.mark.parametrize("fault", [None, lambda x: x * 1.1, crash], ids=["sound", "wrong", "not launched"])
def test_the_rotation_kernel_is_used_only_if_it_passes(twins, metal, fault):
    metal.faults["rotate"] = fault or mx.array
    pair = twins(SMALL)
    metal.launches.clear()
    Generation(pair, 5).step()
    assert metal.launches["rotate"] == (0 if fault else 9)  # four in each block, and the head's
    assert {notice.split(",")[0] for notice in metal.notices} == (
        {"Using stock operations"} if fault else set()
    )


def test_mlx_s_delta_rule_is_used_only_if_it_passes(twins, metal, monkeypatch):
    real = mx.fast.gated_delta_update
    monkeypatch.setattr(mx.fast, "gated_delta_update", lambda q, k, *rest: real(k, q, *rest))
    Generation(twins(SMALL), 5).step(2)
    assert [notice.split(",")[0] for notice in metal.notices] == ["Using a token at a time"]


def test_a_convolution_of_one_tap_and_a_partial_rope_with_a_magnitude(twins):
    delta, attending = (block.mixer for block in SMALL.blocks)
    network = with_block(SMALL, 0, mixer=replace(delta, taps=delta.taps[:, :1]))
    rope = Rope(attending.rope.frequencies, 1.5)
    generation = Generation(
        twins(with_block(network, 1, mixer=replace(attending, rope=rope, key_norm=None))), 5, 4
    )
    for change in slot_moved, one_sits_out:
        generation.step()
        change(generation)
    generation.step()


@pytest.mark.parametrize(("name", "tolerance"), [("Q8_0", 0.01), ("MLX4", 0.08)])
def test_bonsai_27b_s_heads_in_half_precision(twins, metal, name, tolerance):
    """Metal has kernels for these alone. The state also goes through its pages."""
    sizes = {"key_heads": 16, "sharing": 3, "state_size": 128, "head_size": 256}
    pair = twins(tiny_hybrid(LAYOUTS[name], **SIZES | sizes))
    pair.tolerance = tolerance
    generation = Generation(pair, 19)
    generation.step()
    slot_moved(generation)
    generation.step()
    assert ("float32" in pair.tested.arithmetic, metal.notices) == (False, [])


def test_a_long_prompt_s_scores_are_made_a_tile_at_a_time(twins, monkeypatch):
    pair, attend, scores = twins(SMALL), mx.fast.scaled_dot_product_attention, []

    def counted(queries, keys, *arguments, **options):
        scores.append(queries.shape[1] * queries.shape[2] * keys.shape[2])
        return attend(queries, keys, *arguments, **options)

    monkeypatch.setattr(attention, "TILE_SCORES", 2000)
    monkeypatch.setattr(mx.fast, "scaled_dot_product_attention", counted)
    pages, slot = pair.pages(2), pair.slot(0).pages
    for start, end in (0, 30), (30, 55):
        pair.run([Span(pair.tokens(end - start), start, pages, [GREEDY] * 25, Slot(slot, start, end))])
    assert 1000 < max(scores) <= 2000
