"""Check the CUDA back end against the reference, then time it on Bonsai-shaped files of random weights.

    python benchmarks/cuda_speed.py

It downloads nothing. Figures are tokens a second, the median of a few runs, at the executor and through
the whole engine, beside PyTorch at bf16 if that is installed. Every stream samples as Bonsai's makers advise.
"""

import argparse
import statistics
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from contextlib import closing
from importlib.util import find_spec
from pathlib import Path

import anyio
import numpy as np
from make_model import ORDINARY_TOKENS, SHAPES, make_model

from shohin import Engine
from shohin.errors import ShohinError
from shohin.kernels.backend import Executor
from shohin.kernels.batch import Draw, Limits, Sampler, Span
from shohin.kernels.cuda import CudaBackend
from shohin.kernels.formats import FORMATS
from shohin.kernels.kv import pages_for
from shohin.kernels.probe import probe
from shohin.models import load_model

PROMPT, ANSWER, LONG_PROMPT, STREAMS, RUNS = 128, 256, 2048, 32, 3
SAMPLING = {"temperature": 0.5, "top_k": 20, "top_p": 0.85}
RANDOM = np.random.default_rng(0)


def prompt(length: int) -> list[int]:
    return RANDOM.integers(ORDINARY_TOKENS, size=length).tolist()


def median(measure: Callable[[], float]) -> float:
    measure()  # the first run captures graphs
    return statistics.median(measure() for _ in range(RUNS))


def decode(executor: Executor, page_bytes: int, streams: int) -> float:
    size = pages_for(PROMPT + ANSWER) * page_bytes
    spans = []
    for index in range(streams):
        pages, draws = (
            list(range(index * size, (index + 1) * size, page_bytes)),
            [Draw(Sampler(**SAMPLING, seed=index))],
        )
        spans.append(Span(executor.run([Span(prompt(PROMPT), 0, pages, draws)]), PROMPT, pages, draws))
    started = time.perf_counter()
    for _ in range(ANSWER):
        for span, token in zip(spans, executor.run(spans), strict=True):
            span.tokens, span.start = [token], span.start + 1
    return streams * ANSWER / (time.perf_counter() - started)


def prefill(executor: Executor, page_bytes: int) -> float:
    span = Span(
        prompt(LONG_PROMPT), 0, range(0, pages_for(LONG_PROMPT) * page_bytes, page_bytes), [Draw(Sampler())]
    )
    started = time.perf_counter()
    executor.run([span])
    return LONG_PROMPT / (time.perf_counter() - started)


def at_executor(backend: CudaBackend, path: Path) -> list[float]:
    network = load_model(path).network
    page_bytes = network.kv_shape.page_bytes
    limits = Limits(
        LONG_PROMPT, STREAMS, STREAMS, LONG_PROMPT, STREAMS * pages_for(PROMPT + ANSWER) * page_bytes
    )
    with closing(backend.load(network, limits)) as executor:
        return [
            median(lambda: decode(executor, page_bytes, 1)),
            median(lambda: prefill(executor, page_bytes)),
            median(lambda: decode(executor, page_bytes, STREAMS)),
        ]


async def through_engine(path: Path) -> list[float]:
    """Decoding is timed from the moment when every stream has its first token."""
    # Random weights repeat themselves, which would flatter speculation.
    settings = {"speculation": "off", "kv_memory": "4GiB", "kv_precision": "f16", "context_length": 4096}
    async with Engine(path, backend="cuda", **settings) as engine:

        async def generate(streams: int) -> float:
            arrivals: list[list[float]] = [[] for _ in range(streams)]

            async def read(times: list[float]) -> None:
                async with engine.stream_complete(
                    prompt(PROMPT), max_tokens=ANSWER, ignore_eos=True, **SAMPLING
                ) as stream:
                    async for delta in stream:
                        times += [time.perf_counter()] * len(delta.tokens)

            async with anyio.create_task_group() as group:
                for times in arrivals:
                    group.start_soon(read, times)
            start, end = max(times[0] for times in arrivals), max(times[-1] for times in arrivals)
            return sum(moment > start for times in arrivals for moment in times) / (end - start)

        async def first_token() -> float:
            tokens, started = prompt(LONG_PROMPT), time.perf_counter()
            await engine.complete(tokens, max_tokens=1)
            return LONG_PROMPT / (time.perf_counter() - started)

        runs = [(await generate(1), await first_token(), await generate(STREAMS)) for _ in range(1 + RUNS)]
    return [statistics.median(column) for column in zip(*runs[1:], strict=True)]


def in_pytorch(size: str) -> list[float]:
    import torch
    from cuda_baseline import Baseline

    baseline, context = Baseline(SHAPES[size]), PROMPT + ANSWER // 2
    figures = [
        baseline.tokens_per_second(*step)
        for step in [(1, 1, context), (1, LONG_PROMPT, LONG_PROMPT), (STREAMS, 1, context)]
    ]
    del baseline
    torch.cuda.empty_cache()
    return figures


def report(label: str, figures: Sequence[float]) -> None:
    print(f"| {label} | {' | '.join(f'{figure:,.0f}' for figure in figures)} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--sizes", nargs="+", type=str.lower, choices=SHAPES, default=["1.7b", "8b"])
    parser.add_argument(
        "--formats", nargs="+", type=str.lower, choices=["q1_0", "q2_0"], default=["q1_0", "q2_0"]
    )
    arguments = parser.parse_args()

    backend = CudaBackend()
    print(f"{backend.description}; a copy moves {backend.bandwidth() / 1e9:,.0f} GB/s")
    for name in arguments.formats:
        print(f"{name.upper()} differs from the reference by {probe(backend, FORMATS[name.upper()]):.1e}")
    print(f"\n| | decode | prefill of {LONG_PROMPT} | {STREAMS} streams, total |\n|---|--:|--:|--:|")
    for size in arguments.sizes:
        for name in arguments.formats:
            with tempfile.TemporaryDirectory() as folder:
                path = Path(folder) / "model.gguf"
                make_model(path, size, name)
                report(f"{size.upper()} {name.upper()}, executor", at_executor(backend, path))
                report(f"{size.upper()} {name.upper()}, engine", anyio.run(through_engine, path))
        if find_spec("torch"):
            report(f"{size.upper()} bf16, PyTorch", in_pytorch(size))


if __name__ == "__main__":
    try:
        main()
    except ShohinError as error:
        sys.exit(str(error))
