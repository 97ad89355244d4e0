"""Record what diffusers and MLX make of tests/support/image_cases.py.

Needs Shohin's own dependencies and those of tests/support/diffusers_oracle.py:

    python -m tests.golden.make_image_goldens
"""

import tempfile
from pathlib import Path

import mlx.core as mx
import numpy as np
import torch
from diffusers.pipelines.flux2.pipeline_flux2_klein import compute_empirical_mu

from tests.support import image_cases as cases
from tests.support.diffusers_oracle import load_pipeline, mlx_noise
from tests.support.image_packs import write_tiny_pack


def stages(pipeline):
    """Latents are (height, width, channels), before the first step and after each."""
    noise = mlx_noise(cases.SEED, cases.HEIGHT, cases.WIDTH)
    latents, seen = [noise[0].permute(1, 2, 0)], {}

    def record(pipeline, step, time, tensors):
        latents.append(tensors["latents"].reshape(latents[0].shape))
        seen.update(tensors)
        return {}

    (image,) = pipeline(
        prompt=cases.PROMPT,
        height=cases.HEIGHT,
        width=cases.WIDTH,
        num_inference_steps=cases.STEPS,
        guidance_scale=1.0,
        latents=noise,
        output_type="np",
        callback_on_step_end=record,
        callback_on_step_end_tensor_inputs=["latents", "prompt_embeds"],
    ).images
    return {
        "text": seen["prompt_embeds"][0, cases.TEXT_ROWS].numpy().astype(np.float16),
        "latents": torch.stack(latents).numpy(),
        "image": pipeline.image_processor.numpy_to_pil(image)[0],
    }


def main():
    arrays = {}
    for variant, bits in cases.VARIANTS.items():
        with tempfile.TemporaryDirectory() as folder:
            pipeline = load_pipeline(write_tiny_pack(folder, bits=bits), torch.float32)
            arrays |= {f"{variant}.{stage}": values for stage, values in stages(pipeline).items()}
    for steps, tokens in cases.SCHEDULES:
        shift = compute_empirical_mu(image_seq_len=tokens, num_steps=steps)
        pipeline.scheduler.set_timesteps(sigmas=np.linspace(1, 1 / steps, steps), mu=shift)
        arrays[f"levels.{steps}.{tokens}"] = pipeline.scheduler.sigmas.numpy()
    for seed in cases.NOISE_SEEDS:
        arrays[f"noise.{seed}"] = np.array(mx.random.normal((cases.NOISE_COUNT,), key=mx.random.key(seed)))
    np.savez_compressed(Path(__file__).with_name("images.npz"), **arrays)


if __name__ == "__main__":
    main()
