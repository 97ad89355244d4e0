"""The CPU back end against the NumPy reference, and against itself in other batches."""

import gc
import threading

import numpy as np
import psutil
import pytest

from shohin.errors import BackendError, ModelError
from shohin.kernels.batch import Draw, Sampler, Span
from shohin.kernels.cpu import CpuBackend
from shohin.kernels.cpu.isa import choose_isa
from shohin.kernels.formats import FORMATS
from shohin.kernels.kv import KvPrecision, page_reference
from shohin.kernels.layers import Linear
from shohin.kernels.reference import ReferenceBackend
from shohin.kernels.reference.sampling import sample
from shohin.kernels.weights import FLOAT_TYPES, Blocks, Coding, Layout, Weight
from shohin.models.decoder import Decoder
from tests.support.networks import LIMITS, random_weight, tiny_decoder

GREEDY = Draw(Sampler())
QUICK = ("F32", "Q8_0", "Q1_0", "Q2_0", "PTQ1_0", "Q6_K")
LAYOUTS = {name: each.layout for name, each in FORMATS.items()} | {
    "MLX_1": Layout(Coding.INTEGER, 1, block=128, has_offsets=True),
    "MLX_4": Layout(Coding.INTEGER, 4, block=64, has_offsets=True, scale_type=Coding.BF16),
    "MLX_8": Layout(Coding.INTEGER, 8, block=64, has_offsets=True),
}
EVERY_LAYOUT = [
    pytest.param(layout, id=name, marks=() if name in QUICK else pytest.mark.slow)
    for name, layout in LAYOUTS.items()
]


@pytest.fixture
def load():
    executors = []

    def load(network, backend=None):
        executors.append((backend or CpuBackend(threads=2)).load(network, LIMITS))
        return executors[-1]

    yield load
    for executor in executors:
        executor.close()


def pages(network, first, count=8):
    return [index * network.kv_shape.page_bytes for index in range(first + count - 1, first - 1, -1)]


def prompt(length, seed=0):
    return np.random.default_rng(seed).integers(0, 301, length).tolist()


def logits_of(executor, tokens, table, start=0, step=LIMITS.tokens):
    rows = []
    for first in range(0, len(tokens), step):
        part = tokens[first : first + step]
        executor.run([Span(part, start + first, table, [GREEDY] * len(part))])
        rows += [executor.logits(index) for index in range(len(part))]
    return np.array(rows)


def error(actual, expected):
    return (np.linalg.norm(actual - expected, axis=-1) / np.linalg.norm(expected, axis=-1)).max()


class OneMatrix:
    """Looks rows up in one table and multiplies them by another, so that errors do not compound."""

    vocab_size = 301
    kv_shape = tiny_decoder().kv_shape

    def __init__(self, layout):
        rng = np.random.default_rng(1)
        self.table, self.layer = (
            random_weight(rng, layout, 301, 768),
            Linear((random_weight(rng, layout, 301, 768),)),
        )

    def forward(self, ops):
        return ops.linear(ops.keep_drawn(ops.embed(self.table)), self.layer)


@pytest.mark.parametrize("layout", EVERY_LAYOUT)
def test_a_product_matches_the_reference_and_is_the_same_in_any_batch(load, layout):
    network, tokens = OneMatrix(layout), [300, 0, *prompt(88)]
    executor = load(network)
    whole = logits_of(executor, tokens, pages(network, 0))
    expected = logits_of(load(network, ReferenceBackend()), tokens, pages(network, 0))
    assert error(whole, expected) < (1e-5 if layout.coding in FLOAT_TYPES else 0.012)  # int8 activations
    for step in (1, 2, 3, 5, 6, 8, 9, 13, 33, 67):
        assert np.array_equal(logits_of(executor, tokens, pages(network, 0), step=step), whole)


@pytest.mark.parametrize("layout", EVERY_LAYOUT)
def test_the_largest_products_do_not_overflow_a_narrow_sum(load, layout):
    if layout.coding in FLOAT_TYPES:
        pytest.skip("floats have no narrow sums")
    network = OneMatrix(layout)
    blocks = network.layer.weights[0].read(0, 301)
    extremes = np.where(np.arange(301) % 2, 0xFF, 0).astype(np.uint8)[:, None]
    planes = tuple(np.broadcast_to(extremes, plane.shape) for plane in blocks.planes)
    weight = Weight(layout, 301, 768, lambda start, stop: blocks._replace(planes=planes))
    signs = np.where(extremes, np.float32(1), np.float32(-1)).repeat(768, axis=1)
    network.table = Weight(LAYOUTS["F32"], 301, 768, lambda start, stop: Blocks((signs.view(np.uint8),)))
    network.layer = Linear((weight,))
    executor, expected = load(network), signs[:12] @ weight.to_floats().T
    for step in (1, 12):
        assert error(logits_of(executor, list(range(12)), pages(network, 0), step=step), expected) < 1e-4


