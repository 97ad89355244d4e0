"""The kernels as WebAssembly, under wasmtime, against the CPU's portable tier.

The bits are the same wherever both round a matmul's input alike. For the other formats WebAssembly
rounds as AVX2 does (see `Tiling.activations`), and differs from that only by its fused multiply-adds.
"""

from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import wasmtime

from shohin.errors import ModelError
from shohin.kernels.backend import no_progress
from shohin.kernels.batch import Draw, Sampler, Span
from shohin.kernels.cpu import CpuBackend, library
from shohin.kernels.cpu.calls import Parameters
from shohin.kernels.cpu.isa import ISAS, TileShape, supported_isas
from shohin.kernels.formats import FORMATS
from shohin.kernels.wasm.machine import build_machine
from tests.support.conformance import tolerance
from tests.support.model_cases import relative_error
from tests.support.networks import LIMITS, ternary_weight, tiny_decoder, tiny_hybrid

TOKENS = np.random.default_rng(0).integers(0, 301, 70).tolist()
# wasmtime's Python package cannot pass a shared memory to a module. The browsers' tests do.
SHARED, UNSHARED = b"__linear_memory\x02\x03", b"__linear_memory\x02\x01"
ROUNDED_ALIKE = "PTQ1_0", "Q2_0_G128", "TQ2_0"
TERNARY = "Q2_0", *ROUNDED_ALIKE  # the other ternary formats decode to these
# Tiles and lookups change no result, and these compile fastest.
ONE_TOKEN = TileShape(8, (1,))
PORTABLE = replace(ISAS["portable"], byte_tile=ONE_TOKEN, low_bit_tile=ONE_TOKEN, lookup_tokens=0)
STEPS = [(0, 32), (32, 45), (45, 46), (46, 49), (49, 70)]


@pytest.fixture(autouse=True)
def one_compiler(monkeypatch):
    """Each takes seconds to start, and most tests need only three more kernels."""
    monkeypatch.setattr(library, "_MOST_COMPILERS", 1)


def instantiate(machine, variant):
    """The memory and the kernels. The engine for the plain variant refuses a relaxed instruction."""
    config, places, modules = wasmtime.Config(), machine.map, machine.modules[variant]
    config.wasm_relaxed_simd = variant == "relaxed"
    engine = wasmtime.Engine(config)
    store, linker, kinds = wasmtime.Store(engine), wasmtime.Linker(engine), wasmtime.ValType
    memory = wasmtime.Memory(store, wasmtime.MemoryType(wasmtime.Limits(*[places.memory_pages] * 2)))
    functions = wasmtime.TableType(kinds.funcref(), wasmtime.Limits(len(modules), None))
    table = wasmtime.Table(store, functions, None)
    stack = wasmtime.Global(store, wasmtime.GlobalType(kinds.i32(), True), places.stacks[0])
    imports = {"__linear_memory": memory, "__indirect_function_table": table, "__stack_pointer": stack}
    for name, value in imports.items():
        linker.define(store, "env", name, value)
    for index, code in enumerate(modules):
        module = wasmtime.Module(engine, code.replace(SHARED, UNSHARED))
        table.set(store, index, linker.instantiate(store, module).exports(store)["run"])
    kernels = [partial(table.get(store, index), store) for index in range(len(modules))]
    return np.frombuffer(memory.get_buffer_ptr(store), np.uint8), kernels


def webassembly_logits(machine, variant):
    """After each of STEPS."""
    places, (memory, (plan, lead, *_)) = machine.map, instantiate(machine, variant)
    for start, piece in machine.memory.contents():
        memory[start:][: len(piece)] = piece
    memory[[*places.thread_counts, places.draw_count]] = 1
    memory[places.ids :].view(np.int32)[: len(TOKENS)] = TOKENS
    rows = []
    for start, end in STEPS:
        memory[places.draw["row"][0]] = end - start - 1
        plan(places.solo, start, end)
        lead(places.team, places.program, places.program_length)
        rows.append(memory[places.logits :].view(np.float32)[: places.vocab_size].copy())
        assert memory[places.pick :].view(np.int64)[0] == rows[-1].argmax()
    return np.array(rows)


def native_logits(backend, network):
    executor, rows = backend.load(network, LIMITS), []
    for start, end in STEPS:
        executor.run([Span.alone(network.kv_shape, TOKENS[start:end], start, [Draw(Sampler())])])
        rows.append(executor.logits(0))
    executor.close()
    return np.array(rows)


def decoder(name):
    if name not in TERNARY or name == "PTQ1_0":
        return tiny_decoder(FORMATS[name].layout, layers=1)
    return tiny_decoder(
        FORMATS[name].layout, layers=1, make_weight=lambda rng, _, *shape: ternary_weight(rng, name, *shape)
    )


def hybrid(name):
    return tiny_hybrid(FORMATS[name].layout, kinds="DA")


def check(network, name):
    machine = build_machine(network, 96, no_progress)
    relaxed, plain = (webassembly_logits(machine, variant) for variant in ("relaxed", "plain"))
    assert np.array_equal(relaxed, plain)
    portable = CpuBackend(1, PORTABLE)
    allowed = 0 if name in ROUNDED_ALIKE else tolerance(portable, FORMATS[name].layout)
    assert relative_error(relaxed, native_logits(portable, network)) <= allowed


@pytest.mark.parametrize("name", ["Q1_0", "Q8_0", pytest.param("Q4_K", marks=pytest.mark.slow)])
def test_a_format_gives_the_portable_tiers_logits(name):
    check(decoder(name), name)


@pytest.mark.parametrize("name", TERNARY)
@pytest.mark.parametrize("looks_up", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_a_ternary_format_gives_the_portable_tiers_logits(name, looks_up, monkeypatch):
    """An export looks sums up in a prompt, which takes most of the time to compile."""
    if not looks_up:
        monkeypatch.setattr(
            "shohin.kernels.wasm.machine.Parameters",
            lambda isa, *rest: Parameters(replace(isa, lookup_tokens=0), *rest),
        )
    check(decoder(name), name)


@pytest.mark.slow
def test_a_hybrid_gives_the_portable_tiers_logits():
    check(hybrid("Q8_0"), "Q8_0")


@pytest.mark.slow
@pytest.mark.skipif(ISAS["avx2"] not in supported_isas(), reason="it needs AVX2")
@pytest.mark.parametrize(
    ("make", "name"), [*((decoder, name) for name in ("Q1_0", "Q2_0", "Q8_0", "Q4_K")), (hybrid, "Q8_0")]
)
def test_the_formats_that_round_otherwise_give_avx2s_logits(make, name):
    network = make(name)
    logits = webassembly_logits(build_machine(network, 96, no_progress), "relaxed")
    allowed = 5e-3 if name == "Q4_K" else 2e-4  # there, a last bit tips the rounding of an int8
    assert relative_error(logits, native_logits(CpuBackend(1, ISAS["avx2"]), network)) < allowed


def test_a_model_too_large_is_refused_with_its_sizes_before_any_of_it_is_read():
    network = tiny_decoder(FORMATS["Q8_0"].layout, layers=1)
    with pytest.raises(ModelError, match=r"4,096 MiB .* 0 for the weights and 8,192 for the KV .* shorter"):
        build_machine(network, 1 << 24, no_progress)
    huge = replace(network.embedding, rows=1 << 24, read=None)
    network = replace(network, embedding=huge, head=replace(network.head, weights=(huge,)))
    with pytest.raises(ModelError, match=r"4,352 for the weights .* a smaller model"):
        build_machine(network, 96, no_progress)
