"""Time Shohin's MLX back end and mlx-lm on the same pack and device, taking turns.

    pip install mlx-lm
    python benchmarks/versus_mlx_lm.py [a folder or repository with an MLX pack]

Without a pack it makes SmolLM2-135M's at 4 bits. Shohin is timed through its whole engine and mlx-lm through
`generate_step`, in a process of its own; both are greedy, with no speculation and no prefix cache. Each
figure is the median over the rounds, and each ratio the median of the rounds' own ratios.
"""

import argparse
import asyncio
import io
import json
import random
import re
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from itertools import islice
from pathlib import Path
from statistics import median
from unittest import mock

import mlx.core as mx

sys.path.insert(0, str(Path(__file__).parents[1]))  # for the models that the tests make

ON_METAL = mx.metal.is_available()
SETTLING_TOKENS = 7  # left out of decoding's time, so that both sides have a step queued throughout
ORDINARY_TOKENS = range(300, 30_000)
VIEWS = {  # these launch no kernel on the arrays that they meet in decoding
    *("Broadcast", "ExpandDims", "Flatten", "Reshape", "Slice", "Split", "Squeeze", "Transpose"),
    *("Unflatten", "View"),
}


@contextmanager
def counting_operations() -> Iterator[list[Counter[str]]]:
    """Both sides hand each step's graph to `mx.async_eval`."""
    graphs, evaluate = [], mx.async_eval

    def count(*arrays: object) -> None:
        mx.export_to_dot(dot := io.StringIO(), *arrays)
        graphs.append(Counter(re.findall(r'label ="(\w+)[^"]*", shape=rectangle', dot.getvalue())))
        evaluate(*arrays)

    with mock.patch.object(mx, "async_eval", count):
        yield graphs


def decoding_rate(arrivals: list[float]) -> float:
    steady = arrivals[SETTLING_TOKENS - 1 :]
    return (len(steady) - 1) / (steady[-1] - steady[0])


def serve_as_peer(pack: str, dtype: str) -> None:
    """Answer each line of (work, prompt, tokens) with its result."""
    from mlx_lm import load
    from mlx_lm.generate import generate_step, generation_stream, wired_limit

    model, _ = load(pack)
    if dtype != "own":
        model.set_dtype(getattr(mx, dtype))

    def prefill(prompt: list[int], _: int) -> float:
        began = time.perf_counter()
        list(generate_step(mx.array(prompt), model, max_tokens=0))  # it computes the first token, and no more
        return len(prompt) / (time.perf_counter() - began)

    def decode(prompt: list[int], tokens: int) -> float:
        steps = generate_step(mx.array(prompt), model, max_tokens=-1)
        return decoding_rate([time.perf_counter() for _ in islice(steps, SETTLING_TOKENS + tokens)])

    def operations(prompt: list[int], _: int) -> Counter[str]:
        with counting_operations() as graphs:
            list(generate_step(mx.array(prompt), model, max_tokens=1))
        return graphs[-1]

    with wired_limit(model, [generation_stream]):
        for line in sys.stdin:
            work, *arguments = json.loads(line)
            result = {"prefill": prefill, "decode": decode, "operations": operations}[work](*arguments)
            mx.synchronize(generation_stream)
            print(json.dumps(result), flush=True)


class Peer:
    def __init__(self, stack: ExitStack, python: str, pack: str, dtype: str) -> None:
        self.name = "mlx-lm" if dtype == "own" else f"mlx-lm in {dtype}"
        command = [python, __file__, pack, "--as-peer", dtype]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        self._process = stack.enter_context(subprocess.Popen(command, text=True, **pipes))

    async def do(self, work: str, prompt: list[int], tokens: int):
        print(json.dumps([work, prompt, tokens]), file=self._process.stdin, flush=True)
        if not (line := self._process.stdout.readline()):
            sys.exit("mlx-lm did not run; install it, or name a Python that has it with --peer-python")
        return json.loads(line)


class Ours:
    name = "Shohin"

    def __init__(self, engine) -> None:
        self._engine = engine

    async def do(self, work: str, prompt: list[int], tokens: int):
        if work == "operations":
            with counting_operations() as graphs:
                await self._arrivals(prompt, 2)
            return graphs[-1]
        began = time.perf_counter()
        if work == "prefill":
            return len(prompt) / ((await self._arrivals(prompt, 1))[0] - began)
        rate = decoding_rate(await self._arrivals(prompt, SETTLING_TOKENS + tokens))
        await asyncio.sleep(1 / rate)  # for the step that was queued past the end
        return rate

    async def _arrivals(self, prompt: list[int], tokens: int) -> list[float]:
        options = {"max_tokens": tokens, "temperature": 0, "ignore_eos": True}
        async with self._engine.stream_complete(prompt, **options) as stream:
            return [time.perf_counter() async for delta in stream for _ in delta.tokens]


