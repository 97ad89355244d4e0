"""Time Shohin and llama.cpp on the same files, through both HTTP servers, taking turns.

    python benchmarks/versus_llama_cpp.py path/to/llama.cpp/build/bin model.gguf --work decode prefill streams

The peer may also be a checkout of another version of Shohin.

Each figure is the median over the rounds, and each ratio the median of the rounds' own ratios, since a
shared machine's speed drifts. Prompts are fresh random tokens, so that no cache helps a prefill.
"""

import argparse
import random
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from statistics import median

import psutil
from servers import Server, llama_command, peak_memory, serving, shohin_command

STREAMS = 8
DEPTH = 4096
ORDINARY_TOKENS = range(300, 30_000)


def prompt(length: int, seed: object) -> list[int]:
    return random.Random(repr(seed)).choices(ORDINARY_TOKENS, k=length)


def decode(server: Server, seed: int) -> float:
    timing = server.complete(prompt(8, ("decode", seed)), 65)
    return 64 / (timing.last - timing.first)


def prefill(server: Server, seed: int, length: int = 256) -> float:
    timing = server.complete(prompt(length, (length, seed)), 1)
    return length / (timing.last - timing.sent)


def streams(server: Server, seed: int) -> float:
    """Generated tokens a second, in all, from the first request to the last token."""
    with ThreadPoolExecutor(STREAMS) as pool:
        timings = list(pool.map(lambda index: server.complete(prompt(2, (seed, index)), 32), range(STREAMS)))
    return STREAMS * 32 / (max(t.last for t in timings) - min(t.sent for t in timings))


def long_prefill(server: Server, seed: int) -> float:
    return prefill(server, seed, DEPTH)


def deep_decode(server: Server, seed: int) -> float:
    """Every round has the same prompt, which both servers keep. It is the long prefill's."""
    timing = server.complete(prompt(DEPTH, (DEPTH, 0)), 33)
    return 32 / (timing.last - timing.first)


WORK = {each.__name__: each for each in (decode, prefill, streams, long_prefill, deep_decode)}


def compare(model: Path, arguments: argparse.Namespace) -> None:
    slots = STREAMS if "streams" in arguments.work else 1
    context = slots * (DEPTH + 256 if {"long_prefill", "deep_decode"} & set(arguments.work) else 512)
    command = shohin_command(model, arguments.threads)
    if (arguments.peer / "shohin").is_dir():
        peer_command = ["env", "-C", str(arguments.peer), "PYTHONPATH=.", *command]
    else:
        peer_command = llama_command(arguments.peer, model, arguments.threads, slots, context)
    with serving(command) as ours, serving(peer_command) as peer:
        print(f"{model.name}: ready in {ours.seconds_to_ready:.1f} s against {peer.seconds_to_ready:.1f}")
        peaks = [peak_memory(server.pid) / 1e6 for server in (ours, peer)]
        print(f"  peak while loading {peaks[0]:.0f} MB against {peaks[1]:.0f}")
        for server in (ours, peer):
            server.complete(prompt(8, "warm"), 4)
        for name in arguments.work:
            count = 1 if name == "long_prefill" else arguments.rounds  # llama.cpp takes minutes over it
            rounds = [(WORK[name](ours, seed), WORK[name](peer, seed)) for seed in range(count)]
            ratios = sorted(a / b for a, b in rounds)
            speeds = [median(side) for side in zip(*rounds, strict=True)]
            print(
                f"  {name:13}{speeds[0]:7.1f} against {speeds[1]:6.1f} tokens/s: "
                f"{median(ratios):.2f}x ({ratios[0]:.2f} to {ratios[-1]:.2f})",
                flush=True,
            )
        resident = psutil.Process(ours.pid).memory_info().rss
        sizes = {"file": model.stat().st_size, "resident with KV": resident}
        print("  " + ", ".join(f"{name} {size / 1e6:.0f} MB" for name, size in sizes.items()))


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("peer", type=Path, help="the folder that holds llama-server, or a checkout")
    parser.add_argument("models", type=Path, nargs="+")
    parser.add_argument("--work", nargs="+", choices=WORK, default=["decode", "prefill", "streams"])
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--threads", type=int, default=2)
    arguments = parser.parse_args()
    for model in arguments.models:
        compare(model.resolve(), arguments)


if __name__ == "__main__":
    main()
