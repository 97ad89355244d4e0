"""How long a costly request silences a stream beside it, and /health.

    python benchmarks/isolation.py smollm2-135m-q8_0.gguf

Each is compared with a plain request of as many choices and as long a prompt. Targets: a silence at most
4 times the plain one's, and /health within 100 ms. Each round's inputs are new, so no cache helps.
"""

import argparse
import asyncio
import json
import string
import sys
import time
from collections.abc import Callable
from itertools import pairwise
from random import Random
from statistics import median
from typing import Any, NamedTuple

import psutil
from servers import Server, serving

Body = dict[str, Any]

VOCABULARY = 49_152
COMPLETIONS = "/v1/completions"
PROBE_SECONDS = 0.01
PLAIN = {"max_tokens": 24, "temperature": 0.7}
ECHO = {"n": 128, "echo": True, "logprobs": 20, "max_tokens": 1}
PENALISED = {"n": 128, "repetition_penalty": 1.2, "repeat_last_n": -1, "max_tokens": 4}
BYSTANDER = {"prompt": [1000], "max_tokens": 4000, "ignore_eos": True, "stream": True, "seed": 0}


def words(random: Random, count: int, each: int = 1) -> list[str]:
    def word() -> str:
        return "".join(random.choices(string.ascii_lowercase, k=6))

    return [" ".join(word() for _ in range(each)) for _ in range(count)]


def tokens(random: Random, count: int) -> list[int]:
    return random.choices(range(300, 30_000), k=count)


def biases(random: Random) -> dict[int, float]:
    return {token: round(random.uniform(-1, 1), 2) for token in range(VOCABULARY)}


def wide_schema(random: Random) -> Body:
    fields = {name: {"type": "string", "pattern": f"^{name}[0-9]+$"} for name in words(random, 400)}
    return {"type": "object", "properties": fields, "additionalProperties": False}


CASES: dict[str, Callable[[Random], Body]] = {
    "ambiguous grammar": lambda random: {
        "grammar": f'root ::= root root | [a-z {random.randrange(10**6)}] | ""',
        "min_tokens": 20,
    },
    "15,000 choices": lambda random: {"choice": words(random, 15_000, 2), "max_tokens": 8},
    "n 128, every token biased": lambda random: {"n": 128, "logit_bias": biases(random), "max_tokens": 8},
    "n 128, echo of 2,000": lambda random: ECHO | {"prompt": tokens(random, 2000)},
    "n 128, echo of 380": lambda random: ECHO | {"prompt": tokens(random, 380)},  # the longest that is legal
    "n 128, logprobs 20": lambda random: {"n": 128, "logprobs": 20, "max_tokens": 8},
    "n 128, a regex": lambda random: {"n": 128, "regex": f"[a-z ]*{words(random, 1)[0]}", "max_tokens": 12},
    "n 128, penalties": lambda random: PENALISED | {"prompt": tokens(random, 1000)},
    "a regex with many states": lambda random: {"regex": f"[a-z ]*a[a-z ]{{{random.randint(18, 24)}}}"},
    "a schema of 400 fields": lambda random: {"json_schema": wide_schema(random)},
    "an enum of 15,000": lambda random: {"json_schema": {"enum": words(random, 15_000)}},
    "128 prompts": lambda random: {"prompt": [tokens(random, 4) for _ in range(128)], "max_tokens": 4},
    "a prompt far too long": lambda random: {"prompt": " ".join(words(random, 80_000))},
}


class Outcome(NamedTuple):
    silence: float
    health: float
    seconds: float
    added_bytes: int
    status: str


def plain_like(body: Body, random: Random) -> Body:
    prompt = body["prompt"]
    if isinstance(prompt, str):
        return PLAIN | {"prompt": tokens(random, 8)}
    is_several = isinstance(prompt[0], list)
    length, choices = (len(prompt[0]), len(prompt)) if is_several else (len(prompt), body.get("n", 1))
    return PLAIN | {"prompt": tokens(random, length), "n": choices, "max_tokens": body["max_tokens"]}


def encode(body: Body, route: str = COMPLETIONS) -> bytes:
    data = json.dumps(body).encode()
    return b"POST %b HTTP/1.0\r\nContent-Length: %d\r\n\r\n%b" % (route.encode(), len(data), data)


async def listen(port: int, arrivals: list[float]) -> None:
    reader, writer = await asyncio.open_connection("127.0.0.1", port)
    try:
        writer.write(encode(BYSTANDER))
        while await reader.read(1 << 16):
            arrivals.append(time.perf_counter())
    finally:
        writer.close()


async def probe(server: Server, latencies: list[float], sizes: list[int]) -> None:
    process = psutil.Process(server.pid)
    while True:
        reader, writer = await asyncio.open_connection("127.0.0.1", server.port)
        try:
            for _ in range(500):  # Hypercorn closes a connection after 1,000 requests
                began = time.perf_counter()
                writer.write(b"GET /health HTTP/1.1\r\nHost: localhost\r\n\r\n")
                await reader.readuntil(b'"ok"}')
                latencies.append(time.perf_counter() - began)
                sizes.append(process.memory_info().rss)
                await asyncio.sleep(PROBE_SECONDS)
        finally:
            writer.close()


async def beside_a_stream(server: Server, body: Body, route: str = COMPLETIONS) -> Outcome:
    request, arrivals, latencies, sizes = encode(body, route), [], [], []
    watchers = [asyncio.create_task(listen(server.port, arrivals))]
    watchers.append(asyncio.create_task(probe(server, latencies, sizes)))
    await asyncio.sleep(0.3)
    began = time.perf_counter()
    reader, writer = await asyncio.open_connection("127.0.0.1", server.port)
    writer.write(request)
    status = (await reader.readline()).split()[1].decode()
    while await reader.read(1 << 20):
        pass
    seconds = time.perf_counter() - began
    writer.close()
    await asyncio.sleep(0.2)  # tidying up after the request counts too
    if any(each.done() for each in watchers):
        raise RuntimeError("the bystander or the probe ended early")
    gaps = [after - before for before, after in pairwise([*arrivals, time.perf_counter()]) if after > began]
    for watcher in watchers:
        watcher.cancel()
    return Outcome(max(gaps), max(latencies), seconds, max(sizes) - sizes[0], status)


async def compare(server: Server, names: list[str], rounds: int) -> None:
    await beside_a_stream(server, PLAIN | {"prompt": "Warm", "regex": "[a-z]+"})
    print("| Request | Status | Its time | Silence | Beside a plain one | Ratio | /health | Added MiB |")
    for name in names:
        pairs = []
        for number in range(rounds):
            random = Random(f"{name} {number}")
            body = PLAIN | {"prompt": tokens(random, 8)} | CASES[name](random)
            plain = await beside_a_stream(server, plain_like(body, random))
            pairs.append((plain, await beside_a_stream(server, body)))
        plains, costly = zip(*pairs, strict=True)
        cells = [
            name,
            ", ".join(sorted({each.status for each in costly})),
            f"{median(each.seconds for each in costly):.2f} s",
            *(f"{1e3 * median(each.silence for each in side):.0f} ms" for side in (costly, plains)),
            f"{median(b.silence / a.silence for a, b in pairs):.1f}x",
            f"{1e3 * max(each.health for each in costly):.0f} ms",
            f"{max(each.added_bytes for each in costly) >> 20}",
        ]
        print(f"| {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES), metavar="NAME")
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    with serving([sys.executable, "-m", "shohin", "serve", "--model", arguments.model]) as server:
        asyncio.run(compare(server, arguments.cases, arguments.rounds))
