"""Page references, moves and the compressed formats."""

import itertools

import numpy as np
import pytest

from shohin.kernels.batch import Draw, Sampler, Span, check_batch, check_moves
from shohin.kernels.kv import PAGE_TOKENS, KvPrecision, KvShape, page_offset, page_precision, page_reference
from shohin.kernels.reference import ReferenceBackend
from shohin.kernels.reference.pool import Pool
from tests.support.networks import LIMITS, tiny_decoder

F16, Q8, Q4 = KvPrecision
KV = KvShape(layers=2, heads=3, head_size=32)
END = LIMITS.kv_bytes


def stored(keys, values, *precisions):
    """What layer 1 reads back after the page has moved through `precisions`, packed end to end."""
    offsets = list(itertools.accumulate((KV.bytes_at(each) for each in (F16, *precisions)), initial=0))
    pages = list(map(page_reference, offsets, (F16, *precisions)))
    pool = Pool(KV, offsets[-1])
    for slot in range(PAGE_TOKENS):
        pool.write(0, 1, slot, keys[:, slot], values[:, slot])
    for move in itertools.pairwise(pages):
        pool.move(*move)
    return pool.read(pages[-1], 1)


def random_page(seed=0):
    shape = 2, KV.heads, PAGE_TOKENS, KV.head_size
    return np.random.default_rng(seed).standard_normal(shape).astype(np.float16).astype(np.float32)


def by_the_definition(keys, values, precision):
    """One head, a number at a time."""
    top, zero, group = 2**precision.bits - 1, 2 ** (precision.bits - 1), precision.key_group
    new_keys, new_values = np.empty_like(keys), np.empty_like(values)
    for t, c in np.ndindex(keys.shape):
        first, offset = c // group * group, keys[:, c].min()
        scale = np.float32(np.float16(np.ptp(keys[:, first : first + group], axis=0).max() / top))
        new_keys[t, c] = offset + scale * min(round((keys[t, c] - offset) / scale) if scale else 0, top)
        scale = np.float32(np.float16(max(values[t], key=lambda value: (abs(value), value)) / -zero))
        code = min(max((round(values[t, c] / scale) if scale else 0) + zero, 0), top)
        new_values[t, c] = scale * (code - zero)
    return new_keys, new_values


@pytest.mark.parametrize("precisions", [(Q8,), (Q4,), (Q8, Q4)])
def test_compression_follows_the_definition(precisions):
    keys, values = page = random_page()
    page[:, 1] = np.rint(page[:, 1] * 4)  # ties, and peaks of both signs
    page[:, 2] *= 2.0**-18  # subnormal scales
    keys[0, :, :16], values[0, 3] = 7, 0  # zero scales
    keys[0, :2, 20], values[0, 4, :2] = (65504, -65504), (65504, -65504)
    expected = list(zip(*stored(keys, values), strict=True))
    for precision in precisions:
        expected = [by_the_definition(*head, precision) for head in expected]
    np.testing.assert_array_equal(stored(keys, values, *precisions), np.swapaxes(expected, 0, 1))


@pytest.mark.parametrize(("precision", "error"), [(Q8, 0.008), (Q4, 0.1)])
@pytest.mark.parametrize("bias", [0, 400])
def test_errors_are_small_whatever_the_key_bias(precision, error, bias):
    keys, values = random_page()
    keys[..., 5::8] += bias
    differences = np.subtract(stored(keys, values, precision), stored(keys, values))
    assert 0 < np.sqrt(np.square(differences).mean(axis=(1, 2, 3))).max() < error


@pytest.mark.parametrize("precision", KvPrecision)
def test_a_copy_is_exact(precision):
    page = random_page()
    np.testing.assert_array_equal(stored(*page, precision, precision), stored(*page, precision))


@pytest.mark.parametrize("precision", KvPrecision)
@pytest.mark.parametrize("head_size", [16, 48, 64, 256])
def test_sizes_are_aligned_and_references_come_apart(precision, head_size):
    size = KvShape(1, 1, head_size).bytes_at(precision)
    page = page_reference(size, precision)
    assert (size % 64, page_offset(page), page_precision(page)) == (0, size, precision)


