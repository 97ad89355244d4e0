"""The records that Python writes and the kernels read. Each field takes eight bytes.

A kernel is `kernel(address of its arguments, item, thread)`, and its items may run in any order.
"""

import struct
from enum import IntEnum
from functools import cache
from typing import Any, NamedTuple

Address = int
FIELD_BYTES = 8
ATTENTION_ROWS = 32  # query rows that share one pass over a head's keys and values
SEGMENT_TOKENS = 512  # positions that are attended to on their own, and so may be by a thread of their own
SAMPLE_LANES = 32  # one word of a mask
ROW_LANES = 16  # columns that the kernels of eager operations take at a time
BAND_ROWS = 32  # rows to an item of those kernels
GELU_TERMS = 5
ROUNDED_LENGTH, SHORTEST_LENGTH = 32767, 1e-15  # of a row of 16-bit integers, and of the floats for one
MOMENT_ROWS = 128  # rows whose mean and variance are found together
BLOCK_QUERIES, BLOCK_KEYS = 96, 48  # of attention without a cache; each holds whole tiles of any shape
LARGEST_BATCH = 128  # tokens to an item of a matmul
PREPARED_COLUMNS = 1024  # of a matmul's input to an item, unless its rotation's block is wider
LOOKUP_ROWS = 2048  # that share one building of lookups.py's tables; their sums should fit the L2 cache
LOOKUP_BYTES = 8 * LOOKUP_ROWS + 3072  # of scratch for each token: the rows' sums, and then the tables


class Kernel(NamedTuple):
    """A kernel to compile: `factory(*parameters)`, where the factory is "module.function" in native/."""

    factory: str
    parameters: tuple[Any, ...] = ()


class DeltaSizes(NamedTuple):
    """What the delta rule's kernel is compiled for."""

    key: int
    value: int
    sharing: int
    taps: int
    record: int


class Operation(NamedTuple):
    """An entry of a program. It has `items` items for each `batch` of the rows counted at `counter`."""

    kernel: Address
    arguments: Address
    counter: Address
    batch: int
    items: int
    upcoming: Address = 0  # the matrix that is multiplied next, for idle threads to fetch
    upcoming_stride: int = 0  # from one of its streams to the next
    upcoming_streams: int = 0


class Part(NamedTuple):
    """Some of a kernel's items, from `first` on."""

    kernel: Address
    arguments: Address
    first: int


class Team(NamedTuple):
    """The first cache line of a team's shared memory. `TEAM_*` below lay out the rest."""

    threads: int
    yield_function: Address  # 0 without one
    operation: Address  # in progress, or 0 between runs


TEAM_SLOT_BYTES = 128  # processors fetch cache lines in pairs
TEAM_OPERATION = 2 * FIELD_BYTES
TEAM_FINISHED = TEAM_SLOT_BYTES
TEAM_SLOTS = 2 * TEAM_SLOT_BYTES


class Token(NamedTuple):
    id: int
    position: int
    page: int
    rope_row: int


class QueryRun(NamedTuple):
    """Neighbouring tokens of one span that attend together."""

    row: int
    tokens: int
    position: int
    pages: Address


class SlotRun(NamedTuple):
    """One span, as a recurrent layer sees it."""

    row: int
    tokens: int
    position: int
    committed: int
    commits: int
    pages: Address


class DrawPlan(NamedTuple):
    row: int
    temperature: float
    top_k: int
    top_p: float
    log_min_p: float
    key_low: int
    key_high: int
    mask: Address
    adjusted: int  # how many tokens the next three arrays list
    tokens: Address
    divisors: Address
    shifts: Address


class Solo(NamedTuple):
    """A step's tables, for a host that has one sequence and no step.py."""

    ids: Address  # int32, for each position
    pages: Address
    slot_pages: Address
    run_tokens: int
    tokens: Address
    runs: Address
    slots: Address
    token_count: Address
    run_count: Address
    piece_count: Address
    slot_count: Address


class Rows(NamedTuple):
    """Where row 0 is, and the bytes from one row to the next."""

    start: Address
    stride: int


class Finish(IntEnum):
    """What a matmul does with a result."""

    STORE = 0
    SILU = 1  # store silu of it
    ADD = 2  # to what is there
    MULTIPLY = 3


class EmbedArguments(NamedTuple):
    tokens: Address
    streams: Rows
    columns: int
    y: Rows


class PrepareArguments(NamedTuple):
    x: Rows
    counter: Address
    columns: int
    gain: Address  # 0 without a norm
    epsilon: float
    signs: Address  # of the rotation, if there is one
    y: Rows


