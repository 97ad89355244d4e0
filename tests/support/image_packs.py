"""Bonsai Image packs in the published layout, with seeded random weights. The defaults are tiny."""

import json
from dataclasses import dataclass
from pathlib import Path

import ml_dtypes
import numpy as np

from tests.support.model_files import CHATML, TOKENS, tiny_tokenizer, write_safetensors

DIT, TEXT_ENCODER, VAE = "transformer-packed-mflux", "text_encoder-mlx-4bit", "vae"
WEIGHTS = "diffusion_pytorch_model.safetensors"
TEMPLATE = CHATML + r"{% if enable_thinking is false %}{{ '<think>\n\n</think>\n\n' }}{% endif %}"

_TERNARY_BYTES = np.array([byte for byte in range(256) if not byte & byte >> 1 & 0x55], np.uint8)


class _Tensors(dict):
    """Each matrix keeps about the size of its input, and nothing starts at a neutral value."""

    def __init__(self, *seed):
        self._random = np.random.RandomState(seed)  # its stream is frozen, and the golden files depend on it

    def vector(self, name, size, mean=0.0):
        self[name] = (mean + self._random.uniform(-0.4, 0.4, size)).astype(ml_dtypes.bfloat16)

    def dense(self, module, *shape, bias=False, gain=1.0):
        values = self._random.standard_normal(shape) * gain / np.sqrt(np.prod(shape[1:]))
        self[f"{module}.weight"] = values.astype(ml_dtypes.bfloat16)
        if bias:
            self.vector(f"{module}.bias", shape[0])

    def norm(self, module, size, bias=False):
        self.vector(f"{module}.weight", size, mean=1.0)
        if bias:
            self.vector(f"{module}.bias", size)

    def packed(self, module, rows, columns, bits, gain=1.0):
        """Binary or ternary in groups of 128, or affine in 4 bits and groups of 64."""
        random, shape = self._random, (rows, columns * bits // 8)
        if bits == 2:
            codes = _TERNARY_BYTES[random.randint(len(_TERNARY_BYTES), size=shape, dtype=np.uint8)]
        else:
            codes = np.frombuffer(random.bytes(shape[0] * shape[1]), np.uint8).reshape(shape)
        sizes = random.uniform(0.5, 1.5, (rows, columns // (64 if bits == 4 else 128))) * gain / columns**0.5
        if bits == 4:
            scales = sizes / 4.6 * random.choice([-1, 1], sizes.shape)
            biases = -scales * random.uniform(7, 8, sizes.shape)
        else:
            scales, biases = sizes * (2 if bits == 1 else 1), -sizes
        self[f"{module}.weight"] = codes.view("<u4")
        self[f"{module}.scales"] = scales.astype(ml_dtypes.bfloat16)
        self[f"{module}.biases"] = biases.astype(ml_dtypes.bfloat16)


@dataclass(frozen=True)
class ImagePack:
    bits: int = 2  # of the transformer: 2 for ternary, and 1 for binary
    double_blocks: int = 2
    single_blocks: int = 2
    heads: int = 2
    head_size: int = 64
    text_layers: int = 28  # transformers would normalise the output of the 27th if it were the last
    text_hidden: int = 64
    text_inner: int = 128
    text_heads: int = 4
    text_kv_heads: int = 2
    text_head_size: int = 32
    vocab_size: int = len(TOKENS)
    vae_widths: tuple[int, ...] = (32, 32, 64, 64)
    vae_groups: int = 8
    seed: int = 0

    def write(self, folder, edit=None):
        """`edit(part, tensors)` may change the tensors of DIT, TEXT_ENCODER or VAE in place."""
        folder = Path(folder)
        for name, document in self._documents().items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_text(json.dumps(document, indent=1), encoding="utf-8")
        (folder / "tokenizer/chat_template.jinja").write_text(TEMPLATE, encoding="utf-8")
        for part, make in (DIT, self._dit), (TEXT_ENCODER, self._text_encoder), (VAE, self._vae):
            tensors = make()
            if edit:
                edit(part, tensors)
            write_safetensors(
                folder / part / ("model.safetensors" if part == TEXT_ENCODER else WEIGHTS), tensors
            )
        return folder

    def _dit(self):
        tensors, width = _Tensors(self.seed, 0, self.bits), self.heads * self.head_size
        tensors.dense("x_embedder", width, 128)
        tensors.dense("context_embedder", width, 3 * self.text_hidden, gain=0.5)
        tensors.dense("time_guidance_embed.timestep_embedder.linear_1", width, 256, gain=2)
        tensors.dense("time_guidance_embed.timestep_embedder.linear_2", width, width, gain=1.5)
        tensors.dense("double_stream_modulation_img.linear", 6 * width, width)
        tensors.dense("double_stream_modulation_txt.linear", 6 * width, width)
        tensors.dense("single_stream_modulation.linear", 3 * width, width)
        tensors.dense("norm_out.linear", 2 * width, width)
        tensors.dense("proj_out", 128, width)

        def head_norms(block, *names):
            for name in names:  # large enough that attention picks out a few tokens
                tensors.vector(f"{block}.attn.norm_{name}.weight", self.head_size, mean=1.5)

        for block in (f"transformer_blocks.{index}" for index in range(self.double_blocks)):
            for name in (
                "to_q",
                "to_k",
                "to_v",
                "to_out.0",
                "add_q_proj",
                "add_k_proj",
                "add_v_proj",
                "to_add_out",
            ):
                tensors.packed(f"{block}.attn.{name}", width, width, self.bits)
            for name in ("ff", "ff_context"):
                tensors.packed(f"{block}.{name}.linear_in", 6 * width, width, self.bits)
                tensors.packed(f"{block}.{name}.linear_out", width, 3 * width, self.bits)
            head_norms(block, "q", "k", "added_q", "added_k")
        for block in (f"single_transformer_blocks.{index}" for index in range(self.single_blocks)):
            tensors.packed(f"{block}.attn.to_qkv_mlp_proj", 9 * width, width, self.bits)
            tensors.packed(f"{block}.attn.to_out", width, 4 * width, self.bits)
            head_norms(block, "q", "k")
        return tensors

    def _text_encoder(self):
        tensors, hidden, size = _Tensors(self.seed, 1), self.text_hidden, self.text_head_size
        queries, keys = self.text_heads * size, self.text_kv_heads * size
        tensors.packed("model.embed_tokens", self.vocab_size, hidden, 4, gain=hidden**0.5)
        tensors.norm("model.norm", hidden)
        for layer in (f"model.layers.{index}" for index in range(self.text_layers)):
            for name, rows in ("q", queries), ("k", keys), ("v", keys):
                tensors.packed(f"{layer}.self_attn.{name}_proj", rows, hidden, 4)
            tensors.packed(f"{layer}.self_attn.o_proj", hidden, queries, 4, gain=0.4)
            for name in ("gate", "up"):
                tensors.packed(f"{layer}.mlp.{name}_proj", self.text_inner, hidden, 4)
            tensors.packed(f"{layer}.mlp.down_proj", hidden, self.text_inner, 4, gain=0.4)
            for name in ("q", "k"):
                tensors.norm(f"{layer}.self_attn.{name}_norm", size)
            for name in ("input", "post_attention"):
                tensors.norm(f"{layer}.{name}_layernorm", hidden)
        return tensors

    def _vae(self):
        tensors, channels = _Tensors(self.seed, 2), self.vae_widths[-1]

        def resnet(name, inputs, outputs):
            for index, width in (1, inputs), (2, outputs):
                tensors.norm(f"{name}.norm{index}", width, bias=True)
                tensors.dense(f"{name}.conv{index}", outputs, width, 3, 3, bias=True)
            if inputs != outputs:
                tensors.dense(f"{name}.conv_shortcut", outputs, inputs, 1, 1, bias=True)

        tensors.vector("bn.running_mean", 128)
        tensors.vector("bn.running_var", 128, mean=0.5)
        tensors["bn.num_batches_tracked"] = np.array(400_000, np.int64)
        tensors.dense("encoder.conv_in", self.vae_widths[0], 3, 3, 3, bias=True)  # stands for all the encoder
        tensors.dense("quant_conv", 64, 64, 1, 1, bias=True)
        tensors.dense("post_quant_conv", 32, 32, 1, 1, bias=True)
        tensors.dense("decoder.conv_in", channels, 32, 3, 3, bias=True)
        for index in range(2):
            resnet(f"decoder.mid_block.resnets.{index}", channels, channels)
        tensors.norm("decoder.mid_block.attentions.0.group_norm", channels, bias=True)
        for name in ("to_q", "to_k", "to_v", "to_out.0"):
            tensors.dense(f"decoder.mid_block.attentions.0.{name}", channels, channels, bias=True, gain=1.5)
        for block, width in enumerate(reversed(self.vae_widths)):
            for index in range(3):
                resnet(f"decoder.up_blocks.{block}.resnets.{index}", channels, channels := width)
            if block < 3:
                tensors.dense(f"decoder.up_blocks.{block}.upsamplers.0.conv", width, width, 3, 3, bias=True)
        tensors.norm("decoder.conv_norm_out", channels, bias=True)
        tensors.dense("decoder.conv_out", 3, channels, 3, 3, bias=True, gain=0.7)
        return tensors

    def _documents(self):
        packing = {"group_size": 64, "bits": 4}
        return {
            "model_index.json": {"_class_name": "Flux2KleinPipeline"},
            f"{DIT}/config.json": {
                "_class_name": "Flux2Transformer2DModel",
                "num_layers": self.double_blocks,
                "num_single_layers": self.single_blocks,
                "num_attention_heads": self.heads,
                "attention_head_dim": self.head_size,
                "in_channels": 128,
                "out_channels": None,
                "joint_attention_dim": 3 * self.text_hidden,
                "mlp_ratio": 3.0,
                "axes_dims_rope": [self.head_size // 4] * 4,
                "rope_theta": 2000,
                "eps": 1e-6,
                "patch_size": 1,
                "timestep_guidance_channels": 256,
                "guidance_embeds": False,
                "enable_time_sign_embed": False,
                "musubi_block_swap_device": "cpu",
                "musubi_blocks_to_swap": 0,
            },
            f"{DIT}/quantization_config.json": {
                "format": "mlx-packed-affine",
                "solver": "ternary" if self.bits == 2 else "binary",
                "bits": self.bits,
                "group_size": 128,
                "scale_dtype": "bfloat16",
            },
            f"{TEXT_ENCODER}/config.json": {
                "model_type": "qwen3",
                "hidden_size": self.text_hidden,
                "intermediate_size": self.text_inner,
                "num_hidden_layers": self.text_layers,
                "num_attention_heads": self.text_heads,
                "num_key_value_heads": self.text_kv_heads,
                "head_dim": self.text_head_size,
                "vocab_size": self.vocab_size,
                "max_position_embeddings": 40960,
                "rope_theta": 1000000,
                "rope_scaling": None,
                "rms_norm_eps": 1e-6,
                "attention_bias": False,
                "tie_word_embeddings": True,
                "quantization": packing,
                "quantization_config": packing,
            },
            f"{TEXT_ENCODER}/tokenizer.json": tiny_tokenizer(),
            "tokenizer/tokenizer.json": tiny_tokenizer(),
            "tokenizer/tokenizer_config.json": {"eos_token": "<|im_end|>", "pad_token": "<|endoftext|>"},
            f"{VAE}/config.json": {
                "_class_name": "AutoencoderKLFlux2",
                "block_out_channels": self.vae_widths,
                "layers_per_block": 2,
                "latent_channels": 32,
                "norm_num_groups": self.vae_groups,
                "act_fn": "silu",
                "patch_size": [2, 2],
                "batch_norm_eps": 1e-4,
                "use_post_quant_conv": True,
                "mid_block_add_attention": True,
            },
            "scheduler/scheduler_config.json": {
                "_class_name": "FlowMatchEulerDiscreteScheduler",
                "use_dynamic_shifting": True,
                "time_shift_type": "exponential",
                "num_train_timesteps": 1000,
                "shift_terminal": None,
                "shift": 3.0,
                "base_shift": 0.5,
                "max_shift": 1.15,
            },
        }


def write_tiny_pack(folder, *, edit=None, **options):
    """`options` are ImagePack's fields."""
    return ImagePack(**options).write(folder, edit)
