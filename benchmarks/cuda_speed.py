"""Time one model on the CUDA back end, through the whole engine.

    python benchmarks/cuda_speed.py MODEL
    python benchmarks/cuda_speed.py --pytorch 1.7b

It prints tokens a second, each the median of a few runs: for one stream, for a long prompt, and for many
streams in all. Every stream samples as Bonsai's makers advise. cuda_check.py runs it for the docs' table.
"""

import argparse
import statistics
import sys
import time
from contextlib import closing
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

import anyio
import numpy as np
from filelock import ReadWriteLock
from make_model import SHAPES

from shohin import Engine, ShohinError

SAMPLING = {"temperature": 0.5, "top_k": 20, "top_p": 0.85}


class Workload(NamedTuple):
    prompt: int = 128
    answer: int = 256
    long_prompt: int = 2048
    streams: int = 32
    runs: int = 3


async def through_engine(
    model: str, load: Workload, card: ReadWriteLock, kv_memory: str | None = None
) -> list[float]:
    """Decoding is timed from the moment when every stream has its first token.

    Several processes may load side by side, but each has the card to itself while it is timed.
    """
    card.acquire_read()
    random = np.random.default_rng(0)
    # Random weights repeat themselves, which would flatter speculation.
    settings = {"speculation": "off", "kv_precision": "f16", "context_length": 2 * load.long_prompt}
    async with Engine(model, backend="cuda", kv_memory=kv_memory, **settings) as engine:

        def prompt(length: int) -> list[int]:
            tokens: list[int] = random.integers(engine.language.tokenizer.vocab_size, size=length).tolist()
            return tokens

        async def generate(streams: int) -> float:
            arrivals: list[list[float]] = [[] for _ in range(streams)]

            async def read(times: list[float]) -> None:
                async with engine.stream_complete(
                    prompt(load.prompt), max_tokens=load.answer, ignore_eos=True, **SAMPLING
                ) as stream:
                    async for delta in stream:
                        times += [time.perf_counter()] * len(delta.tokens)

            async with anyio.create_task_group() as group:
                for times in arrivals:
                    group.start_soon(read, times)
            start, end = max(times[0] for times in arrivals), max(times[-1] for times in arrivals)
            return sum(moment > start for times in arrivals for moment in times) / (end - start)

        async def first_token() -> float:
            tokens, started = prompt(load.long_prompt), time.perf_counter()
            await engine.complete(tokens, max_tokens=1)
            return load.long_prompt / (time.perf_counter() - started)

        async def run() -> tuple[float, float, float]:
            return await generate(1), await first_token(), await generate(load.streams)

        await run()  # which captures the graphs
        card.release()
        with card.write_lock():
            runs = [await run() for _ in range(load.runs)]
    return [statistics.median(column) for column in zip(*runs, strict=True)]


def in_pytorch(size: str, load: Workload) -> list[float]:
    from cuda_baseline import Baseline

    baseline, context = Baseline(SHAPES[size]), load.prompt + load.answer // 2
    steps = (1, 1, context), (1, load.long_prompt, load.long_prompt), (load.streams, 1, context)
    return [baseline.tokens_per_second(*step) for step in steps]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    subject = parser.add_mutually_exclusive_group(required=True)
    subject.add_argument("model", nargs="?")
    subject.add_argument("--pytorch", type=str.lower, choices=SHAPES, help="this shape in PyTorch at bf16")
    parser.add_argument("--lock", type=Path, help="a file through which processes share the card")
    parser.add_argument("--kv-memory")
    arguments = parser.parse_args()
    if arguments.pytorch:
        figures = in_pytorch(arguments.pytorch, Workload())
    else:
        with (
            TemporaryDirectory() as folder,
            closing(ReadWriteLock(arguments.lock or Path(folder, "lock"))) as card,
        ):
            figures = anyio.run(through_engine, arguments.model, Workload(), card, arguments.kv_memory)
    print(*(f"{figure:.1f}" for figure in figures))


if __name__ == "__main__":
    try:
        main()
    except ShohinError as error:
        sys.exit(str(error))
