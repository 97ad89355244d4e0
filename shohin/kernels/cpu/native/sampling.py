"""Sampling as the reference defines it, without sorting. An item is one draw."""

from shohin.kernels.batch import NO_TOKEN
from shohin.kernels.cpu.abi import SAMPLE_LANES, Address, DrawPlan, SampleArguments
from shohin.kernels.cpu.native.arithmetic import (
    INFINITY,
    any_lane,
    exp,
    fma,
    integer_zeros,
    lane_numbers,
    log,
    maximum,
    peak,
    to_floats,
    total,
    where,
    zeros,
)
from shohin.kernels.cpu.native.language import Function, Tile, inline
from shohin.kernels.cpu.native.memory import F32, I32, I64, load, peek, poke, record, row_at, store

_NOISE_SPAN = 19.5  # the largest noise less the smallest; a token further behind than this cannot win


def make_sample() -> Function:
    def sample(address: Address, item: int, thread: int) -> None:
        arguments = record(SampleArguments, address, 0)
        draw, scores = record(DrawPlan, arguments.draws, item), row_at(arguments.scratch, thread)
        count, best = (arguments.vocab_size + SAMPLE_LANES - 1) // SAMPLE_LANES * SAMPLE_LANES, NO_TOKEN
        if _write_scores(row_at(arguments.logits, item), arguments.vocab_size, draw, scores):
            best = _best(scores, count)
            if draw.temperature > 0:
                best = _draw(scores, count, best, draw)
        poke(I64, arguments.picks + 8 * item, best)

    return sample


@inline
def _write_scores(logits: Address, vocab_size: int, draw: DrawPlan, scores: Address) -> bool:
    """Mask and adjust the logits, pad them to whole vectors, and return whether all were finite."""
    lanes, spoilt = lane_numbers(SAMPLE_LANES), zeros(1, SAMPLE_LANES)
    for start in range(0, vocab_size, SAMPLE_LANES):
        word = peek(I32, draw.mask + start // 8) if draw.mask else -1
        run, real = load(F32, logits + 4 * start, SAMPLE_LANES), lanes < vocab_size - start
        spoilt = fma(where(real, run, 0.0), 0.0, spoilt)
        store(F32, scores + 4 * start, where(((word >> lanes & 1) == 1) & real, run, -INFINITY))
    for offset in range(0, 4 * draw.adjusted, 4):
        place = scores + 4 * peek(I32, draw.tokens + offset)
        score, divisor = peek(F32, place), peek(F32, draw.divisors + offset)
        poke(
            F32, place, (score / divisor if score > 0 else score * divisor) + peek(F32, draw.shifts + offset)
        )
    return bool(total(spoilt) == 0)


@inline
def _first_of_best(values: Tile, tokens: Tile) -> int:
    """The lowest token among the lanes with the highest value."""
    return -int(peak(where(values == peak(values), 0 - tokens, -(1 << 30))))


@inline
def _best(scores: Address, count: int) -> int:
    values, tokens = zeros(1, SAMPLE_LANES) - INFINITY, integer_zeros(1, SAMPLE_LANES)
    for start in range(0, count, SAMPLE_LANES):
        run = load(F32, scores + 4 * start, SAMPLE_LANES)
        tokens = where(run > values, lane_numbers(SAMPLE_LANES) + start, tokens)
        values = maximum(run, values)
    return _first_of_best(values, tokens)


@inline
def _draw(scores: Address, count: int, best: int, draw: DrawPlan) -> int:
    """If the winner among more tokens than top-p keeps is itself kept, it is the winner among those too."""
    top = peek(F32, scores + 4 * best)
    if not -INFINITY < top < INFINITY:
        return best
    kth = _kth_largest(scores, count, draw.top_k) if 0 < draw.top_k < count else -INFINITY
    nucleus = (
        draw.top_p * _mass(scores, count, top, draw.temperature, kth, -INFINITY) if draw.top_p < 1 else 0.0
    )
    floor = max(kth, top + draw.temperature * max(draw.log_min_p, -_NOISE_SPAN))
    rejected = -INFINITY
    while True:
        token = _noisy_best(scores, count, top, draw, floor, rejected)
        score = peek(F32, scores + 4 * token)
        if draw.top_p >= 1 or score == top:
            return token
        if not score > rejected:  # only a NaN, or a temperature beyond float32, gets here
            return best
        if _mass(scores, count, top, draw.temperature, kth, score) < nucleus:
            return token
        rejected = score


@inline
def _mass(
    scores: Address, count: int, top: float, temperature: float, at_least: float, above: float
) -> float:
    mass = zeros(1, SAMPLE_LANES)
    for start in range(0, count, SAMPLE_LANES):
        run = load(F32, scores + 4 * start, SAMPLE_LANES)
        counted = (run >= at_least) & (run > above)
        if any_lane(counted):
            mass += where(counted, exp((run - top) * (1 / temperature)), 0.0)
    return float(total(mass))


@inline
def _noisy_best(
    scores: Address, count: int, top: float, draw: DrawPlan, at_least: float, above: float
) -> int:
    values, tokens = zeros(1, SAMPLE_LANES) - INFINITY, integer_zeros(1, SAMPLE_LANES)
    for start in range(0, count, SAMPLE_LANES):
        run = load(F32, scores + 4 * start, SAMPLE_LANES)
        running = (run >= at_least) & (run > above)
        if any_lane(running):
            ids = lane_numbers(SAMPLE_LANES) + start
            uniform = (to_floats(_mix(_mix(ids ^ draw.key_low) + draw.key_high) >> 9) + 0.5) * 2.0**-23
            noisy = (run - top) * (1 / draw.temperature) - log(0.0 - log(uniform))
            leading = running & (noisy > values)
            tokens, values = where(leading, ids, tokens), where(leading, noisy, values)
    return _first_of_best(values, tokens)


@inline
def _mix(x: Tile) -> Tile:
    x = (x ^ x >> 16) * 0x85EBCA6B
    x = (x ^ x >> 13) * 0xC2B2AE35
    return x ^ x >> 16


@inline
def _kth_largest(scores: Address, count: int, k: int) -> float:
    """Keeps the k largest in a heap, which lies behind the scores."""
    heap = scores + 4 * count
    for index in range(k):
        poke(F32, heap + 4 * index, -INFINITY)
    for start in range(0, count, SAMPLE_LANES):
        if any_lane(load(F32, scores + 4 * start, SAMPLE_LANES) > peek(F32, heap)):
            for token in range(start, start + SAMPLE_LANES):
                if peek(F32, scores + 4 * token) > peek(F32, heap):
                    _replace_smallest(heap, k, peek(F32, scores + 4 * token))
    return float(peek(F32, heap))


@inline
def _replace_smallest(heap: Address, size: int, score: float) -> None:
    parent = 0
    while 2 * parent + 1 < size:
        child = 2 * parent + 1
        if child + 1 < size and peek(F32, heap + 4 * child + 4) < peek(F32, heap + 4 * child):
            child += 1
        if peek(F32, heap + 4 * child) >= score:
            break
        poke(F32, heap + 4 * parent, peek(F32, heap + 4 * child))
        parent = child
    poke(F32, heap + 4 * parent, score)