@pytest.mark.parametrize(("precision", "gain"), [(Q8, 1.8), (Q4, 3)])
@pytest.mark.parametrize("kv", [KvShape(32, 5, 64), KvShape(28, 8, 128)])
def test_2048_tokens_shrink_with_room_for_waste(kv, precision, gain):
    assert (3 * kv.page_bytes + 61 * kv.bytes_at(precision)) * 1.015 < 64 * kv.page_bytes / gain


def next_logits(*precisions):
    """The logits after 96 tokens whose pages have moved to `precisions`, all by way of one spare page."""
    network = tiny_decoder()
    executor, size = ReferenceBackend().load(network, LIMITS), network.kv_shape.page_bytes
    homes, spare = [0, size, 2 * size], 3 * size
    executor.run([Span(range(96), 0, homes)])
    pages = list(map(page_reference, homes, precisions))
    executor.move_pages([move for page in pages for move in ((page_offset(page), spare), (spare, page))])
    executor.run([Span([7], 96, [*pages, spare], [Draw(Sampler())])])
    return executor.logits(0)


def test_attention_reads_mixed_pages():
    whole = ReferenceBackend().load(tiny_decoder(), LIMITS)
    pages = [index * whole.network.kv_shape.page_bytes for index in range(4)]
    whole.run([Span(range(96), 0, pages)])
    whole.run([Span([7], 96, pages, [Draw(Sampler())])])
    mixes = [(F16, F16, F16), (F16, Q8, Q8), (F16, Q4, Q8)]
    copied, fine, coarse = (np.std(next_logits(*mix) - whole.logits(0)) for mix in mixes)
    assert copied == 0 < fine < coarse / 4 < 0.05


def test_one_bad_move_stops_them_all():
    executor = ReferenceBackend().load(tiny_decoder(), LIMITS)
    executor.run([Span(range(32), 0, [0])])
    before = executor.pool.read(0, 0)
    with pytest.raises(ValueError, match="outside the pool"):
        executor.move_pages([(1 << 20, 0), (0, END)])
    np.testing.assert_array_equal(executor.pool.read(0, 0), before)


BAD_PAGES = [
    (-64, "outside the pool"),
    (2**63 - 64, "outside the pool"),
    *((END - KV.bytes_at(each) + 64 | each, "outside the pool") for each in KvPrecision),
    (3, "unknown precision"),
    (32, "misaligned"),
]


@pytest.mark.parametrize(("page", "message"), BAD_PAGES)
def test_bad_references_are_refused(page, message):
    with pytest.raises(ValueError, match=message):
        check_batch([Span([1], 0, [0]), Span([1], 32, [page, 0])], LIMITS, KV, 10)
    for move in (page, 1 << 20 | Q4), (1 << 20, page):
        with pytest.raises(ValueError, match=message):
            check_moves([move], LIMITS, KV)


@pytest.mark.parametrize(
    ("span", "message"),
    [
        (Span([1], 32, [0]), "missing"),
        (Span([1, 1], 31, [Q8, 1 << 20]), "only an F16 page"),
        (Span([1, 1], 31, [0, 1 << 20 | Q4]), "only an F16 page"),
    ],
)
def test_written_pages_must_be_f16(span, message):
    with pytest.raises(ValueError, match=message):
        check_batch([span], LIMITS, KV, 10)


@pytest.mark.parametrize(
    ("move", "message"),
    [
        ((Q8, 1 << 20), "higher precision"),
        ((0, 0), "onto itself"),
        ((0, KV.page_bytes - 64 | Q4), "onto itself"),
        ((KV.bytes_at(Q4) - 64, Q4), "onto itself"),
    ],
)
def test_bad_moves_are_refused(move, message):
    with pytest.raises(ValueError, match=message):
        check_moves([move], LIMITS, KV)


@pytest.mark.parametrize("precision", KvPrecision)
def test_a_page_may_end_where_the_pool_does(precision):
    network = tiny_decoder()
    executor, kv = ReferenceBackend().load(network, LIMITS), network.kv_shape
    last = page_reference(END - kv.bytes_at(precision), precision)
    before = page_offset(last) - kv.page_bytes
    executor.run([Span(range(32), 0, [before])])
    executor.move_pages([])
    executor.move_pages([(before, last)])
    executor.run([Span([1], 32, [last, 0])])
    np.testing.assert_allclose(executor.pool.read(last, 1), executor.pool.read(before, 1), atol=0.6)
