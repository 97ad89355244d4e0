"""Running ahead, memory, and the commands."""

import gc
import json
import sys
import threading
from contextlib import closing

import mlx.core as mx
import numpy as np
import pytest
from msgspec.structs import replace
from typer.testing import CliRunner

from shohin.api.cli.commands import app
from shohin.errors import BackendError
from shohin.kernels.batch import Draw, Sampler, Span
from shohin.kernels.kv import KvPrecision, page_reference
from shohin.kernels.layers import Linear
from shohin.kernels.mlx.linear import Linears, activation_type, stacks_of
from shohin.kernels.reference import ReferenceBackend
from shohin.kernels.trace import trace
from shohin.kernels.weights import Coding
from tests.kernels.cuda.layouts import LAYOUTS
from tests.kernels.mlx.shim import open_metal
from tests.support.backends import open_for_test
from tests.support.model_files import write_tiny_model
from tests.support.networks import LIMITS, random_weight, tiny_decoder, tiny_hybrid
from tests.support.twins import SURPRISES, Generation, Twins

pytestmark = pytest.mark.mlx

SMALL = tiny_decoder(hidden=64, ffn=32, head_size=32, vocab_size=45)  # in float32 even on Metal

both_devices = pytest.mark.parametrize("backend", ["mlx", "metal"], indirect=True)


@pytest.fixture
def backend(request):
    return open_for_test(getattr(request, "param", "mlx"))


def memory_in_use():
    gc.collect()
    mx.synchronize()
    return mx.get_active_memory()


@both_devices
def test_steady_decoding_runs_ahead_even_onto_new_pages(twins, early_steps):
    Generation(twins(SMALL), 21, 24, 24).step(14)
    assert early_steps == [False] * 6 + [True] * 9


@pytest.mark.parametrize("change", SURPRISES)
def test_a_wrong_forecast_changes_nothing(twins, early_steps, change):
    generation = Generation(twins(SMALL), 30, 31)
    generation.step(7)
    assert early_steps[-1]
    change(generation)
    generation.step(3)


@both_devices
def test_no_step_copies_the_pool(twins, early_steps):
    """Through prefill, drafts, every kind of move and running ahead, there is never room for a copy."""
    pair = twins(SMALL)
    before = memory_in_use()
    mx.reset_peak_memory()
    generation = Generation(pair, 70, 3)
    generation.step(7)
    span, pair.tolerance = generation.spans[0], 0.03
    for precision in KvPrecision:
        moved = page_reference(*pair.pages(1), precision)
        pair.move_pages([(span.pages[0], moved)])
        span.pages[0] = moved
        span.tokens += pair.tokens(3)
        generation.step()
    assert any(early_steps)
    assert mx.get_peak_memory() - before < LIMITS.kv_bytes // 8


def test_memory_is_flat_and_closing_returns_it(backend):
    def serve(count):
        for request in range(count):
            draws = [Draw(Sampler(1, top_k=5, seed=request))]
            executor.run([Span(range(1 + request % 10), 0, [0], draws)])
        return memory_in_use()

    before = memory_in_use()
    with closing(backend.load(SMALL, LIMITS)) as executor:
        warm = serve(10)
        assert warm - before >= LIMITS.kv_bytes
        assert serve(100) <= warm + 4096
    assert memory_in_use() == before
    with pytest.raises(BackendError, match="closed"):
        executor.run([Span([1], 0, [0])])


def test_a_thread_gives_its_streams_back_as_it_ends(backend, monkeypatch):
    def serve():
        for _ in range(2):
            with closing(backend.load(SMALL, LIMITS)) as executor:
                events.append(len(executor.run([Span([1], 0, [0], [Draw(Sampler())])])))

    events, clear_streams = [], mx.clear_streams
    monkeypatch.setattr(mx, "clear_streams", lambda: (clear_streams(), events.append(threading.get_ident())))
    thread = threading.Thread(target=serve)
    thread.start()
    thread.join()
    assert events == [1, 1, thread.ident]


def test_memory_that_is_refused_is_one_line(backend, monkeypatch):
    def refuse(*_):
        raise RuntimeError("[metal::malloc] Resource limit (499000) exceeded.")

    monkeypatch.setattr(mx, "zeros", refuse)
    with pytest.raises(BackendError, match=r"out of memory: loading failed .*Resource limit"):
        backend.load(SMALL, LIMITS)


# Bits a weight on Metal: the codes, and a scale and a bias for each group where MLX's packing is used.
@pytest.mark.parametrize(
    ("name", "bits"),
    [
        *{"Q1_0": 1.25, "Q2_0": 2.5, "TQ1_0": 2.25, "Q4_0": 5, "Q5_1": 6, "Q8_0": 9, "MLX4": 4.5}.items(),
        *{"Q4_K": 6, "Q5_K": 7, "Q2_K": 3.125, "Q3_K": 3.5625, "Q6_K": 6.5625, "F8_E4M3": 8.5}.items(),
        *{"PTQ1_0": 2.25, "IQ4_XS": 4.3125, "IQ3_S": 6, "IQ3_XXS": 4.375, "IQ2_XXS": 3.375}.items(),
        *{"IQ2_XS": 3.625, "IQ1_M": 3.625, "IQ1_S": 4}.items(),
    ],
)
def test_weights_stay_packed_and_lose_nothing(name, bits):
    weight, device = random_weight(np.random.default_rng(0), LAYOUTS[name], 1024, 1024), open_metal().device
    linears = Linears(device, activation_type(device, [weight]))
    before = memory_in_use()
    matrix = linears.matrix(weight)
    assert 8 * (memory_in_use() - before) / 1024**2 == pytest.approx(bits, abs=0.15)
    picked = matrix.multiply(mx.eye(1024)[::101])
    assert np.allclose(np.array(picked).T, weight.to_floats()[:, ::101], rtol=1e-6, atol=1e-7)


