"""An encoder on its back end. Use it from one thread, the one that made it."""

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np

from shohin.errors import BackendError, SettingsError
from shohin.kernels.backend import Progress
from shohin.kernels.resources import Resources
from shohin.kernels.weights import Floats
from shohin.models.checkpoint import Notify
from shohin.models.encoders.model import load_encoder
from shohin.models.encoders.network import Input, Pack
from shohin.retrieval.reader import Reader
from shohin.retrieval.settings import EncoderSettings

_USUAL_CONTEXT = 8192  # room for a longer input would take much memory from other models
_STEPS_PER_BATCH = 4  # a batch may be longer than a step, since it gives way as it goes


class Runner:
    def __init__(
        self, settings: EncoderSettings, resources: Resources, progress: Progress, notify: Notify
    ) -> None:
        self._resources = resources
        self.backend = backend = resources.backend(settings.backend, notify)
        quantize = settings.quantize == "q8_0" or (settings.quantize == "auto" and backend.name == "cpu")
        self.model = resources.aside(
            partial(
                load_encoder,
                settings.model,
                pooling=settings.pooling,
                quantize=quantize,
                progress=progress,
                notify=notify,
            )
        )
        self.context_length = self._choose_context(settings.context_length)
        self.batch_tokens = _STEPS_PER_BATCH * backend.step_tokens
        self.reader = Reader(self.model, self.context_length)
        needed, free = self.model.weight_bytes + self._working_bytes(), resources.unclaimed(backend)
        if needed > free:
            raise BackendError(
                f"{self.model.name} needs {needed / 2**20:,.0f} MiB, and {free / 2**20:,.0f} MiB is free"
            )
        resources.claim(self, backend, needed)
        try:
            self._ops = backend.load_layers(self.model.network.layers, progress)
        except BaseException:
            resources.release(self)
            raise

    def run(self, inputs: Sequence[Input], pause: Callable[[], None]) -> list[Floats]:
        """Each input's vector, or its one logit."""
        pack = Pack(inputs)
        hidden = self.model.network.encode(self._ops, pack, pause)
        return [self.model.head.apply(rows) for rows in np.split(hidden, pack.lengths.cumsum()[:-1])]

    def close(self) -> None:
        self._resources.release(self)
        self._ops.close()

    def _choose_context(self, asked: int | None) -> int:
        model, frame = self.model, self.model.frame
        length, least = asked or min(model.context_length, _USUAL_CONTEXT), 2 + sum(map(len, frame[:3]))
        if not least <= length <= model.most_tokens:
            raise SettingsError(
                f"context_length: {model.name} reads from {least} to {model.most_tokens} tokens"
            )
        return length

    def _working_bytes(self) -> int:
        """The inputs and results of one block's layers, for the largest batch."""
        layers = self.model.network.layers
        floats = sum(layer.columns + layer.rows for layer in layers) // self.model.config.layers
        return 4 * floats * max(self.batch_tokens, self.context_length)