@pytest.mark.parametrize("name", ["F32", "Q1_0", "Q8_0"])
def test_logits_do_not_depend_on_chunks_neighbours_or_threads(load, name):
    network, tokens = tiny_decoder(LAYOUTS[name], head_norms=True), prompt(100)
    alone = logits_of(load(network, CpuBackend(threads=1)), tokens, pages(network, 0))
    executor, rng, done = load(network, CpuBackend(threads=3)), np.random.default_rng(2), 0
    while done < len(tokens):
        part, other = tokens[done : done + rng.integers(1, 20)], prompt(rng.integers(1, 40), done)
        spans = [Span(other, 0, pages(network, 0)), Span(part, done, pages(network, 8), [GREEDY] * len(part))]
        executor.run(spans)
        assert np.array_equal([executor.logits(i) for i in range(len(part))], alone[done : done + len(part)])
        done += len(part)


@pytest.mark.parametrize("name", ["Q1_0", "Q6_K"])
def test_stacked_matrices_give_the_results_of_each(load, monkeypatch, name):
    monkeypatch.setattr("shohin.kernels.weights._WEIGHTS_PER_READ", 768)
    network, rng, results = OneMatrix(LAYOUTS[name]), np.random.default_rng(3), []
    weights = tuple(random_weight(rng, LAYOUTS[name], rows, 768) for rows in (70, 3, 228))
    for each in (weights, *zip(weights)):
        network.layer = Linear(each)
        network.vocab_size = network.layer.rows
        results.append(logits_of(load(network), [0, 1, 2], pages(network, 0)))
    assert np.array_equal(results[0], np.hstack(results[1:]))


def test_what_a_recycled_page_held_does_not_matter(load):
    network, tokens = tiny_decoder(), prompt(70)
    executor, table = load(network), pages(network, 0)
    clean = logits_of(executor, tokens, table)
    for stale in range(8, 16):  # codes read as halves are full of NaNs
        executor.move_pages([(table[0], page_reference(pages(network, stale, 1)[0], KvPrecision.Q8))])
    assert np.array_equal(logits_of(executor, tokens, pages(network, 8), step=3), clean)


def test_layers_that_do_not_fit_together_are_refused(load):
    narrow, wide = tiny_decoder(hidden=128), tiny_decoder()
    with pytest.raises(ModelError, match="expects 256 columns and gets 128"):
        load(Decoder(narrow.embedding, wide.blocks, wide.head))


def test_closing_ends_the_threads_and_returns_the_memory():
    network, backend, threads = tiny_decoder(), CpuBackend(threads=3), threading.active_count()
    target, draft = backend.load(network, LIMITS), backend.load(network, LIMITS)
    assert threading.active_count() == threads + 2
    gc.collect()
    reserved = psutil.Process().memory_info().vms
    target.close()
    assert len(draft.run([Span([1], 0, [0], [GREEDY])])) == 1
    draft.close()
    assert threading.active_count() == threads
    assert psutil.Process().memory_info().vms < reserved - 2 * LIMITS.kv_bytes
    with pytest.raises(BackendError, match="closed"):
        target.run([Span([1], 0, [0])])


@pytest.mark.tier
def test_one_network_with_each_way_of_multiplying_codes(load):
    """It needs few kernels, since compiling them in an emulator is slow."""
    network = tiny_decoder(
        [LAYOUTS[name] for name in ("Q1_0", "Q2_0", "IQ4_NL", "PTQ1_0")], layers=1, head_norms=True
    )
    executor, tokens, table = load(network), prompt(40), pages(network, 0)
    whole = logits_of(executor, tokens, table)
    assert error(whole, logits_of(load(network, ReferenceBackend()), tokens, table)) < 0.04
    assert all(np.array_equal(logits_of(executor, tokens, table, step=step), whole) for step in (1, 2, 3, 7))
    sampled = Draw(Sampler(0.8, top_k=20, top_p=0.9, seed=3))
    picked = executor.run([Span(tokens, 0, table, [sampled] * 40)])
    assert picked == [sample(executor.logits(index), sampled, index + 1) for index in range(40)]


@pytest.mark.tier
@pytest.mark.skipif(choose_isa().name != "neon-i8mm", reason="only Arm has it")
@pytest.mark.parametrize("name", ["Q2_0", "Q8_0"])
def test_the_squares_of_i8mm_are_the_products_of_single_tokens(load, name):
    test_a_product_matches_the_reference_and_is_the_same_in_any_batch(load, LAYOUTS[name])