@both_devices
@pytest.mark.parametrize("name", ["Q1_0", "PTQ1_0", "Q4_K", "Q2_K", "IQ2_XS", "IQ3_S", "F8_E4M3", "BF16"])
def test_the_footprint_counts_weights_as_they_are_repacked(backend, name):
    network = tiny_hybrid(LAYOUTS[name], kinds="DA", block=0, state_size=64)
    counted = backend.footprint(network, LIMITS, 0).weights
    stacks = [
        each for node in trace(network) if isinstance(node.layer, Linear) for each in stacks_of(node.layer)
    ]
    linears = Linears(backend.device, activation_type(backend.device, [w for each in stacks for w in each]))
    before = memory_in_use()
    mx.clear_cache()  # whose buffers may be larger than is asked for
    for stack in stacks:
        linears.matrix(*stack)
    assert 0 <= memory_in_use() - before - counted < 1100 * len(stacks)  # some have a table of 256 levels


def test_the_footprint_has_room_for_the_state_of_every_sequence_that_the_pool_can_run(backend):
    network = tiny_hybrid(hidden=64, vocab_size=45, kinds="DDDA", state_size=64)
    kv = network.kv_shape
    limits = replace(LIMITS, tokens=6, draws=6, context=32, kv_bytes=6 * kv.sequence_bytes(1))
    with closing(backend.load(network, limits)) as executor:
        before = memory_in_use()
        generation = Generation(
            Twins(executor, ReferenceBackend().load(network, limits), network, limits), *[1] * 6
        )
        generation.step(7)
        held = memory_in_use() - before
    alone, together = (backend.footprint(network, replace(limits, spans=n), 0).buffers for n in (1, 40))
    assert alone < held < together < 2 * held


def test_a_tied_embedding_is_stored_once(backend):
    def size(tied):
        before = memory_in_use()
        network = tiny_decoder(LAYOUTS["Q8_0"], vocab_size=2048, layers=1, tied=tied)
        with closing(backend.load(network, LIMITS)):
            return memory_in_use() - before

    assert size(tied=False) - size(tied=True) >= 2048 * 256


def test_only_metal_computes_in_half_precision_and_only_if_every_matrix_allows():
    def chosen(device, *names):
        return activation_type(
            device, [random_weight(np.random.default_rng(0), LAYOUTS[n], 1, 256) for n in names]
        )

    device = open_metal().device
    assert (chosen(device, "Q1_0", "F16"), chosen(device, "MLX4")) == (Coding.F16, Coding.BF16)
    assert {chosen(device, "Q4_0", other) for other in ("Q4_K", "Q6_K", "BF16")} == {Coding.F32}
    assert chosen(device, *["Q1_0"] * 100, "F32") is Coding.F16  # as a hybrid's decay projections are
    device.is_metal = False
    assert chosen(device, "Q1_0") is Coding.F32


def test_the_wired_limit_bounds_the_free_memory_and_is_raised_while_any_model_is_loaded(monkeypatch):
    limit, asked = memory_in_use() + (64 << 20), [1234]
    facts = {
        "device_name": "Apple M4",
        "max_recommended_working_set_size": limit,
        "max_buffer_length": 40 << 20,
    }
    monkeypatch.setattr(mx, "device_info", lambda: facts)
    monkeypatch.setattr(mx, "set_wired_limit", lambda new: (asked[-1], asked.append(new))[0])
    backend = open_for_test("mlx")
    assert backend.free_memory() == 64 << 20
    with closing(backend.load(SMALL, LIMITS)):
        assert backend.free_memory() < (64 << 20) - LIMITS.kv_bytes
        open_for_test("mlx").load_layers([SMALL.head]).close()
        assert asked == [1234, limit]
    with pytest.raises(BackendError, match="cannot be larger than 40 MiB on Apple M4"):
        backend.load(SMALL, replace(LIMITS, kv_bytes=41 << 20))
    assert asked == [1234, limit, 1234]


@pytest.fixture
def shohin(monkeypatch):
    monkeypatch.setattr(sys, "excepthook", sys.excepthook)  # Typer replaces it
    return lambda *arguments: CliRunner().invoke(app, [*map(str, arguments), "--backend", "mlx"])


def test_doctor_checks_it(shohin):
    result = shohin("doctor", "--format", "q1_0", "--format", "q6_k")
    assert result.output.startswith("mlx: ")
    assert (result.exit_code, result.output.count(" ok, relative error ")) == (0, 3)


def test_bench_measures_it(shohin, tmp_path, monkeypatch):
    monkeypatch.setattr("shohin.host.BANDWIDTH_PROBE_BYTES", 1 << 20)
    monkeypatch.setattr("shohin.api.cli.session.configure_logging", lambda: None)
    model = write_tiny_model(tmp_path / "tiny.gguf", format="Q2_0")
    sizes = ["--prompt-tokens", 8, "--decode-tokens", 8, "--repeats", 1, "--kv-memory", "4MiB"]
    speeds = json.loads(shohin("bench", "--model", model, *sizes, "--json").stdout)
    assert f"MLX {mx.__version__}" in speeds["device"]
    assert min(speeds["decode_tokens_per_second"], speeds["bandwidth_share"]) > 0
