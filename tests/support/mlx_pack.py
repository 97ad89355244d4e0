"""SmolLM2-135M as a 4-bit MLX pack, with the very tensors that `mlx_lm.convert -q` writes."""

import json
import shutil
from pathlib import Path

import mlx.core as mx
from huggingface_hub import snapshot_download

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
PACKING = {"group_size": 64, "bits": 4}

PROMPT = [504, 3575, 282, 4649, 314, 7042]  # "The capital of France is Paris"
LOGIT_STRIDE = 32


def write_smollm2_pack(folder):
    source = Path(
        snapshot_download(SMOLLM2, allow_patterns=["model.safetensors", "config.json", "tokenizer*"])
    )
    folder.mkdir(parents=True, exist_ok=True)
    tensors = mx.load(str(source / "model.safetensors"))
    for name in [name for name, tensor in tensors.items() if tensor.ndim == 2]:
        parts = mx.quantize(tensors[name], **PACKING, stream=mx.cpu)  # a GPU might round otherwise
        module = name.removesuffix("weight")
        tensors.update(zip((name, f"{module}scales", f"{module}biases"), parts, strict=True))
    mx.save_safetensors(str(folder / "model.safetensors"), tensors, {"format": "mlx"})
    config = json.loads((source / "config.json").read_text()) | {"quantization": PACKING}
    (folder / "config.json").write_text(json.dumps(config))
    for path in source.glob("tokenizer*"):
        shutil.copyfile(path, folder / path.name)
    return folder
