"""Check a whole model's answers on the CUDA back end.

    python benchmarks/cuda_answers.py MODEL

Its log-probabilities are compared with the CPU's, and with its own over Q4 pages. A seeded answer must be
the same alone, in a batch, from the prefix cache and with a draft. It exits with 1 if any of that fails.
"""

import argparse
import sys
from contextlib import AsyncExitStack
from typing import Any

import anyio
import numpy as np

from shohin import Engine, Result, ShohinError
from shohin.kernels.kv import PAGE_TOKENS
from shohin.models import load_model

TEXT = (
    "A bonsai is an ordinary tree that is kept small. Its grower prunes the roots every few years, wires the "
    "young branches into place, and pinches back each spring's new shoots. The pot holds little soil, so in "
    "summer the tree may need water twice a day. Junipers and pines stay outdoors all year, while a fig has "
    "to come in before the first frost. The smallest trees, which one hand can carry, are called shohin. "
)
# Mean differences of a token's log-probability. A wrong kernel costs several nats.
FROM_THE_CPU, FROM_Q4_PAGES = 0.15, 0.5
SEEDED = {"temperature": 0.8, "top_k": 40, "seed": 1, "ignore_eos": True, "logprobs": True}


def logprobs(result: Result) -> list[float]:
    return [each.logprob for each in result.choices[0].logprobs or ()]


async def together(engine: Engine, prompts: list[list[int]], **options: Any) -> list[Result]:
    async with AsyncExitStack() as stack:
        streams = [
            await stack.enter_async_context(engine.stream_complete(each, **options)) for each in prompts
        ]
        return [await stream.result() for stream in streams]


async def findings(source: str, answer: int = 64) -> dict[str, bool]:
    """Each as a line to print, and whether it is as it should be."""
    model = load_model(source)
    prompt, kv = model.tokenizer.encode(TEXT * 3)[: 6 * PAGE_TOKENS - 4], model.network.kv_shape
    prompts, seeded = [prompt, prompt[::-1], prompt[1:]], SEEDED | {"max_tokens": answer}
    whole = kv.sequence_bytes(len(prompt) + answer)
    too_little = 3 * (kv.sequence_bytes(len(prompt)) - kv.page_bytes)  # for three of them, even at Q8

    def open_engine(**settings: Any) -> Engine:
        usual = {"backend": "cuda", "speculation": "off", "kv_precision": "f16", "kv_memory": str(8 * whole)}
        return Engine(source, notify=lambda _: None, max_sequences=4, step_tokens=256, **usual | settings)

    async def scores(engine: Engine) -> list[float]:
        result = await engine.complete(prompt, max_tokens=1, echo=True, logprobs=True)
        return logprobs(result)[1 : len(prompt)]

    async def forced(engine: Engine) -> list[Result]:
        """Tokens that no rounding can change, with the model's own odds for them."""
        return await together(engine, prompts, **seeded | {"temperature": 0, "logit_bias": {prompt[0]: 100}})

    async with open_engine() as engine:
        # A hybrid may get its checkpoint only from the second.
        alone, _, cached = [await engine.complete(prompt, **seeded) for _ in range(3)]
        on_the_card, uncompressed = await scores(engine), await forced(engine)
    async with open_engine() as engine:
        _, batched = await together(engine, prompts[1::-1], **seeded)
    async with open_engine(speculation="auto", draft=source, draft_tokens=3) as engine:
        drafted = await engine.complete(prompt, **seeded)
    async with open_engine(kv_precision="q4", kv_memory=str(too_little)) as engine:
        compressed = await forced(engine)
    async with open_engine(backend="cpu") as engine:
        from_the_cpu = np.abs(np.subtract(await scores(engine), on_the_card)).mean()

    def is_same(result: Result) -> bool:
        return (result.choices[0].tokens, logprobs(result)) == (alone.choices[0].tokens, logprobs(alone))

    from_q4 = np.abs(
        np.subtract(*([logprobs(each) for each in both] for both in (compressed, uncompressed)))
    ).mean()
    has_q4 = any(each.kv_precision == "q4" for each in compressed)
    return {
        f"{from_the_cpu:.3f} nats from the CPU": from_the_cpu < FROM_THE_CPU,
        f"{from_q4:.3f} nats over Q4 pages": has_q4 and from_q4 < FROM_Q4_PAGES,
        "the same from the cache": cached.usage.cached_tokens > 0 and is_same(cached),
        "the same in a batch": is_same(batched),
        "the same with a draft": drafted.metrics.speculative_iterations > 0 and is_same(drafted),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model")
    found = anyio.run(findings, parser.parse_args().model)
    print(", ".join(line if holds else f"WRONG: {line}" for line, holds in found.items()))
    sys.exit(not all(found.values()))


if __name__ == "__main__":
    try:
        main()
    except ShohinError as error:
        sys.exit(str(error))
