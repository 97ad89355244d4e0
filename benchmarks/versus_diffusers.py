"""Time Shohin and diffusers on the same image pack, by stage, each in a process of its own.

    python -m benchmarks.make_image_pack PACK
    python -m benchmarks.versus_diffusers PACK --peer-python path/to/python

The peer's Python needs torch, transformers, diffusers, accelerate and mlx. It holds one large part at a time,
which lowers its peak memory; Shohin holds all three. Loading is left out of both totals.

On a CPU without bf16 instructions the peer takes hours. --peer-steps and --peer-decode-size shorten its run,
and the figures that are then scaled up to the whole job say so.
"""

import argparse
import gc
import json
import resource
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path

PROMPT = "A bonsai tree on a stone table, in morning light"
SEED = 42
STAGES = ("text_encoding", "sampling", "decoding")


def report(name: str, value: float, note: str = "") -> None:
    print(json.dumps([name, value, note]), flush=True)


@contextmanager
def timed(name: str, scale: float = 1, sample: str = "") -> Iterator[None]:
    start = time.perf_counter()
    yield
    seconds = time.perf_counter() - start
    report(name, seconds * scale, f"ESTIMATED: {scale:g} times {seconds:.1f} s for {sample}" * (scale != 1))


def run_shohin(arguments: argparse.Namespace) -> None:
    from shohin.image.pipeline import Pipeline
    from shohin.image.settings import ImageSettings, RenderOptions

    with timed("loading"):
        pipeline = Pipeline(
            ImageSettings(model=str(arguments.pack), backend="cpu", threads=arguments.threads)
        )
    with closing(pipeline):
        options = RenderOptions(seed=SEED, steps=arguments.steps, width=arguments.size, height=arguments.size)
        timings = pipeline.render(PROMPT, options).timings
    for stage in STAGES:
        report(stage, getattr(timings, stage))


def run_diffusers(arguments: argparse.Namespace) -> None:
    import torch

    from tests.support.diffusers_oracle import load_pipeline, mlx_noise

    torch.set_num_threads(arguments.threads)
    torch.set_grad_enabled(False)
    dtype, size = getattr(torch, arguments.peer_type), arguments.size
    steps, decoded = arguments.peer_steps or arguments.steps, arguments.peer_decode_size or size

    pipeline = load_pipeline(arguments.pack, dtype, dit=False)
    with timed("text_encoding"):
        text, _ = pipeline.encode_prompt(PROMPT)
    del pipeline
    gc.collect()

    pipeline = load_pipeline(arguments.pack, dtype, text_encoder=False)
    with timed("sampling", arguments.steps / steps, f"{steps} of {arguments.steps} steps"):
        latents = pipeline(
            prompt_embeds=text,
            latents=mlx_noise(SEED, size, size).to(dtype),
            height=size,
            width=size,
            num_inference_steps=steps,
            guidance_scale=1.0,
            output_type="latent",
        ).images
    with timed("decoding", (size / decoded) ** 2, f"{decoded}x{decoded} pixels"):
        pipeline.vae.decode(latents[..., : decoded // 8, : decoded // 8])


SIDES = {"shohin": run_shohin, "diffusers": run_diffusers}


def measure(side: str, python: str, title: str) -> dict[str, tuple[float, str]]:
    """Run one side, and print its figures as they come."""
    print(title, flush=True)
    command, figures = [python, "-m", "benchmarks.versus_diffusers", *sys.argv[1:], "--side", side], {}
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        for name, value, note in map(json.loads, process.stdout or ()):
            figures[name] = value, note
            print(f"  {name:14}{value:9.2f} {'GB' if name == 'peak_memory' else 's '} {note}", flush=True)
    if process.returncode:
        sys.exit(f"{side} ended with status {process.returncode}")
    return figures


def compare(arguments: argparse.Namespace) -> None:
    job = f"{arguments.size}x{arguments.size}, {arguments.steps} steps, {arguments.threads} threads"
    ours = measure("shohin", sys.executable, f"Shohin: {job}")
    if arguments.peer_python is None:
        return
    peer = measure("diffusers", arguments.peer_python, f"diffusers in {arguments.peer_type}: {job}")
    print("Shohin against diffusers")
    for name, stages in {**{stage: [stage] for stage in STAGES}, "total": STAGES}.items():
        mine, theirs = (sum(side[stage][0] for stage in stages) for side in (ours, peer))
        label = " (ESTIMATED)" * any(peer[stage][1] for stage in stages)
        print(f"  {name:14}{mine:9.2f} s against {theirs:9.2f}: {theirs / mine:.2f}x{label}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("pack", type=Path)
    parser.add_argument("--size", type=int, default=512)
    parser.add_argument("--steps", type=int, default=4)
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--peer-python", help="without it, only Shohin is timed")
    parser.add_argument("--peer-type", choices=("bfloat16", "float32"), default="bfloat16")
    parser.add_argument("--peer-steps", type=int, help="time this many steps, and scale up")
    parser.add_argument("--peer-decode-size", type=int, help="decode a corner this wide, and scale up")
    parser.add_argument("--side", choices=SIDES, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if (arguments.peer_decode_size or 0) > arguments.size:
        parser.error("--peer-decode-size is larger than --size")
    if arguments.side is None:
        compare(arguments)
    else:
        SIDES[arguments.side](arguments)
        unit = 1 if sys.platform == "darwin" else 1024
        report("peak_memory", resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit / 1e9)


if __name__ == "__main__":
    main()
