"""One tiny qwen35 model with seeded random weights, as a GGUF file, a Hugging Face folder and an MLX pack.

The conventions of each are spelt out here without Shohin's readers, and the oracles read these files too.
"""

import json
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import numpy as np

from shohin.kernels.formats import FORMATS
from shohin.models.gguf.writer import TensorSource, write_gguf
from tests.support.model_files import CHATML, TOKENS, TinyModel, tiny_tokenizer, write_safetensors

GROUP = 128
ROPE_THETA, ROPE_SHARE = 1000.0, 0.25
EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"
GATES = ("in_proj_a.weight", "in_proj_b.weight")
GGUF_NAMES = {
    EMBEDDING: "token_embd.weight",
    HEAD: "output.weight",
    "model.norm.weight": "output_norm.weight",
    "input_layernorm.weight": "attn_norm.weight",
    "post_attention_layernorm.weight": "post_attention_norm.weight",
    **{f"mlp.{part}_proj.weight": f"ffn_{part}.weight" for part in ("gate", "up", "down")},
    **{f"self_attn.{part}_proj.weight": f"attn_{part}.weight" for part in "qkv"},
    **{f"self_attn.{part}_norm.weight": f"attn_{part}_norm.weight" for part in "qk"},
    "self_attn.o_proj.weight": "attn_output.weight",
    "linear_attn.in_proj_qkv.weight": "attn_qkv.weight",
    "linear_attn.in_proj_z.weight": "attn_gate.weight",
    "linear_attn.in_proj_a.weight": "ssm_alpha.weight",
    "linear_attn.in_proj_b.weight": "ssm_beta.weight",
    "linear_attn.conv1d.weight": "ssm_conv1d.weight",
    "linear_attn.A_log": "ssm_a",
    "linear_attn.dt_bias": "ssm_dt.bias",
    "linear_attn.norm.weight": "ssm_norm.weight",
    "linear_attn.out_proj.weight": "ssm_out.weight",
}


def gguf_name(name):
    if name in GGUF_NAMES:
        return GGUF_NAMES[name]
    _, _, layer, rest = name.split(".", 3)
    return f"blk.{layer}.{GGUF_NAMES[rest]}"


def is_centred_norm(name):
    """Hugging Face stores these less one."""
    return name.endswith("norm.weight") and "linear_attn" not in name


