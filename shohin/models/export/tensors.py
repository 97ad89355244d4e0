"""Choosing each tensor's format, and encoding it a piece at a time."""

from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from shohin.errors import ModelError, SettingsError
from shohin.kernels.formats import FORMATS, Format
from shohin.kernels.weights import Bytes, Floats, dequantize
from shohin.models.checkpoint import Checkpoint, Notify, Tensor, is_matrix, stays_in_floats
from shohin.models.gguf.order import in_file_order
from shohin.models.gguf.writer import TensorSource
from shohin.models.validation import is_finite


class Target(NamedTuple):
    format: Format
    file_type: int | None  # llama.cpp's number for a file of mostly this format
    version: int | str = 2  # a string is OxiBonsai's mark, by which readers tell its layouts from ggml's

    @property
    def metadata(self) -> dict[str, Any]:
        file_type = {} if self.file_type is None else {"general.file_type": self.file_type}
        return {"general.quantization_version": self.version, **file_type}


TARGETS = {
    "f32": Target(FORMATS["F32"], 0),
    "f16": Target(FORMATS["F16"], 1),
    "bf16": Target(FORMATS["BF16"], 32),
    "q8_0": Target(FORMATS["Q8_0"], 7),
    "q4_0": Target(FORMATS["Q4_0"], 2),
    "q1_0": Target(FORMATS["Q1_0"], 40),
    "q2_0": Target(FORMATS["Q2_0"], 41),
    "tq1_0": Target(FORMATS["TQ1_0"], 36),
    "tq2_0": Target(FORMATS["TQ2_0"], 37),
    "pq2_0": Target(FORMATS["Q2_0_G128"], None),
    "ptq1_0": Target(FORMATS["PTQ1_0"], None),
    "tq2_0_g128": Target(FORMATS["TQ2_0_G128"], None, "TQ2_0_G128"),
    "f8_e4m3": Target(FORMATS["F8_E4M3"], None, "F8_E4M3"),
    "f8_e5m2": Target(FORMATS["F8_E5M2"], None, "F8_E5M2"),
}

_FALLBACK = FORMATS["Q8_0"]  # its blocks divide every width that a model may have
_VOCABULARY_TABLES = ("token_embd.weight", "output.weight")
_SAMPLED_ROWS = 16
_LOSSLESS = 0.01  # a relative error that rounding a scale to half precision stays well below
_NEGLIGIBLE = 1e-30  # no half-precision scale reaches such a weight, and its inverse can overflow


def choose_target(quant: str) -> Target:
    if quant.lower() not in TARGETS:
        raise SettingsError(f"cannot convert to {quant!r}; choose from {', '.join(TARGETS)}")
    return TARGETS[quant.lower()]


def encode_tensors(checkpoint: Checkpoint, target: Target, force: bool, notify: Notify) -> list[TensorSource]:
    """Nothing is encoded yet: each source does that as it is written, and may refuse then."""
    wanted, sources = target.format, []
    for name, original in checkpoint.tensors.items():
        tensor = in_file_order(name, original, checkpoint.config)
        form = _choose_format(name, tensor, wanted, force)
        pieces = partial(_pieces, tensor, form, exactly=form.layout.bits <= 2 and not force)
        sources.append(TensorSource(name, tensor.shape, form, pieces))

    if not any(each.format is wanted for each in sources):
        raise ModelError(
            f"its matrices do not divide into {wanted.name}'s blocks of {wanted.block_size} weights"
        )
    if others := [each.name for each in sources if each.format is _FALLBACK is not wanted]:
        more = f" and {len(others) - 1} more" if len(others) > 1 else ""
        notify(f"Writing {others[0]!r}{more} as {_FALLBACK.name}, for widths or values that do not fit")
    if wanted.layout.block and any(2 < t.weight.layout.bits <= 8 for t in checkpoint.tensors.values()):
        notify("The source is quantized already; its 16-bit original would give a more accurate result")
    return sources


def _choose_format(name: str, tensor: Tensor, wanted: Format, force: bool) -> Format:
    if stays_in_floats(name, tensor):
        return FORMATS[tensor.format if is_matrix(name, tensor) else "F32"]
    weight = tensor.weight
    if weight.columns % wanted.block_size:
        return _FALLBACK
    if wanted.layout.bits <= 2 and not force:  # a sample refuses most models before anything is written
        sample = dequantize(weight.layout, weight.read(0, min(_SAMPLED_ROWS, weight.rows)))
        if (error := _relative_error(sample, _encode(tensor, sample, wanted), wanted)) > _LOSSLESS:
            if name not in _VOCABULARY_TABLES:  # some ternary models keep these two in floating point
                raise ModelError(_why_not(tensor, wanted, error))
            return _FALLBACK
    return wanted


def _pieces(tensor: Tensor, form: Format, *, exactly: bool) -> Iterator[Bytes]:
    for _, blocks in tensor.weight.pieces():
        values = dequantize(tensor.weight.layout, blocks)
        encoded = _encode(tensor, values, form)
        if exactly and (error := _relative_error(values, encoded, form)) > _LOSSLESS:
            raise ModelError(_why_not(tensor, form, error))
        yield encoded


def _encode(tensor: Tensor, values: Floats, form: Format) -> Bytes:
    if not np.isfinite(values).all():
        raise ModelError(f"tensor {tensor.name!r} holds a value that is not finite")
    if form.layout.block:
        values = np.where(np.abs(values) < _NEGLIGIBLE, np.float32(0), values)
    with np.errstate(over="ignore"):
        encoded = form.encode(values)
    if not is_finite(form.layout, form.decode(encoded)):
        raise ModelError(f"tensor {tensor.name!r} holds a value that is too large for {form.name}")
    return encoded


def _relative_error(values: Floats, encoded: Bytes, form: Format) -> float:
    difference = dequantize(form.layout, form.decode(encoded)) - values
    return float(np.sqrt(np.square(difference).sum() / max(np.square(values).sum(), _NEGLIGIBLE)))


def _why_not(tensor: Tensor, form: Format, error: float) -> str:
    levels = "two" if form.layout.bits == 1 else "three"
    layout = tensor.weight.layout
    is_ternary = layout.bits <= 2 and layout.zero == 1 and form.name != "Q2_0"
    instead = "q2_0 would lose nothing" if is_ternary else "q8_0 or q4_0 would suit it"
    return (
        f"{form.name} would change tensor {tensor.name!r} by {error:.0%}: it keeps {levels} values for each "
        f"{form.block_size} weights, which ruins a model that was not trained for that; "
        f"{instead}, and --force converts anyway"
    )
