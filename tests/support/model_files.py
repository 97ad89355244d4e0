"""Tiny model files with seeded random weights."""

import json
import struct
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from shohin.kernels.formats import FORMATS
from shohin.models.gguf.vocabulary import TokenType
from shohin.models.gguf.writer import TensorSource, write_gguf
from shohin.models.vocabulary import BYTE_CHARACTERS

CHATML = (
    "{% for message in messages %}"
    "{{ '<|im_start|>' + message.role + '\\n' + message.content + '<|im_end|>\\n' }}"
    "{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"
)

# Ids 0 to 255 are the bytes, so ASCII text without a merge in it tokenizes to its own code points.
MERGES = ["Ġ t", "h e", "Ġt he", "i n", "e r", "Ġ a", "o n", "l l", "he ll", "hell o"]
CONTROL = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
TAGS = ["<think>", "</think>", "<tool_call>", "</tool_call>"]
PIECES = [BYTE_CHARACTERS[byte] for byte in range(256)] + [merge.replace(" ", "") for merge in MERGES]
TOKENS = PIECES + CONTROL + TAGS
END_OF_TEXT, IM_START, IM_END, THINK, END_THINK = range(len(PIECES), len(PIECES) + 5)


@dataclass(frozen=True)
class TinyModel:
    architecture: str = "qwen3"
    format: str = "F32"  # of the matrices; a key of FORMATS
    layers: int = 2
    hidden: int = 128
    inner: int = 256
    heads: int = 4
    kv_heads: int = 2
    head_size: int = 32
    vocab_size: int = len(TOKENS)  # odd; a larger one is padded with unused tokens
    context_length: int = 2048
    tied: bool = False
    yarn: bool = False
    template: str | None = CHATML
    seed: int = 0

    def weights(self):
        """Float tensors under GGUF's names."""
        random = np.random.RandomState(self.seed)  # its stream is frozen, and the golden files depend on it
        queries, keys = self.heads * self.head_size, self.kv_heads * self.head_size
        block = {
            "attn_norm.weight": (self.hidden,),
            "attn_q.weight": (queries, self.hidden),
            "attn_k.weight": (keys, self.hidden),
            "attn_v.weight": (keys, self.hidden),
            "attn_output.weight": (self.hidden, queries),
            "ffn_norm.weight": (self.hidden,),
            "ffn_gate.weight": (self.inner, self.hidden),
            "ffn_up.weight": (self.inner, self.hidden),
            "ffn_down.weight": (self.hidden, self.inner),
        }
        if self.architecture == "qwen2":
            block |= {"attn_q.bias": (queries,), "attn_k.bias": (keys,), "attn_v.bias": (keys,)}
        if self.architecture == "qwen3":
            block |= {"attn_q_norm.weight": (self.head_size,), "attn_k_norm.weight": (self.head_size,)}
        shapes = {"token_embd.weight": (self.vocab_size, self.hidden), "output_norm.weight": (self.hidden,)}
        shapes |= {f"blk.{n}.{name}": shape for n in range(self.layers) for name, shape in block.items()}
        if not self.tied:
            shapes["output.weight"] = (self.vocab_size, self.hidden)

        def draw(name, shape):
            values = random.standard_normal(shape)
            if len(shape) == 2:
                return values / np.sqrt(shape[1])
            return 0.2 * values + ("norm" in name)

        return {name: draw(name, shape).astype(np.float32) for name, shape in shapes.items()}

    def tensors(self):
        return [
            TensorSource.from_floats(name, values, FORMATS[self.format if values.ndim == 2 else "F32"])
            for name, values in self.weights().items()
        ]

    def metadata(self):
        keys = {
            "block_count": self.layers,
            "context_length": self.context_length,
            "embedding_length": self.hidden,
            "feed_forward_length": self.inner,
            "attention.head_count": self.heads,
            "attention.head_count_kv": self.kv_heads,
            "attention.key_length": self.head_size,
            "attention.value_length": self.head_size,
            "attention.layer_norm_rms_epsilon": 1e-6,
            "rope.freq_base": 10000.0,
        }
        if self.yarn:
            keys["rope.scaling.type"], keys["rope.scaling.factor"] = "yarn", 4.0
            keys["rope.scaling.original_context_length"] = self.context_length // 4
        padding = [f"[PAD{token}]" for token in range(len(TOKENS), self.vocab_size)]
        kinds = (TokenType.NORMAL, TokenType.CONTROL, TokenType.USER_DEFINED, TokenType.UNUSED)
        counts = [len(part) for part in (PIECES, CONTROL, TAGS, padding)]
        return {
            "general.architecture": self.architecture,
            **{f"{self.architecture}.{key}": value for key, value in keys.items()},
            "tokenizer.ggml.model": "gpt2",
            "tokenizer.ggml.pre": "qwen2",
            "tokenizer.ggml.tokens": TOKENS + padding,
            "tokenizer.ggml.token_type": np.repeat(np.array(kinds, np.int32), counts),
            "tokenizer.ggml.merges": MERGES,
            "tokenizer.ggml.bos_token_id": END_OF_TEXT,
            "tokenizer.ggml.eos_token_id": IM_END,
            "tokenizer.chat_template": self.template,
        }


