"""Record what transformers, llama.cpp and mlx-vlm make of the hybrids in tests/support/hybrid_cases.py.

Needs torch, transformers, mlx-vlm, a C++ compiler and a llama.cpp that knows `prism.hadamard`, built with
shared libraries:

    python -m tests.golden.make_hybrid_goldens LLAMA_CPP_CHECKOUT LLAMA_CPP_LIBRARY_FOLDER
"""

import sys
import tempfile
from pathlib import Path

import mlx.core as mx
import mlx_vlm.utils
import numpy as np
import torch
import transformers

from shohin.models.export import convert_model
from tests.golden.make_model_goldens import llama_cpp_runner
from tests.support import hybrid_cases as cases
from tests.support.hybrid_files import write_hybrid_folder, write_hybrid_pack
from tests.support.model_cases import DRAWS, GOLDEN, PROMPT, relative_error


def transformers_logits(folder, kind=transformers.Qwen3_5ForCausalLM):
    with torch.no_grad():
        model = kind.from_pretrained(folder, dtype=torch.float32)
        return model(torch.tensor([PROMPT])).logits[0, -DRAWS:].numpy()


def mlx_vlm_logits(folder):
    model = mlx_vlm.utils.load_model(folder, strict=False).language_model  # the pack has no vision tower
    model.set_dtype(mx.float32)
    return np.array(model(mx.array([PROMPT])).logits[0, -DRAWS:].astype(mx.float32))


def main(scratch, checkout, libraries):
    logits, llama_cpp_logits = {}, llama_cpp_runner(scratch, checkout, libraries)
    for name, options in cases.MODELS.items():
        logits[f"transformers {name}"] = transformers_logits(write_hybrid_folder(scratch / name, **options))
    whole = write_hybrid_folder(scratch / "multimodal", multimodal=True)
    logits["transformers multimodal"] = transformers_logits(
        whole, transformers.Qwen3_5ForConditionalGeneration
    )
    for case in cases.GGUFS:
        logits[f"llama.cpp {case}"] = llama_cpp_logits(cases.write_case(scratch / "model.gguf", case))
    for name, options in cases.PACKS.items():
        pack, converted = write_hybrid_pack(scratch / f"{name} pack", **options), scratch / f"{name}.gguf"
        logits[f"mlx-vlm {name}"] = mlx_vlm_logits(pack)
        convert_model(pack, converted, "f32", notify=print)
        error = relative_error(llama_cpp_logits(converted), logits[f"mlx-vlm {name}"])
        assert error < 5e-3, f"llama.cpp reads the converted {name} pack otherwise, by {error}"
    np.savez_compressed(GOLDEN / "hybrid_logits.npz", **logits)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(Path(folder), *sys.argv[1:])
