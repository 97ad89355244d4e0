"""Replaying a program on several threads, with no lock and no GIL.

For each operation the leader deals the items out as one range a thread. A thread takes items from the
front of its own range, which keeps its reads sequential, and then from the back of the others'. The
leader waits only for items that were taken, so a helper that is asleep delays nothing.
The leader tries every range. A helper tries those 1, 2, 4... places on, since each try moves a cache line.
"""

from llvmlite import binding, ir

from shohin.kernels.cpu.abi import (
    TEAM_FINISHED,
    TEAM_OPERATION,
    TEAM_SLOT_BYTES,
    TEAM_SLOTS,
    Address,
    Operation,
    Part,
    Rows,
    Team,
    packer,
)
from shohin.kernels.cpu.native.arithmetic import integer_zeros
from shohin.kernels.cpu.native.language import (
    INT32,
    INT64,
    ISA,
    Builder,
    Function,
    Value,
    inline,
    intrinsic,
    number,
    pointer,
    primitive,
)
from shohin.kernels.cpu.native.memory import I32, I64, load, peek, prefetch, record, row_at, store
from shohin.kernels.cpu.tiling import CACHE_LINE

_OPERATION_BYTES = packer(Operation).size
_CLAIM_DIVISOR = 4  # a claim waits for all earlier stores, so it takes this fraction of what is left
_SPINS_PER_YIELD = 256
_IDLE_SPINS = 40_000  # about a millisecond, which bridges the gap between two steps
_WARM_BYTES = 128 << 10  # how much of the next matrix a waiting thread fetches


@primitive
def _read(builder: Builder, address: Value) -> Value:
    return builder.load_atomic(pointer(builder, address, INT64), "acquire", 8)


@primitive
def _write(builder: Builder, address: Value, value: Value) -> None:
    builder.store_atomic(number(builder, value, INT64), pointer(builder, address, INT64), "release", 8)


@primitive
def _add(builder: Builder, address: Value, value: Value) -> None:
    builder.atomic_rmw("add", pointer(builder, address, INT64), number(builder, value, INT64), "acq_rel")


@primitive
def _swap(builder: Builder, address: Value, old: Value, new: Value) -> Value:
    outcome = builder.cmpxchg(pointer(builder, address, INT64), old, new, "acq_rel", "acquire")
    return builder.extract_value(outcome, 1)


@primitive
def _call(builder: Builder, function: Value, *arguments: Value) -> None:
    signature = ir.FunctionType(ir.VoidType(), [INT64] * len(arguments))
    builder.call(
        pointer(builder, function, signature), [number(builder, value, INT64) for value in arguments]
    )


@primitive
def _pause(builder: Builder) -> None:
    triple = "" if ISA.is_wasm else binding.get_process_triple()
    if triple.startswith("x86_64"):
        intrinsic(builder, "llvm.x86.sse2.pause", ir.VoidType())
    elif triple.startswith(("aarch64", "arm64")):
        intrinsic(builder, "llvm.aarch64.isb", ir.VoidType(), INT32(15))


def make_lead() -> Function:
    def lead(team: Address, program: Address, length: int) -> None:
        threads = record(Team, team, 0).threads
        finished = _read(team + TEAM_FINISHED)
        for index in range(length):
            operation = record(Operation, program, index)
            items = operation.items * (
                (peek(I64, operation.counter) + operation.batch - 1) // operation.batch
            )
            if items == 1:
                _call(operation.kernel, operation.arguments, 0, 0)
            elif items > 1:
                _write(team + TEAM_OPERATION, program + index * _OPERATION_BYTES)
                for thread in range(threads):
                    first, end = items * thread // threads, items * (thread + 1) // threads
                    _write(_slot(team, thread), end << 32 | first)
                finished += items - _work(team, 0)
                spins = 0
                while _read(team + TEAM_FINISHED) != finished:
                    spins = _wait(team, operation, 0, spins)
        _write(team + TEAM_OPERATION, 0)

    return lead


def make_help() -> Function:
    def help_(team: Address, thread: int, unused: int) -> None:
        """Returns once the team has been idle for a while."""
        operation, spins = Operation(0, 0, 0, 0, 0, 0, 0, 0), 0
        while spins < _IDLE_SPINS or _read(team + TEAM_OPERATION):
            claim = _read(_slot(team, thread))
            done = _work(team, thread) if claim & 0xFFFFFFFF < claim >> 32 else 0
            if done:
                operation, spins = record(Operation, _read(team + TEAM_OPERATION), 0), 0
                _add(team + TEAM_FINISHED, done)
            else:
                spins = _wait(team, operation, thread, spins)

    return help_


@inline
def _slot(team: Address, thread: int) -> Address:
    return team + TEAM_SLOTS + thread * TEAM_SLOT_BYTES


@inline
def _work(team: Address, thread: int) -> int:
    """Run items until none is left, and count them."""
    threads, done = record(Team, team, 0).threads, 0
    distance = 0
    while distance < threads:
        slot = _slot(team, (thread + distance) % threads)
        while True:
            claim = _read(slot)
            first, end = claim & 0xFFFFFFFF, claim >> 32
            if first >= end:
                break
            count = max((end - first) // _CLAIM_DIVISOR, 1)
            if _swap(slot, claim, claim - (count << 32) if distance else claim + count):
                # The leader cannot move on while these items are unfinished, so the operation is theirs.
                operation = record(Operation, _read(team + TEAM_OPERATION), 0)
                start = end - count if distance else first
                for item in range(start, start + count):
                    _call(operation.kernel, operation.arguments, item, thread)
                done += count
        distance += max(distance, 1) if thread else 1
    return done


@inline
def _wait(team: Address, operation: Operation, thread: int, spins: int) -> int:
    """Spend a moment, at first by fetching this thread's share of the next matrix."""
    shared = record(Team, team, 0)
    share, fetched = operation.upcoming_stride // shared.threads, spins * CACHE_LINE
    if fetched < share and fetched * operation.upcoming_streams < _WARM_BYTES:
        for stream in range(operation.upcoming_streams):
            prefetch(operation.upcoming + stream * operation.upcoming_stride + thread * share + fetched)
    elif spins % _SPINS_PER_YIELD:
        _pause()
    elif shared.yield_function:
        _call(shared.yield_function)
    return spins + 1


def make_part() -> Function:
    def part(address: Address, item: int, thread: int) -> None:
        whole = record(Part, address, 0)
        _call(whole.kernel, whole.arguments, whole.first + item, thread)

    return part


def make_scan() -> Function:
    """Reads memory in streams, as a matmul does, to measure bandwidth. An item is one row."""
    streams, distance = ISA.streams, ISA.prefetch_distance // ISA.streams

    def scan(address: Address, item: int, thread: int) -> None:
        rows = record(Rows, address, 0)
        start, share = row_at(rows, item), rows.stride // streams
        seen = integer_zeros(1, 16)
        for line in range(start, start + share, CACHE_LINE):
            for stream in range(streams):
                prefetch(line + stream * share + distance)
                seen |= load(I32, line + stream * share, 16)
        store(I32, start, seen)

    return scan
