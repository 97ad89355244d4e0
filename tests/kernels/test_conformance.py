"""What every back end must compute, against the NumPy reference: each format, KV precision and sampler."""

import itertools
from contextlib import closing
from dataclasses import replace
from functools import partial

import msgspec
import numpy as np
import pytest

from shohin.errors import BackendError
from shohin.kernels.batch import NO_TOKEN, Adjustments, Draw, Sampler, Span, mask_words
from shohin.kernels.kv import KvPrecision, page_reference
from shohin.kernels.layers import Linear, Rope
from shohin.kernels.reference.sampling import sample
from shohin.kernels.rotation import Rotation
from shohin.kernels.weights import FLOAT_TYPES, Blocks, Coding
from shohin.models.decoder import Block
from tests.kernels.cuda.layouts import LAYOUTS, dense
from tests.support.backends import open_for_test
from tests.support.networks import LIMITS, random_weight, tiny_decoder, tiny_hybrid
from tests.support.twins import Generation

GREEDY = Draw(Sampler())
F16, Q8, Q4 = KvPrecision
ROUNDED_CODES = 0.03  # a key that differs in its last bit may round to another code

MARKS = {"cpu": (), "cuda": pytest.mark.cuda, "mlx": pytest.mark.mlx, "metal": pytest.mark.mlx}


@pytest.fixture(scope="module", params=[pytest.param(name, marks=marks) for name, marks in MARKS.items()])
def backend(request):
    return open_for_test(request.param)


def on_each_backend(argument, cases, quick):
    """All but the `quick` cases are slow on the CPU, which compiles kernels for them."""
    parameters = [
        pytest.param(
            name, case, marks=marks or (() if case in quick else pytest.mark.slow), id=f"{name}-{case}"
        )
        for name, marks in MARKS.items()
        for case in cases
    ]
    return pytest.mark.parametrize(("backend", argument), parameters, indirect=["backend"])


def only_on(*names):
    parameters = [pytest.param(name, marks=MARKS[name]) for name in names]
    return pytest.mark.parametrize("backend", parameters, indirect=True)


def tolerance(backend, *layouts):
    """What the back end's number types cost, over a network with these layouts."""
    if backend.name == "cpu":  # activations are rounded to 8 bits for quantized weights
        return 0.04 if any(layout.block for layout in layouts) else 5e-4 if layouts[0].bits == 32 else 4e-3
    if backend.name == "cuda":  # a K-quant's weight is the difference of two rounded products
        return 0.01 if any(layout.group and layout.has_offsets for layout in layouts) else 4e-3
    if not backend.device.is_metal:  # float32, but keys and values may round apart
        return 5e-4
    return 0.05 if any(Coding.BF16 in (each.coding, each.scale_type) for each in layouts) else 6e-3


@pytest.fixture
def load(backend, twins):
    def load(network, limits=LIMITS):
        pair, block = twins(network, limits), network.blocks[0]
        pair.tolerance = tolerance(backend, *(weight.layout for weight in block.qkv.weights))
        return pair

    return load


def one_layer(layout, **options):
    return tiny_decoder(layout, **{"layers": 1, "ffn": 256, "vocab_size": 45} | options)


def run_prompt(pair, count, draws):
    pair.run([Span(pair.tokens(count), 0, pair.pages(3), [GREEDY] * draws)])


# Weights


@on_each_backend("name", LAYOUTS, quick=("F32", "Q8_0", "Q1_0", "Q2_0", "Q6_K"))
def test_every_layout(load, name):
    pair = load(one_layer(LAYOUTS[name], biases=True))
    for count, draws in (1, 1), (5, 2), (17, 1):
        run_prompt(pair, count, draws)


@on_each_backend("name", ["Q1_0", "Q2_0", "Q4_K", "Q6_K", "F16"], quick=["Q1_0"])
def test_any_number_of_streams(load, name):
    pair = load(one_layer(LAYOUTS[name]))
    for streams in 1, 7, 8, 9, 33:
        pair.run([Span(pair.tokens(1), 0, pair.pages(1), [GREEDY]) for _ in range(streams)])


