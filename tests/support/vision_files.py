"""Tiny models that see, with seeded random weights: a qwen35 in each of its forms, and a SmolVLM.

The conventions of each file are spelt out here without Shohin's readers, and the oracles read them too.
"""

import json
from dataclasses import dataclass

import numpy as np
from PIL import Image

from shohin.kernels.formats import FORMATS
from shohin.models.gguf.vocabulary import TokenType
from shohin.models.gguf.writer import TensorSource, write_gguf
from tests.support.hybrid_files import TinyHybrid, write_hybrid_folder, write_hybrid_pack, write_tiny_hybrid
from tests.support.model_files import TOKENS, tiny_tokenizer, write_tiny_folder

QWEN_TOKENS = ["<|vision_start|>", "<|image_pad|>", "<|vision_end|>"]
SMOL_TOKENS = ["<fake_token_around_image>", "<image>", "<global-img>", "<end_of_utterance>"]
SMOL_TOKENS += [f"<row_{row}_col_{column}>" for row in range(1, 7) for column in range(1, 7)]
PLACEHOLDER = len(TOKENS) + 1  # of either
_TEMPLATE = (
    "{% for message in messages %}<|im_start|>{{ message.role + '\\n' }}STRINGS"
    "{% for part in message.content if part is mapping %}"
    "{{ 'PICTURE' if part.type == 'image' else part.text }}{% endfor %}{{ '<|im_end|>\\n' }}{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"
)
QWEN_TEMPLATE = _TEMPLATE.replace("PICTURE", "".join(QWEN_TOKENS)).replace(
    "STRINGS", "{{ message.content if message.content is string }}"
)
SMOL_TEMPLATE = _TEMPLATE.replace("PICTURE", "<image>").replace("STRINGS", "")  # it drops a plain string
HYBRID = {"kinds": "DA", "vocab_size": len(TOKENS) + len(QWEN_TOKENS), "template": QWEN_TEMPLATE}
MEAN, DEVIATION = [0.45, 0.5, 0.55], [0.3, 0.4, 0.5]
_GGUF_MODULES = {
    "patch_embed.proj": "v.patch_embd",
    "pos_embed": "v.position_embd",
    "merger.norm": "v.post_ln",
    "merger.linear_fc1": "mm.0",
    "merger.linear_fc2": "mm.2",
    "blocks.": "v.blk.",
    "norm1": "ln1",
    "norm2": "ln2",
    "attn.qkv": "attn_qkv",
    "attn.proj": "attn_out",
    "mlp.linear_fc1": "ffn_up",
    "mlp.linear_fc2": "ffn_down",
}