def prompt_of(length: int, seed: object) -> list[int]:
    return random.Random(repr(seed)).choices(ORDINARY_TOKENS, k=length)


async def compare(pack: str, arguments: argparse.Namespace) -> None:
    from shohin import Engine

    # MLX's CPU build is far faster in float32, which Shohin uses there, so mlx-lm gets a turn in that too.
    types = ["own"] if ON_METAL else ["own", "float32"]
    context = max(arguments.prompt_tokens, arguments.decode_tokens) + 64
    settings = {"speculation": "off", "prefix_cache": False, "max_sequences": 1, "context_length": context}
    with ExitStack() as stack:
        peers = [Peer(stack, arguments.peer_python, pack, dtype) for dtype in types]
        async with Engine(pack, backend="mlx", **settings) as engine:
            sides = [Ours(engine), *peers]
            for side in sides:
                graph = Counter(await side.do("operations", prompt_of(2, "graph"), 1))
                views = sum(graph[name] for name in VIEWS)
                print(f"  {side.name}: {graph.total()} operations a token, {graph.total() - views} not views")
            for work, length in ("decode", 2), ("prefill", arguments.prompt_tokens):
                rounds = [
                    [await side.do(work, prompt_of(length, seed), arguments.decode_tokens) for side in sides]
                    for seed in range(ON_METAL + arguments.rounds)
                ]
                ours, *others = zip(*rounds[ON_METAL:], strict=True)  # Metal first compiles its kernels
                for peer, theirs in zip(peers, others, strict=True):
                    ratios = sorted(a / b for a, b in zip(ours, theirs, strict=True))
                    print(
                        f"  {work:8}{median(ours):8.1f} against {median(theirs):7.1f} tokens/s, {peer.name}: "
                        f"{median(ratios):.2f}x ({ratios[0]:.2f} to {ratios[-1]:.2f})",
                        flush=True,
                    )


async def watch_memory(model: str, requests: int) -> None:
    """Requests of many lengths, four at a time, with the prefix cache on."""
    import psutil

    from shohin import Engine

    lengths, batches = random.Random(0), -(-requests // 4)
    async with Engine(model, backend="mlx", kv_memory="256MiB" if ON_METAL else "1MiB") as engine:
        for batch in range(1, batches + 1):
            prompts = [lengths.choices(range(256), k=lengths.randint(1, 48)) for _ in range(4)]
            await asyncio.gather(*(engine.complete(each, max_tokens=3, seed=batch) for each in prompts))
            if batch % max(1, batches // 5) == 0:
                sizes = mx.get_active_memory(), mx.get_cache_memory(), psutil.Process().memory_info().rss
                held, cached, resident = (f"{size / 1e6:.1f}" for size in sizes)
                print(f"  after {4 * batch:5}: {held} MB in arrays, {cached} cached, {resident} resident")


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("pack", nargs="?")
    parser.add_argument("--peer-python", default=sys.executable, help="a Python that has mlx-lm")
    parser.add_argument("--prompt-tokens", type=int, default=512 if ON_METAL else 16)
    parser.add_argument("--decode-tokens", type=int, default=128 if ON_METAL else 8)
    parser.add_argument("--rounds", type=int, default=5 if ON_METAL else 3, help="0 skips the timing")
    parser.add_argument(
        "--requests", type=int, default=1000, help="over which memory is watched; 0 skips that"
    )
    parser.add_argument("--as-peer", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.as_peer:
        serve_as_peer(arguments.pack, arguments.as_peer)
        return

    from shohin.api.logs import configure_logging
    from tests.support.mlx_pack import write_smollm2_pack
    from tests.support.model_files import write_tiny_model

    configure_logging()
    with tempfile.TemporaryDirectory() as folder:
        pack = arguments.pack or str(write_smollm2_pack(Path(folder) / "SmolLM2-135M-4bit"))
        print(f"{Path(pack).name} on {mx.device_info()['device_name']}, MLX {mx.__version__}")
        if arguments.rounds:
            asyncio.run(compare(pack, arguments))
        if arguments.requests:
            print(
                "Memory, by requests served" + ("" if ON_METAL else " on a tiny model, since the CPU is slow")
            )
            tiny = {"format": "Q4_0", "hidden": 64, "inner": 64, "heads": 2, "kv_heads": 1}
            model = pack if ON_METAL else str(write_tiny_model(Path(folder) / "tiny.gguf", **tiny))
            asyncio.run(watch_memory(model, arguments.requests))


if __name__ == "__main__":
    main()