@on_each_backend("name", ["F32", "Q4_0", "F8_E4M3"], quick=["F32"])
def test_widths_that_do_not_fill_a_tile(load, name):
    sizes = {"hidden": 96, "ffn": 160, "heads": 3, "kv_heads": 1}
    run_prompt(load(one_layer(LAYOUTS[name], **sizes, tied=False)), 7, 3)
    run_prompt(load(tiny_decoder(LAYOUTS[name], **sizes, head_size=32)), 7, 3)


MIXTURES = ["F32+Q8_0+Q1_0+Q2_0+Q6_K", "Q1_0+Q4_0+Q8_0"]


@on_each_backend("names", MIXTURES, quick=MIXTURES[:1])
def test_matrices_of_one_layer_may_differ_in_layout(load, names):
    run_prompt(
        load(tiny_decoder([LAYOUTS[name] for name in names.split("+")], tied=False, biases=True)), 6, 6
    )


@only_on("cpu", "mlx")
def test_every_position_of_a_prompt_through_mixed_layouts(load):
    layouts = [LAYOUTS[name] for name in MIXTURES[0].split("+")]
    pair = load(tiny_decoder(layouts, biases=True))
    pair.run([Span(pair.tokens(40), 0, pair.pages(2), [GREEDY] * 40)])


@only_on("cpu", "mlx")
@pytest.mark.parametrize(
    "shape",
    [
        {"biases": True, "head_norms": True},
        {"heads": 9, "kv_heads": 3, "hidden": 96, "ffn": 160, "tied": False},
        {"heads": 34, "kv_heads": 1, "layers": 1},
        pytest.param({"heads": 2, "kv_heads": 1, "head_size": 80, "biases": True}, marks=pytest.mark.slow),
        pytest.param({"heads": 2, "kv_heads": 2, "head_size": 128}, marks=pytest.mark.slow),
    ],
    ids=str,
)
def test_every_position_of_a_long_prompt(load, shape):
    pair = load(tiny_decoder(**shape))
    pages, tokens = pair.pages(5), pair.tokens(150)
    for start in 0, LIMITS.tokens:
        part = tokens[start : start + LIMITS.tokens]
        pair.run([Span(part, start, pages, [GREEDY] * len(part))])


@on_each_backend("name", ["Q8_0", "Q4_0"], quick=["Q8_0"])
def test_stacked_matrices_may_have_odd_rows(load, name):
    network, random = one_layer(LAYOUTS[name]), np.random.default_rng(1)

    def stacked(layer, *rows):
        weights = (random_weight(random, LAYOUTS[name], count, 256) for count in rows)
        return replace(layer, weights=tuple(weights))

    block = replace(network.blocks[0], down=stacked(network.blocks[0].down, 16, 101, 139))
    run_prompt(load(replace(network, blocks=(block,), head=stacked(network.head, 7, 38))), 3, 3)


# Attention and pages


@pytest.fixture(scope="module")
def narrow(backend):
    """Makes decoders whose time goes to attention. Elsewhere than on CUDA, F32 allows a finer tolerance."""
    name, head_size = ("Q8_0", 32) if backend.name == "cuda" else ("F32", 64)
    sizes = {"hidden": 64, "ffn": 32, "heads": 4, "kv_heads": 2, "head_size": head_size, "vocab_size": 45}
    return partial(tiny_decoder, LAYOUTS[name], **sizes)


HEAD_SHAPES = {
    "9 on 3 of 64": {"heads": 9, "kv_heads": 3, "head_size": 64, "biases": True, "head_norms": True},
    "34 on 1 of 64": {"heads": 34, "kv_heads": 1, "head_size": 64, "layers": 1},
    "4 on 2 of 128": {"head_size": 128, "head_norms": True},
    "2 on 2 of 16": {"heads": 2, "head_size": 16},
    "6 on 2 of 80": {"heads": 6, "head_size": 80, "head_norms": True},
    "12 on 1 of 32": {"heads": 12, "kv_heads": 1, "head_size": 32},
    "2 on 1 of 256": {"heads": 2, "kv_heads": 1, "head_size": 256, "head_norms": True},
}


