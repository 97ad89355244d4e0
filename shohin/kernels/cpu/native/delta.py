"""The gated delta rule. An item is one key head, with its value heads, for one span.

Tokens go through one at a time, in float32, so a result does not depend on where steps begin and end. A
pending token is replayed from its inputs by the same code, and so gives the same bits.
"""

import math
from typing import NamedTuple

from shohin.kernels.cpu.abi import Address, DeltaSizes, Piece, RecurArguments, SlotRun
from shohin.kernels.cpu.native.arithmetic import exp, fma, sigmoid, silu, softplus, square_root, total, zeros
from shohin.kernels.cpu.native.language import Function, Tile, inline, not_unrolled
from shohin.kernels.cpu.native.memory import (
    F32,
    I64,
    load,
    peek,
    prefetch,
    record,
    row_at,
    stack_bytes,
    store,
)
from shohin.kernels.cpu.tiling import CACHE_LINE
from shohin.kernels.kv import PENDING_TOKENS
from shohin.kernels.layers import HEAD_SIZE_MULTIPLE, L2_EPSILON

_LANES = HEAD_SIZE_MULTIPLE
_SLAB_LANES = 32  # columns of a matrix that stay in the L1 cache while the tokens pass


class Job(NamedTuple):
    arguments: RecurArguments
    span: SlotRun
    piece: Piece
    head: int
    matrices: Address  # the window of the convolution follows them
    pending: Address
    records: Address  # one for each position from the committed one on


def make_recur(sizes: DeltaSizes) -> Function:
    gather, convolve, advance, finish = (
        make(sizes) for make in (_gatherer, _convolver, _advancer, _finisher)
    )

    def recur(address: Address, item: int, thread: int) -> None:
        arguments = record(RecurArguments, address, 0)
        count = peek(I64, arguments.counter)
        head, span = item // count, record(SlotRun, arguments.spans, item % count)
        piece = record(Piece, arguments.pieces, head)
        matrices = arguments.pool + peek(I64, span.pages + 8 * piece.committed_page) + piece.committed_offset
        pending = arguments.pool + peek(I64, span.pages + 8 * piece.pending_page) + piece.pending_offset
        job = Job(arguments, span, piece, head, matrices, pending, row_at(arguments.records, thread))
        gather(job)
        for row in range(span.position + span.tokens - span.committed):
            convolve(job, row)
        advance(job)
        finish(job)

    return recur


@inline
def _copy(target: Address, source: Address, size: int) -> None:
    for offset in range(0, size, 4 * _LANES):
        store(F32, target + offset, load(F32, source + offset, _LANES))


@inline
def _value_head(job: Job, member: int) -> int:
    return job.piece.first_value_head + member * job.piece.value_head_step


def _gatherer(sizes: DeltaSizes) -> Function:
    """Lines up the inputs from the start of the window on, and stores those that a later step may need."""
    key_bytes, value_bytes, sharing, record_bytes = (
        4 * sizes.key,
        4 * sizes.value,
        sizes.sharing,
        4 * sizes.record,
    )
    matrix_bytes, window_bytes = sharing * sizes.key * value_bytes, (sizes.taps - 1) * record_bytes
    alphas_at = 2 * key_bytes + sharing * value_bytes

    @inline
    def read_token(job: Job, x: Address, target: Address) -> None:
        key_heads = job.arguments.key_heads
        values = x + 2 * key_heads * key_bytes
        alphas = values + 2 * key_heads * sharing * value_bytes  # past the gates
        _copy(target, x + job.head * key_bytes, key_bytes)
        _copy(target + key_bytes, x + (key_heads + job.head) * key_bytes, key_bytes)
        for member in range(not_unrolled(sharing)):
            head = _value_head(job, member)
            _copy(target + 2 * key_bytes + member * value_bytes, values + head * value_bytes, value_bytes)
            for part in range(2):
                factor = load(F32, alphas + 4 * (part * key_heads * sharing + head), 1)
                store(F32, target + alphas_at + 4 * (part * sharing + member), factor)

    @inline
    def gather(job: Job) -> None:
        span, window = job.span, job.matrices + matrix_bytes
        if not span.committed:
            for place in range(job.matrices, window + window_bytes, 4 * _LANES):
                store(F32, place, zeros(1, _LANES))
        _copy(job.records, window, window_bytes)
        for position in range(span.committed, span.position + span.tokens):
            target = job.records + window_bytes + (position - span.committed) * record_bytes
            logged = job.pending + position % PENDING_TOKENS * record_bytes
            if position < span.position:
                _copy(target, logged, record_bytes)
            else:
                read_token(job, row_at(job.arguments.x, span.row + position - span.position), target)
                if position >= span.commits:
                    _copy(logged, target, record_bytes)
        _copy(window, job.records + (span.commits - span.committed) * record_bytes, window_bytes)

    return gather


