"""Compare Shohin's accuracy with llama.cpp's, on the same GGUF files and text.

    python benchmarks/accuracy.py smollm2-*.gguf --llama-perplexity path/to/llama-perplexity
    python benchmarks/accuracy.py smollm2-q8_0.gguf --llama-perplexity path/to/llama-perplexity --kl

The perplexities must be within 1% of each other. --kl also measures what each engine loses by rounding
activations to eight bits: its mean KL divergence from the same file run in float32, on the reference
back end. Shohin's must be no greater. The exit status is 1 if either fails.
"""

import argparse
import re
import subprocess
import sys
import tempfile
from collections.abc import Iterable
from pathlib import Path

import numpy as np

from shohin import host
from shohin.kernels.registry import open_backend
from shohin.kernels.weights import Floats
from shohin.models import load_model
from shohin.models.perplexity import cut_into_chunks, predict, summarise

# Written by a model for this script, so no older one knows it by heart. Editing it voids the figures.
TEXT = Path(__file__).with_name("perplexity.txt")
TOLERANCE = 0.01
# llama.cpp saves no log-probability more than 16 below the highest, so neither engine is judged down there.
COMPARED_RANGE = 14.0


def run_peer(path: Path, text: Path, saved: Path, arguments: argparse.Namespace) -> float:
    """llama.cpp's perplexity. It leaves its tokens and log-probabilities in `saved`."""
    flags = {"-m": path, "-f": text, "--save-all-logits": saved, "-t": arguments.threads}
    flags |= {"-c": arguments.chunk_tokens, "-b": arguments.chunk_tokens, "--chunks": arguments.chunks}
    command = [arguments.llama_perplexity, "--no-warmup", *(str(word) for f in flags.items() for word in f)]
    log = subprocess.run(command, capture_output=True, text=True, errors="replace").stderr
    if not (estimate := re.search(r"Final estimate: PPL = ([\d.]+)", log)):
        sys.exit(f"llama-perplexity failed on {path}:\n{log[-2000:]}")
    return float(estimate[1])


def read_saved(saved: Path) -> tuple[list[list[int]], Iterable[Floats]]:
    with saved.open("rb") as file:
        file.seek(len(b"_logits_"))
        size, vocab_size, count = np.fromfile(file, "<i4", 3).tolist()
        chunks = np.fromfile(file, "<i4", count * size).reshape(count, size).tolist()
        record = [("scale", "<f4"), ("least", "<f4"), ("codes", "<u2", vocab_size + vocab_size % 2)]
        rows = np.fromfile(file, record)
    return chunks, (row["least"] + row["scale"] * row["codes"][:vocab_size] for row in rows)


def divergences(truths: Iterable[Floats], guesses: Iterable[Floats]) -> np.ndarray:
    """Terms of q - p, which sum to nothing over a whole vocabulary, keep each partial sum non-negative."""
    values = []
    for truth, guess in zip(truths, guesses, strict=True):
        compared = truth > truth.max() - COMPARED_RANGE
        log_p, log_q = truth[compared].astype(np.float64), guess[compared].astype(np.float64)
        values.append((np.exp(log_p) * (log_p - log_q - 1) + np.exp(log_q)).sum())
    return np.array(values)


def mean_and_error(values: np.ndarray) -> str:
    return f"{values.mean():.6f} ± {values.std(ddof=1) / np.sqrt(len(values)):.6f}"


def compare(path: Path, arguments: argparse.Namespace) -> bool:
    with tempfile.TemporaryDirectory() as folder:
        saved = Path(folder, "logits")
        theirs = run_peer(path, arguments.text, saved, arguments)
        their_chunks, their_logprobs = read_saved(saved)
    model, text = load_model(path), arguments.text.read_text(encoding="utf-8")
    chunks = cut_into_chunks(model, text, arguments.chunk_tokens)[: arguments.chunks]
    if [chunk[1:] for chunk in chunks] != [chunk[1:] for chunk in their_chunks]:  # it saves them without BOS
        sys.exit(f"{path}: the two engines tokenize the text differently")
    predictions = list(predict(model, open_backend(arguments.backend, arguments.threads), chunks))
    ours = summarise(predictions).perplexity
    print(f"{path.name}: perplexity {ours:.4f}, llama.cpp {theirs:.4f}, {ours / theirs - 1:+.2%}", flush=True)
    passed = abs(ours / theirs - 1) <= TOLERANCE
    if arguments.kl:
        exact = list(predict(model, open_backend("reference"), chunks))
        truths = [each.logprobs for each in exact]
        our_kl = divergences(truths, (each.logprobs for each in predictions))
        their_kl = divergences(truths, their_logprobs)
        print(f"  in float32: perplexity {summarise(exact).perplexity:.4f}, over {len(exact)} tokens")
        print(f"  KL divergence from that: {mean_and_error(our_kl)}, llama.cpp {mean_and_error(their_kl)}")
        passed &= bool(our_kl.mean() <= their_kl.mean())
    return passed


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("files", nargs="+", type=Path)
    parser.add_argument("--llama-perplexity", default="llama-perplexity", help="the program's path")
    parser.add_argument("--text", type=Path, default=TEXT, help="at least two chunks long")
    parser.add_argument("--chunk-tokens", type=int, default=256)
    parser.add_argument("--chunks", type=int, default=5)
    parser.add_argument("--backend", default="cpu")
    parser.add_argument("--threads", type=int, default=host.usable_cores())
    parser.add_argument("--kl", action="store_true", help="measure KL divergence from float32 too")
    arguments = parser.parse_args()
    passed = [compare(path, arguments) for path in arguments.files]
    sys.exit(0 if all(passed) else 1)


if __name__ == "__main__":
    main()
