"""Records a network's calls for one sequence, and tells a host where everything is."""

from array import array
from dataclasses import dataclass
from itertools import accumulate

import msgspec

from shohin.errors import ModelError
from shohin.kernels.backend import Network, Progress
from shohin.kernels.batch import Limits, Span
from shohin.kernels.cpu import abi
from shohin.kernels.cpu.abi import Address, Kernel
from shohin.kernels.cpu.calls import Parameters
from shohin.kernels.cpu.library import read_kernels
from shohin.kernels.cpu.recorder import Recorder
from shohin.kernels.cpu.team import HELP, LEAD
from shohin.kernels.cpu.tiling import tilings_of
from shohin.kernels.cpu.webassembly import VARIANTS, WASM
from shohin.kernels.trace import trace
from shohin.kernels.wasm.memory import LinearMemory

MOST_BYTES = 1 << 32
_PAGE_BYTES = 1 << 16  # of a WebAssembly memory
_MOST_THREADS = 16
_STEP_TOKENS = 32  # a host can stop only between steps
_STACK_BYTES = 256 << 10
_PLAN = Kernel("solo.make_plan")


class Map(msgspec.Struct, rename="camel"):
    """What a host needs to know. api/web/static/engine/machine.js is one."""

    memory_pages: int
    context: int
    vocab_size: int
    step_tokens: int
    stacks: list[Address]  # the top of each thread's
    thread_counts: list[Address]  # the host writes its number of threads at each
    team: Address
    steps: Address  # a count of them, on which idle threads sleep
    program: Address
    program_length: int
    solo: Address
    ids: Address
    draw_count: Address
    draw: dict[str, tuple[Address, str]]  # each field of the one `DrawPlan`, and "int" or "float"
    adjustments: list[Address]  # room for its tokens, divisors and shifts
    pick: Address
    logits: Address
    state: Address  # a hybrid's
    checkpoint: Address  # room for a copy of that
    state_bytes: int


@dataclass(frozen=True)
class Machine:
    map: Map
    memory: LinearMemory
    modules: dict[str, list[bytes]]  # by variant, in the order of the function table: plan, lead, help, ...
    kv_bytes: int


def build_machine(network: Network, context: int, progress: Progress) -> Machine:
    kv, nodes, memory = network.kv_shape, trace(network), LinearMemory()
    weights = dict.fromkeys(weight for node in nodes for weight in node.weights)
    state_bytes = kv.committed_pages * kv.page_bytes
    kv_bytes = kv.sequence_bytes(context) + state_bytes
    weight_bytes = sum(WASM.streams * tilings_of(weight, WASM)[0].stream_bytes(weight) for weight in weights)
    _check_size(weight_bytes + kv_bytes, weight_bytes, kv_bytes, context)  # before any weight is read

    # One reader packs them in a fixed order, so that a later export has the same pieces.
    parameters = Parameters(WASM, 1, weights, progress, memory)
    parameters.threads = _MOST_THREADS
    pool, limits = memory.set_aside(kv_bytes), Limits(_STEP_TOKENS, 1, 1, context, kv_bytes)
    recorder = Recorder(parameters, limits, kv, pool, memory)
    recorder.record(nodes)
    kernels = list(dict.fromkeys([_PLAN, LEAD, HELP, *(call.kernel for call in recorder.calls)]))
    program = recorder.link({kernel: index for index, kernel in enumerate(kernels)})

    step, span, ids = recorder.step, Span.alone(kv, range(context), 0), memory.set_aside(4 * context)
    pages = memory.keep(array("q", span.pages).tobytes())
    slot_pages = memory.keep(array("q", span.slot.pages).tobytes()) if span.slot else 0
    team = memory.set_aside(abi.TEAM_SLOTS + _MOST_THREADS * abi.TEAM_SLOT_BYTES)
    records = [
        (abi.Team, team),
        *zip((type(c.arguments) for c in recorder.calls), recorder.arguments, strict=True),
    ]
    places = Map(
        context=context,
        vocab_size=network.vocab_size,
        step_tokens=_STEP_TOKENS,
        stacks=[memory.set_aside(_STACK_BYTES) + _STACK_BYTES for _ in range(_MOST_THREADS)],
        thread_counts=[
            _fields(kind, at)["threads"][0] for kind, at in records if "threads" in kind.__annotations__
        ],
        team=team,
        steps=memory.set_aside(4),
        program=program.operations,
        program_length=program.length,
        solo=memory.keep(abi.pack(step.solo(ids, pages, slot_pages))),
        ids=ids,
        draw_count=step.draw_count,
        draw=_fields(abi.DrawPlan, step.draws),
        adjustments=[memory.set_aside(4 * context) for _ in range(3)],
        pick=step.picks,
        logits=recorder.logits.rows.start,
        state=pool,
        checkpoint=pool + kv_bytes - state_bytes,
        state_bytes=state_bytes,
        memory_pages=-(-memory.size // _PAGE_BYTES),
    )
    _check_size(memory.size, weight_bytes, kv_bytes, context)
    code = [msgspec.msgpack.decode(each) for each in read_kernels(kernels, WASM, progress).values()]
    return Machine(places, memory, {name: [each[name] for each in code] for name in VARIANTS}, kv_bytes)


def _check_size(size: int, weight_bytes: int, kv_bytes: int, context: int) -> None:
    if size > MOST_BYTES:
        advice = "a smaller model" if weight_bytes > MOST_BYTES else "a shorter --context-length"
        raise ModelError(
            f"WebAssembly has {MOST_BYTES >> 20:,} MiB of memory, and this needs {size >> 20:,}: "
            f"{weight_bytes >> 20:,} for the weights and {kv_bytes >> 20:,} for the KV cache of "
            f"{context:,} tokens; choose {advice}"
        )


def _fields(record: type, address: Address) -> dict[str, tuple[Address, str]]:
    kinds = record.__annotations__
    sizes = (abi.FIELD_BYTES if kind in (int, float) else abi.packer(kind).size for kind in kinds.values())
    starts = accumulate(sizes, initial=address)
    return {name: (start, kind.__name__) for (name, kind), start in zip(kinds.items(), starts, strict=False)}
