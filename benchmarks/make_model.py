"""Write a GGUF file of a Bonsai model's exact shape, with seeded random weights.

It costs an engine what the real model does, and llama.cpp loads it too. Its text is nonsense.

    python benchmarks/make_model.py bonsai-1.7b-q1_0.gguf --format q1_0 --llama-cpp path/to/llama.cpp
"""

import argparse
import itertools
import string
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from shohin.kernels.formats import FORMATS, Format
from shohin.kernels.weights import Bytes
from shohin.models.gguf.reader import read_metadata
from shohin.models.gguf.vocabulary import TokenType
from shohin.models.gguf.writer import TensorSource, write_gguf
from shohin.models.vocabulary import BYTE_CHARACTERS


class Shape(NamedTuple):
    layers: int
    hidden: int
    inner: int
    heads: int
    tied: bool
    rope_theta: float
    context: int


SHAPES = {
    "1.7b": Shape(28, 2048, 6144, 16, True, 1e6, 32768),
    "4b": Shape(36, 2560, 9728, 32, True, 5e6, 32768),
    "8b": Shape(36, 4096, 12288, 32, False, 1e6, 65536),
}
FILE_TYPES = {"q1_0": 40, "q2_0": 41, "tq2_0": 37}  # llama.cpp's general.file_type
KV_HEADS, HEAD_SIZE, YARN_FACTOR = 8, 128, 4
VOCAB_SIZE, ORDINARY_TOKENS = 151669, 151643
CONTROL_TOKENS = {151643: "<|endoftext|>", 151644: "<|im_start|>", 151645: "<|im_end|>"}
TAG_TOKENS = {
    151657: "<tool_call>",
    151658: "</tool_call>",
    151665: "<tool_response>",
    151666: "</tool_response>",
    151667: "<think>",
    151668: "</think>",
}
CHATML = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n{{ message.content }}<|im_end|>\n"
    "{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
ROWS_PER_PIECE = 4096
TERNARY_BYTES = np.array([b for b in range(256) if not b & b >> 1 & 0x55], np.uint8)  # no code is 3


