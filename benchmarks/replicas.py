"""Two one-thread replicas against one, and the prefix cache's hit rate against round robin.

    python benchmarks/replicas.py smollm2-135m-q8_0.gguf

It needs the `ray` extra and two cores. Every server is started first, and the rounds take them in turn.
Round robin is two plain servers, to which the client sends alternate requests.
"""

import argparse
import itertools
import random
import time
import urllib.request
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path
from statistics import median

import psutil
from prometheus_client.parser import text_string_to_metric_families
from servers import Server, Timing, serving, shohin_command

STREAMS, PROMPT_TOKENS, ANSWER_TOKENS = 16, 16, 64
CONVERSATIONS, TURNS, AT_ONCE = 12, 4, 4
SYSTEM_TOKENS, DOCUMENT_TOKENS, TURN_TOKENS = 64, 192, 32
IDLE_SECONDS = 2

chance = random.Random(0)


def words(count: int) -> list[int]:
    return chance.choices(range(100, 20000), k=count)


def send(servers: Sequence[Server], prompts: list[list[int]], tokens: int, at_once: int) -> list[Timing]:
    with ThreadPoolExecutor(at_once) as pool:
        return list(pool.map(Server.complete, itertools.cycle(servers), prompts, itertools.repeat(tokens)))


def throughput(servers: Sequence[Server], streams: int) -> float:
    timings = send(servers, [words(PROMPT_TOKENS) for _ in range(streams)], ANSWER_TOKENS, streams)
    return streams * ANSWER_TOKENS / (max(each.last for each in timings) - min(each.sent for each in timings))


def first_token_ms(servers: Sequence[Server]) -> float:
    timings = send(servers, [words(PROMPT_TOKENS) for _ in range(5)], 1, 1)
    return 1000 * median(each.first - each.sent for each in timings)


def conversations() -> list[list[list[int]]]:
    """The prompts of each turn, in a new order every time. All begin with one system prompt."""
    system = words(SYSTEM_TOKENS)
    histories = [system + words(DOCUMENT_TOKENS) for _ in range(CONVERSATIONS)]
    turns = []
    for _ in range(TURNS):
        histories = [history + words(TURN_TOKENS) for history in histories]
        turns.append(chance.sample(histories, CONVERSATIONS))
    return turns


def counter(servers: Sequence[Server], name: str) -> float:
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    scrapes = (direct.open(f"http://127.0.0.1:{each.port}/metrics").read().decode() for each in servers)
    families = (family for scrape in scrapes for family in text_string_to_metric_families(scrape))
    return sum(sample.value for each in families for sample in each.samples if sample.name == name)


def converse(servers: Sequence[Server], turns: list[list[list[int]]]) -> tuple[float, float]:
    """The share of prompt tokens that came from a cache, and the seconds taken."""
    before, began = counter(servers, "shohin_cached_prompt_tokens_total"), time.perf_counter()
    for prompts in turns:
        send(servers, prompts, 1, AT_ONCE)
    seconds = time.perf_counter() - began
    cached = counter(servers, "shohin_cached_prompt_tokens_total") - before
    return cached / sum(len(prompt) for prompts in turns for prompt in prompts), seconds


def footprint(servers: Sequence[Server]) -> tuple[float, float]:
    """MiB of memory, with shared pages counted once where the system can, and cores in use while idle."""
    parents = [psutil.Process(each.pid) for each in servers]
    family = parents + [child for parent in parents for child in parent.children(recursive=True)]
    before = sum(sum(each.cpu_times()[:2]) for each in family)
    time.sleep(IDLE_SECONDS)
    idle = (sum(sum(each.cpu_times()[:2]) for each in family) - before) / IDLE_SECONDS
    memory = [each.memory_full_info() for each in family]
    return sum(getattr(each, "pss", each.uss) for each in memory) / 2**20, idle


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model", type=Path)
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()

    with ExitStack() as stack:

        def start(threads: int, *flags: str) -> Server:
            command = [*shohin_command(arguments.model, threads), "--kv-memory", "512MiB", *flags]
            return stack.enter_context(serving(command))

        setups = {"1 engine, 1 thread": [start(1)], "1 engine, 2 threads": [start(2)]}
        setups["2 engines, round robin"] = [start(1), start(1)]
        setups["1 replica"] = [start(1, "--replicas", "1")]
        setups["2 replicas"] = [start(1, "--replicas", "2")]
        rounds: dict[str, list[tuple[float, ...]]] = {name: [] for name in setups}
        for servers in setups.values():
            send(servers, [words(PROMPT_TOKENS) for _ in range(4)], 4, 4)
        for _ in range(arguments.rounds):
            for name, servers in setups.items():
                figures = throughput(servers, STREAMS), throughput(servers, 1), first_token_ms(servers)
                rounds[name].append(figures)

        print(f"| | {STREAMS} streams, tokens/s | 1 stream, tokens/s | First token, ms ", end="")
        print("| Start, s | Memory, MiB | Idle cores |\n" + "|---" * 7 + "|")
        for name, servers in setups.items():
            many, one, first = zip(*rounds[name], strict=True)
            memory, idle = footprint(servers)
            print(
                f"| {name} | {median(many):.0f} ({min(many):.0f}-{max(many):.0f}) | {median(one):.0f} "
                f"| {median(first):.0f} | {servers[0].seconds_to_ready:.0f} | {memory:.0f} | {idle:.2f} |",
                flush=True,
            )

        print("\n| | Prompt tokens from the cache | Seconds |\n|---|---|---|")
        turns = conversations()
        for name in ("2 engines, round robin", "2 replicas"):
            share, seconds = converse(setups[name], turns)
            print(f"| {name} | {share:.1%} | {seconds:.1f} |", flush=True)


if __name__ == "__main__":
    main()