class UnrotateArguments(NamedTuple):
    x: Rows
    columns: int
    signs: Address


class MatmulArguments(NamedTuple):
    streams: Rows
    strip_count: int
    columns: int
    x: Rows
    counter: Address
    batch: int
    threads: int
    scratch: Rows  # a row for each thread, if the matrix's sums are looked up
    bias: Address  # 0 without one
    finish: int
    y: Rows


class GatherArguments(NamedTuple):
    draws: Address
    x: Rows
    columns: int
    y: Rows


class Cache(NamedTuple):
    """One layer's place in the KV pool."""

    pool: Address
    layer: int
    kv_heads: int
    sharing: int  # query heads to a KV head


class StoreArguments(NamedTuple):
    cache: Cache
    tokens: Address
    counter: Address
    qkv: Rows
    rope: Rows
    query_gain: Address  # 0 without a norm
    query_epsilon: float
    key_gain: Address
    key_epsilon: float
    queries: Rows  # a row for each KV head: its tokens' queries, one after another


class AttendArguments(NamedTuple):
    cache: Cache
    runs: Address
    counter: Address
    piece_counter: Address  # a run is one piece, or is split into one for each segment of the longest
    queries: Rows
    scratch: Rows  # a row for each thread
    segments: Rows  # a row for each, in which the pieces of split runs leave their mixes
    gated: Rows  # the layer's input if it has gates, and otherwise at 0
    y: Rows


class Piece(NamedTuple):
    """One key head of one recurrent layer. A page is an index into the slot's, and an offset is within it."""

    committed_page: int
    committed_offset: int
    pending_page: int
    pending_offset: int
    first_value_head: int
    value_head_step: int
    taps: Address  # a row for each tap, over the channels of a record
    decay_rates: Address
    decay_biases: Address


class RecurArguments(NamedTuple):
    pool: Address
    spans: Address
    counter: Address
    pieces: Address
    key_heads: int
    x: Rows
    gain: Address
    epsilon: float
    records: Rows  # scratch, with a row for each thread
    y: Rows


class CompressArguments(NamedTuple):
    source: Address
    target: Address


class SampleArguments(NamedTuple):
    draws: Address
    logits: Rows
    vocab_size: int
    scratch: Rows
    picks: Address


class TakeArguments(NamedTuple):
    row_count: int
    x: Rows
    columns: int
    picks: Address  # int32, `pieces` for each row
    pieces: int
    y: Rows


class ScaleArguments(NamedTuple):
    """y = x * gain + bias, with `bias` a row for each of x's or, with a stride of 0, one for all."""

    row_count: int
    x: Rows
    columns: int
    gain: Address
    bias: Rows
    silu: int
    y: Rows


class ModulateArguments(NamedTuple):
    row_count: int
    x: Rows
    columns: int
    gain: Address
    bias: Address
    epsilon: float
    y: Rows


class GeluArguments(NamedTuple):
    row_count: int
    x: Rows
    columns: int
    coefficients: Address  # GELU_TERMS of them, as in `Gelu`


class RoundArguments(NamedTuple):
    counter: Address
    x: Rows
    columns: int
    gain: Address  # 0 without a norm
    epsilon: float
    y: Rows


class RoundedProductArguments(NamedTuple):
    strips: Rows
    strip_count: int
    scales: Address
    bias: Address
    columns: int
    x: Rows
    counter: Address
    batch: int
    finish: int
    y: Rows


class MomentArguments(NamedTuple):
    row_count: int
    x: Rows
    columns: int
    means: Rows  # a row for each item
    squares: Rows  # the sums of squared distances from those


class RotateArguments(NamedTuple):
    row_count: int
    x: Rows
    heads: int
    head_size: int
    gain: Address
    epsilon: float
    table: Rows


class QueryBlock(NamedTuple):
    """Up to BLOCK_QUERIES neighbouring rows of one segment."""

    row: int
    rows: int
    segment_row: int


class FlashArguments(NamedTuple):
    blocks: Address
    block_count: int
    qkv: Rows
    heads: int
    kv_heads: int
    head_size: int
    visible: Address  # int32, BLOCK_QUERIES for each block
    scratch: Rows  # a row for each thread
    y: Rows


@cache
def packer(record: type) -> struct.Struct:
    """Packs the flattened fields of a record type."""
    codes = {int: "q", float: "d"}
    kinds = record.__annotations__.values()
    return struct.Struct("".join(codes.get(kind) or packer(kind).format for kind in kinds))


def pack(record: tuple[Any, ...]) -> bytes:
    fields = [field for part in record for field in (part if isinstance(part, tuple) else (part,))]
    return packer(type(record)).pack(*fields)
