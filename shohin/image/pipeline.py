"""From a prompt to a picture, in three stages that may each have a back end of their own."""

import secrets
import time
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import msgspec
import numpy as np
from PIL import Image

from shohin.errors import BackendError, EngineError, ModelError
from shohin.image import parts
from shohin.image.model import read_image_model
from shohin.image.noise import starting_latents
from shohin.image.outcome import RenderOutcome, StageTimings
from shohin.image.prompt import TEXT_TOKENS, PromptTokens
from shohin.image.schedule import noise_levels
from shohin.image.settings import PATCH, ImageSettings, RenderOptions
from shohin.kernels.backend import Backend, Progress, no_progress
from shohin.kernels.eager import EagerOps
from shohin.kernels.layers import Linear
from shohin.kernels.resources import Resources
from shohin.kernels.weights import Floats, Weight
from shohin.models.checkpoint import Notify

_BESIDE_OTHERS = " beside the other models; a smaller kv_memory leaves more"


class _Stage:
    """One part's weights on its back end, and the seconds for which they were last in use."""

    def __init__(self, part: parts.Part, layers: Sequence[Linear], backend: Backend) -> None:
        self._title, self._layers, self.backend = part.title, layers, backend
        self.weight_bytes = sum(_bytes_of(weight) for layer in layers for weight in layer.weights)
        self._ops: EagerOps[Any] | None = None
        self.seconds = 0.0

    def load(self, progress: Progress) -> EagerOps[Any]:
        def report(task: str, done: int, total: int) -> None:
            progress(f"{task} ({self._title})", done, total)

        if self._ops is None:
            self._ops = self.backend.load_layers(self._layers, report)
        return self._ops

    @contextmanager
    def running(self, progress: Progress) -> Iterator[EagerOps[Any]]:
        ops, start = self.load(progress), time.perf_counter()
        yield ops
        self.seconds = time.perf_counter() - start

    def release(self) -> None:
        ops, self._ops = self._ops, None
        if ops is not None:
            ops.close()


class Pipeline:
    """Use it from one thread, the one that made it.

    A resident pipeline loads everything at once. Any other loads each stage when a render first reaches it,
    so the first prompt's encoder has gone before the transformer arrives.
    """

    def __init__(
        self,
        settings: ImageSettings,
        resources: Resources | None = None,
        *,
        progress: Progress = no_progress,
        notify: Notify = warnings.warn,
    ) -> None:
        self._resources = resources = resources or Resources(settings.threads)
        names = settings.text_encoder_backend, settings.dit_backend, settings.vae_backend
        backends = [resources.backend(name or settings.backend, notify) for name in names]
        self._model = model = resources.aside(partial(read_image_model, settings, progress, notify))
        self._encoder, self._dit, self._vae = self._stages = (
            _Stage(parts.TEXT_ENCODER, model.text_encoder.layers, backends[0]),
            _Stage(parts.DIT, model.dit.layers, backends[1]),
            _Stage(parts.VAE, model.vae.layers, backends[2]),
        )
        self.name = model.name
        self._resident, self._notify, self._closed = settings.resident, notify, False
        self._last_encoded: tuple[PromptTokens, Floats] | None = None
        try:
            self._claim_memory()
            for stage in self._stages if settings.resident else ():
                stage.load(progress)
        except BaseException:
            self.close()
            raise

    def render(self, prompt: str, options: RenderOptions, progress: Progress = no_progress) -> RenderOutcome:
        """`progress` is called between blocks. If it raises, only this render ends."""
        if self._closed:
            raise EngineError("the image pipeline is closed")
        seed = secrets.randbits(32) if options.seed is None else options.seed
        options = msgspec.structs.replace(options, seed=seed)
        self._check_memory(options)
        tokens = self._model.prompts.read(prompt)
        if tokens.truncated:
            self._notify(f"The prompt is too long, so it is cut: the model reads only {TEXT_TOKENS} tokens")
        try:
            latents = self._sample(self._encode(tokens, progress), seed, options, progress)
            with self._vae.running(progress) as ops:
                image = _to_image(self._model.vae.decode(ops, latents, progress))
        except MemoryError:
            raise BackendError(_too_large(options)) from None
        timings = StageTimings(*(stage.seconds for stage in self._stages))
        return RenderOutcome(image, prompt, options, timings, tokens.truncated, self.name)

    def close(self) -> None:
        self._closed, self._last_encoded = True, None
        for stage in self._stages:
            stage.release()
        self._resources.release(self)

    def _claim_memory(self) -> None:
        """The weights, and room for a picture of the usual size, so that no later model takes that."""
        resources, vae = self._resources, self._vae.backend
        for stage in self._stages:
            if resources.is_shared and stage.weight_bytes > (free := resources.unclaimed(stage.backend)):
                amounts = f"{_mib(stage.weight_bytes)} more, and {_mib(free)} is free"
                raise BackendError(f"{self.name} needs at least {amounts}{_BESIDE_OTHERS}")
            resources.claim(self, stage.backend, stage.weight_bytes)
        self._room = min(self._decoding_bytes(RenderOptions()), resources.unclaimed(vae))
        resources.claim(self, vae, self._room)
        if not self._resident and self._encoder.backend.in_main_memory == vae.in_main_memory:
            self._room += self._encoder.weight_bytes  # it has gone by then

    def _decoding_bytes(self, options: RenderOptions) -> int:
        return self._model.vae.least_bytes(options.height // PATCH, options.width // PATCH)

    def _check_memory(self, options: RenderOptions) -> None:
        """Decoding needs the most and comes last, when the system would end the process without a word."""
        needed = self._decoding_bytes(options)
        if needed > (free := self._room + self._resources.unclaimed(self._vae.backend)):
            amounts = f"decoding needs {_mib(needed)}, and {_mib(free)} is free"
            raise BackendError(
                f"{_too_large(options)}: {amounts}{_BESIDE_OTHERS * self._resources.is_shared}"
            )

    def _encode(self, tokens: PromptTokens, progress: Progress) -> Floats:
        if self._last_encoded and self._last_encoded[0] == tokens:
            self._encoder.seconds = 0.0
            return self._last_encoded[1]
        try:
            with self._encoder.running(progress) as ops:
                text = self._model.text_encoder.encode(ops, tokens, progress)
        finally:
            if not self._resident:
                self._encoder.release()
        self._last_encoded = tokens, text
        return text

    def _sample(self, text: Floats, seed: int, options: RenderOptions, progress: Progress) -> Floats:
        dit, height, width = self._model.dit, options.height // PATCH, options.width // PATCH
        with self._dit.running(progress) as ops:
            noise = starting_latents(seed, height, width, dit.head.rows)
            *_, latents = dit.denoise(ops, text, noise, noise_levels(options.steps, height * width), progress)
        return latents


def _bytes_of(weight: Weight) -> int:
    planes, *factors = weight.read(0, 1)
    return weight.rows * sum(part.nbytes for part in (*planes, *factors) if part is not None)


def _mib(size: int) -> str:
    return f"{size / 2**20:,.0f} MiB"


def _too_large(options: RenderOptions) -> str:
    return f"there is too little memory for {options.width}x{options.height}"


def _to_image(pixels: Floats) -> Image.Image:
    if not np.isfinite(pixels).all():
        raise ModelError("the model gave values that are not finite; its weights may be corrupt")
    return Image.fromarray(np.rint(255 * np.clip(pixels / 2 + 0.5, 0, 1)).astype(np.uint8))
