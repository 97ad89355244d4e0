"""Write a GGUF file of a Bonsai model's exact shape, with seeded random weights.

It costs an engine what the real model does, and llama.cpp loads it too, if it knows the format. Its text is
nonsense. Sizes 2b and 27b are hybrids: Bonsai 2, which is rotated, or in q1_0 the first Bonsai, which is not.
With one seed, q2_0, pq2_0 and ptq1_0 hold the same weights. Size 0.6b is Qwen3's, and the IQ formats have
random blocks; no Bonsai model has either. With --mtp, a hybrid has a draft head in Q4_0, as Bonsai 2.5 has.

    python benchmarks/make_model.py bonsai-1.7b-q1_0.gguf --format q1_0 --llama-cpp path/to/llama.cpp
"""

import argparse
import itertools
import string
from collections.abc import Iterator
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from shohin import host
from shohin.kernels import trits
from shohin.kernels.formats import FORMATS, Format
from shohin.kernels.weights import Bytes, Coding, dequantize, unpack_codes
from shohin.models.export.tensors import TARGETS, Target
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


class Hybrid(NamedTuple):
    shape: Shape
    kv_heads: int
    value_heads: int
    gate_format: str  # of ssm_alpha and ssm_beta, in Bonsai 2


class Family(NamedTuple):
    vocab_size: int
    ordinary_tokens: int
    splitter: str
    template: str  # in llama.cpp's checkout


SHAPES = {
    "0.6b": Shape(28, 1024, 3072, 16, True, 1e6, 32768),
    "1.7b": Shape(28, 2048, 6144, 16, True, 1e6, 32768),
    "4b": Shape(36, 2560, 9728, 32, True, 5e6, 32768),
    "8b": Shape(36, 4096, 12288, 32, False, 1e6, 65536),
}
KV_HEADS, HEAD_SIZE, YARN_FACTOR = 8, 128, 4
VOCAB_SIZE, ORDINARY_TOKENS = 151669, 151643
QWEN3 = Family(VOCAB_SIZE, ORDINARY_TOKENS, "qwen2", "Qwen-Qwen3-0.6B.jinja")

HYBRIDS = {
    "2b": Hybrid(Shape(24, 2048, 6144, 8, True, 1e7, 262144), 2, 16, "F32"),
    "27b": Hybrid(Shape(64, 5120, 17408, 24, False, 1e7, 262144), 4, 48, "BF16"),
}
HYBRID_HEAD_SIZE, ATTENTION_INTERVAL, KEY_HEADS, STATE_SIZE, TAPS, ROTATION_BLOCK = 256, 4, 16, 128, 4, 1024
QWEN35 = Family(248320, 248044, "qwen35", "Qwen3.5-4B.jinja")

QUANTS = ("q1_0", "q2_0", "pq2_0", "ptq1_0", "tq2_0")
IQ_QUANTS = ("iq1_s", "iq1_m", "iq2_xxs", "iq2_xs", "iq2_s", "iq3_xxs", "iq3_s", "iq4_xs")
# By their places after the ordinary tokens, which are the same in both families.
CONTROL_TOKENS = {0: "<|endoftext|>", 1: "<|im_start|>", 2: "<|im_end|>"}
CONTROL_TOKENS |= {9: "<|vision_start|>", 10: "<|vision_end|>", 12: "<|image_pad|>"}
TAG_TOKENS = {
    14: "<tool_call>",
    15: "</tool_call>",
    22: "<tool_response>",
    23: "</tool_response>",
    24: "<think>",
    25: "</think>",
}
CHATML = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n{{ message.content }}<|im_end|>\n"
    "{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
ROWS_PER_PIECE, GROUP = 512, 128
TERNARY_WORDS = np.array([w for w in range(1 << 16) if not w & w >> 1 & 0x5555], np.uint16)  # no code is 3

Sizes = dict[str, tuple[int, ...]]


