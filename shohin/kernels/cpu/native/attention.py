"""Attention over pages of any precision. An item is one KV head for one piece of a run of a span's tokens.

Each segment of positions gets a mix of its own, a page at a time, and those are merged in order. A position
that a row may not see adds an exact zero. So a row's result depends neither on which tokens share its run,
nor on whether one thread takes the whole run or each segment is a piece.
"""

from shohin.kernels.cpu.abi import SEGMENT_TOKENS, Address, AttendArguments, Cache, QueryRun, Rows
from shohin.kernels.cpu.native.codes import QUERY_LENGTH, choose_step, store_multiples
from shohin.kernels.cpu.native.language import Function, inline, not_unrolled
from shohin.kernels.cpu.native.memory import F32, I64, load, peek, poke, record, row_at, stack_bytes
from shohin.kernels.cpu.native.mixes import clear, copy, finish, merge
from shohin.kernels.cpu.native.visits import PAGES_AHEAD, Visit, visitor
from shohin.kernels.cpu.pages import head_layout, row_layout
from shohin.kernels.kv import PAGE_TOKENS, PRECISION_MASK, KvPrecision

_SEGMENT_PAGES = SEGMENT_TOKENS // PAGE_TOKENS
_LIST_BYTES = 8 * (_SEGMENT_PAGES + PAGES_AHEAD)


def make_attend(size: int) -> Function:
    mix_bytes, whole_at, _, query_at, _, stride = row_layout(size)
    f16_bytes, q8_bytes, q4_bytes = (head_layout(size, precision).size for precision in KvPrecision)
    visit = visitor(size)

    @inline
    def locate(cache: Cache, head: int, run: QueryRun, start: int, y: Address) -> None:
        """List a segment's heads and some more. After the run's last page, the next head begins."""
        number, count = start // PAGE_TOKENS, -(-(run.position + run.tokens) // PAGE_TOKENS)
        for index in range(min(count - number, _SEGMENT_PAGES) + PAGES_AHEAD):
            page = peek(I64, run.pages + 8 * number)
            precision = page & PRECISION_MASK
            head_bytes = q4_bytes if precision == KvPrecision.Q4 else q8_bytes if precision else f16_bytes
            offset = (cache.layer * cache.kv_heads + head) * head_bytes
            poke(I64, y + 8 * index, cache.pool + page - precision + offset)
            head, number = (head, number + 1) if number + 1 < count else (head + 1, 0)

    def attend(address: Address, item: int, thread: int) -> None:
        arguments = record(AttendArguments, address, 0)
        cache, pieces = arguments.cache, peek(I64, arguments.piece_counter)
        head, split = item // pieces, pieces // peek(I64, arguments.counter)
        run = record(QueryRun, arguments.runs, item % pieces // split)
        rows, end = run.tokens * cache.sharing, run.position + run.tokens
        queries = row_at(arguments.queries, head) + run.row * cache.sharing * 4 * size
        scratch, channels = row_at(arguments.scratch, thread), not_unrolled(size)
        for row in range(rows):
            place, query = scratch + row * stride, queries + row * 4 * size
            choose_step(place + query_at, load(F32, query, size) * load(F32, query, size), QUERY_LENGTH, 0.0)
            store_multiples(place + query_at, query, channels)
            clear(place + whole_at, channels)

        first = item % split * SEGMENT_TOKENS
        last = min(first + SEGMENT_TOKENS, end) if split > 1 else end
        for start in range(first, last, SEGMENT_TOKENS):
            for row in range(rows):
                clear(scratch + row * stride, channels)
            ahead = stack_bytes(_LIST_BYTES)
            locate(cache, head, run, start, ahead)
            for position in range(start, min(start + SEGMENT_TOKENS, end), PAGE_TOKENS):
                page, ahead, visible = peek(I64, ahead), ahead + 8, run.position + 1 - position
                precision = peek(I64, run.pages + 8 * (position // PAGE_TOKENS)) & PRECISION_MASK
                visit(Visit(page, precision, ahead, rows, cache.sharing, visible, queries, scratch))
            for row in range(rows):
                mix = scratch + row * stride
                if split > 1:
                    copy(_kept(arguments, head, run, row, start, mix_bytes), channels, mix)
                else:
                    merge(mix + whole_at, channels, mix)

        if split == 1:
            for row in range(rows):
                _finish(arguments, head, run, row, scratch + row * stride + whole_at, channels)

    return attend


def make_join(size: int) -> Function:
    """An item is one KV head of a run that was split."""
    mix_bytes = row_layout(size).mix_bytes

    def join(address: Address, item: int, thread: int) -> None:
        arguments = record(AttendArguments, address, 0)
        count, whole = peek(I64, arguments.counter), row_at(arguments.scratch, thread)
        head, run = item // count, record(QueryRun, arguments.runs, item % count)
        for row in range(run.tokens * arguments.cache.sharing):
            clear(whole, size)
            for start in range(0, run.position + run.tokens, SEGMENT_TOKENS):
                merge(whole, size, _kept(arguments, head, run, row, start, mix_bytes))
            _finish(arguments, head, run, row, whole, not_unrolled(size))

    return join


@inline
def _kept(
    arguments: AttendArguments, head: int, run: QueryRun, row: int, start: int, mix_bytes: int
) -> Address:
    """Where a row of a split run has its mix of the segment from `start`."""
    mixes = Rows(row_at(arguments.segments, start // SEGMENT_TOKENS), mix_bytes)
    return row_at(mixes, (run.row * arguments.cache.sharing + row) * arguments.cache.kv_heads + head)


@inline
def _finish(arguments: AttendArguments, head: int, run: QueryRun, row: int, mix: Address, size: int) -> None:
    sharing = arguments.cache.sharing
    token, query = run.row + row // sharing, head * sharing + row % sharing
    gates = row_at(arguments.gated, token) + 4 * size * (2 * query + 1) if arguments.gated.start else 0
    finish(mix, size, gates, row_at(arguments.y, token) + 4 * size * query)
