from contextlib import ExitStack, closing
from dataclasses import replace
from functools import partial

import numpy as np
import pytest

from shohin.errors import BackendError
from shohin.kernels.batch import Draw, Inputs, Sampler, Slot, Span
from shohin.kernels.cuda import CudaBackend
from shohin.kernels.cuda.step import StepWriter
from shohin.kernels.formats import FORMATS
from shohin.kernels.rotation import Rotation
from tests.kernels.cuda.emulator import Emulator
from tests.support.conformance import GREEDY
from tests.support.networks import LIMITS, tiny_decoder, tiny_hybrid
from tests.support.twins import HYBRID_SURPRISES, SMALL, SURPRISES, Generation, Twins

pytestmark = pytest.mark.cuda

SEND = StepWriter.send
HYBRID = tiny_hybrid(hidden=64, vocab_size=45, kinds="DA", head_size=32, state_size=16)


@pytest.fixture
def early_steps(monkeypatch):
    """For each step sent to the device, whether it was sent before its tokens were known."""
    steps = []

    def record(self, spans, staging):
        steps.append(spans[0].tokens[0] < 0)
        return SEND(self, spans, staging)

    monkeypatch.setattr(StepWriter, "send", record)
    return steps


@pytest.fixture
def hasty(backend, monkeypatch):
    """A hybrid that soon runs ahead, and must give the very bits of a twin that never does."""
    with ExitStack() as stack:
        executors = []
        for patience in 1, LIMITS.context:
            monkeypatch.setattr("shohin.kernels.cuda.executor._PATIENCE", patience)
            executors.append(stack.enter_context(closing(backend.load(HYBRID, LIMITS))))
        executors[1]._writer.send = partial(SEND, executors[1]._writer)  # which `early_steps` does not see
        pair = Twins(*executors, HYBRID, LIMITS)
        pair.tolerance = 0
        yield pair


def test_steady_decoding_runs_ahead_even_onto_new_pages(twins, early_steps):
    Generation(twins(SMALL), 5, 12, 12).step(40)
    assert len(early_steps) == 41
    assert all(early_steps[12:])


def test_more_new_pages_than_spares_only_pause_running_ahead(twins, early_steps):
    Generation(twins(SMALL), *[18] * 5).step(30)
    assert early_steps[-1]


@pytest.mark.parametrize("change", SURPRISES)
def test_a_wrong_forecast_changes_nothing(twins, early_steps, change):
    generation = Generation(twins(SMALL), 30, 31)
    generation.step(12)
    assert early_steps[-1]
    change(generation)
    generation.step(3)


@pytest.mark.parametrize("change", HYBRID_SURPRISES)
def test_a_wrong_forecast_spoils_no_slot(hasty, early_steps, change):
    generation = Generation(hasty, 30, 31)
    generation.step(5)
    assert early_steps[-2:] == [True, True]
    change(generation)
    generation.step(2)


@pytest.mark.parametrize("through_host", [False, True])
def test_a_checkpoint_is_whole_and_does_not_stop_running_ahead(hasty, early_steps, through_host):
    generation, checkpoint = Generation(hasty, 28), hasty.slot(0).pages
    generation.step(5)
    [span], sent = generation.spans, len(early_steps)
    moves = list(zip(span.slot.pages[: HYBRID.kv_shape.committed_pages], checkpoint, strict=False))
    if through_host:
        sources, destinations = zip(*moves, strict=True)
        hasty.tested.write_pages(destinations, hasty.tested.read_pages(sources))
        hasty.reference.move_pages(moves)
    else:
        hasty.move_pages(moves)
    generation.step(2)
    assert early_steps[sent:] == [True, True]
    hasty.run([Span([1], 32, [span.pages[0], *hasty.pages(1)], [GREEDY], Slot(checkpoint, 32, 33))])


def test_text_after_a_picture_runs_ahead_and_keeps_its_hidden_states(hasty, early_steps):
    generation = Generation(hasty, 1)
    for position in 0, 1, 2, 3, 9:
        generation.spans[0].inputs = Inputs({}, np.array([[position + 5, position, position + 9]]))
        generation.step()
        assert np.array_equal(hasty.tested.hidden(), hasty.reference.hidden())
    assert early_steps[-3:] == [True, True, False]


