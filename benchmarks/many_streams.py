"""64 streams over HTTP against the same through the library, and what logs and metrics cost a step.

    python benchmarks/many_streams.py smollm2-135m-q8_0.gguf

Targets: /health within 50 ms at p99, 93% of the library's throughput, and under 1% for logs and metrics.
"""

import argparse
import asyncio
import json
import os
import random
import sys
import time
from collections.abc import Awaitable, Callable, Iterator
from contextlib import ExitStack, contextmanager, redirect_stderr
from pathlib import Path
from statistics import median, quantiles
from typing import Any
from unittest import mock

from servers import serving

from shohin import Engine, RequestRateTracker
from shohin.actors.metrics import Metrics
from shohin.api.logs import configure_logging
from shohin.runtime.logs import Log

PROMPT_TOKENS = 16
PROBE_SECONDS = 0.02
# Everything that a request or a step does only so that it can be watched.
WATCHING = [
    (Log, "_proxy_to_logger"),
    (Metrics, "put"),
    (Metrics, "_merge"),
    (RequestRateTracker, "record_tokens"),
    (RequestRateTracker, "snapshot"),
]

Generate = Callable[[list[int]], Awaitable[None]]


async def throughput(generate: Generate, streams: int, tokens: int, seed: int) -> float:
    chance = random.Random(seed)
    prompts = [chance.choices(range(100, 250), k=PROMPT_TOKENS) for _ in range(streams)]
    began = time.perf_counter()
    await asyncio.gather(*map(generate, prompts))
    return streams * tokens / (time.perf_counter() - began)


async def post(port: int, body: dict[str, Any]) -> bytes:
    """The client does next to nothing, since it shares the cores."""
    reader, writer = await asyncio.open_connection("127.0.0.1", port)
    data = json.dumps(body).encode()
    writer.write(b"POST /v1/completions HTTP/1.0\r\nContent-Length: %d\r\n\r\n%b" % (len(data), data))
    reply = await reader.read()
    writer.close()
    return reply


async def probe_health(port: int, latencies: list[float]) -> None:
    reader, writer = await asyncio.open_connection("127.0.0.1", port)
    try:
        while True:
            began = time.perf_counter()
            writer.write(b"GET /health HTTP/1.1\r\nHost: localhost\r\n\r\n")
            await reader.readuntil(b'"ok"}')
            latencies.append(time.perf_counter() - began)
            await asyncio.sleep(PROBE_SECONDS)
    finally:
        writer.close()


@contextmanager
def time_spent_watching() -> Iterator[list[float]]:
    """Processor seconds for each call, with the clock's own cost, at the server's default log level."""
    spent: list[float] = []

    def timed(method: Callable[..., Any]) -> Callable[..., Any]:
        def call(*arguments: Any, **keywords: Any) -> Any:
            began = time.thread_time()
            outcome = method(*arguments, **keywords)
            spent.append(time.thread_time() - began)
            return outcome

        return call

    with ExitStack() as stack:
        stack.enter_context(redirect_stderr(stack.enter_context(Path(os.devnull).open("w"))))
        configure_logging("info", "json")
        for owner, name in WATCHING:
            stack.enter_context(mock.patch.object(owner, name, timed(getattr(owner, name))))
        yield spent
    configure_logging("warning")


async def measure(engine: Engine, port: int, streams: int, tokens: int, rounds: int) -> None:
    options: dict[str, Any] = {"max_tokens": tokens, "temperature": 0.7, "seed": 0, "ignore_eos": True}
    options["presence_penalty"] = 0

    async def in_library(prompt: list[int]) -> None:
        async with engine.stream_complete(prompt, **options) as stream:
            async for _ in stream:
                pass

    async def over_http(prompt: list[int]) -> None:
        streaming = {"stream": True, "stream_options": {"include_usage": True}}
        reply = await post(port, {"prompt": prompt, **options, **streaming})
        if b'"completion_tokens":%d,' % tokens not in reply:
            raise RuntimeError(f"a stream fell short: {reply[-300:]!r}")

    for generate in in_library, over_http:
        await throughput(generate, 4, tokens, seed=-1)
    ratios, probed_ratios, latencies = [], [], []
    for seed in range(2, 2 + rounds):
        library = await throughput(in_library, streams, tokens, seed)
        served = await throughput(over_http, streams, tokens, seed)
        probing = asyncio.create_task(probe_health(port, latencies))
        probed = await throughput(over_http, streams, tokens, seed + rounds)
        probing.cancel()
        ratios.append(served / library)
        probed_ratios.append(probed / library)
        print(f"library {library:,.0f} tokens/s, HTTP {served:,.0f}, and {probed:,.0f} beside the probes")
    print(f"HTTP over the library, median of {rounds}: {median(ratios):.1%}")
    print(f"while it also answers /health every {PROBE_SECONDS} s: {median(probed_ratios):.1%}")
    p50, p99 = (1000 * quantiles(latencies, n=100, method="inclusive")[index] for index in (49, 98))
    print(f"/health, {len(latencies)} probes: p50 {p50:.1f} ms, p99 {p99:.1f} ms")

    for count in 1, streams:
        with time_spent_watching() as spent:
            seconds = count * tokens / await throughput(in_library, count, tokens, seed=1000 + count)
            engine.workload_stats()  # counts what is still in the mailbox
        print(f"logs and metrics, {count} at once: {sum(spent) / seconds:.2%} of the steps' time")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("--streams", type=int, default=64)
    parser.add_argument("--tokens", type=int, default=96, help="for each stream")
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()
    # Drafts would make the two sides' steps differ, and prompts of random tokens give nothing to draft.
    settings: dict[str, Any] = {"max_sequences": arguments.streams, "speculation": "off"}
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in settings.items()]

    async def run(port: int) -> None:
        async with Engine(arguments.model, **settings) as engine:
            await measure(engine, port, arguments.streams, arguments.tokens, arguments.rounds)

    with serving([sys.executable, "-m", "shohin", "serve", "--model", arguments.model, *flags]) as server:
        asyncio.run(run(server.port))


if __name__ == "__main__":
    main()
