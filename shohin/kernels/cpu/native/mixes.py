"""A query row's running softmax, kept as a mix (see `RowLayout`). A share is 2 to the power of its score."""

from shohin.kernels.cpu.abi import Address
from shohin.kernels.cpu.native.arithmetic import fma, maximum, peak, reinterpret, sigmoid, total, where, zeros
from shohin.kernels.cpu.native.language import Tile, inline
from shohin.kernels.cpu.native.memory import F32, load, peek, poke, store
from shohin.kernels.kv import PAGE_TOKENS
from shohin.kernels.layers import HEAD_SIZE_MULTIPLE

_ROUNDER = 1.5 * 2**23 + 127  # adding it leaves a float32's exponent in the lowest bits
_LOWEST_POWER = -36.0  # smaller shares are 0, which keeps subnormals out of their squares
_SLACK = 6.0  # by how much a score may pass the one whose share is 1, so that a mix is seldom rescaled
_NO_SCORE = -1e38
_STEP, _STEP_BYTES = HEAD_SIZE_MULTIPLE, 4 * HEAD_SIZE_MULTIPLE


@inline
def _exp2(x: Tile) -> Tile:
    """To 3e-6, and exactly 1 at 0."""
    shifted = x + _ROUNDER
    r = x - (shifted - _ROUNDER)
    series = fma(fma(fma(fma(r, 0.0095829, 0.0559065), r, 0.2402410), r, 0.6931242), r, 1.0)
    return where(x > _LOWEST_POWER, series * reinterpret(reinterpret(shifted) << 23), 0.0)


@inline
def clear(mix: Address, size: int) -> None:
    for place in range(mix, _top(mix, size), _STEP_BYTES):
        store(F32, place, zeros(1, _STEP))
    poke(F32, _top(mix, size), _NO_SCORE)


@inline
def copy(mix: Address, size: int, source: Address) -> None:
    for offset in range(0, _top(0, size) + 4, _STEP_BYTES):
        store(F32, mix + offset, load(F32, source + offset, _STEP))


@inline
def _top(mix: Address, size: int) -> Address:
    return mix + 4 * (size + PAGE_TOKENS)


@inline
def add_shares(mix: Address, size: int, scores: Tile) -> Tile:
    """Return the shares of a page's scores, by which the caller is to add its values."""
    top, sums = _top(mix, size), mix + 4 * size
    highest = peak(scores)
    if highest > peek(F32, top) + _SLACK:
        decay = _exp2(load(F32, top, 1) - highest)
        for place in range(mix, top, _STEP_BYTES):
            store(F32, place, load(F32, place, _STEP) * decay)
        poke(F32, top, highest)
    shares = _exp2(scores - load(F32, top, 1))
    store(F32, sums, load(F32, sums, PAGE_TOKENS) + shares)
    return shares


@inline
def merge(mix: Address, size: int, later: Address) -> None:
    """Add the mix of a later segment."""
    top, later_top = load(F32, _top(mix, size), 1), load(F32, _top(later, size), 1)
    highest = maximum(top, later_top)
    decay, later_decay = _exp2(top - highest), _exp2(later_top - highest)
    for offset in range(0, _top(0, size), _STEP_BYTES):
        earlier = load(F32, mix + offset, _STEP) * decay
        store(F32, mix + offset, fma(load(F32, later + offset, _STEP), later_decay, earlier))
    store(F32, _top(mix, size), highest)


@inline
def finish(mix: Address, size: int, gates: Address, y: Address) -> None:
    """Write the mean of the values, times the sigmoids of `gates` if there are any."""
    inverse = 1 / total(load(F32, mix + 4 * size, PAGE_TOKENS))
    for offset in range(0, 4 * size, _STEP_BYTES):
        mean = load(F32, mix + offset, _STEP) * inverse
        store(F32, y + offset, mean * sigmoid(load(F32, gates + offset, _STEP)) if gates else mean)
