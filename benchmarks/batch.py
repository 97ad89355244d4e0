"""`shohin batch` and `SyncEngine.map`, beside the library with every request started at once.

    python benchmarks/batch.py smollm2-135m-q8_0.gguf

Each is a process of its own, timed from its start to its exit, and they take turns. All must give the same
answers, which have a fixed length.
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

WAYS = ("library", "map", "batch")
OPTIONS = {"temperature": 0, "ignore_eos": True}


def by_library(model: str, prompts: list[str], tokens: int) -> list[str]:
    import asyncio

    from shohin import Engine

    async def ask_all():
        async with Engine(model) as engine:
            return await asyncio.gather(
                *(engine.chat(each, max_tokens=tokens, **OPTIONS) for each in prompts)
            )

    return [result.text for result in asyncio.run(ask_all())]


def by_map(model: str, prompts: list[str], tokens: int) -> list[str]:
    from shohin import SyncEngine

    with SyncEngine(model) as engine:
        return [result.text for result in engine.map(prompts, max_tokens=tokens, **OPTIONS)]


def timed(way: str, model: str, tokens: int, source: Path) -> tuple[float, list[str]]:
    output = source.with_name("out.jsonl")
    output.unlink(missing_ok=True)
    command = [__file__, model, "--tokens", tokens, "--as-child", way, source, output]
    if way == "batch":
        flags = ["--max-tokens", tokens, "--temperature", 0, "--ignore-eos"]
        command = ["-m", "shohin", "batch", source, "-o", output, "-m", model, *flags]
    began = time.perf_counter()
    done = subprocess.run([sys.executable, *map(str, command)], capture_output=True, text=True)
    seconds = time.perf_counter() - began
    if done.returncode:
        sys.exit(done.stderr)
    return seconds, [line["text"] for line in read_lines(output)]


def read_lines(path: Path) -> list:
    return [json.loads(line) for line in path.read_bytes().splitlines()]


def write_lines(path: Path, values) -> Path:
    path.write_text("".join(json.dumps(value) + "\n" for value in values))
    return path


def compare(arguments: argparse.Namespace, folder: Path) -> None:
    prompts = [f"What is {number} plus {number * 7 % 100}?" for number in range(arguments.requests)]
    timed("library", arguments.model, 2, write_lines(folder / "warm-up.jsonl", prompts[:2]))
    source, seconds, answers = write_lines(folder / "in.jsonl", prompts), {}, []
    for _ in range(arguments.rounds):
        for way in ("library", *arguments.ways):
            taken, texts = timed(way, arguments.model, arguments.tokens, source)
            seconds.setdefault(way, []).append(taken)
            answers.append(texts)
    for way, taken in seconds.items():
        share = median(first / own for first, own in zip(seconds["library"], taken, strict=True))
        print(f"{way:8} {len(prompts) / median(taken):7.1f} requests/s, {share:6.1%} of the library's")
    if any(texts != answers[0] for texts in answers):
        sys.exit("the answers differ")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("--requests", type=int, default=1000)
    parser.add_argument("--tokens", type=int, default=16, help="in each answer")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--ways", nargs="+", choices=WAYS[1:], default=WAYS[1:])
    parser.add_argument("--as-child", nargs=3, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.as_child:
        way, source, output = arguments.as_child
        ask = by_library if way == "library" else by_map
        texts = ask(arguments.model, read_lines(Path(source)), arguments.tokens)
        write_lines(Path(output), ({"text": text} for text in texts))
    else:
        with tempfile.TemporaryDirectory() as folder:
            compare(arguments, Path(folder))


if __name__ == "__main__":
    main()
