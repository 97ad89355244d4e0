"""What a draft head costs, and what it should gain.

    python benchmarks/make_model.py 27b-mtp.gguf --size 27b --format pq2_0 --mtp
    python benchmarks/draft_head.py 27b-mtp.gguf [--backend cuda] [--parts costs prompt useless lucky]

costs    A draft token and a step that checks some, over a plain step; and from those, the gain to expect.
prompt   The time to the first token, with the head and without.
useless  Decoding with top-k, under which a random head is never right.
lucky    Hot sampling. The head shares the target's noise, so it is right about half the time.

The last three go through two engines, which take turns. The weights are loaded once for them all.
With --texts, it says only how many of each file's tokens are among the likely ones.
"""

import argparse
from collections.abc import AsyncIterator, Callable
from contextlib import ExitStack, asynccontextmanager, closing
from pathlib import Path
from statistics import median
from time import perf_counter
from typing import Any, NamedTuple
from unittest.mock import patch

import anyio
import numpy as np

from shohin import Device, Engine, EngineSettings
from shohin.actors.crew import Crew
from shohin.actors.post import Post
from shohin.kernels.backend import Backend, no_progress
from shohin.kernels.batch import Draw, Sampler, Span
from shohin.models import Model, load_model
from shohin.models.draft_head import LIKELY_TOKENS
from shohin.runtime.sizing import choose_capacity
from shohin.runtime.speculation.guesser import DraftKv, Question, Reading
from shohin.runtime.speculation.speculator import Speculator

SETTINGS = {"context_length": 4096, "max_sequences": 1, "prefix_cache": False, "kv_precision": "f16"}
GREEDY = Draw(Sampler())
DRAFT = 3  # tokens, as is usual
ACCEPTANCES = 0.42, 0.57  # as published for Bonsai 2.5
SAMPLING = {"useless": {"temperature": 1.0, "top_k": 20}, "lucky": {"temperature": 1.3, "top_k": 0}}


class Sizes(NamedTuple):
    steps: int  # of each kind
    prompt: int
    answer: int


CPU, GPU = Sizes(5, 64, 32), Sizes(20, 2048, 128)

random = np.random.default_rng(0)
drafter_seconds: list[float] = []


def seconds(work: Callable[..., object], *arguments: object) -> float:
    began = perf_counter()
    work(*arguments)
    return perf_counter() - began


def measure_costs(model: Model, backend: Backend, rounds: int) -> None:
    settings, kv, tokens = EngineSettings(**SETTINGS), DraftKv(""), [0]
    capacity, times = choose_capacity(settings, model, backend), {}
    with closing(Crew(Post(), model, None, backend, capacity, settings, no_progress, perf_counter)) as crew:

        def step(count: int, first_id: int) -> float:
            start = len(tokens) - 1
            tokens.extend(random.integers(first_id, first_id + LIKELY_TOKENS, count).tolist())
            span = Span.alone(model.network.kv_shape, tokens[start:-1], start, [GREEDY] * count)
            taken = seconds(crew.executor.run, [span])
            crew.guesser.follow([Reading(kv, tokens, start, crew.executor.hidden())])
            return taken

        def guess() -> float:
            return seconds(crew.guesser.answer, [Question(kv, tokens, [], GREEDY)])

        for _ in range(1 + rounds):
            for count in range(1, DRAFT + 2):
                times.setdefault(count, []).append(step(count, 0))
                taken = guess()  # it reads the `count` tokens that stood
                if count == 3:
                    times.setdefault("the likely tokens", []).append(taken)
            step(3, LIKELY_TOKENS)
            times.setdefault("all tokens", []).append(guess())
    cost = {key: median(np.divide(each, times[1])[1:]) for key, each in times.items()}
    print(f"a plain step: {1000 * median(times[1][1:]):.1f} ms")
    print(*(f"checking {count}: {cost[count]:.2f} steps" for count in range(2, DRAFT + 2)), sep="; ")
    for vocabulary in "all tokens", "the likely tokens":
        print(f"a draft token over {vocabulary}: {cost[vocabulary]:.3f} steps")
        for acceptance in ACCEPTANCES:
            print(f"  estimate at {acceptance:.0%}:", *estimates(acceptance, cost, vocabulary), sep="  ")


def estimates(acceptance: float, cost: dict[Any, float], vocabulary: str) -> list[str]:
    """The published figure may be each guess's chance, or the share that stood of drafts of three."""
    chances = np.linspace(0, 1, 1001)
    shares = sum(chances**depth for depth in range(1, DRAFT + 1)) / DRAFT
    lines = []
    for reading, chance in (
        ("of each guess", acceptance),
        ("of threes", np.interp(acceptance, shares, chances)),
    ):
        gain, length = max(
            (sum(chance**depth for depth in range(k + 1)) / (cost[k + 1] + k * cost[vocabulary]), k)
            for k in range(DRAFT + 1)
        )
        lines.append(f"{reading} {gain:.2f}x (drafts of {length})")
    return lines