def random_rows(form: Format, rows: int, columns: int, seed: list[int]) -> Iterator[Bytes]:
    """Random codes, with scales that keep a product's variance near its input's."""
    random = np.random.default_rng(seed)
    is_binary, group = form.layout.bits == 1, max(GROUP, form.block_size)
    scale = (columns * (1 if is_binary else 2 / 3)) ** -0.5
    for start in range(0, rows, ROWS_PER_PIECE):
        count = min(ROWS_PER_PIECE, rows - start)
        if is_binary:
            codes = random.integers(256, size=(count, columns // 8), dtype=np.uint8)
        else:
            picks = random.integers(len(TERNARY_WORDS), size=(count, columns // 8), dtype=np.uint16)
            codes = TERNARY_WORDS.take(picks).view(np.uint8)
        if form.layout.coding is Coding.TRITS:
            codes = trits.pack(unpack_codes((codes,), (2,)))
        scales = (scale * random.uniform(0.75, 1.25, (count, columns // group))).astype(np.float16)
        records = np.empty((count, columns // form.block_size), form.record)
        records["qs"] = codes.reshape(records["qs"].shape)
        records["d"] = scales.repeat(group // form.block_size, axis=1)
        yield records.view(np.uint8)


def random_blocks(form: Format, rows: int, columns: int, seed: list[int]) -> Iterator[Bytes]:
    """Any bytes make an IQ or Q4_0 block, once its scale is of a size that keeps the variance."""
    random = np.random.default_rng(seed)

    def draw(count: int, scale: float) -> Bytes:
        data = random.integers(256, size=(count, form.row_bytes(columns)), dtype=np.uint8)
        records, half = data.view(form.record), np.float16(scale)
        if form.name == "IQ1_M":  # its scale lies in the top nibbles of four words
            nibbles = half.view(np.uint16) >> np.arange(0, 16, 4, dtype=np.uint16)
            records["scales"] = records["scales"] & 0xFFF | nibbles << 12
        else:
            records["d"] = half
        return data

    scale = 1 / (dequantize(form.layout, form.decode(draw(8, 1))).std() * columns**0.5)
    for start in range(0, rows, ROWS_PER_PIECE):
        yield draw(min(ROWS_PER_PIECE, rows - start), scale)


def random_tensor(name: str, size: tuple[int, ...], form: Format, seed: list[int]) -> TensorSource:
    # The decays give heads memories from a token or two up to a thousand.
    ranges = {
        "ssm_a": (-16, -1),
        "ssm_dt.bias": (-7, -3),
        "ssm_conv1d.weight": (-1, 1),
        "norm.weight": (1, 1),
    }
    if bounds := next((bounds for ending, bounds in ranges.items() if name.endswith(ending)), None):
        form = FORMATS["F32"]
    elif form.layout.block:
        draw = random_blocks if form.name.lower() in (*IQ_QUANTS, "q4_0") else random_rows
        return TensorSource(name, size, form, partial(draw, form, size[0], size[1], seed))
    low, high = bounds or (-((3 / size[-1]) ** 0.5), (3 / size[-1]) ** 0.5)
    values = np.random.default_rng(seed).uniform(low, high, size).astype(np.float32)
    return TensorSource.from_floats(name, values, form)


def attention_sizes(shape: Shape, kv_heads: int, head_size: int, *, gated: bool) -> Sizes:
    hidden, queries, keys = shape.hidden, shape.heads * head_size, kv_heads * head_size
    return {
        "attn_q_norm.weight": (head_size,),
        "attn_k_norm.weight": (head_size,),
        "attn_q.weight": ((1 + gated) * queries, hidden),
        "attn_k.weight": (keys, hidden),
        "attn_v.weight": (keys, hidden),
        "attn_output.weight": (hidden, queries),
    }


def delta_net_sizes(hidden: int, heads: int) -> Sizes:
    values, channels = heads * STATE_SIZE, (2 * KEY_HEADS + heads) * STATE_SIZE
    return {
        "attn_qkv.weight": (channels, hidden),
        "attn_gate.weight": (values, hidden),
        "ssm_alpha.weight": (heads, hidden),
        "ssm_beta.weight": (heads, hidden),
        "ssm_conv1d.weight": (channels, TAPS),
        "ssm_a": (heads,),
        "ssm_dt.bias": (heads,),
        "ssm_norm.weight": (STATE_SIZE,),
        "ssm_out.weight": (hidden, values),
    }


def block_sizes(shape: Shape, mixer: Sizes, second_norm: str) -> Sizes:
    hidden = shape.hidden
    return mixer | {
        "attn_norm.weight": (hidden,),
        f"{second_norm}.weight": (hidden,),
        "ffn_down.weight": (hidden, shape.inner),
        "ffn_gate.weight": (shape.inner, hidden),
        "ffn_up.weight": (shape.inner, hidden),
    }


def decoder_sizes(shape: Shape, vocab_size: int, mixers: list[Sizes], second_norm: str) -> Sizes:
    """The blocks take `mixers` in turn."""
    hidden = shape.hidden
    sizes: Sizes = {"token_embd.weight": (vocab_size, hidden), "output_norm.weight": (hidden,)}
    sizes |= {} if shape.tied else {"output.weight": (vocab_size, hidden)}
    for layer, mixer in zip(range(shape.layers), itertools.cycle(mixers)):
        sizes |= {
            f"blk.{layer}.{name}": size for name, size in block_sizes(shape, mixer, second_norm).items()
        }
    return sizes


def decoder_keys(architecture: str, shape: Shape, kv_heads: int, head_size: int, more: Any) -> dict[str, Any]:
    keys = {
        "block_count": shape.layers,
        "context_length": shape.context,
        "embedding_length": shape.hidden,
        "feed_forward_length": shape.inner,
        "attention.head_count": shape.heads,
        "attention.head_count_kv": kv_heads,
        "attention.key_length": head_size,
        "attention.value_length": head_size,
        "attention.layer_norm_rms_epsilon": 1e-6,
        "rope.freq_base": shape.rope_theta,
        **more,
    }
    return {"general.architecture": architecture} | {f"{architecture}.{k}": v for k, v in keys.items()}


def dense_model(shape: Shape, form: Format, seed: int) -> tuple[dict[str, Any], list[TensorSource]]:
    yarn = {
        "rope.scaling.type": "yarn",
        "rope.scaling.factor": float(YARN_FACTOR),
        "rope.scaling.original_context_length": shape.context // YARN_FACTOR,
    }
    attention = attention_sizes(shape, KV_HEADS, HEAD_SIZE, gated=False)
    sizes = decoder_sizes(shape, VOCAB_SIZE, [attention], "ffn_norm")
    tensors = [random_tensor(name, size, form, [seed, n]) for n, (name, size) in enumerate(sizes.items())]
    return decoder_keys("qwen3", shape, KV_HEADS, HEAD_SIZE, yarn), tensors


def hybrid_model(hybrid: Hybrid, form: Format, seed: int) -> tuple[dict[str, Any], list[TensorSource]]:
    shape, is_rotated = hybrid.shape, form.layout.bits > 1
    more = {
        "full_attention_interval": ATTENTION_INTERVAL,
        "rope.dimension_count": HYBRID_HEAD_SIZE // 4,
        "rope.dimension_sections": np.array([11, 11, 10, 0], np.int32),
        "ssm.conv_kernel": TAPS,
        "ssm.state_size": STATE_SIZE,
        "ssm.group_count": KEY_HEADS,
        "ssm.time_step_rank": hybrid.value_heads,
        "ssm.inner_size": hybrid.value_heads * STATE_SIZE,
    }
    mixers = [delta_net_sizes(shape.hidden, hybrid.value_heads)] * (ATTENTION_INTERVAL - 1)
    mixers.append(attention_sizes(shape, hybrid.kv_heads, HYBRID_HEAD_SIZE, gated=True))
    sizes = decoder_sizes(shape, QWEN35.vocab_size, mixers, "post_attention_norm")
    tensors = []
    for index, (name, size) in enumerate(sizes.items()):
        in_floats = is_rotated and name.endswith(("ssm_alpha.weight", "ssm_beta.weight"))
        tensors.append(
            random_tensor(name, size, FORMATS[hybrid.gate_format] if in_floats else form, [seed, index])
        )
    keys = decoder_keys("qwen35", shape, hybrid.kv_heads, HYBRID_HEAD_SIZE, more)
    if is_rotated:
        keys |= rotation_keys([each for each in tensors if each.format is form], shape.tied, seed)
    return keys, tensors


def draft_head(hybrid: Hybrid, seed: int) -> tuple[dict[str, Any], list[TensorSource]]:
    shape, hidden = hybrid.shape, hybrid.shape.hidden
    attention = attention_sizes(shape, hybrid.kv_heads, HYBRID_HEAD_SIZE, gated=True)
    sizes = block_sizes(shape, attention, "post_attention_norm") | {
        "nextn.eh_proj.weight": (hidden, 2 * hidden)
    }
    sizes |= {f"nextn.{name}.weight": (hidden,) for name in ("enorm", "hnorm", "shared_head_norm")}
    tensors = [
        random_tensor(f"blk.{shape.layers}.{name}", size, FORMATS["Q4_0"], [seed, index, 1])
        for index, (name, size) in enumerate(sizes.items())
    ]
    return {"qwen35.block_count": shape.layers + 1, "qwen35.nextn_predict_layers": 1}, tensors


def rotation_keys(matrices: list[TensorSource], tied: bool, seed: int) -> dict[str, Any]:
    embedding, *others = matrices
    widths = sorted({each.shape[1] for each in matrices})
    keys = {
        "version": 2 if tied else 1,
        "tied_output": tied,
        "block_size": ROTATION_BLOCK,
        "transform": "normalized-sylvester-walsh-hadamard",
        "axis": "input-last-dimension",
        "sign_mode": "explicit",
        "sign_widths": np.array(widths, np.int32),
        "sign_values": np.random.default_rng(seed).choice(np.array([-1, 1], np.int32), sum(widths)),
        "weight_names": [each.name for each in others],
        "inverse_weight_names": [embedding.name],
        "gdn_v_grouped": True,
    }
    return {f"prism.hadamard.{key}": value for key, value in keys.items()}


def letter_runs() -> Iterator[str]:
    """The shortest first, with and without a leading space."""
    letters, firsts = string.ascii_lowercase, BYTE_CHARACTERS[ord(" ")] + string.ascii_lowercase
    for length in itertools.count(1):
        yield from map("".join, itertools.product(firsts, *[letters] * length))


def qwen_vocabulary(family: Family, checkout: Path) -> tuple[list[str], list[str], str]:
    """The checkout has only Qwen2's tokens, so runs of letters fill the rest of a larger vocabulary."""
    metadata = read_metadata(checkout / "models/ggml-vocab-qwen2.gguf")
    pieces = metadata["tokenizer.ggml.tokens"][:ORDINARY_TOKENS]
    unused = itertools.filterfalse(set(pieces).__contains__, letter_runs())
    pieces += itertools.islice(unused, family.ordinary_tokens - len(pieces))
    template = (checkout / "models/templates" / family.template).read_text(encoding="utf-8")
    return pieces, metadata["tokenizer.ggml.merges"], template


def synthetic_vocabulary(family: Family) -> tuple[list[str], list[str], str]:
    words = list(itertools.islice(letter_runs(), family.ordinary_tokens - 256))
    return [*BYTE_CHARACTERS.values(), *words], [f"{word[:-1]} {word[-1]}" for word in words], CHATML


def tokenizer_metadata(family: Family, checkout: Path | None) -> dict[str, Any]:
    pieces, merges, template = qwen_vocabulary(family, checkout) if checkout else synthetic_vocabulary(family)
    added, first = CONTROL_TOKENS | TAG_TOKENS, family.ordinary_tokens
    rest = [added.get(token - first, f"<|reserved_{token}|>") for token in range(first, family.vocab_size)]
    kinds = np.full(family.vocab_size, TokenType.NORMAL, np.int32)
    kinds[first:] = TokenType.CONTROL
    kinds[[first + place for place in TAG_TOKENS]] = TokenType.USER_DEFINED
    return {
        "tokenizer.ggml.model": "gpt2",
        "tokenizer.ggml.pre": family.splitter,
        "tokenizer.ggml.tokens": pieces + rest,
        "tokenizer.ggml.token_type": kinds,
        "tokenizer.ggml.merges": merges,
        "tokenizer.ggml.bos_token_id": first + rest.index("<|endoftext|>"),
        "tokenizer.ggml.eos_token_id": first + rest.index("<|im_end|>"),
        "tokenizer.ggml.add_bos_token": False,
        "tokenizer.chat_template": template,
    }


def drawn_ahead(tensors: list[TensorSource], pool: Executor) -> list[TensorSource]:
    """The same tensors, of which the pool draws the next few while one is written."""
    drawing: dict[int, Future[list[Bytes]]] = {}

    def pieces(index: int) -> list[Bytes]:
        for later in range(index, min(index + 4 * host.usable_cores(), len(tensors))):
            if later not in drawing:
                drawing[later] = pool.submit(list, tensors[later].pieces())
        return drawing.pop(index).result()

    return [replace(each, pieces=partial(pieces, index)) for index, each in enumerate(tensors)]


def make_model(
    path: Path, size: str, quant: str, llama_cpp: Path | None = None, seed: int = 0, *, mtp: bool = False
) -> None:
    target = Target(FORMATS[quant.upper()], None) if quant in IQ_QUANTS else TARGETS[quant]
    if size in HYBRIDS:
        family, (keys, tensors) = QWEN35, hybrid_model(HYBRIDS[size], target.format, seed)
    else:
        family, (keys, tensors) = QWEN3, dense_model(SHAPES[size], target.format, seed)
    if mtp:
        head_keys, head = draft_head(HYBRIDS[size], seed)
        keys, tensors = keys | head_keys, tensors + head
    line = "Bonsai 2" if "prism.hadamard.version" in keys else "Bonsai"
    keys["general.name"] = f"Random weights in the shape of {line} {size.upper()}"
    with ThreadPoolExecutor(host.usable_cores()) as pool:
        write_gguf(
            path, keys | target.metadata | tokenizer_metadata(family, llama_cpp), drawn_ahead(tensors, pool)
        )


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("output", type=Path)
    parser.add_argument("--size", type=str.lower, choices=[*SHAPES, *HYBRIDS], default="1.7b")
    parser.add_argument("--format", type=str.lower, choices=[*QUANTS, *IQ_QUANTS], default="q1_0")
    parser.add_argument(
        "--llama-cpp", type=Path, help="a checkout to take Qwen's vocabulary and template from"
    )
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--mtp", action="store_true", help="add a draft head")
    arguments = parser.parse_args()
    if arguments.mtp and arguments.size not in HYBRIDS:
        parser.error(f"--mtp needs the size of a hybrid: {' or '.join(HYBRIDS)}")
    make_model(
        arguments.output,
        arguments.size,
        arguments.format,
        arguments.llama_cpp,
        arguments.seed,
        mtp=arguments.mtp,
    )


if __name__ == "__main__":
    main()
