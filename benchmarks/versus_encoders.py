"""Embedding speed and accuracy beside sentence-transformers and ONNX Runtime, in one process and in turn.

It needs `pip install sentence-transformers onnx onnxruntime`. The passages are cut from Python's own manual.
"""

import argparse
import statistics
import tempfile
import time
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np
import onnxruntime
from huggingface_hub import hf_hub_download
from onnxruntime.quantization import quantize_dynamic
from onnxruntime.transformers.optimizer import optimize_model
from sentence_transformers import SentenceTransformer

import shohin
from shohin.host import usable_cores

FEED = ("input_ids", "attention_mask", "token_type_ids")
RIVALS = ("sentence-transformers", "onnx", "onnx-fused", "onnx-int8", "shohin", "shohin-q8_0")

Embed = Callable[[list[str]], np.ndarray]


def passages(count: int) -> list[str]:
    """From 8 to 160 words each, with as many below 36 as above."""
    words = [word for text in topics.values() for word in text.split() if any(map(str.isalpha, word))]
    rng = np.random.default_rng(0)
    lengths = np.geomspace(8, 160, count).round().astype(int)
    starts = rng.integers(len(words) - 160, size=count)
    return [
        " ".join(words[start : start + n]) for start, n in zip(starts, rng.permutation(lengths), strict=True)
    ]


def onnx_file(repo: str, kind: str, folder: Path) -> Path:
    """As it is published, with ONNX Runtime's own fusions for BERT, or in its dynamic int8."""
    plain, path = hf_hub_download(repo, "onnx/model.onnx"), folder / f"{kind}.onnx"
    if kind == "onnx":
        return Path(plain)
    if kind == "onnx-int8" and not path.exists():
        quantize_dynamic(plain, path, per_channel=True)
    elif not path.exists():
        optimize_model(plain, "bert").save_model_to_file(str(path))
    return path


def by_onnx(path: Path, model: SentenceTransformer, batch: int) -> Embed:
    """The passages are sorted by their tokens, so that there is next to no padding."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = usable_cores()
    session = onnxruntime.InferenceSession(path, options)

    def embed(texts: list[str]) -> np.ndarray:
        rows = model.tokenizer(texts, truncation=True, max_length=model.max_seq_length)["input_ids"]
        order, vectors = np.argsort([len(row) for row in rows]), [None] * len(rows)
        for chosen in np.split(order, range(batch, len(rows), batch)):
            ids, mask = np.zeros((2, len(chosen), len(rows[chosen[-1]])), np.int64)
            for place, index in enumerate(chosen):
                ids[place, : len(rows[index])], mask[place, : len(rows[index])] = rows[index], 1
            hidden = session.run(None, dict(zip(FEED, (ids, mask, 0 * ids), strict=True)))[0]
            for place, index in enumerate(chosen):
                vectors[index] = hidden[place, : len(rows[index])].mean(axis=0)
        return np.array(vectors)

    return embed


def by_shohin(stack: ExitStack, name: str, quantize: str | None) -> Embed:
    encoder = stack.enter_context(shohin.SyncEncoder(name, backend="cpu", quantize=quantize))
    return lambda texts: encoder.embed(texts, truncate=True).vectors


def compare(rivals: dict[str, Embed], texts: list[str], rounds: int) -> None:
    seconds, vectors = {name: [] for name in rivals}, {}
    for embed in rivals.values():
        embed(texts[:8])
    for _ in range(rounds):
        for name, embed in rivals.items():
            time.sleep(0.3)  # for the last one's threads to stop spinning
            began = time.perf_counter()
            vectors[name] = embed(texts)
            seconds[name].append(time.perf_counter() - began)
    units = {name: each / np.linalg.norm(each, axis=1, keepdims=True) for name, each in vectors.items()}
    first = next(iter(rivals))
    print(f"{'':24} passages/s  least cosine with {first}")
    for name, each in units.items():
        speed = len(texts) / statistics.median(seconds[name])
        print(f"{name:24} {speed:10.1f}  {(each * units[first]).sum(axis=1).min():.6f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--model", default="sentence-transformers/all-MiniLM-L6-v2", help="one that takes the mean"
    )
    parser.add_argument("--onnx", default="Xenova/all-MiniLM-L6-v2", help="the same model in ONNX")
    parser.add_argument("--passages", type=int, default=1000)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--rivals", nargs="+", choices=RIVALS, default=RIVALS)
    parser.add_argument("--batch", type=int, default=8, help="of the peers")
    parser.add_argument("--exports", type=Path, help="a folder that keeps the ONNX files between runs")
    arguments = parser.parse_args()
    model, texts = SentenceTransformer(arguments.model), passages(arguments.passages)
    lengths = [len(ids) for ids in model.tokenizer(texts, truncation=True)["input_ids"]]
    print(f"{sum(lengths):,} tokens, from {min(lengths)} to {max(lengths)} in a passage")
    with tempfile.TemporaryDirectory() as scratch, ExitStack() as stack:
        folder, rivals = arguments.exports or Path(scratch), {}
        for name in arguments.rivals:
            if name.startswith("onnx"):
                rivals[name] = by_onnx(onnx_file(arguments.onnx, name, folder), model, arguments.batch)
            elif name.startswith("shohin"):
                rivals[name] = by_shohin(stack, arguments.model, name.partition("-")[2] or None)
            else:
                rivals[name] = lambda texts: model.encode(texts, batch_size=arguments.batch)
        compare(rivals, texts, arguments.rounds)


if __name__ == "__main__":
    main()
