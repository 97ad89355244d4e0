"""diffusers' pipeline with the weights of a pack. MLX decodes them, so nothing here rests on Shohin.

Needs torch, transformers, diffusers, accelerate and mlx.
"""

import json

import diffusers
import mlx.core as mx
import numpy as np
import torch
import transformers
from accelerate import init_empty_weights


def _weights(folder, dtype, packing=None):
    stored, weights = mx.load(str(next(folder.glob("*.safetensors")))), {}
    for name in [name for name in stored if not name.endswith((".scales", ".biases"))]:
        values = stored.pop(name)
        if values.dtype == mx.uint32:
            factors = (stored.pop(name.replace(".weight", part)) for part in (".scales", ".biases"))
            scales, biases = (each.astype(mx.float32) for each in factors)
            values = mx.dequantize(values, scales, biases, packing["group_size"], packing["bits"])
        weights[name] = torch.from_numpy(np.array(values.astype(mx.float32))).to(dtype)
    mx.clear_cache()
    return weights


def _json(path):
    return json.loads(path.read_text())


def _load_dit(folder, dtype):
    with init_empty_weights():
        dit = diffusers.Flux2Transformer2DModel.from_config(_json(folder / "config.json"))
    dit.load_state_dict(_weights(folder, dtype, _json(folder / "quantization_config.json")), assign=True)
    return dit.eval()


def _load_text_encoder(folder, dtype):
    config = _json(folder / "config.json")
    weights = _weights(folder, dtype, config.pop("quantization"))
    del config["quantization_config"]
    with init_empty_weights():
        encoder = transformers.Qwen3ForCausalLM(transformers.Qwen3Config(**config))
    encoder.load_state_dict(weights | {"lm_head.weight": weights["model.embed_tokens.weight"]}, assign=True)
    return encoder.eval()


def load_pipeline(pack, dtype, *, text_encoder=True, dit=True):
    """At full size, the two large parts may not fit in memory together."""
    vae = diffusers.AutoencoderKLFlux2.from_config(_json(pack / "vae/config.json"))
    missing, unexpected = vae.load_state_dict(_weights(pack / "vae", dtype), strict=False)
    assert not unexpected and all(name.startswith("encoder.") for name in missing)
    pipeline = diffusers.Flux2KleinPipeline(
        scheduler=diffusers.FlowMatchEulerDiscreteScheduler.from_pretrained(pack / "scheduler"),
        vae=vae.to(dtype).eval(),
        text_encoder=_load_text_encoder(pack / "text_encoder-mlx-4bit", dtype) if text_encoder else None,
        tokenizer=transformers.PreTrainedTokenizerFast.from_pretrained(pack / "tokenizer"),
        transformer=_load_dit(pack / "transformer-packed-mflux", dtype) if dit else None,
        is_distilled=True,
    )
    pipeline.set_progress_bar_config(disable=True)
    return pipeline


def mlx_noise(seed, height, width):
    """As the MLX ports draw it, for a picture of this many pixels."""
    noise = mx.random.normal((1, 128, height // 16, width // 16), key=mx.random.key(seed))
    return torch.from_numpy(np.array(noise))