def write_tiny_model(path, *, metadata=None, edit=None, **options):
    """A GGUF file with a byte-level tokenizer and a ChatML template. `options` are TinyModel's fields.

    `metadata` overrides keys, None removing one, and `edit` maps the list of tensors to another.
    """
    model = TinyModel(**options)
    keys = {key: value for key, value in (model.metadata() | (metadata or {})).items() if value is not None}
    write_gguf(Path(path), keys, edit(model.tensors()) if edit else model.tensors())
    return path


HUGGING_FACE_MODULES = {
    "token_embd": "model.embed_tokens",
    "output_norm": "model.norm",
    "output": "lm_head",
    "attn_norm": "input_layernorm",
    "attn_output": "self_attn.o_proj",
    "ffn_norm": "post_attention_layernorm",
    **{f"attn_{part}": f"self_attn.{part}_proj" for part in "qkv"},
    **{f"attn_{part}_norm": f"self_attn.{part}_norm" for part in "qk"},
    **{f"ffn_{part}": f"mlp.{part}_proj" for part in ("gate", "up", "down")},
}
SAFETENSORS_TYPES = {"float32": "F32", "float16": "F16", "bfloat16": "BF16", "uint32": "U32", "int8": "I8"}
SAFETENSORS_TYPES["int64"] = "I64"


def hugging_face_name(name):
    *block, module, kind = name.split(".")
    return f"{f'model.layers.{block[1]}.' if block else ''}{HUGGING_FACE_MODULES[module]}.{kind}"


def write_safetensors(path, tensors):
    entries, offset = {"__metadata__": {"format": "pt"}}, 0
    for name, values in tensors.items():
        span = [offset, offset := offset + values.nbytes]
        entries[name] = {
            "dtype": SAFETENSORS_TYPES[values.dtype.name],
            "shape": values.shape,
            "data_offsets": span,
        }
    header = json.dumps(entries).encode()
    with path.open("wb") as file:
        file.write(struct.pack("<Q", len(header)) + header)
        file.writelines(values.tobytes() for values in tensors.values())


def write_tiny_folder(folder, *, config=None, edit=None, shards=1, **options):
    """The same model as a Hugging Face folder. `config` overrides fields, and `edit` maps the tensors."""
    model = TinyModel(**options)
    folder.mkdir(parents=True, exist_ok=True)
    tensors = {hugging_face_name(name): values for name, values in model.weights().items()}
    tensors = edit(tensors) if edit else tensors
    files = [f"model-{n + 1:05}-of-{shards:05}.safetensors" for n in range(shards)]
    places = {name: files[index % shards] for index, name in enumerate(tensors)}
    for file in files:
        part = {name: values for name, values in tensors.items() if places[name] == file}
        write_safetensors(folder / (file if shards > 1 else "model.safetensors"), part)
    documents = {
        "config.json": _config(model) | (config or {}),
        "tokenizer.json": tiny_tokenizer(),
        "tokenizer_config.json": {"eos_token": "<|im_end|>", "chat_template": model.template},
    }
    if shards > 1:
        documents["model.safetensors.index.json"] = {"metadata": {}, "weight_map": places}
    for name, document in documents.items():
        (folder / name).write_text(json.dumps(document, indent=1), encoding="utf-8")
    return folder


def _config(model):
    yarn = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": model.context_length // 4}
    return {
        "architectures": [f"{model.architecture.capitalize()}ForCausalLM"],
        "model_type": model.architecture,
        "num_hidden_layers": model.layers,
        "hidden_size": model.hidden,
        "intermediate_size": model.inner,
        "num_attention_heads": model.heads,
        "num_key_value_heads": model.kv_heads,
        "head_dim": model.head_size,
        "vocab_size": model.vocab_size,
        "max_position_embeddings": model.context_length,
        "rms_norm_eps": 1e-6,
        "rope_theta": 10000.0,
        "rope_scaling": yarn if model.yarn else None,
        "tie_word_embeddings": model.tied,
    }


def tiny_tokenizer():
    byte_level = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False, "use_regex": True}
    flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    return {
        "version": "1.0",
        "added_tokens": [
            {"id": TOKENS.index(text), "content": text, "special": text in CONTROL, **flags}
            for text in CONTROL + TAGS
        ],
        "pre_tokenizer": byte_level,
        "decoder": byte_level,
        "model": {
            "type": "BPE",
            "vocab": {piece: token for token, piece in enumerate(PIECES)},
            "merges": MERGES,
        },
    }