def noise(width, height, seed=0):
    """Blotches, which survive resizing."""
    coarse = np.random.RandomState(seed).randint(0, 256, (height // 7 + 1, width // 7 + 1, 3), np.uint8)
    return Image.fromarray(coarse.repeat(7, axis=0).repeat(7, axis=1)[:height, :width])


@dataclass(frozen=True)
class TinyTower:
    """As in the real ones, neither a head nor the inner width is a multiple of 32."""

    width: int = TinyHybrid.hidden  # of the language model
    layers: int = 2
    hidden: int = 96
    heads: int = 4
    inner: int = 80
    side: int = 6  # of the table of positions
    seed: int = 0

    def qwen(self):
        hidden, inner = self.hidden, self.inner
        block = {"norm1": (hidden,), "norm2": (hidden,), "attn.qkv": (3 * hidden, hidden)}
        block |= {"attn.proj": (hidden, hidden), "mlp.linear_fc1": (inner, hidden)}
        block |= {"mlp.linear_fc2": (hidden, inner)}
        shapes = {"patch_embed.proj": (hidden, 3, 2, 16, 16), "merger.norm": (hidden,)}
        shapes |= {
            "merger.linear_fc1": (4 * hidden, 4 * hidden),
            "merger.linear_fc2": (self.width, 4 * hidden),
        }
        shapes |= {f"blocks.{n}.{name}": shape for n in range(self.layers) for name, shape in block.items()}
        return self._draw(shapes, {"pos_embed": (self.side**2, hidden)})

    def smol(self):
        """Its patches are 14 pixels to a side, so their width needs padding too."""
        hidden, inner = self.hidden, self.inner
        block = {f"self_attn.{part}_proj": (hidden, hidden) for part in ("q", "k", "v", "out")}
        block |= {"layer_norm1": (hidden,), "layer_norm2": (hidden,)}
        block |= {"mlp.fc1": (inner, hidden), "mlp.fc2": (hidden, inner)}
        shapes = {"embeddings.patch_embedding": (hidden, 3, 14, 14), "post_layernorm": (hidden,)}
        shapes |= {f"encoder.layers.{n}.{k}": shape for n in range(self.layers) for k, shape in block.items()}
        unbiased = {"vision_model.embeddings.position_embedding": (self.side**2, hidden)}
        unbiased |= {"connector.modality_projection.proj": (self.width, 9 * hidden)}
        return self._draw({f"vision_model.{name}": shape for name, shape in shapes.items()}, unbiased)

    def _draw(self, biased, unbiased):
        random, tensors = np.random.RandomState(self.seed), {}  # the golden files depend on its stream
        for name, shape in (biased | unbiased).items():
            values = random.standard_normal(shape).astype(np.float32)
            fan_in = 1 if "pos" in name else np.prod(shape[1:])
            tensors[f"{name}.weight"] = values / np.float32(fan_in**0.5) if shape[1:] else 1 + 0.2 * values
            if name in biased:
                tensors[f"{name}.bias"] = 0.2 * random.standard_normal(shape[0]).astype(np.float32)
        return tensors


def write_mmproj(path, *, format="F32", metadata=None, edit=None, **options):
    """qwen35's tower as llama.cpp's converter writes it. `options` are TinyTower's fields."""
    tower, tensors = TinyTower(**options), {}
    for name, values in tower.qwen().items():
        for theirs, ours in _GGUF_MODULES.items():
            name = name.replace(theirs, ours)
        tensors |= (
            {name: values[:, :, 0], f"{name}.1": values[:, :, 1]} if values.ndim == 5 else {name: values}
        )
    keys = {
        "block_count": tower.layers,
        "embedding_length": tower.hidden,
        "feed_forward_length": tower.inner,
        "attention.head_count": tower.heads,
        "attention.layer_norm_epsilon": 1e-6,
        "projection_dim": tower.width,
        "patch_size": 16,
        "image_size": 16 * tower.side,
        "spatial_merge_size": 2,
        "image_mean": np.float32(MEAN),
        "image_std": np.float32(DEVIATION),
        "is_deepstack_layers": np.zeros(tower.layers, bool),
    }
    keys = {f"clip.vision.{key}": value for key, value in keys.items()} | {"general.architecture": "clip"}
    keys |= {"clip.has_vision_encoder": True, "clip.projector_type": "qwen3vl_merger", "clip.use_gelu": True}

    def source(name, values):
        is_matrix = values.ndim == 2 and "position" not in name
        form = FORMATS[format if is_matrix else "F32"]
        form = FORMATS["F16"] if values.shape[-1] % form.block_size else form
        rows = np.ascontiguousarray(values).reshape(-1, values.shape[-1])
        return TensorSource(name, values.shape, form, lambda: [form.encode(rows)])

    tensors = edit(tensors) if edit else tensors
    write_gguf(path, keys | (metadata or {}), [source(*each) for each in tensors.items()])
    return path


def write_seeing_model(folder, *, format="F32", metadata=None, **options):
    """A rotated qwen35 GGUF file, with its mmproj beside it. A picture takes at least 64 tokens."""
    folder.mkdir(parents=True, exist_ok=True)
    kinds = TinyHybrid().metadata()["tokenizer.ggml.token_type"]
    metadata = (metadata or {}) | {
        "tokenizer.ggml.tokens": TOKENS + QWEN_TOKENS,
        "tokenizer.ggml.token_type": np.append(kinds, np.int32([TokenType.CONTROL] * len(QWEN_TOKENS))),
    }
    write_mmproj(folder / "tiny-mmproj-F32.gguf")
    return write_tiny_hybrid(
        folder / f"tiny-{format}.gguf", format=format, metadata=metadata, **HYBRID | options
    )


def write_seeing_folder(folder, *, is_pack=False):
    """The same model as transformers has it, or as an MLX pack."""
    tower = TinyTower()
    own = {f"{'vision_tower' if is_pack else 'model.visual'}.{k}": v for k, v in tower.qwen().items()}
    own = {k: np.moveaxis(v, 1, -1) if is_pack and v.ndim == 5 else v for k, v in own.items()}
    if is_pack:
        write_hybrid_pack(folder, edit=lambda tensors: tensors | own, **HYBRID)
    else:
        write_hybrid_folder(folder, multimodal=True, edit=lambda tensors: tensors | own, **HYBRID)
    vision = {
        "model_type": "qwen3_5",
        "depth": tower.layers,
        "hidden_size": tower.hidden,
        "intermediate_size": tower.inner,
        "num_heads": tower.heads,
        "out_hidden_size": tower.width,
        "num_position_embeddings": tower.side**2,
        "patch_size": 16,
        "spatial_merge_size": 2,
    }
    ids = dict(zip(("vision_start", "image", "vision_end"), range(len(TOKENS), PLACEHOLDER + 2), strict=True))
    config = json.loads((folder / "config.json").read_text()) | {f"{k}_token_id": v for k, v in ids.items()}
    size = {"shortest_edge": 64 * 32**2, "longest_edge": 16384 * 32**2}
    preprocessor = {"size": size, "patch_size": 16, "merge_size": 2, "temporal_patch_size": 2}
    preprocessor |= {"max_image_size": None}
    return _finish(folder, config | {"vision_config": vision}, preprocessor, QWEN_TOKENS)


def write_smolvlm_folder(folder):
    """A tile is 84 pixels to a side and has 4 tokens. There are up to 3 tiles along a picture."""
    tower = TinyTower()

    def edit(tensors):
        text = {name.replace("model.", "model.text_model."): each for name, each in tensors.items()}
        return text | {f"model.{name}": each for name, each in tower.smol().items()}

    size = len(TOKENS) + len(SMOL_TOKENS)
    write_tiny_folder(folder, architecture="llama", vocab_size=size, template=SMOL_TEMPLATE, edit=edit)
    vision = {
        "num_hidden_layers": tower.layers,
        "hidden_size": tower.hidden,
        "intermediate_size": tower.inner,
        "num_attention_heads": tower.heads,
        "image_size": 84,
        "patch_size": 14,
    }
    config = {
        "architectures": ["Idefics3ForConditionalGeneration"],
        "model_type": "idefics3",
        "image_token_id": PLACEHOLDER,
        "scale_factor": 3,
        "tie_word_embeddings": False,
        "text_config": json.loads((folder / "config.json").read_text()),
        "vision_config": vision,
    }
    preprocessor = {"size": {"longest_edge": 252}, "max_image_size": {"longest_edge": 84}}
    return _finish(folder, config, preprocessor, SMOL_TOKENS)


def _finish(folder, config, preprocessor, tokens):
    tokenizer = tiny_tokenizer()
    added, control = tokenizer["added_tokens"], tokenizer["added_tokens"][0]
    added += [control | {"id": token, "content": text} for token, text in enumerate(tokens, len(TOKENS))]
    preprocessor = preprocessor | {"image_mean": MEAN, "image_std": DEVIATION}
    for name, document in {
        "config": config,
        "preprocessor_config": preprocessor,
        "tokenizer": tokenizer,
    }.items():
        (folder / f"{name}.json").write_text(json.dumps(document), encoding="utf-8")
    return folder