@asynccontextmanager
async def engines(device: Device, backend: str) -> AsyncIterator[tuple[Engine, Engine]]:
    """Without speculation and with it. The second's gate has learnt nothing yet."""
    async with (
        Engine("shared", device=device, backend=backend, speculation="off", **SETTINGS) as plain,
        Engine("shared", device=device, backend=backend, **SETTINGS) as drafting,
    ):
        yield plain, drafting


async def measure_prompt(pair: tuple[Engine, Engine], tokens: int, rounds: int) -> None:
    ratios = []
    for _ in range(rounds):
        prompt = random.integers(LIKELY_TOKENS, size=tokens).tolist()
        plain, drafting = [(await each.complete(prompt, max_tokens=1)).metrics.ttft_ms for each in pair]
        ratios.append(drafting / plain)
    print(f"a prompt of {tokens} tokens: {plain:.0f} ms, and {median(ratios):.3f} of that with the head")


async def measure_decoding(pair: tuple[Engine, Engine], part: str, tokens: int, rounds: int) -> None:
    """The drafter's share of the time is far steadier than a ratio of speeds."""
    print(f"a {part} head, in turns of {tokens} tokens from a new engine:")
    for seed in range(rounds):
        options = {"max_tokens": tokens, "ignore_eos": True, "seed": seed, "top_p": 1, "min_p": 0}
        plain = await pair[0].complete([seed], **options, **SAMPLING[part])
        drafter_seconds.clear()
        drafting = await pair[1].complete([seed], **options, **SAMPLING[part])
        metrics = drafting.metrics
        speed, plain_speed = metrics.tokens_per_second, plain.metrics.tokens_per_second
        print(
            f"  {speed / plain_speed:.3f} of {plain_speed:.1f} tokens/s,",
            f"{sum(drafter_seconds) * speed / tokens:.1%} of the time in the drafter,",
            f"{metrics.speculative_iterations} drafts checked, {metrics.acceptance_rate:.0f}% accepted,",
            "the same text" if plain.text == drafting.text else "ANOTHER TEXT",
        )


def timed(method: Callable[..., object]) -> Callable[..., object]:
    def wrapper(*arguments: object) -> object:
        began, result = perf_counter(), method(*arguments)
        drafter_seconds.append(perf_counter() - began)
        return result

    return wrapper


def measure_coverage(model: Model, paths: list[Path]) -> None:
    for path in paths:
        tokens = np.array(model.tokenizer.encode(path.read_text(encoding="utf-8")))
        print(f"{path}: {np.mean(tokens < LIKELY_TOKENS):.1%} of {len(tokens)} tokens")


def hold_weights(model: Model, backend: Backend, stack: ExitStack) -> None:
    """From now on, whatever is loaded borrows them."""
    limits, free = choose_capacity(EngineSettings(**SETTINGS), model, backend).limits, backend.free_memory()
    holder = stack.enter_context(closing(backend.load(model.network, limits)))
    stack.enter_context(patch.object(backend, "load", holder.load_beside))
    stack.enter_context(patch.object(backend, "free_memory", lambda: 3 * free))
    stack.enter_context(patch("shohin.actors.tenant.load_model", lambda *_, **__: model))


async def main(arguments: argparse.Namespace) -> None:
    model, device, stack = load_model(arguments.model), Device(), ExitStack()
    if model.draft_head is None:
        raise SystemExit(f"{arguments.model} has no draft head")
    Speculator.draft, Speculator.learn = timed(Speculator.draft), timed(Speculator.learn)
    with device.visit() as worker:
        backend = await worker.run(device.backend, arguments.backend, print)
        await worker.run(hold_weights, model, backend, stack)
        print(backend.description)
        sizes = CPU if backend.name == "cpu" else GPU
        try:
            for part in arguments.parts:
                if part == "costs":
                    await worker.run(measure_costs, model, backend, sizes.steps)
                    continue
                async with engines(device, backend.name) as pair:
                    if part == "prompt":
                        await measure_prompt(pair, sizes.prompt, arguments.rounds)
                    else:
                        await measure_decoding(pair, part, sizes.answer, arguments.rounds)
        finally:
            await worker.run(stack.close)


if __name__ == "__main__":
    PARTS = ["costs", "prompt", *SAMPLING]
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("--backend", default="cpu")
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--texts", nargs="+", type=Path)
    if (given := parser.parse_args()).texts:
        measure_coverage(load_model(given.model), given.texts)
    else:
        anyio.run(main, given)
