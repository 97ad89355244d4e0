"""An encoder on its back end."""

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np

from shohin.errors import BackendError, SettingsError
from shohin.kernels.backend import Backend, Progress
from shohin.kernels.resources import Resources
from shohin.kernels.weights import Floats
from shohin.models.architectures.encoding import Input, Pack
from shohin.models.checkpoint import Notify
from shohin.models.encoder import EncoderModel, load_encoder
from shohin.retrieval.reader import Reader
from shohin.retrieval.settings import EncoderSettings

_USUAL_CONTEXT = 8192  # room for a longer input would take much memory from other models
_STEPS_PER_BATCH = 4  # a batch may be longer than a step, since it gives way as it goes


class Runner:
    """Use it from one thread, the one that made it."""

    def __init__(
        self, settings: EncoderSettings, resources: Resources, progress: Progress, notify: Notify
    ) -> None:
        self._resources = resources
        self.backend = backend = resources.backend(settings.backend, notify)
        reading = partial(read_encoder, settings, backend, progress, notify)
        self.model, self.context_length, needed = resources.aside(reading)
        self.batch_tokens = _batch_tokens(backend)
        self.reader = Reader(self.model, self.context_length)
        if needed > (free := resources.unclaimed(backend)):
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


def read_encoder(
    settings: EncoderSettings, backend: Backend, progress: Progress, notify: Notify
) -> tuple[EncoderModel, int, int]:
    """The model, its context length, and the bytes that it needs. No memory is claimed."""
    quantize = bool(settings.quantize)
    model = load_encoder(
        settings.model, pooling=settings.pooling, quantize=quantize, progress=progress, notify=notify
    )
    context = settings.context_length or min(model.context_length, _USUAL_CONTEXT)
    least = 2 + sum(map(len, (model.frame.before, model.frame.between, model.frame.after)))
    if not least <= context <= model.most_tokens:
        raise SettingsError(f"context_length: {model.name} reads from {least} to {model.most_tokens} tokens")
    floats_in_block = sum(layer.columns + layer.rows for layer in model.network.layers) // model.config.layers
    return model, context, model.weight_bytes + 4 * floats_in_block * max(_batch_tokens(backend), context)


def _batch_tokens(backend: Backend) -> int:
    return _STEPS_PER_BATCH * backend.step_tokens