@dataclass(frozen=True)
class TinyHybrid:
    kinds: str = "DADA"  # a D is a DeltaNet layer, and an A attends
    binary: bool = False  # or else ternary. As in Bonsai, only a binary model has low-bit gates
    block: int = 64  # of the rotation; 0 for none
    signed: bool = True
    grouped: bool = True  # the order of a rotated ssm_out's columns in GGUF
    tied: bool = False
    yarn: bool = False
    faint: bool = False  # so that epsilons show: the norms' is large, and recurrent queries and keys are tiny
    hidden: int = 128
    inner: int = 256
    heads: int = 4
    kv_heads: int = 2
    head_size: int = 64
    key_heads: int = 2
    value_heads: int = 8
    state_size: int = 32
    vocab_size: int = len(TOKENS)
    context_length: int = 2048
    template: str | None = CHATML
    seed: int = 0

    @property
    def epsilon(self):
        return 1e-3 if self.faint else 1e-6

    @property
    def values(self):
        return self.value_heads * self.state_size

    @property
    def channels(self):
        return 2 * self.key_heads * self.state_size + self.values

    @property
    def interval(self):
        """None if the attention layers are not evenly spaced."""
        period = self.kinds.index("A") + 1
        return period if self.kinds == (self.kinds[:period] * len(self.kinds))[: len(self.kinds)] else None

    def shapes(self):
        hidden, queries, keys = self.hidden, self.heads * self.head_size, self.kv_heads * self.head_size
        mixers = {
            "A": {
                "self_attn.q_proj.weight": (2 * queries, hidden),
                "self_attn.k_proj.weight": (keys, hidden),
                "self_attn.v_proj.weight": (keys, hidden),
                "self_attn.o_proj.weight": (hidden, queries),
                **{f"self_attn.{part}_norm.weight": (self.head_size,) for part in "qk"},
            },
            "D": {
                "linear_attn.in_proj_qkv.weight": (self.channels, hidden),
                "linear_attn.in_proj_z.weight": (self.values, hidden),
                **{f"linear_attn.{gate}": (self.value_heads, hidden) for gate in GATES},
                "linear_attn.conv1d.weight": (self.channels, 1, 4),
                **{f"linear_attn.{name}": (self.value_heads,) for name in ("A_log", "dt_bias")},
                "linear_attn.norm.weight": (self.state_size,),
                "linear_attn.out_proj.weight": (hidden, self.values),
            },
        }
        rest = {
            **{f"{name}_layernorm.weight": (hidden,) for name in ("input", "post_attention")},
            **{f"mlp.{part}_proj.weight": (self.inner, hidden) for part in ("gate", "up")},
            "mlp.down_proj.weight": (hidden, self.inner),
        }
        shapes = {EMBEDDING: (self.vocab_size, hidden), "model.norm.weight": (hidden,)}
        for layer, kind in enumerate(self.kinds):
            shapes |= {f"model.layers.{layer}.{name}": shape for name, shape in (mixers[kind] | rest).items()}
        return shapes | ({} if self.tied else {HEAD: (self.vocab_size, hidden)})

    def is_packed(self, name, values):
        return values.ndim == 2 and (self.binary or not name.endswith(GATES))

    def is_rotated(self, name, values):
        return bool(self.block) and values.ndim == 2 and not name.endswith(GATES)

    def signs(self, width):
        return np.random.RandomState(width).choice(np.float32([-1 if self.signed else 1, 1]), width)

    def stored(self):
        """Under Hugging Face's names and conventions, but with the matrices still rotated."""
        return dict(_stored(self))

    def plain(self):
        """The same model without a rotation: W becomes W·H·diag(s)."""
        tensors, indices = self.stored(), np.arange(self.block)
        hadamard = (-1.0) ** np.bitwise_count(indices[:, None] & indices) / np.sqrt(self.block or 1)
        for name, values in tensors.items():
            if self.is_rotated(name, values):
                turned = (values.reshape(-1, self.block) @ hadamard).reshape(values.shape)
                tensors[name] = (turned * self.signs(values.shape[1])).astype(np.float32)
                if name.endswith("out_proj.weight") and not self.grouped:
                    tensors[name] = tensors[name][:, np.argsort(self.tiling(self.state_size))]
        return tensors

    def tiling(self, size):
        """GGUF's head a·nk + b is Hugging Face's head b·r + a."""
        sharing = self.value_heads // self.key_heads
        heads = [b * sharing + a for a in range(sharing) for b in range(self.key_heads)]
        return np.array([head * size + index for head in heads for index in range(size)])

    def as_in_gguf(self, name, values):
        first = self.channels - self.values
        if name.endswith(("in_proj_qkv.weight", "conv1d.weight")):
            values = values.reshape(self.channels, -1)
            return np.vstack([values[:first], values[first:][self.tiling(self.state_size)]])
        if name.endswith("in_proj_z.weight"):
            return values[self.tiling(self.state_size)]
        if name.endswith((*GATES, "dt_bias", "A_log")):
            return (-np.exp(values) if name.endswith("A_log") else values)[self.tiling(1)]
        if name.endswith("out_proj.weight") and not self.block:
            return values.take(self.tiling(self.state_size), axis=1)
        return values + is_centred_norm(name)

    def tensors(self, format="F32"):
        return [
            TensorSource.from_floats(
                gguf_name(name),
                self.as_in_gguf(name, values),
                FORMATS[format if self.is_packed(name, values) else "F32"],
            )
            for name, values in self.stored().items()
        ]

    def metadata(self):
        shared = ("hidden", "inner", "heads", "kv_heads", "head_size", "vocab_size", "context_length", "yarn")
        sizes = {name: getattr(self, name) for name in shared}
        dense = TinyModel("qwen35", layers=len(self.kinds), template=self.template, **sizes)
        turned = int(self.head_size * ROPE_SHARE)
        keys = {
            "full_attention_interval": self.interval,
            "attention.recurrent_layers": None if self.interval else np.array([k == "D" for k in self.kinds]),
            "attention.layer_norm_rms_epsilon": self.epsilon,
            "rope.freq_base": ROPE_THETA,
            "rope.dimension_count": turned,
            "rope.dimension_sections": np.array([*self._sections(), 0], np.int32),
            "ssm.conv_kernel": 4,
            "ssm.state_size": self.state_size,
            "ssm.group_count": self.key_heads,
            "ssm.time_step_rank": self.value_heads,
            "ssm.inner_size": self.values,
        }
        return {
            **dense.metadata(),
            **{f"qwen35.{key}": value for key, value in keys.items()},
            **{f"prism.hadamard.{key}": value for key, value in self._rotation().items()},
            "tokenizer.ggml.pre": "qwen35",
        }

    def text_config(self):
        rope = {"rope_theta": ROPE_THETA, "partial_rotary_factor": ROPE_SHARE, "rope_type": "default"}
        if self.yarn:
            original = self.context_length // 4
            rope |= {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": original}
        kinds = ["linear_attention" if kind == "D" else "full_attention" for kind in self.kinds]
        return {
            "model_type": "qwen3_5_text",
            "num_hidden_layers": len(self.kinds),
            **({"full_attention_interval": self.interval} if self.interval else {"layer_types": kinds}),
            "hidden_size": self.hidden,
            "intermediate_size": self.inner,
            "num_attention_heads": self.heads,
            "num_key_value_heads": self.kv_heads,
            "head_dim": self.head_size,
            "linear_num_key_heads": self.key_heads,
            "linear_num_value_heads": self.value_heads,
            "linear_key_head_dim": self.state_size,
            "linear_value_head_dim": self.state_size,
            "linear_conv_kernel_dim": 4,
            "vocab_size": self.vocab_size,
            "max_position_embeddings": self.context_length,
            "rms_norm_eps": self.epsilon,
            "rope_parameters": rope | {"mrope_section": self._sections(), "mrope_interleaved": True},
            "tie_word_embeddings": self.tied,
        }

    def _sections(self):
        return [len(range(first, int(self.head_size * ROPE_SHARE) // 2, 3)) for first in range(3)]

    def _rotation(self):
        rotated = {name: each.shape[1] for name, each in self.stored().items() if self.is_rotated(name, each)}
        if not rotated:
            return {}
        widths = sorted(set(rotated.values()))
        signs = np.concatenate([self.signs(width) for width in widths]).astype(np.int32)
        return {
            "version": 2 if self.tied else 1,
            "tied_output": self.tied,
            "block_size": self.block,
            "transform": "normalized-sylvester-walsh-hadamard",
            "axis": "input-last-dimension",
            "sign_mode": "explicit" if self.signed else "identity",
            "sign_widths": np.array(widths, np.int32) if self.signed else None,
            "sign_values": signs if self.signed else None,
            "weight_names": [gguf_name(name) for name in rotated if name != EMBEDDING],
            "inverse_weight_names": ["token_embd.weight"],
            "gdn_v_grouped": self.grouped,
        }


@cache
def _stored(model):
    random = np.random.RandomState(model.seed)  # its stream is frozen, and the golden files depend on it

    def draw(name, shape):
        if name.endswith("A_log"):
            return random.uniform(-5, 0, shape)  # so some heads remember the whole prompt
        values = random.standard_normal(shape)
        if model.is_packed(name, values):
            scales = random.uniform(0.7, 1.5, (shape[0], shape[1] // GROUP)) / np.sqrt(shape[1])
            levels = np.sign(values) * (model.binary or np.abs(values) > 0.43)
            return levels * scales.astype(np.float16).repeat(GROUP, axis=1) + 0.0
        if model.faint and "conv1d" in name:
            values[: model.channels - model.values] *= 5e-4
        if "norm" in name:
            return 0.2 * values + (not is_centred_norm(name))
        return values / np.sqrt(shape[-1] if len(shape) > 1 else 1)

    return {name: draw(name, shape).astype(np.float32) for name, shape in model.shapes().items()}


def write_tiny_hybrid(path, *, format="F32", metadata=None, edit=None, **options):
    """A rotated GGUF file with a ChatML template. The arguments are as for `write_tiny_model`."""
    model = TinyHybrid(**options)
    keys = {key: value for key, value in (model.metadata() | (metadata or {})).items() if value is not None}
    tensors = model.tensors(format)
    write_gguf(Path(path), keys, edit(tensors) if edit else tensors)
    return path


def write_hybrid_folder(folder, *, multimodal=False, config=None, edit=None, **options):
    """What transformers runs, which knows no rotation. `config` overrides fields of the text model."""
    model = TinyHybrid(**options)
    tensors = model.plain()
    document = model.text_config() | (config or {}) | {"architectures": ["Qwen3_5ForCausalLM"]}
    if multimodal:
        tensors = {name.replace("model.", "model.language_model."): each for name, each in tensors.items()}
        unused = ("model.visual.pos_embed.weight", "mtp.fc.weight", "mtp.layers.0.input_layernorm.weight")
        tensors |= dict.fromkeys(unused, np.zeros((4, 32), np.float32))
        document = _multimodal_config(model, config)
    return _write_folder(folder, model, document, edit(tensors) if edit else tensors)


def write_hybrid_pack(folder, *, config=None, edit=None, **options):
    """An MLX pack: Bonsai 2's if it is rotated. `config` overrides fields of the outer configuration."""
    model, tensors, modules = TinyHybrid(**options), {}, []
    for name, values in model.stored().items():
        path = name.removesuffix(".weight")
        if model.is_packed(name, values):
            block, parts = model.block * model.is_rotated(name, values), _mlx_parts(values, model.binary)
            parts |= {"signs": model.signs(values.shape[1])} if block else {}
            tensors |= {f"language_model.{path}.{part}": each for part, each in parts.items()}
            modules.append({"path": path, "block": block, "embedding": name == EMBEDDING, "dtype": "float16"})
        else:
            values = values.swapaxes(1, 2) if values.ndim == 3 else values + is_centred_norm(name)
            tensors[f"language_model.{name}"] = values
    document = _multimodal_config(model, None)
    document["quantization"] = {"bits": 1 if model.binary else 2, "group_size": GROUP, "mode": "affine"}
    if model.block:
        document |= {"model_type": "prism_hadamard_qwen35", "schema_version": 2, "modules": modules}
    return _write_folder(folder, model, document | (config or {}), edit(tensors) if edit else tensors)


def _mlx_parts(values, binary):
    bits, groups = 1 if binary else 2, values.reshape(len(values), -1, GROUP)
    scales = np.abs(groups).max(axis=-1).astype(np.float16)
    codes = (
        (values > 0 if binary else np.sign(values) + 1).astype(np.uint32).reshape(len(values), -1, 32 // bits)
    )
    words = (codes << np.arange(0, 32, bits, dtype=np.uint32)).sum(axis=-1, dtype=np.uint32)
    return {"weight": words, "scales": scales * (2 if binary else 1), "biases": -scales}


def _multimodal_config(model, overrides):
    tower = {
        "depth": 1,
        "hidden_size": 32,
        "intermediate_size": 32,
        "num_heads": 2,
        "out_hidden_size": model.hidden,
    }
    return {
        "architectures": ["Qwen3_5ForConditionalGeneration"],
        "model_type": "qwen3_5",
        "text_config": model.text_config() | (overrides or {}),
        "vision_config": tower | {"model_type": "qwen3_5", "num_position_embeddings": 4},
        "tie_word_embeddings": model.tied,
    }


def _write_folder(folder, model, config, tensors):
    folder.mkdir(parents=True, exist_ok=True)
    write_safetensors(folder / "model.safetensors", tensors)
    documents = {
        "config.json": config,
        "tokenizer.json": tiny_tokenizer(),
        "tokenizer_config.json": {"eos_token": "<|im_end|>", "chat_template": model.template},
    }
    for name, document in documents.items():
        (folder / name).write_text(json.dumps(document, indent=1), encoding="utf-8")
    return folder