@on_each_backend("shape", HEAD_SHAPES, quick=list(HEAD_SHAPES)[:2])
def test_head_shapes_through_prefill_drafts_and_compressed_pages(load, narrow, shape):
    pair = load(narrow(**HEAD_SHAPES[shape]))
    pages, start = pair.pages(4), 0
    for count, draws in (37, 1), (1, 1), (21, 0), (7, 7):
        pair.run([Span(pair.tokens(count), start, pages, [GREEDY] * draws)])
        start += count

    smaller = [page_reference(*each) for each in zip(pair.pages(2), (Q8, Q4), strict=True)]
    pair.move_pages(list(zip(pages, smaller, strict=False)))
    pages[:2] = smaller
    pair.tolerance = ROUNDED_CODES
    for count in 1, 33:
        pair.run([Span(pair.tokens(count), start, pages, [GREEDY])])
        start += count


def test_long_contexts(load, narrow):
    pair = load(narrow(heads=2, kv_heads=1), msgspec.structs.replace(LIMITS, context=2000))
    pages = pair.pages(60)
    for start in range(0, 1248, 96):
        pair.run([Span(pair.tokens(96), start, pages)])
    for start, count in (1248, 29), (1277, 6), (1283, 1), (766, 4):  # a GPU splits these among its blocks
        spans = [Span(pair.tokens(count), start, pages, [GREEDY] * min(count, 4))]
        pair.run(spans)
        pair.run([*spans, Span(pair.tokens(1), 0, pair.pages(1), [GREEDY])])


def test_a_step_may_mix_prefill_and_decoding(load, narrow):
    pair = load(narrow())
    tables = [pair.pages(4) for _ in range(4)]
    pair.run([Span(pair.tokens(count), 0, pages) for count, pages in zip((31, 32, 33), tables, strict=False)])
    spans = [(1, 31, 1), (40, 32, 2), (3, 33, 3), (45, 0, 0)]
    pair.run(
        [
            Span(pair.tokens(n), start, pages, [GREEDY] * draws)
            for (n, start, draws), pages in zip(spans, tables, strict=True)
        ]
    )
    pair.run(
        [Span([1], start + n, pages, [GREEDY]) for (n, start, _), pages in zip(spans, tables, strict=True)]
    )