@pytest.mark.parametrize(
    ("tokens", "attention", "gathers"),
    [(1, ["attend_short"], []), (40, ["store", "attend_long"], ["gather"] * 2)],
)
def test_the_launches_of_a_step(backend, monkeypatch, tokens, attention, gathers):
    graphs = []
    with closing(backend.load(SMALL, LIMITS)) as executor:
        monkeypatch.setattr(executor._queue, "capture", lambda launches: partial(graphs.append, launches))
        executor.run([Span([1] * tokens, 0, [0, SMALL.kv_shape.page_bytes], [Draw(Sampler())])])
    mixing, updating = ["matmul", *attention], ["matmul"] * 3
    layers = [*mixing, *updating, *mixing, *gathers, *updating]
    [launches] = graphs
    assert [launch.kernel.name for launch in launches] == ["embed", *layers, "matmul", "summarise", "choose"]


def test_rotation_takes_no_launch_of_its_own(backend, monkeypatch):
    graphs, network = [], tiny_hybrid(FORMATS["PTQ1_0"].layout, kinds="DA")
    with closing(backend.load(network, LIMITS)) as executor:
        monkeypatch.setattr(executor._queue, "capture", lambda launches: partial(graphs.append, launches))
        executor.run([Span.alone(network.kv_shape, [1], 0, [GREEDY])])
    rest = "matmul matmul matmul"
    assert " ".join(launch.kernel.name for launch in graphs[0]) == (
        f"embed matmul matmul recur {rest} matmul attend_short {rest} matmul summarise choose"
    )


def test_the_matrices_of_a_layer_may_differ_in_rotation(twins):
    def rotated(layer, *blocks):
        signs = np.random.default_rng(0).choice(np.float32([-1, 1]), (len(blocks), layer.columns))
        rotations = [Rotation(*each) if each[0] else None for each in zip(blocks, signs, strict=True)]
        weights = (replace(each, rotation=rotations.pop()) for each in layer.weights)
        return replace(layer, weights=tuple(weights))

    first = SMALL.blocks[0]
    block = replace(first, qkv=rotated(first.qkv, 32, 0, 32), gate_up=rotated(first.gate_up, 32, 32))
    Generation(twins(replace(SMALL, blocks=(block,))), 3).step(2)


def test_inputs_that_a_kernel_could_not_use_are_refused(twins):
    pair, along = twins(SMALL), np.arange(2)[:, None]
    for rows, positions, reason in (
        ({}, along[:1], "not 2 rows"),
        ({}, along.repeat(5, axis=1), "up to 4 axes"),
        ({2: np.zeros(64)}, along, "outside its span"),
        ({0: np.zeros(65)}, along, "not 64 wide"),
    ):
        with pytest.raises(ValueError, match=reason):
            pair.tested.run([Span([1, 2], 0, [0], inputs=Inputs(rows, positions))])


@pytest.mark.parametrize("name", ["Q1_0", "PTQ1_0"])
def test_a_tied_embedding_is_stored_once_and_weights_stay_packed(backend, name):
    form = FORMATS[name]
    tied, untied = (
        backend.footprint(tiny_decoder(form.layout, vocab_size=320, tied=flag), LIMITS, 0)
        for flag in (True, False)
    )
    assert untied.weights - tied.weights == 320 * form.row_bytes(256)


def test_a_model_that_does_not_fit_is_refused_with_the_sizes():
    with pytest.raises(
        BackendError, match=r"does not fit .* MiB of weights, 32 MiB of KV cache, .*; 20 MiB is free"
    ):
        CudaBackend(Emulator(memory=20 << 20)).load(SMALL, LIMITS)


def test_rotated_eager_layers_are_refused(backend):
    with pytest.raises(BackendError, match="rotated weights only in language models"):
        backend.load_layers([HYBRID.head])


def test_closing_and_a_cancelled_load_give_all_memory_back():
    def cancel(*_):
        raise KeyboardInterrupt

    backend = CudaBackend(Emulator())
    before = backend.free_memory()
    with pytest.raises(KeyboardInterrupt):
        backend.load(SMALL, LIMITS, cancel)
    with closing(backend.load(SMALL, LIMITS)):
        assert backend.free_memory() < before
    assert backend.free_memory() == before
