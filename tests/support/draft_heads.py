"""Draft heads for the tiny hybrid, under the names that an -mtp file has for their tensors."""

import numpy as np

from shohin.kernels.formats import FORMATS
from shohin.models.gguf.writer import TensorSource
from tests.support.hybrid_files import (
    GGUF_NAMES,
    TinyHybrid,
    gguf_name,
    write_hybrid_folder,
    write_hybrid_pack,
    write_tiny_hybrid,
)
from tests.support.model_files import write_safetensors

MODEL = TinyHybrid(kinds="DA")
BLOCK = f"blk.{len(MODEL.kinds)}."
DRAFTED = [200, 31]  # after model_cases.PROMPT, whatever the head itself would guess
_TABLES = ("nextn.embed_tokens.weight", "nextn.shared_head_head.weight")
_OWN_MODULES = {
    "eh_proj": "fc",
    "enorm": "pre_fc_norm_embedding",
    "hnorm": "pre_fc_norm_hidden",
    "shared_head_norm": "norm",
}
_RESIDUALS = ("attn_output.weight", "ssm_out.weight", "ffn_down.weight")


def head_tensors(*, own_tables=False):
    """Norms are whole gains, as in GGUF. Q4_0 holds the matrices exactly."""
    hidden, random = MODEL.hidden, np.random.RandomState(7)
    shapes = {
        gguf_name(name).removeprefix("blk.1."): shape
        for name, shape in MODEL.shapes().items()
        if name.startswith("model.layers.1.")
    }
    shapes |= {f"nextn.{name}.weight": (hidden,) for name in ("enorm", "hnorm", "shared_head_norm")}
    shapes["nextn.eh_proj.weight"] = hidden, 2 * hidden
    shapes |= dict.fromkeys(_TABLES if own_tables else (), (MODEL.vocab_size, hidden))

    def draw(shape):
        if len(shape) == 1:
            return 1 + 0.2 * random.standard_normal(shape)
        levels = random.randint(-7, 8, shape)
        levels[:, ::32] = -8
        return levels * float(np.float16(0.22 / np.sqrt(shape[1])))

    return {name: draw(shape).astype(np.float32) for name, shape in shapes.items()}


def write_with_head(path, head=None, *, rotated=False, edit=list, write=write_tiny_hybrid, **options):
    """`rotated` says that the head's matrices are stored so, which makes another function of them."""
    head = head_tensors() if head is None else head
    matrices = [name for name, values in head.items() if values.ndim == 2]
    sources = [
        TensorSource.from_floats(BLOCK + name, values, FORMATS["Q4_0" if name in matrices else "F32"])
        for name, values in head.items()
    ]
    names = MODEL.metadata()["prism.hadamard.weight_names"] + [BLOCK + name for name in matrices if rotated]
    metadata = {
        "qwen35.block_count": len(MODEL.kinds) + 1,
        "qwen35.nextn_predict_layers": 1,
        "prism.hadamard.weight_names": names,
    }
    return write(
        path, kinds=MODEL.kinds, metadata=metadata, edit=lambda tensors: edit(tensors) + sources, **options
    )


def write_pack_with_head(folder):
    """The head lies apart, in 4 bits and groups of 32."""
    tensors = {}
    for name, values in head_tensors().items():
        tensors[name] = values
        if values.ndim == 2:
            scales, module = np.float16(values[:, ::32] / -8), name.removesuffix("weight")
            codes = np.uint32(values / scales.repeat(32, axis=1) + 8).reshape(len(values), -1, 8)
            words = (codes << np.arange(0, 32, 4, dtype=np.uint32)).sum(axis=-1, dtype=np.uint32)
            tensors |= {name: words, module + "scales": scales, module + "biases": -8 * scales}
    (folder / "mtp").mkdir(parents=True)
    write_safetensors(folder / "mtp/mtp-v2-head.safetensors", tensors)
    return write_hybrid_pack(folder, kinds=MODEL.kinds)


def write_folder_with_head(folder):
    """As Qwen publishes it: among the model's weights, with each gain less one."""
    names = {ours: f"mtp.layers.0.{theirs}" for theirs, ours in GGUF_NAMES.items()}
    names |= {f"nextn.{ours}.weight": f"mtp.{theirs}.weight" for ours, theirs in _OWN_MODULES.items()}
    head = {names[name]: values - (values.ndim == 1) for name, values in head_tensors().items()}
    return write_hybrid_folder(folder, kinds=MODEL.kinds, edit=lambda tensors: tensors | head)


def write_with_apt_head(path, **options):
    """A head that is often right. Each block adds little, so the last token says much about the next."""

    def fainter(tensor):
        if not tensor.name.endswith(_RESIDUALS):
            return tensor
        return TensorSource.from_floats(tensor.name, stored[tensor.name] / 64, tensor.format)

    stored = {gguf_name(name): MODEL.as_in_gguf(name, values) for name, values in MODEL.stored().items()}
    head = {name: values / (16 if name in _RESIDUALS else 1) for name, values in head_tensors().items()}
    head["nextn.eh_proj.weight"] = np.hstack([np.eye(MODEL.hidden), head["nextn.eh_proj.weight"][:, ::2] / 8])
    head["nextn.enorm.weight"] = np.ones(MODEL.hidden, np.float32)
    head["nextn.shared_head_norm.weight"] = stored["output_norm.weight"]
    return write_with_head(path, head, edit=lambda tensors: list(map(fainter, tensors)), **options)
