"""The time in each decoding step that is spent outside the CPU kernels, with the default settings.

    python benchmarks/step_overhead.py smollm2-135m-q8_0.gguf

It is the gap from the end of one native call to the start of the next: reading the results, crossing to
the event loop, planning, crossing back, drafting and writing the step's tables.
"""

import argparse
import time
from itertools import pairwise
from statistics import fmean, median
from unittest import mock

import anyio

from shohin import Engine
from shohin.kernels.cpu.team import Team

TOKENS = 300


async def measure(model: str, streams: int) -> str:
    calls, run = [], Team.run

    def timed(team, program):
        started = time.perf_counter()
        run(team, program)
        calls.append((started, time.perf_counter()))

    async def read(seed):
        options = {"max_tokens": TOKENS, "ignore_eos": True, "temperature": 1, "seed": seed}
        async with engine.stream_complete([1000 + seed], **options) as stream:
            async for _ in stream:
                pass

    async with Engine(model, backend="cpu") as engine:
        with mock.patch.object(Team, "run", timed):
            async with anyio.create_task_group() as group:
                for seed in range(streams):
                    group.start_soon(read, seed)
    gaps = [1e3 * (after[0] - before[1]) for before, after in pairwise(calls)]
    kernels = median(1e3 * (ended - started) for started, ended in calls)
    return (
        f"kernels {kernels:.2f} ms; outside them, median {median(gaps):.3f} ms and mean {fmean(gaps):.3f} ms"
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model")
    path = parser.parse_args().model
    for loop in ("asyncio", "trio"):
        for count in (1, 8):
            print(f"{loop}, {count} at once: {anyio.run(measure, path, count, backend=loop)}")