def _convolver(sizes: DeltaSizes) -> Function:
    """Puts a token's query, key, values, decays and betas over the oldest inputs that it needs."""
    key, sharing, taps, record_bytes = sizes.key, sizes.sharing, sizes.taps, 4 * sizes.record
    channel_bytes, query_scale = 4 * (2 * key + sharing * sizes.value), key**-0.5

    @inline
    def convolve(job: Job, row: int) -> None:
        oldest, piece = job.records + row * record_bytes, job.piece
        for offset in range(0, not_unrolled(channel_bytes), 4 * _LANES):
            sums = zeros(1, _LANES)
            for tap in range(taps):
                weights = load(F32, piece.taps + tap * channel_bytes + offset, _LANES)
                sums = fma(load(F32, oldest + tap * record_bytes + offset, _LANES), weights, sums)
            store(F32, oldest + offset, silu(sums))
        for part in range(2):
            vector = load(F32, oldest + 4 * key * part, key)
            scale = (1.0 if part else query_scale) / square_root(total(vector * vector) + L2_EPSILON)
            store(F32, oldest + 4 * key * part, vector * scale)
        own = oldest + (taps - 1) * record_bytes + channel_bytes
        steps = softplus(load(F32, own, sharing) + load(F32, piece.decay_biases, sharing))
        decays = (
            exp(steps * load(F32, piece.decay_rates, sharing)) + steps * 0.0
        )  # exp alone would hide a NaN
        store(F32, oldest + channel_bytes, decays)
        store(F32, oldest + channel_bytes + 4 * sharing, sigmoid(load(F32, own + 4 * sharing, sharing)))

    return convolve


def _advancer(sizes: DeltaSizes) -> Function:
    """A matrix lies as slabs of columns, which are independent. Uncommitted tokens work on a spare slab."""
    key, value, sharing, record_bytes = sizes.key, sizes.value, sizes.sharing, 4 * sizes.record
    lanes = math.gcd(value, _SLAB_LANES)
    slabs, row_bytes, slab_bytes = value // lanes, 4 * lanes, 4 * lanes * key
    slab_count, decays_at = sharing * slabs, 4 * (2 * key + sharing * value)

    @inline
    def recall(slab: Address, keys: Address, ahead: Address) -> Tile:
        even, odd = zeros(1, lanes), zeros(1, lanes)  # one chain of sums would leave the core waiting
        for row in range(0, not_unrolled(key), 2):
            for line in range(0, row_bytes, CACHE_LINE):
                prefetch(ahead + row // 2 * row_bytes + line)
            even = fma(load(F32, slab + row * row_bytes, lanes), load(F32, keys + 4 * row, 1), even)
            odd = fma(load(F32, slab + (row + 1) * row_bytes, lanes), load(F32, keys + 4 * row + 4, 1), odd)
        return even + odd

    @inline
    def update(
        old: Address, new: Address, queries: Address, decay: Tile, delta: Tile, ahead: Address
    ) -> Tile:
        result = zeros(1, lanes)
        for pair in range(0, not_unrolled(key), 2):
            for line in range(0, row_bytes, CACHE_LINE):
                prefetch(ahead + pair // 2 * row_bytes + line)
            for row in range(pair, pair + 2):
                written = load(F32, queries + 4 * (key + row), 1) * delta
                updated = fma(load(F32, old + row * row_bytes, lanes), decay, written)
                store(F32, new + row * row_bytes, updated)
                result = fma(updated, load(F32, queries + 4 * row, 1), result)
        return result

    @inline
    def advance(job: Job) -> None:
        span, spare = job.span, stack_bytes(slab_bytes)
        for index in range(not_unrolled(slab_count)):
            member, slab = index // slabs, job.matrices + index * slab_bytes
            column, ahead = _value_head(job, member) * value + index % slabs * lanes, slab + slab_bytes
            for position in range(span.committed, span.position + span.tokens):
                token = job.records + (position - span.committed) * record_bytes
                decay = load(F32, token + decays_at + 4 * member, 1)
                beta = load(F32, token + decays_at + 4 * (sharing + member), 1)
                values = load(F32, token + 8 * key + index * row_bytes, lanes)
                delta = (values - recall(slab, token + 4 * key, ahead) * decay) * beta
                old, slab = slab, slab if position < span.commits else spare
                result = update(old, slab, token, decay, delta, ahead + slab_bytes // 2)
                if position >= span.position:
                    store(
                        F32, row_at(job.arguments.y, span.row + position - span.position) + 4 * column, result
                    )

    return advance


def _finisher(sizes: DeltaSizes) -> Function:
    """Normalises each result, and applies its gate."""
    key, value, sharing = sizes.key, sizes.value, sizes.sharing

    @inline
    def finish(job: Job) -> None:
        arguments = job.arguments
        gates_at = 4 * arguments.key_heads * (2 * key + sharing * value)
        for row in range(job.span.row, job.span.row + job.span.tokens):
            for member in range(not_unrolled(sharing)):
                start = 4 * value * _value_head(job, member)
                y, gates = row_at(arguments.y, row) + start, row_at(arguments.x, row) + gates_at + start
                result = load(F32, y, value)
                inverse = 1 / square_root(total(result * result) / value + arguments.epsilon)
                for offset in range(0, 4 * not_unrolled(value), 4 * _LANES):
                    normalised = (
                        load(F32, y + offset, _LANES) * inverse * load(F32, arguments.gain + offset, _LANES)
                    )
                    store(F32, y + offset, normalised * silu(load(F32, gates + offset, _LANES)))

    return finish
