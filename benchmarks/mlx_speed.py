"""Check the MLX back end on this machine, time it on dense and hybrid models, and print the docs' table.

    python benchmarks/mlx_speed.py [MODEL ...]

It runs `shohin doctor`, the back end's tests, and `shohin bench` on each model. With none named, it writes
files of Bonsai's shapes with random weights, one at a time; the largest takes 7 GB of the temporary folder.
The exit status is 1 if anything failed. A model that does not fit is no failure.
"""

import argparse
import json
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

from make_model import make_model

ROOT = Path(__file__).parents[1]
SHOHIN = [sys.executable, "-m", "shohin"]
SHAPES = [("1.7b", "q1_0"), ("8b", "q1_0"), ("2b", "pq2_0"), ("27b", "q1_0"), ("27b", "pq2_0")]
CHECKS = {
    "shohin doctor": [*SHOHIN, "doctor", "--backend", "mlx"],
    "the tests": [sys.executable, "-m", "pytest", "-q", "-m", "mlx and not ray"],
}
NO_ROOM = "is free on the mlx back end"


def random_models() -> Iterator[str]:
    for size, quant in SHAPES:
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder) / f"random-{size}-{quant}.gguf"
            make_model(path, size, quant)
            yield str(path)


def bench(model: str, options: list[str]) -> tuple[str, bool]:
    """Its row of the table, and whether all went well. Notices, as of a failed probe, are passed on."""
    command = [*SHOHIN, "bench", "--backend", "mlx", "--model", model, "--json", *options]
    result, name = subprocess.run(command, capture_output=True, text=True), Path(model).name
    print(result.stderr, end="", file=sys.stderr)
    if result.returncode:
        is_too_large = NO_ROOM in result.stderr
        return f"| {name} | {'does not fit' if is_too_large else 'failed'} | | | |", is_too_large
    speeds = json.loads(result.stdout)
    rates = (f"{speeds[f'{work}_tokens_per_second']:,.1f}" for work in ("prefill", "decode"))
    return f"| {name} | {speeds['device']} | {' | '.join(rates)} | {speeds['bandwidth_share']:.0%} |", True


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("models", nargs="*", help="anything that --model takes")
    parser.add_argument("--prompt-tokens", default="512")
    parser.add_argument("--decode-tokens", default="128")
    parser.add_argument("--no-checks", action="store_true", help="only time the models")
    arguments = parser.parse_args()

    checks = {} if arguments.no_checks else CHECKS
    failures = [name for name, command in checks.items() if subprocess.run(command, cwd=ROOT).returncode]
    options = ["--prompt-tokens", arguments.prompt_tokens, "--decode-tokens", arguments.decode_tokens]
    rows = [
        "| Model | Device | Prefill, tokens/s | Decode, tokens/s | Of the bandwidth |",
        "|---|---|--:|--:|--:|",
    ]
    for model in arguments.models or random_models():
        print(f"Timing {Path(model).name}", file=sys.stderr, flush=True)
        row, passed = bench(model, options)
        rows.append(row)
        failures += [] if passed else [Path(model).name]
    print("", *rows, sep="\n")
    if failures:
        sys.exit(f"Failed: {', '.join(failures)}")


if __name__ == "__main__":
    main()
