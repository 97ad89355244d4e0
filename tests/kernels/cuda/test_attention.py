from dataclasses import replace
from itertools import pairwise

import msgspec
import numpy as np
import pytest

from shohin.kernels.batch import Draw, Sampler, Span
from shohin.kernels.formats import FORMATS
from shohin.kernels.kv import KvPrecision, page_reference
from shohin.kernels.layers import Linear, Rope
from tests.kernels.cuda.layouts import dense
from tests.support.networks import LIMITS, tiny_decoder

pytestmark = pytest.mark.cuda

GREEDY = Draw(Sampler())
Q8, Q4 = KvPrecision.Q8, KvPrecision.Q4


def narrow(**options):
    """A decoder whose time goes to attention."""
    sizes = {"hidden": 64, "ffn": 32, "heads": 4, "kv_heads": 2, "head_size": 32, "vocab_size": 45}
    return tiny_decoder(FORMATS["Q8_0"].layout, **sizes | options)


@pytest.mark.parametrize(
    ("heads", "kv_heads", "head_size", "head_norms"),
    [(4, 2, 128, True), (2, 2, 16, False), (6, 2, 80, True), (12, 1, 32, False), (2, 1, 256, True)],
)
def test_head_shapes_through_prefill_drafts_and_compressed_pages(
    twins, heads, kv_heads, head_size, head_norms
):
    pair = twins(narrow(heads=heads, kv_heads=kv_heads, head_size=head_size, head_norms=head_norms))
    pages, start = pair.pages(4), 0
    for count, draws in (37, 1), (1, 1), (21, 0), (7, 7):
        pair.run([Span(pair.tokens(count), start, pages, [GREEDY] * draws)])
        start += count

    smaller = [page_reference(*each) for each in zip(pair.pages(2), (Q8, Q4), strict=True)]
    pair.move_pages(list(zip(pages, smaller, strict=False)))
    pages[:2] = smaller
    pair.tolerance = 0.03  # a key that differs in its last bit may round to another code
    for count in 1, 33:
        pair.run([Span(pair.tokens(count), start, pages, [GREEDY])])
        start += count


def test_long_contexts_are_split_across_blocks(twins):
    pair = twins(narrow(heads=2, kv_heads=1), msgspec.structs.replace(LIMITS, context=2000))
    pages = pair.pages(60)
    for start in range(0, 1248, 96):
        pair.run([Span(pair.tokens(96), start, pages)])
    for start, count in (1248, 29), (1277, 6), (1283, 1), (766, 4):  # new tokens fall to two different blocks
        pair.run([Span(pair.tokens(count), start, pages, [GREEDY] * min(count, 4))])


def test_a_step_may_mix_prefill_and_decoding(twins):
    pair = twins(narrow())
    tables = [pair.pages(4) for _ in range(4)]
    pair.run([Span(pair.tokens(count), 0, pages) for count, pages in zip((31, 32, 33), tables, strict=False)])
    spans = [(1, 31, 1), (40, 32, 2), (3, 33, 3), (45, 0, 0)]
    pair.run(
        [
            Span(pair.tokens(n), start, pages, [GREEDY] * draws)
            for (n, start, draws), pages in zip(spans, tables, strict=True)
        ]
    )


def with_exact_keys_and_values():
    """One layer whose keys and values are copies of half-precision numbers, the same on any back end."""
    network, random = narrow(layers=1), np.random.default_rng(2)
    block = network.blocks[0]
    copies = np.eye(64, dtype=np.float32)[random.integers(64, size=block.attention.columns)]
    block = replace(
        block, qkv=Linear((dense(copies),)), attention=replace(block.attention, rope=Rope(np.zeros(16)))
    )
    embedding = random.standard_normal((network.vocab_size, 64)).astype(np.float16) / 2
    embedding[:, 5] = embedding[7] = 0  # a channel and a token whose scales are zero
    return replace(network, embedding=dense(embedding), blocks=(block,))


@pytest.mark.parametrize("route", [(Q8,), (Q4,), (Q8, Q4), (Q8, Q8), (Q4, Q4), (KvPrecision.F16,)])
def test_moved_pages_get_the_codes_that_the_reference_gives_them(twins, route):
    pair = twins(with_exact_keys_and_values())
    pair.tolerance = 1.5e-3
    pages = pair.pages(2)
    pair.run([Span(range(32), 0, pages)])
    stops = [pages[0], *(page_reference(*each) for each in zip(pair.pages(len(route)), route, strict=True))]
    pair.move_pages(list(pairwise(stops)))
    pair.run([Span(pair.tokens(32), 0, pages)])  # the source is free to be written over
    pair.run([Span(pair.tokens(4), 32, [stops[-1], pages[1]], [GREEDY] * 4)])


def test_a_page_that_held_codes_can_be_partly_written(twins):
    pair = twins(narrow(layers=1))
    first, second = pair.pages(2)
    pair.run([Span(pair.tokens(32), 0, [first])])
    pair.move_pages([(first, page_reference(second, Q8))])
    pair.run([Span(pair.tokens(3), 0, [second], [GREEDY])])