def with_exact_keys_and_values(narrow):
    """One layer whose keys and values are copies of half-precision numbers, the same on any back end."""
    network, random = narrow(layers=1), np.random.default_rng(2)
    block = network.blocks[0]
    copies = np.eye(64, dtype=np.float32)[random.integers(64, size=block.mixer.columns)]
    still = Rope(np.zeros(block.mixer.head_size // 2))
    block = replace(block, qkv=Linear((dense(copies),)), mixer=replace(block.mixer, rope=still))
    embedding = random.standard_normal((network.vocab_size, 64)).astype(np.float16) / 2
    embedding[:, 5] = embedding[7] = 0  # a channel and a token whose scales are zero
    return replace(network, embedding=dense(embedding), blocks=(block,))


@pytest.mark.parametrize(
    "route", [(Q8,), (Q4,), (Q8, Q4), (Q8, Q8), (Q4, Q4), (F16,)], ids=lambda r: "-".join(p.name for p in r)
)
def test_moved_pages_get_the_codes_that_the_reference_gives_them(load, narrow, route):
    pair = load(with_exact_keys_and_values(narrow))
    pair.tolerance = min(pair.tolerance, 1.5e-3)
    pages = pair.pages(2)
    pair.run([Span(range(32), 0, pages)])
    stops = [pages[0], *(page_reference(*each) for each in zip(pair.pages(len(route)), route, strict=True))]
    pair.move_pages(list(itertools.pairwise(stops)))
    pair.run([Span(pair.tokens(32), 0, pages)])  # the source is free to be written over
    pair.run([Span(pair.tokens(4), 32, [stops[-1], pages[1]], [GREEDY] * 4)])


def test_a_page_that_held_codes_can_be_partly_written(load, narrow):
    pair = load(narrow(layers=1))
    first, second = pair.pages(2)
    pair.run([Span(pair.tokens(32), 0, [first])])
    pair.move_pages([(first, page_reference(second, Q8))])
    for start in 0, 3:
        pair.run([Span(pair.tokens(3), start, [second], [GREEDY])])


# Networks other than a stack of blocks


class Branching:
    """One tensor feeds layers with other norms, a norm follows attention, and a layer adds to its input."""

    def __init__(self, decoder):
        self.decoder, self.vocab_size, self.kv_shape = decoder, decoder.vocab_size, decoder.kv_shape
        [self.block] = decoder.blocks
        self.output = replace(self.block.output, norm=self.block.gate_up.norm)

    def forward(self, ops):
        block, x = self.block, ops.embed(self.decoder.embedding)
        mixed, gated = block.mix(ops, x), ops.linear(x, block.gate_up)
        x = ops.linear(gated, block.down, residual=ops.linear(mixed, self.output, residual=x))
        x = ops.keep_drawn(ops.linear(gated, block.output, residual=x))
        return ops.linear(ops.linear(x, block.down, residual=x), self.decoder.head)


@only_on("cuda", "mlx")
def test_one_tensor_may_feed_several_layers(backend, twins):
    pair = twins(Branching(one_layer(LAYOUTS["Q8_0"])))
    pair.tolerance = tolerance(backend, LAYOUTS["Q8_0"])
    for count, draws in (1, 1), (20, 3), (5, 5):
        run_prompt(pair, count, draws)


@only_on("cuda", "mlx")
@pytest.mark.parametrize(
    ("feature", "change"),
    [
        ("recurrent layers", lambda _: tiny_hybrid(block=0)),
        ("gated attention", lambda _: tiny_hybrid(kinds="A", block=0)),
        ("partial rope", lambda block: replace(block, mixer=replace(block.mixer, rope=Rope(np.ones(8))))),
        ("rotated weights", lambda block: replace(block, down=Linear((rotated(*block.down.weights),)))),
    ],
)
def test_what_a_gpu_has_no_kernel_for_is_refused_by_name(backend, feature, change):
    network = one_layer(LAYOUTS["Q8_0"])
    changed = change(*network.blocks)
    network = replace(network, blocks=(changed,)) if isinstance(changed, Block) else changed
    for refusing in backend.check, partial(backend.load, limits=LIMITS):
        with pytest.raises(BackendError, match=f"cannot run this model, which has .*{feature}"):
            refusing(network)


def rotated(weight):
    return replace(weight, rotation=Rotation(32, np.ones(weight.columns, np.float32)))


@only_on("cuda", "mlx")
def test_a_gpu_refuses_a_rotated_embedding_and_rotated_eager_layers(backend):
    network = one_layer(LAYOUTS["Q8_0"], tied=False)
    with pytest.raises(BackendError, match="rotated weights"):
        backend.load(replace(network, embedding=rotated(network.embedding)), LIMITS)
    with pytest.raises(BackendError, match="rotated weights"):
        backend.load_layers([Linear((rotated(network.embedding),))])


# Numbers that are not finite

BAD_ROW = 9
PLACES = {"q": ("qkv", 0), "k": ("qkv", 1), "v": ("qkv", 2), "output": ("output", 0)}
PLACES |= {"gate": ("gate_up", 0), "up": ("gate_up", 1), "down": ("down", 0)}


def spoilt(weight, number, row=BAD_ROW):
    """With `number` as one scale, or as one weight if there are none."""

    def read(start, stop):
        blocks = weight.read(start, stop)
        numbers = (
            blocks.planes[0].view(FLOAT_TYPES[weight.layout.coding])
            if blocks.scales is None
            else blocks.scales
        )
        numbers = numbers.copy()
        numbers[np.arange(start, stop) == row, -1] = number
        return Blocks((numbers.view(np.uint8),)) if blocks.scales is None else blocks._replace(scales=numbers)

    return replace(weight, read=read)


def with_spoilt_matrix(network, matrix, number):
    def spoil(layer, index):
        weights = (
            spoilt(each, number) if place == index else each for place, each in enumerate(layer.weights)
        )
        return replace(layer, weights=tuple(weights))

    if matrix == "embedding":
        return replace(network, embedding=spoilt(network.embedding, number))
    if matrix == "head":
        return replace(network, head=spoil(network.head, 0))
    (first, *others), (name, index) = network.blocks, PLACES[matrix]
    return replace(network, blocks=(replace(first, **{name: spoil(getattr(first, name), index)}), *others))


@pytest.mark.filterwarnings("ignore:invalid value")
@pytest.mark.parametrize("matrix", ["embedding", *PLACES, "head"])
@on_each_backend("case", ["Q8_0 nan", "Q1_0 nan", "Q1_0 inf", "F32 inf", "BF16 -inf"], quick=["Q1_0 nan"])
def test_one_scale_that_is_not_finite_gives_no_token(backend, case, matrix):
    name, number = case.split()
    network = with_spoilt_matrix(one_layer(LAYOUTS[name], tied=False), matrix, float(number))
    elsewhere = np.array([1, 0], np.uint32)  # the logits count even where a mask rules them out
    draws = [GREEDY, Draw(Sampler(1, top_k=5, top_p=0.9)), Draw(Sampler(1), mask=elsewhere)]
    with closing(backend.load(network, LIMITS)) as executor:
        assert executor.run([Span([BAD_ROW], 0, [0], [GREEDY])]) == [NO_TOKEN]
        assert (
            executor.run([Span([1, BAD_ROW, *range(10, 45)], 0, [0, network.kv_shape.page_bytes], draws)])
            == [NO_TOKEN] * 3
        )


@pytest.mark.parametrize("number", [np.nan, np.inf, -np.inf])
def test_one_logit_that_is_not_finite_gives_no_token(backend, narrow, number):
    network = narrow(layers=1, vocab_size=VOCAB_SIZE)
    for token in 0, VOCAB_SIZE - 1:
        bias = np.zeros(VOCAB_SIZE, np.float32)
        bias[token] = number
        with closing(
            backend.load(replace(network, head=replace(network.head, bias=bias)), LIMITS)
        ) as executor:
            draws = [GREEDY, Draw(Sampler(1, top_p=0.5), mask=mask_of([4000]))]
            assert executor.run([Span([1, 2], 0, [0], draws)]) == [NO_TOKEN] * 2


@pytest.mark.filterwarnings("ignore:invalid value")
def test_a_ruined_sequence_harms_no_other(backend):
    """Not in its step, nor in the step that a GPU has queued behind that, nor through its pages."""
    network = tiny_decoder(LAYOUTS["Q1_0"], ffn=256, vocab_size=301, tied=False)
    first, second = [0], [network.kv_shape.page_bytes]

    def decode(network):
        """Two go on with what they draw. One leaves after 12 steps, and its page is used again."""
        with closing(backend.load(network, LIMITS)) as executor:
            rows, logits = [[1, 2]], []
            for start in range(14):
                live = list(zip(rows[-1], (second, first), strict=False))[: 2 if start < 12 else 1]
                rows.append(
                    executor.run([Span([t], start, p, [Draw(Sampler(9, seed=p[0]))]) for t, p in live])
                )
                logits.append(executor.logits(0))
            executor.run([Span([1, 2, 1], 0, first, [GREEDY])])
            return rows, np.array([*logits, executor.logits(0)])

    sound, expected = decode(network)
    last = sound[11][1]
    assert sum(row.count(last) for row in sound) == 1
    ruined, logits = decode(replace(network, embedding=spoilt(network.embedding, np.nan, last)))
    sound[12][1] = NO_TOKEN
    assert ruined == sound
    assert np.array_equal(logits, expected)


# Limits


def test_decoding_reaches_the_end_of_the_context(load, narrow):
    Generation(load(narrow(), msgspec.structs.replace(LIMITS, context=32)), 16).step(17)


def test_a_step_may_fill_every_limit(load, narrow):
    pair = load(narrow(), msgspec.structs.replace(LIMITS, tokens=77, spans=11, draws=77, context=7))
    pair.run([Span(pair.tokens(7), 0, pair.pages(1), [GREEDY] * 7) for _ in range(11)])


def test_a_bad_step_is_refused_before_it_reaches_a_kernel(load, narrow):
    pair = load(narrow())
    for *bad, reason in (
        ([45], 0, [0], "outside the vocabulary"),
        ([-1], 0, [0], "outside the vocabulary"),
        ([1], 32, [0], "page is missing"),
        ([1], 0, [LIMITS.kv_bytes], "outside the pool"),
        ([1], 0, [1 << 40], "outside the pool"),
        ([1], 700, [0] * 30, "out of range"),
    ):
        with pytest.raises(ValueError, match=reason):
            pair.tested.run([Span(*bad)])
    Generation(pair, 3).step()


def test_bandwidth_is_measured(backend, monkeypatch):
    monkeypatch.setattr("shohin.host.BANDWIDTH_PROBE_BYTES", 1 << 20)
    assert backend.bandwidth() > 0


# Sampling: the device's choices against the reference sampler's, on the very same logits

VOCAB_SIZE = 9001
FILTERS = [
    {"temperature": 0},
    {"temperature": 1},
    {"temperature": 1e-6},  # the least that a request can have
    {"temperature": 0.5, "top_k": 20, "top_p": 0.85},
    {"temperature": 5, "top_k": 1},
    {"temperature": 5, "top_k": 3},
    {"temperature": 2, "top_k": 1000},
    {"temperature": 2, "top_k": 10**12},
    {"temperature": 0.7, "top_p": 0.5},
    {"temperature": 1.5, "top_p": 0.01},
    {"temperature": 1.5, "top_p": 1e-9},
    {"temperature": 1, "min_p": 0.2},
    {"temperature": 1, "min_p": 1},
    {"temperature": 1.2, "top_k": 200, "top_p": 0.6, "min_p": 0.3},
]


@pytest.fixture(scope="module")
def sampling(backend, narrow):
    with closing(backend.load(narrow(layers=1, vocab_size=VOCAB_SIZE), LIMITS)) as executor:
        yield executor


def check(executor, draws):
    tokens = executor.run([Span(range(len(draws)), 0, [0], draws)])
    assert tokens == [sample(executor.logits(i), draw, i + 1) for i, draw in enumerate(draws)]
    return tokens


def mask_of(tokens):
    allowed = np.zeros(32 * mask_words(VOCAB_SIZE), bool)
    allowed[tokens] = allowed[VOCAB_SIZE:] = True  # bits past the vocabulary allow nothing
    return np.packbits(allowed, bitorder="little").view(np.uint32)


def adjustments_of(tokens, divisors, shifts):
    return Adjustments(
        np.array(tokens, np.int32), *(np.full(len(tokens), each, np.float32) for each in (divisors, shifts))
    )


def check_alone_and_after_masks_and_adjustments(sampling, filters):
    check(sampling, [Draw(Sampler(**filters, seed=seed)) for seed in range(8)])
    random = np.random.default_rng(0)

    def some(count):
        return random.choice(VOCAB_SIZE, count, replace=False)

    def adjustments(count):
        return adjustments_of(some(count), random.uniform(0.5, 2, count), random.normal(0, 2, count))

    masks = [None, some(1), some(5), some(4000), None, [VOCAB_SIZE - 1], some(300), None]
    counts = [None, None, 0, VOCAB_SIZE, 700, 3, None, 1]
    draws = [
        Draw(
            Sampler(**filters, seed=-seed),
            None if count is None else adjustments(count),
            None if mask is None else mask_of(mask),
        )
        for seed, (mask, count) in enumerate(zip(masks, counts, strict=True))
    ]
    check(sampling, draws)


@pytest.mark.parametrize("filters", FILTERS, ids=str)
def test_filters(sampling, filters):
    check_alone_and_after_masks_and_adjustments(sampling, filters)


@only_on("cuda", "mlx", "metal")
def test_a_temperature_that_a_gpu_would_flush_to_zero(sampling):
    check_alone_and_after_masks_and_adjustments(sampling, {"temperature": 1e-40})


@only_on("cpu", "mlx")
def test_random_masks_and_adjustments(sampling):
    random, draws = np.random.default_rng(0), []
    for seed in range(200):
        allowed = np.flatnonzero(random.random(VOCAB_SIZE) < random.choice([0.0002, 0.5, 1]))
        tokens = random.choice(VOCAB_SIZE, random.integers(3000), replace=False)
        adjustments = adjustments_of(tokens, *random.uniform([[0.5], [-3]], [[2], [3]], (2, len(tokens))))
        sampler = Sampler(seed % 3 / 2, top_k=seed % 50, top_p=0.8, seed=seed)
        draws.append(Draw(sampler, adjustments, mask_of([*allowed, VOCAB_SIZE - 1])))
    for first in range(0, len(draws), 32):
        check(sampling, draws[first : first + 32])


def test_a_step_in_two_halves_takes_late_masks_and_equals_a_whole_one(sampling):
    def history(halved):
        """Steady decoding, so that a GPU is running ahead, with a step of each kind after it."""
        tokens, logits = [1], []
        for start in range(14):
            tokens += sampling.run([Span(tokens[-1:], start, [0], [GREEDY])])
        for start, count, draws in (14, 1, 1), (15, 5, 0), (20, 4, 3):
            early = [Draw(Sampler(1, seed=seed)) for seed in range(draws)]
            late = [Draw(each.sampler, mask=mask_of(range(70, 90))) for each in early]
            span = partial(Span, [tokens[-1]] * count, start, [0])
            if halved:
                sampling.compute([span(early)])
            tokens += (sampling.draw if halved else sampling.run)([span(late)])
            logits += [sampling.logits(draw).tolist() for draw in range(draws)]
        assert all(70 <= token < 90 for token in tokens[-4:])
        return tokens + sampling.run([Span([1], 24, [0], [GREEDY])]), logits

    assert history(halved=True) == history(halved=False)


def test_every_combination_of_filters_side_by_side(sampling):
    grid = itertools.product([0, 1e-4, 0.3, 1, 5], [0, 1, 7, 1000, 50_000], [1, 0.9, 0.2, 0], [0, 0.1, 1])
    draws = [Draw(Sampler(*settings, seed=-seed)) for seed, settings in enumerate(grid)]
    for first in range(10):
        check(sampling, draws[first::10])


def test_equal_logits_are_kept_together_and_greedy_takes_the_first(sampling):
    tied = [17, 18, 5000, 9000]
    level = adjustments_of(tied, 1, 2.0**30)  # so large a shift leaves nothing of the logits
    assert check(sampling, [Draw(Sampler(), level)]) == [17]
    for filters in {"top_k": 2}, {"top_p": 0.1}:
        draws = [Draw(Sampler(1, seed=seed, **filters), level) for seed in range(24)]
        assert set(check(sampling, draws)) == set(tied)


@pytest.mark.parametrize("shift", [np.nan, np.inf, -np.inf])
def test_scores_that_are_not_finite_still_give_a_token_of_the_vocabulary(backend, sampling, shift):
    ruin = adjustments_of(range(VOCAB_SIZE), 1, shift)
    tokens = sampling.run([Span([1, 2], 0, [0], [Draw(Sampler(), ruin), Draw(Sampler(1, 5, 0.5), ruin)])])
    assert [0 <= token < VOCAB_SIZE for token in tokens] == [True, True]
    if backend.name == "cpu":
        assert tokens == [0, 0]
