"""Record what transformers makes of the chats in tests/support/vision_cases.py.

It also checks that llama.cpp's converter writes the same mmproj as the tests. Needs torch and transformers:

    python -m tests.golden.make_vision_goldens LLAMA_CPP_CHECKOUT
"""

import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import torch
import transformers
from transformers.models.idefics3.image_processing_pil_idefics3 import Idefics3ImageProcessorPil
from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import Qwen2VLImageProcessorPil, smart_resize

from shohin.models.gguf.tower import gguf_tower
from tests.support import vision_cases as cases
from tests.support import vision_files as files
from tests.support.model_cases import GOLDEN


def generated(folder, inputs):
    model = transformers.AutoModelForImageTextToText.from_pretrained(folder, dtype=torch.float32)
    options = {"do_sample": False, "output_logits": True, "return_dict_in_generate": True}
    model.generation_config.eos_token_id = None
    logits = torch.cat(model.generate(**inputs, **options, max_new_tokens=cases.STEPS).logits)
    return {"prompt": inputs["input_ids"][0].numpy(), "logprobs": logits.log_softmax(-1).numpy()}


def rendered(folder, parts):
    tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(folder)
    text = tokenizer.apply_chat_template(cases.asking(*parts), add_generation_prompt=True, tokenize=False)
    return tokenizer, text, [part for part in parts if not isinstance(part, str)]


def qwen(folder):
    tokenizer, text, images = rendered(folder, cases.PARTS)
    size = {"shortest_edge": 64 * 32**2, "longest_edge": cases.QWEN_TOKENS * 32**2}
    inputs = Qwen2VLImageProcessorPil.from_pretrained(folder, size=size)(images, return_tensors="pt")
    for count in inputs["image_grid_thw"].prod(-1) // 4:
        text = text.replace("<|image_pad|>", "\0" * count, 1)
    ids = tokenizer(text.replace("\0", "<|image_pad|>"), return_tensors="pt")["input_ids"]
    return generated(
        folder, {**inputs, "input_ids": ids, "mm_token_type_ids": (ids == files.PLACEHOLDER).int()}
    )


def smolvlm(folder, parts, tile_tokens):
    tokenizer, text, images = rendered(folder, parts)
    resizer = Idefics3ImageProcessorPil.from_pretrained(folder)
    processor = transformers.Idefics3Processor(resizer, tokenizer, image_seq_len=tile_tokens)
    return generated(folder, processor(text=text, images=images, return_tensors="pt"))


def check_mmproj(scratch, folder, checkout):
    converter = [sys.executable, f"{checkout}/convert_hf_to_gguf.py", folder, "--mmproj", "--outtype", "f32"]
    subprocess.run([*converter, "--outfile", scratch / "theirs.gguf"], check=True, capture_output=True)
    (config, theirs), (own_config, ours) = map(
        gguf_tower, (scratch / "theirs.gguf", files.write_mmproj(scratch / "ours.gguf"))
    )
    assert (config, set(theirs)) == (own_config, set(ours))
    assert all(
        np.array_equal(theirs[name].weight.to_floats(), ours[name].weight.to_floats()) for name in ours
    )


def main(scratch, checkout):
    folder = files.write_seeing_folder(scratch / "qwen35")
    check_mmproj(scratch, folder, checkout)
    real = smolvlm(cases.SMOLVLM, cases.SMOLVLM_PARTS, 64)
    real["tokens"] = np.argsort(-real["logprobs"])[:, : cases.SMOLVLM_KEPT]
    real["logprobs"] = np.take_along_axis(real["logprobs"], real["tokens"], 1)
    tiles = Idefics3ImageProcessorPil.from_pretrained(cases.SMOLVLM)
    results = {
        "qwen35": qwen(folder),
        "smolvlm": smolvlm(files.write_smolvlm_folder(scratch / "smolvlm"), cases.PARTS, 4),
        "real": real,
        "shapes": {
            "qwen35": [smart_resize(h, w, 32, 64 * 32**2, 1024 * 32**2)[::-1] for w, h in cases.SHAPES],
            "smolvlm": [tiles.get_number_of_image_patches(h, w, {}) for w, h in cases.SHAPES],
        },
    }
    arrays = {f"{name} {key}": value for name, each in results.items() for key, value in each.items()}
    np.savez_compressed(GOLDEN / "vision.npz", **arrays)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch), *sys.argv[1:])
