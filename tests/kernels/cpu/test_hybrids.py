"""What only the CPU's hybrids must do. ../test_hybrids.py has what every back end's must."""

import numpy as np
import pytest

from shohin.kernels.backend import no_progress
from shohin.kernels.batch import Slot, Span
from shohin.kernels.cpu import CpuBackend
from shohin.kernels.cpu.calls import Parameters
from shohin.kernels.cpu.recorder import Recorder
from shohin.kernels.formats import FORMATS
from shohin.kernels.reference import ReferenceBackend
from shohin.kernels.trace import trace
from tests.support.conformance import logits_alone
from tests.support.networks import LIMITS, tiny_decoder, tiny_hybrid


def test_a_hybrid_gives_the_same_bits_on_any_number_of_threads():
    assert np.array_equal(*(logits_alone(CpuBackend(threads), tiny_hybrid()) for threads in (1, 3)))


@pytest.mark.parametrize(
    ("start", "slot", "message"),
    [
        (0, None, "slot is missing"),
        (0, Slot([0], 0, 1), "slot is missing"),
        (0, Slot([LIMITS.kv_bytes] * 12, 0, 1), "outside the pool"),
        (0, Slot([1] * 12, 0, 1), "compressed"),
        (5, Slot([0] * 12, 6, 6), "cannot commit"),
        (5, Slot([0] * 12, 5, 4), "cannot commit"),
        (5, Slot([0] * 12, 5, 7), "cannot commit"),
        (17, Slot([0] * 12, 0, 18), "cannot commit"),
        (16, Slot([0] * 12, 0, 0), "cannot commit"),
    ],
)
def test_a_slot_that_a_kernel_could_not_use_is_refused(start, slot, message):
    with pytest.raises(ValueError, match=message):
        ReferenceBackend().load(tiny_hybrid(), LIMITS).run([Span([1], start, [0], slot=slot)])


def test_the_calls_in_a_layer():
    def calls(network):
        nodes = trace(network, all_drawn=True)
        weights = [weight for node in nodes for weight in node.weights]
        recorder = Recorder(
            Parameters(CpuBackend().isa, 2, weights, no_progress), LIMITS, network.kv_shape, 0
        )
        recorder.record(nodes)
        return " ".join(call.kernel.factory.partition("make_")[2] for call in recorder.calls)

    layout, rest = FORMATS["Q2_0"].layout, "prepare matmul prepare matmul matmul prepare matmul"
    head = "prepare matmul sample"
    assert (
        calls(tiny_decoder(layout, layers=1))
        == f"embed prepare matmul matmul matmul store attend join {rest} {head}"
    )
    assert calls(tiny_hybrid(layout, kinds="DA")) == (
        f"embed unrotate prepare prepare matmul matmul recur {rest} "
        f"prepare matmul store attend join {rest} {head}"
    )
