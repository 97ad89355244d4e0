"""What the GPU back ends run: plain text, through plain attention and matrices that are not rotated."""

from collections.abc import Iterable, Iterator

from shohin.errors import BackendError
from shohin.kernels.batch import Span
from shohin.kernels.layers import Attention, DeltaNet, Linear
from shohin.kernels.weights import Weight


def require_dense(layers: Iterable[object], backend: str) -> None:
    if lacking := sorted({feature for layer in layers for feature in _beyond_dense(layer)}):
        raise BackendError(f"the {backend} back end cannot run this model, which has {', '.join(lacking)}")


def require_text(spans: Iterable[Span], backend: str) -> None:
    if any(span.inputs for span in spans):
        raise BackendError(f"the {backend} back end takes no input rows or rope positions")


def _beyond_dense(layer: object) -> Iterator[str]:
    match layer:
        case Weight() if layer.rotation:
            yield "rotated weights"
        case Linear():
            for weight in layer.weights:
                yield from _beyond_dense(weight)
        case Attention():
            if layer.gated:
                yield "gated attention"
            if 2 * len(layer.rope.frequencies) < layer.head_size:
                yield "partial rope"
        case DeltaNet():
            yield "recurrent layers"
