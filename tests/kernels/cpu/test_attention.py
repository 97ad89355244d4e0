"""The CPU's attention on its own, against float64 and against itself in other batches."""

from contextlib import closing

import msgspec
import numpy as np
import pytest

from shohin.kernels.batch import Draw, Sampler, Span
from shohin.kernels.cpu import CpuBackend
from shohin.kernels.cpu.abi import SEGMENT_TOKENS
from shohin.kernels.kv import PAGE_TOKENS, KvPrecision, KvShape, page_reference, pages_for
from shohin.kernels.layers import Attention, Linear, Norm, Rope
from shohin.kernels.reference import ReferenceBackend
from tests.kernels.cuda.layouts import dense
from tests.support.networks import LIMITS, tiny_decoder

F16, Q8, Q4 = KvPrecision
SIZE, SHARING = 64, 3
GREEDY = Draw(Sampler())


class OnlyAttention:
    """Token i has the queries, key and value in `rows[i]`, and its logits are what it attends to."""

    def __init__(self, rows, norms=()):
        self.rows, size = rows.astype(np.float32), rows.shape[-1]
        self.vocab_size, self.kv_shape = max(len(rows), SHARING * size), KvShape(1, 1, size)
        table = np.zeros((self.vocab_size, rows[0].size))
        table[: len(rows)] = rows.reshape(len(rows), -1)
        self.table, self.head = dense(table), Linear((dense(np.eye(self.vocab_size, SHARING * size)),))
        self.layer = Attention(0, SHARING, 1, size, Rope(np.zeros(size // 2)), *norms)

    def forward(self, ops):
        return ops.linear(ops.keep_drawn(ops.attend(ops.embed(self.table), self.layer)), self.head)


def attended(network, backend=None, *, step=LIMITS.tokens, first=0, route=()):
    """The results from token `first` on, by when every second full page has been moved along `route`."""
    count, page_bytes = len(network.rows), network.kv_shape.page_bytes
    free = list(range(0, 4 * pages_for(count) * page_bytes, page_bytes))
    pages, results = [free.pop() for _ in range(pages_for(count))], []
    limits = msgspec.structs.replace(LIMITS, context=count)
    with closing((backend or CpuBackend(threads=1)).load(network, limits)) as executor:
        for start in range(0, first, LIMITS.tokens):
            executor.run([Span(range(start, min(start + LIMITS.tokens, first)), start, pages)])
        for index in range(1, first // PAGE_TOKENS, 2):
            for precision in route:
                executor.move_pages([(pages[index], moved := page_reference(free.pop(), precision))])
                pages[index] = moved
        for start in range(first, count, step):
            tokens = range(start, min(start + step, count))
            executor.run([Span(tokens, start, pages, [GREEDY] * len(tokens))])
            results += [executor.logits(draw)[: network.layer.rows] for draw in range(len(tokens))]
    return np.array(results)


def in_float64(network):
    heads = network.rows.astype(np.float64)
    queries, keys, values = heads[:, :SHARING], heads[:, -2], heads[:, -1]
    if network.layer.key_norm:
        queries, keys = (
            x / np.sqrt((x * x).mean(axis=-1, keepdims=True) + norm.epsilon) * norm.gain
            for x, norm in ((queries, network.layer.query_norm), (keys, network.layer.key_norm))
        )
    scores = queries @ keys.T / np.sqrt(keys.shape[1])
    scores = np.where(np.tri(len(keys), dtype=bool)[:, None], scores, -np.inf)
    shares = np.exp(scores - scores.max(axis=-1, keepdims=True))
    return (shares / shares.sum(axis=-1, keepdims=True) @ values).reshape(len(keys), -1)


def error(actual, expected):
    return np.linalg.norm(actual - expected) / np.linalg.norm(expected)


def random_rows(count, size=SIZE):
    return np.random.default_rng(0).standard_normal((count, SHARING + 2, size))


def plain(rows):
    return OnlyAttention(rows)


def sharp(rows):
    rows[:, :SHARING] *= 6
    return OnlyAttention(rows)


def key_biases(rows):
    rows[:, -2, [3, 9, 40, 41]] += [200, -200, 200, 200]
    return OnlyAttention(rows)


def gains_that_cancel(rows):
    """As in Qwen3's first layer."""
    gains = np.ones(rows.shape[-1], np.float32)
    gains[[5, 5 + len(gains) // 2]] = 70
    return OnlyAttention(rows, (Norm(1 / gains, 1e-6), Norm(gains, 1e-6)))


def sinks_with_no_value(rows):
    rows[:, :SHARING, 0] = 4
    rows[::20, -2, 0] += 3 * np.sqrt(rows.shape[-1])
    rows[::20, -1] *= 1e-3
    return OnlyAttention(rows)


def sizes_far_apart(rows):
    rows[:, -1] *= 10 ** np.random.default_rng(1).uniform(-4, 4, (len(rows), 1))
    rows[:, :SHARING] *= 1e3
    rows[:, -2] /= 1e3
    return OnlyAttention(rows)


@pytest.mark.parametrize(
    "make", [plain, sharp, key_biases, gains_that_cancel, sinks_with_no_value, sizes_far_apart]
)
@pytest.mark.parametrize("size", [SIZE, pytest.param(256, marks=pytest.mark.slow)])
def test_it_rounds_no_more_than_floats_over_halves_would(make, size):
    network = make(random_rows(200, size))
    exact = in_float64(network)
    assert error(attended(network), exact) < error(attended(network, ReferenceBackend()), exact)


@pytest.mark.tier
@pytest.mark.parametrize("route", [(), (Q8,), (Q4,)], ids=str)
@pytest.mark.parametrize("channels", [1, 4, SIZE])
def test_the_largest_sums_do_not_overflow(route, channels):
    """Queries lie along keys or against them, and equal shares meet values that are all at their peak."""
    rows = np.zeros((100, SHARING + 2, SIZE))
    rows[:, :-1, :channels] = np.array([1, -1, 0, 1])[:, None] / channels**0.5
    rows[1::2, -2] *= -1
    rows[:, -1] = np.where(np.arange(SIZE) % 2, 1, -1)
    rows[1::2, -1, ::4] *= -1
    for size in 7.99, 8.01, 8.03, 8.1, 8.3:  # around one that fills a scale's codes to the brim
        network = OnlyAttention(rows * np.array([1, 1, 1, size, size])[:, None])
        expected = attended(network, ReferenceBackend(), first=96, route=route)
        assert error(attended(network, first=96, route=route), expected) < 1e-3


@pytest.mark.tier
@pytest.mark.parametrize("route", [(F16,), (Q8,), (Q4,), (Q8, Q4)], ids=str)
def test_moved_pages_are_read_as_the_reference_reads_them(route):
    """Halves that are not small survive as 16-bit codes, so both compress them to the same codes."""
    rows = random_rows(160)
    network = OnlyAttention((rows + np.sign(rows)).astype(np.float16) / 2)
    expected = attended(network, ReferenceBackend(), first=130, route=route)
    assert error(attended(network, first=130, route=route), expected) < 3e-4


@pytest.mark.tier
def test_a_long_context_gives_the_same_bits_however_it_is_split():
    network, first = sharp(random_rows(2 * SEGMENT_TOKENS + 20)), 2 * SEGMENT_TOKENS - 20
    assert error(attended(network), in_float64(network)) < 6e-4
    for route in (), (Q8, Q4):
        whole = attended(network, first=first, route=route)
        for threads, step in (1, 1), (2, 1), (3, 3), (2, 7), (3, 11):
            split = attended(network, CpuBackend(threads), step=step, first=first, route=route)
            assert np.array_equal(split, whole)


def test_split_runs_of_several_heads_and_sequences_keep_their_bits():
    network, tokens = tiny_decoder(layers=1), np.random.default_rng(0).integers(301, size=576).tolist()
    pages = range(0, LIMITS.kv_bytes, network.kv_shape.page_bytes)

    def logits(threads):
        with closing(CpuBackend(threads).load(network, LIMITS)) as executor:
            for start in range(0, 576, 96):
                executor.run([Span(tokens[start : start + 96], start, pages[:19])])
            short, long = (
                Span([1, 2], 0, pages[19:20], [GREEDY]),
                Span([3, 4, 5], 576, pages[:19], [GREEDY] * 3),
            )
            executor.run([short, long])
            return [executor.logits(draw) for draw in range(4)]

    assert np.array_equal(logits(threads=4), logits(threads=1))


def test_compressing_keeps_what_halves_would_lose_of_a_biased_key():
    network = key_biases(random_rows(200))
    exact = in_float64(network)[192:]
    ours, halves = (attended(network, each, first=192, route=[Q8]) for each in (None, ReferenceBackend()))
    assert error(ours, exact) < error(halves, exact)


@pytest.mark.parametrize("part", [0, -2, -1], ids=["query", "key", "value"])
@pytest.mark.parametrize("route", [(), (Q8,), (Q4,)], ids=str)
def test_a_number_that_is_not_finite_reaches_whatever_sees_it(part, route):
    rows = random_rows(70)
    rows[40 if part else 69, part, 20] = np.inf
    assert np.isnan(attended(OnlyAttention(rows), first=69, route=route)).any()
    assert np.isfinite(attended(OnlyAttention(rows))[:40]).all()
