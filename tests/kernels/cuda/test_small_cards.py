"""Bonsai's shapes on the cards that people own, with their memory simulated and no weight read."""

from contextlib import closing
from dataclasses import replace
from functools import cache
from itertools import count
from time import perf_counter

import numpy as np
import pytest

from shohin import BackendError, EngineSettings
from shohin.actors.crew import Crew
from shohin.actors.post import Post
from shohin.kernels.backend import no_progress
from shohin.kernels.cuda import CudaBackend
from shohin.kernels.cuda.kernels import round_up
from shohin.kernels.cuda.parameters import Matrix
from shohin.kernels.formats import FORMATS
from shohin.kernels.layers import Attention, DeltaNet, Linear, Norm, Rope
from shohin.kernels.rotation import Rotation
from shohin.kernels.weights import Weight
from shohin.models.decoder import Block, Decoder
from shohin.models.draft_head import DraftHead, HeadNetwork
from shohin.runtime.sizing import choose_capacity
from tests.kernels.cuda.emulator import Emulator
from tests.support.toy_model import toy_model

pytestmark = pytest.mark.cuda

TAKEN = 512 << 20  # of a card, by the driver's context and a desktop
GRANULE = 2 << 20


class Card(Emulator):
    """It counts memory as the driver hands it out, and runs nothing. It is its own queue."""

    def __init__(self, gigabytes, multiprocessors, capability):
        super().__init__(multiprocessors, (gigabytes << 30) - TAKEN, capability)
        self._addresses = count(1 << 40, 1 << 40)

    def open_queue(self):
        return self

    def allocate(self, size, *, zeroed=True):
        self.memory -= round_up(size, GRANULE if size > GRANULE // 2 else 512)
        assert self.memory >= 0
        return next(self._addresses)

    def allocate_shared(self, size):
        return np.empty(size, np.uint8)

    def mark(self):
        return lambda: None

    upload = launch = close = lambda *_: None


def bonsai(size, name, *, rotated=False):
    layers, hidden, inner, vocab_size = {"8B": (36, 4096, 12288, 151669), "27B": (64, 5120, 17408, 248320)}[
        size
    ]
    rotation = cache(lambda columns: Rotation(1024, np.ones(columns)) if rotated else None)

    def norm(width):
        return Norm(np.ones(width), 1e-6)

    def weights(columns, *rows):
        return tuple(Weight(FORMATS[name].layout, each, columns, None, rotation(columns)) for each in rows)

    def block(index):
        if size == "8B":
            mixer = Attention(index, 32, 8, 128, Rope(np.ones(64)))
        elif index % 4 == 3:
            mixer = Attention(index // 4, 24, 4, 256, Rope(np.ones(32)), gated=True)
        else:
            constants = np.ones((10240, 4)), -np.ones(48), np.ones(48), norm(128)
            mixer = DeltaNet(index - index // 4, 16, 48, 128, 128, *constants)
        inputs = weights(hidden, mixer.columns)
        if rotated and isinstance(mixer, DeltaNet):
            inputs = *weights(hidden, mixer.columns - 96), Weight(FORMATS["BF16"].layout, 96, hidden, None)
        gate_up = Linear(weights(hidden, inner, inner), norm(hidden), gated=True)
        output, down = Linear(weights(mixer.rows, hidden)), Linear(weights(inner, hidden))
        return Block(Linear(inputs, norm(hidden)), mixer, output, gate_up, down)

    model, (embedding, head) = (
        toy_model(65536 if size == "8B" else 262144),
        weights(hidden, vocab_size, vocab_size),
    )
    model.network = Decoder(embedding, tuple(map(block, range(layers))), Linear((head,), norm(hidden)))
    return model


@pytest.mark.parametrize(
    ("model", "card"),
    [
        pytest.param(bonsai("8B", "Q2_0"), (4, 14, (7, 5)), id="ternary 8B on 4 GB"),
        pytest.param(bonsai("27B", "Q1_0"), (6, 10, (6, 1)), id="1-bit 27B on 6 GB"),
        pytest.param(bonsai("27B", "PTQ1_0", rotated=True), (8, 46, (8, 6)), id="ternary 27B on 8 GB"),
    ],
)
def test_it_loads_with_a_useful_context(monkeypatch, model, card):
    monkeypatch.setattr(Matrix, "tiles", lambda _: ())
    backend = CudaBackend(Card(*card))
    capacity = choose_capacity(EngineSettings(), model, backend)
    assert capacity.context >= 4096
    with closing(backend.load(model.network, capacity.limits)):
        assert backend.free_memory() >= 200 << 20  # for the kernels and their graphs


@pytest.mark.parametrize(
    ("gigabytes", "context", "has_likely"), [(8, None, None), (8, 8192, False), (12, None, True)]
)
def test_a_draft_head_borrows_the_tables_and_fits_beside_27b(monkeypatch, gigabytes, context, has_likely):
    """On 8 GB it would halve the context, so there it is used only if the user asks for no more."""

    def weights(columns, *rows):
        return tuple(Weight(FORMATS["Q4_0"].layout, each, columns, None) for each in rows)

    monkeypatch.setattr(Matrix, "tiles", lambda _: ())
    monkeypatch.setattr(Weight, "nbytes", 0)
    model, backend = bonsai("27B", "PTQ1_0", rotated=True), CudaBackend(Card(gigabytes, 46, (8, 6)))
    target, attention, norm = model.network, model.network.blocks[3].mixer, model.network.head.norm
    block = Block(
        Linear(weights(5120, attention.columns), norm),
        attention,
        Linear(weights(attention.rows, 5120)),
        Linear(weights(5120, 17408, 17408), norm, gated=True),
        Linear(weights(17408, 5120)),
    )
    inputs = (Linear(weights(5120, 5120), norm) for _ in range(2))
    network = HeadNetwork(target.embedding, *inputs, block, target.head)
    model.draft_head = DraftHead(replace(target, gives_hidden=True), network, network.likely_part(), 0)
    capacity = choose_capacity(settings := EngineSettings(context_length=context), model, backend)
    assert (capacity.head and capacity.head.has_likely) == has_likely and capacity.context >= (
        context or 15000
    )
    with closing(Crew(Post(), model, None, backend, capacity, settings, no_progress, perf_counter)):
        assert backend.free_memory() >= 200 << 20


def test_what_does_not_fit_is_refused_with_the_sizes():
    with pytest.raises(
        BackendError, match=r"5,6\d\d\.\d MiB of weights with .* of buffers .* 5,632\.0 MiB is free"
    ):
        choose_capacity(
            EngineSettings(), bonsai("27B", "PTQ1_0", rotated=True), CudaBackend(Card(6, 30, (7, 5)))
        )