def random_rows(form: Format, rows: int, columns: int, seed: list[int]) -> Iterator[Bytes]:
    """Random codes, with scales that keep a product's variance near its input's."""
    random = np.random.default_rng(seed)
    is_binary = form.layout.bits == 1
    scale = (columns * (1 if is_binary else 2 / 3)) ** -0.5
    for start in range(0, rows, ROWS_PER_PIECE):
        records = np.empty((min(ROWS_PER_PIECE, rows - start), columns // form.block_size), form.record)
        picks = random.integers(
            256 if is_binary else len(TERNARY_BYTES), size=records["qs"].shape, dtype=np.uint8
        )
        records["qs"] = picks if is_binary else TERNARY_BYTES[picks]
        records["d"] = scale * random.uniform(0.75, 1.25, records.shape)
        yield records.view(np.uint8)


def tensors(shape: Shape, form: Format, seed: int) -> Iterator[TensorSource]:
    hidden, queries, keys = shape.hidden, shape.heads * HEAD_SIZE, KV_HEADS * HEAD_SIZE
    block = {
        "attn_norm": (hidden,),
        "attn_q_norm": (HEAD_SIZE,),
        "attn_k_norm": (HEAD_SIZE,),
        "attn_q": (queries, hidden),
        "attn_k": (keys, hidden),
        "attn_v": (keys, hidden),
        "attn_output": (hidden, queries),
        "ffn_norm": (hidden,),
        "ffn_down": (hidden, shape.inner),
        "ffn_gate": (shape.inner, hidden),
        "ffn_up": (shape.inner, hidden),
    }
    sizes: dict[str, tuple[int, ...]] = {"token_embd": (VOCAB_SIZE, hidden), "output_norm": (hidden,)}
    sizes |= {} if shape.tied else {"output": (VOCAB_SIZE, hidden)}
    sizes |= {f"blk.{layer}.{name}": size for layer in range(shape.layers) for name, size in block.items()}
    for index, (name, size) in enumerate(sizes.items()):
        if len(size) == 1:
            yield TensorSource.from_floats(f"{name}.weight", np.ones(size, np.float32), FORMATS["F32"])
        else:
            yield TensorSource(f"{name}.weight", size, form, partial(random_rows, form, *size, [seed, index]))


def qwen_vocabulary(checkout: Path) -> tuple[list[str], list[str], str]:
    metadata = read_metadata(checkout / "models/ggml-vocab-qwen2.gguf")
    template = (checkout / "models/templates/Qwen-Qwen3-0.6B.jinja").read_text(encoding="utf-8")
    return metadata["tokenizer.ggml.tokens"][:ORDINARY_TOKENS], metadata["tokenizer.ggml.merges"], template


def synthetic_vocabulary() -> tuple[list[str], list[str], str]:
    """The bytes, and then the shortest runs of letters, with and without a leading space."""
    letters, firsts = string.ascii_lowercase, BYTE_CHARACTERS[ord(" ")] + string.ascii_lowercase
    runs = (run for length in itertools.count(1) for run in itertools.product(firsts, *[letters] * length))
    words = ["".join(run) for run in itertools.islice(runs, ORDINARY_TOKENS - 256)]
    return [*BYTE_CHARACTERS.values(), *words], [f"{word[:-1]} {word[-1]}" for word in words], CHATML


def tokenizer_metadata(pieces: list[str], merges: list[str], template: str) -> dict[str, Any]:
    added = CONTROL_TOKENS | TAG_TOKENS
    rest = [added.get(token, f"<|reserved_{token}|>") for token in range(ORDINARY_TOKENS, VOCAB_SIZE)]
    kinds = np.full(VOCAB_SIZE, TokenType.NORMAL, np.int32)
    kinds[ORDINARY_TOKENS:] = TokenType.CONTROL
    kinds[list(TAG_TOKENS)] = TokenType.USER_DEFINED
    return {
        "tokenizer.ggml.model": "gpt2",
        "tokenizer.ggml.pre": "qwen2",
        "tokenizer.ggml.tokens": pieces + rest,
        "tokenizer.ggml.token_type": kinds,
        "tokenizer.ggml.merges": merges,
        "tokenizer.ggml.bos_token_id": 151643,
        "tokenizer.ggml.eos_token_id": 151645,
        "tokenizer.ggml.add_bos_token": False,
        "tokenizer.chat_template": template,
    }


def make_model(path: Path, size: str, format_name: str, llama_cpp: Path | None = None, seed: int = 0) -> None:
    shape = SHAPES[size]
    metadata = {
        "general.architecture": "qwen3",
        "general.name": f"Random weights in the shape of Bonsai {size.upper()}",
        "general.file_type": FILE_TYPES[format_name],
        "general.quantization_version": 2,
        "qwen3.block_count": shape.layers,
        "qwen3.context_length": shape.context,
        "qwen3.embedding_length": shape.hidden,
        "qwen3.feed_forward_length": shape.inner,
        "qwen3.attention.head_count": shape.heads,
        "qwen3.attention.head_count_kv": KV_HEADS,
        "qwen3.attention.key_length": HEAD_SIZE,
        "qwen3.attention.value_length": HEAD_SIZE,
        "qwen3.attention.layer_norm_rms_epsilon": 1e-6,
        "qwen3.rope.freq_base": shape.rope_theta,
        "qwen3.rope.scaling.type": "yarn",
        "qwen3.rope.scaling.factor": float(YARN_FACTOR),
        "qwen3.rope.scaling.original_context_length": shape.context // YARN_FACTOR,
        **tokenizer_metadata(*(qwen_vocabulary(llama_cpp) if llama_cpp else synthetic_vocabulary())),
    }
    write_gguf(path, metadata, list(tensors(shape, FORMATS[format_name.upper()], seed)))


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("output", type=Path)
    parser.add_argument("--size", type=str.lower, choices=SHAPES, default="1.7b")
    parser.add_argument("--format", type=str.lower, choices=FILE_TYPES, default="q1_0")
    parser.add_argument(
        "--llama-cpp", type=Path, help="a checkout to take Qwen's vocabulary and template from"
    )
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    make_model(arguments.output, arguments.size, arguments.format, arguments.llama_cpp, arguments.seed)


if __name__ == "__main__":
    main()
