"""A custom kernel is used once it passes its probe, and any failure leaves the stock operations."""

from contextlib import closing
from dataclasses import replace

import mlx.core as mx
import numpy as np
import pytest

from shohin.errors import BackendError
from shohin.kernels.batch import NO_TOKEN, Draw, Sampler, Span
from shohin.kernels.mlx import coded
from shohin.kernels.mlx.device import MlxDevice
from shohin.kernels.mlx.forward import LoadedNetwork
from shohin.kernels.mlx.sampling import Sampling
from shohin.kernels.weights import Blocks, Coding, Layout, Weight
from tests.kernels.cuda.layouts import LAYOUTS
from tests.kernels.mlx.metal import crash
from tests.support.networks import LIMITS, tiny_decoder
from tests.support.twins import Generation

pytestmark = pytest.mark.mlx

KERNELS = ("attend", "multiply", "expand")
CODED = tiny_decoder(LAYOUTS["Q6_K"], layers=1, ffn=256, vocab_size=45)


@pytest.fixture
def backend(metal):
    return metal.backend


def kernels_used(metal, pair):
    metal.launches.clear()
    pages = pair.pages(1)
    for start, count in (0, 17), (17, 1):
        pair.run([Span(pair.tokens(count), start, pages, [Draw(Sampler())])])
    return set(metal.launches)


def test_sound_kernels_are_all_used_even_for_a_matrix_of_several_slabs(twins, metal, monkeypatch):
    monkeypatch.setattr(coded, "_SLAB_WEIGHTS", 85 * 256)
    assert kernels_used(metal, twins(CODED)) == set(KERNELS)
    assert metal.notices == []


@pytest.mark.parametrize("kernel", KERNELS)
@pytest.mark.parametrize(
    ("fault", "reason"),
    [
        (lambda x: x * 1.1, "is off by 0.1"),
        (lambda x: x * float("nan"), "is off by nan"),
        (crash, "failed (RuntimeError: Unable to build metal library)"),
        (None, "failed (RuntimeError: Unable to build metal library)"),
    ],
    ids=["wrong", "nan", "not launched", "not made"],
)
def test_a_kernel_that_fails_its_probe_is_not_used(twins, metal, kernel, fault, reason):
    metal.faults[kernel], metal.unmade = fault, None if fault else kernel
    assert kernels_used(metal, twins(CODED)) == ({"multiply", "expand"} if kernel == "attend" else {"attend"})
    [notice] = metal.notices
    assert notice.startswith("Using stock operations, because Metal's")
    assert reason in notice


@pytest.mark.parametrize("kernel", KERNELS)
def test_a_step_whose_kernel_fails_later_is_run_again_without(twins, metal, kernel):
    pair = twins(CODED)
    metal.faults[kernel] = crash
    assert kernel in kernels_used(metal, pair)
    assert kernels_used(metal, pair) == set()
    assert len(metal.notices) == 1


def test_kernels_are_not_blamed_for_a_step_that_fails_without_them_too(twins, metal, monkeypatch):
    pair = twins(CODED)
    with monkeypatch.context() as patch:
        patch.setattr(LoadedNetwork, "step", lambda _, spans, after: crash(spans))
        with pytest.raises(RuntimeError, match="Unable"):
            kernels_used(metal, pair)
    assert (kernels_used(metal, pair), metal.notices) == (set(KERNELS), [])


@pytest.mark.parametrize("is_metal", [True, False])
def test_one_bit_codes_are_widened_if_mlx_does_not_take_them(backend, twins, metal, monkeypatch, is_metal):
    backend.device.is_metal = is_metal
    real, widths = mx.quantized_matmul, set()

    def without_one_bit(*arguments):
        widths.add(arguments[-1])
        return crash(None) if arguments[-1] == 1 else real(*arguments)

    monkeypatch.setattr(mx, "quantized_matmul", without_one_bit)
    pair = twins(tiny_decoder(LAYOUTS["Q1_0"], layers=1, ffn=256, vocab_size=45))
    kernels_used(metal, pair)
    assert widths == {1, 2}
    assert [notice.split(",")[0] for notice in metal.notices] == ["Using 2 bits a weight"]


@pytest.mark.parametrize(("loud_layer", "draws"), [(0, 0), (1, 1)])
def test_a_model_that_overflows_float16_goes_on_in_float32(twins, metal, loud_layer, draws):
    network = tiny_decoder(LAYOUTS["F16"], hidden=64, ffn=32, vocab_size=45)
    blocks = list(network.blocks)
    signs = np.sign(blocks[loud_layer].down.weights[0].to_floats())
    plane = (6e4 * signs).astype(np.float16).view(np.uint8)
    loud = Weight(LAYOUTS["F16"], *signs.shape, lambda start, stop: Blocks((plane[start:stop],)))
    blocks[loud_layer] = replace(blocks[loud_layer], down=replace(blocks[loud_layer].down, weights=(loud,)))

    pair = twins(replace(network, blocks=tuple(blocks)))
    pair.run([Span(pair.tokens(5), 0, pair.pages(1), [Draw(Sampler())] * draws)])
    assert metal.notices == ["Using float32, which is slower, because the model overflows float16."]
    Generation(pair, 3).step(7)
    assert len(metal.notices) == 1


def test_a_weight_that_is_not_finite_is_not_taken_for_an_overflow(backend, metal):
    network = tiny_decoder(LAYOUTS["F16"], hidden=64, ffn=32, vocab_size=45)
    head = replace(network.head, bias=np.full(45, np.nan, np.float32))
    with closing(backend.load(replace(network, head=head), LIMITS)) as executor:
        assert executor.run([Span([1, 2], 0, [0], [Draw(Sampler())])]) == [NO_TOKEN]
        assert (executor._loaded.linears.dtype, metal.notices) == (mx.float16, [])


def test_a_step_in_two_halves_falls_back_as_a_whole_one_does(twins, metal, monkeypatch):
    def broken_with_kernels(self, *arguments):
        return crash(arguments) if self._device.custom_kernels else forward(self, *arguments)

    pair, forward, spans = twins(CODED), LoadedNetwork.forward, [Span([1, 2], 0, [0], [Draw(Sampler())])]
    monkeypatch.setattr(LoadedNetwork, "forward", broken_with_kernels)
    pair.tested.compute(spans)
    assert pair.tested.draw(spans) == pair.reference.run(spans)
    assert len(metal.notices) == 1


def test_compiled_noise_serves_more_draws_than_it_was_traced_with(backend):
    compiled, plain = (Sampling(device, 500) for device in (backend.device, MlxDevice(pytest.fail, None)))
    for count in 1, 5:
        draws = [Draw(Sampler(1, seed=seed)) for seed in range(count)]
        arguments = mx.zeros((count, 500)), draws, range(count)
        assert compiled.choose(*arguments).tolist() == plain.choose(*arguments).tolist()


def test_the_attention_kernel_gets_one_row_of_the_pool_and_reads_beyond_it(backend, twins, metal):
    """MLX would otherwise count the whole pool towards its next commit, in every layer."""
    Generation(twins(CODED), 40).step(2)
    assert 0 < max(each.size for each in metal.last_inputs["attend"]) <= CODED.blocks[0].mixer.rows


def test_a_layout_without_a_kernel_is_refused(twins):
    with pytest.raises(BackendError, match="no kernel"):
        twins(tiny_decoder(Layout(Coding.INTEGER, 4, block=8)))
