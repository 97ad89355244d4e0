"""Scoring a text as llama.cpp's `llama-perplexity` does, so that the figures compare.

The text is cut into chunks, each run with an empty cache. Only the second half of a chunk is scored,
so that every scored token has some context.
"""

from collections.abc import Iterable, Iterator
from contextlib import closing
from typing import NamedTuple

import msgspec
import numpy as np

from shohin.errors import BackendError, ModelError, SettingsError
from shohin.kernels.backend import Backend, Progress, no_progress
from shohin.kernels.batch import Draw, Limits, Sampler, Span
from shohin.kernels.weights import Floats
from shohin.models.model import Model

_CHUNK_TOKENS = 512  # llama.cpp's default
_MIN_CHUNK_TOKENS = 8
_STEP_TOKENS = 256
_STEP_DRAWS = 64  # each needs a row of logits


class Prediction(NamedTuple):
    token: int  # the one that the text has next
    logprobs: Floats  # of the whole vocabulary


class Perplexity(msgspec.Struct):
    perplexity: float
    standard_error: float
    scored_tokens: int


def cut_into_chunks(model: Model, text: str, size: int | None = None) -> list[list[int]]:
    """What is left after the last whole chunk is dropped. If the model wants a BOS, it starts each chunk."""
    tokens, bos = model.tokenizer.encode(text, add_bos=True), model.tokenizer.encode("", add_bos=True)
    size = size or max(_MIN_CHUNK_TOKENS, min(_CHUNK_TOKENS, model.context_length, len(tokens)))
    if not _MIN_CHUNK_TOKENS <= size <= model.context_length:
        limits = f"from {_MIN_CHUNK_TOKENS} tokens to the model's context of {model.context_length}"
        raise SettingsError(f"a chunk can have {limits}, not {size}")
    if len(tokens) < size:
        raise SettingsError(f"the text has {len(tokens)} tokens, fewer than one chunk of {size}")
    return [bos + tokens[at + len(bos) : at + size] for at in range(0, len(tokens) - size + 1, size)]


def predict(
    model: Model, backend: Backend, chunks: list[list[int]], progress: Progress = no_progress
) -> Iterator[Prediction]:
    """The model's prediction of each scored token. The chunks are of one length."""
    size, kv = len(chunks[0]), model.network.kv_shape
    kv_bytes = kv.sequence_bytes(size)
    if kv_bytes > backend.free_memory():
        raise BackendError(f"a chunk of {size} tokens needs {kv_bytes >> 20:,} MiB, more than is free")
    limits = Limits(tokens=_STEP_TOKENS, spans=1, draws=_STEP_DRAWS, context=size, kv_bytes=kv_bytes)
    with closing(backend.load(model.network, limits, progress)) as executor:
        for done, chunk in enumerate(chunks):
            for start, stop in _steps(0, size // 2, _STEP_TOKENS):
                executor.run([Span.alone(kv, chunk[start:stop], start)])
            for start, stop in _steps(size // 2, size - 1, _STEP_DRAWS):
                executor.run([Span.alone(kv, chunk[start:stop], start, [Draw(Sampler())] * (stop - start))])
                for draw, token in enumerate(chunk[start + 1 : stop + 1]):
                    yield Prediction(token, _log_softmax(executor.logits(draw)))
                progress("Scoring", done * size + stop + 1, len(chunks) * size)


def summarise(predictions: Iterable[Prediction]) -> Perplexity:
    losses = np.array([-logprobs[token] for token, logprobs in predictions], np.float64)
    perplexity = np.exp(losses.mean())
    error = perplexity * losses.std(ddof=1) / np.sqrt(len(losses))
    return Perplexity(float(perplexity), float(error), len(losses))


def _steps(start: int, stop: int, most: int) -> Iterator[tuple[int, int]]:
    return ((at, min(at + most, stop)) for at in range(start, stop, most))


def _log_softmax(logits: Floats) -> Floats:
    if not np.isfinite(logits).all():
        raise ModelError("the model's logits are not finite; `shohin validate` may find the damaged tensor")
    shifted = logits - logits.max()
    logprobs: Floats = shifted - np.log(np.exp(shifted).sum())
    return logprobs
