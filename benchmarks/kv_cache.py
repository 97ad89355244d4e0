"""Measure the KV cache. docs/figures.md has the figures, and says how to read them.

    python benchmarks/kv_cache.py capacity MODEL
    python benchmarks/kv_cache.py kl MODEL [--key-bias 200]
    python benchmarks/kv_cache.py peer-kl MODEL.gguf path/to/llama-perplexity
    python benchmarks/kv_cache.py decode MODEL
    python benchmarks/kv_cache.py prefix MODEL
    python benchmarks/kv_cache.py load MODEL

The exit status is 1 if a figure misses its goal.
"""

import re
import subprocess
import tempfile
import time
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from pydoc_data.topics import topics
from statistics import median

import anyio
import numpy as np
import typer

from shohin import Engine, host
from shohin.kernels.backend import Executor
from shohin.kernels.batch import Draw, Limits, Sampler, Span
from shohin.kernels.kv import PAGE_TOKENS, KvPrecision, KvShape, page_reference, pages_for
from shohin.kernels.registry import open_backend
from shohin.models import load_model
from shohin.models.decoder import Decoder
from shohin.models.perplexity import cut_into_chunks
from shohin.runtime.allocator import PageAllocator, with_working_room
from shohin.runtime.compression import Compressor, Room
from shohin.runtime.pages import PagePool, PageTable

F16, Q8, Q4 = KvPrecision
GREEDY = Draw(Sampler())
PASSAGE_TOKENS = 1024

app = typer.Typer(help=__doc__, add_completion=False, rich_markup_mode=None)


def prose() -> str:
    """Chapters of Python's language reference, which every interpreter carries, with lines unwrapped."""
    chapters = "\n".join(topics[name] for name in ("execmodel", "objects", "types", "import", "specialnames"))
    return re.sub(r"(?<!\n)\n(?!\n) *", " ", chapters)


def conclude(met: bool) -> None:
    print("The goal is met." if met else "The goal is missed.")
    raise typer.Exit(not met)


@app.command()
def capacity(model: str, tokens: int = 2048, pool_sequences: int = 32) -> None:
    """How many sequences one pool holds at each level. Goal: 1.8 times as many at Q8, and 3 at Q4."""
    shape = load_model(model).network.kv_shape
    pool_bytes = pool_sequences * pages_for(tokens) * shape.page_bytes
    held = [sequences_admitted(shape, pool_bytes, level, tokens) for level in KvPrecision]
    for level, count in zip(KvPrecision, held, strict=True):
        print(f"{level.name:3} {count:4} sequences in {pool_bytes >> 20:,} MiB  {count / held[F16]:.2f}x")
    conclude(held[Q8] >= 1.8 * held[F16] and held[Q4] >= 3 * held[F16])


def sequences_admitted(shape: KvShape, pool_bytes: int, level: KvPrecision, length: int) -> int:
    """As the planner admits them: each arrives whole at F16, and leaves a free page for every other."""
    pool, tokens = PagePool(PageAllocator(pool_bytes, shape)), [0] * length
    pool.level = level
    tables: list[PageTable] = []
    while True:
        table = PageTable(salt=len(tables))
        while not pool.grow(table, length, len(tables)):
            if Compressor(pool).make_room(pool.shortfall(table, length, len(tables)), tables) is Room.NONE:
                pool.audit(tables)
                return len(tables)
        pool.seal(table, tokens, length)
        tables.append(table)


@app.command()
def kl(
    model: str, passages: int = 2, key_bias: float = 0.0, backend: str = "auto", threads: int | None = None
) -> None:
    """Mean KL divergence from FP16, with every page compressed that may be. Goal: 0.003 and 0.02."""
    loaded = load_model(model)
    network = with_key_biases(loaded.network, key_bias) if key_bias else loaded.network
    shape = network.kv_shape
    kv_bytes = with_working_room(pages_for(PASSAGE_TOKENS) * shape.page_bytes, shape)
    limits = Limits(PAGE_TOKENS, 1, PAGE_TOKENS, PASSAGE_TOKENS, kv_bytes)
    divergences: dict[KvPrecision, list[float]] = {Q8: [], Q4: []}
    losses = []
    with closing(open_backend(backend, threads).load(network, limits)) as executor:
        for passage in cut_into_chunks(loaded, prose(), PASSAGE_TOKENS)[:passages]:
            exact = second_half_logprobs(executor, shape, passage, F16)
            losses.append(-exact[range(len(exact)), passage[-len(exact) :]].mean())
            for level, means in divergences.items():
                lossy = second_half_logprobs(executor, shape, passage, level)
                means.append(float((np.exp(exact) * (exact - lossy)).sum(axis=1).mean()))
    print(f"F16 perplexity {np.exp(np.mean(losses)):.2f}")
    for level, means in divergences.items():
        print(f"{level.name}  KL {np.mean(means):.5f}  worst passage {max(means):.5f}")
    conclude(np.mean(divergences[Q8]) <= 0.003 and np.mean(divergences[Q4]) <= 0.02)


def second_half_logprobs(
    executor: Executor, shape: KvShape, tokens: list[int], level: KvPrecision
) -> np.ndarray:
    """A page at a time, so each token sees what it would in decoding: F16 in the first page and its own."""
    pool, table = PagePool(PageAllocator(pages_for(len(tokens)) * shape.page_bytes, shape)), PageTable("")
    rows = []
    for start in range(0, len(tokens), PAGE_TOKENS):
        pool.grow(table, start + PAGE_TOKENS)
        if len(table.pages) > 2:
            for precision in (Q8, Q4)[:level]:
                pool.allocator.compress(table.pages[-2], precision)
        executor.move_pages(pool.take_moves([table]))
        draws = [GREEDY] * PAGE_TOKENS if start >= len(tokens) // 2 else []
        executor.run([Span(tokens[start : start + PAGE_TOKENS], start, table.references, draws)])
        rows += map(executor.logits, range(len(draws)))
        pool.seal(table, tokens, start + PAGE_TOKENS)
    logits = np.array(rows[:-1], np.float64)  # nothing follows the last token
    logits -= logits.max(axis=1, keepdims=True)
    return logits - np.log(np.exp(logits).sum(axis=1, keepdims=True))


def with_key_biases(network: Decoder, size: float) -> Decoder:
    """Add plus or minus `size` to four of the eight most slowly rotating channels of every key head."""
    chance, blocks = np.random.default_rng(0), []
    for block in network.blocks:
        attention, half = block.mixer, block.mixer.head_size // 2
        bias = np.zeros(block.qkv.rows, np.float32) if block.qkv.bias is None else block.qkv.bias.copy()
        slowest = [*range(half - 4, half), *range(2 * half - 4, 2 * half)]
        for head in bias.reshape(-1, attention.head_size)[attention.heads :][: attention.kv_heads]:
            head[chance.choice(slowest, 4, replace=False)] += chance.choice([-size, size], 4)
        blocks.append(replace(block, qkv=replace(block.qkv, bias=bias)))
    return replace(network, blocks=tuple(blocks))


@app.command()
def peer_kl(model: Path, llama_perplexity: Path, passages: int = 2) -> None:
    """The same passages in llama.cpp: its q8_0 and q4_0 caches against its own f16."""
    with tempfile.TemporaryDirectory() as folder:
        text = Path(folder, "prose.txt")
        text.write_text(prose(), encoding="utf-8", newline="\n")
        flags = {"-m": model, "-f": text, "--kl-divergence-base": Path(folder, "f16"), "-fa": "on"}
        flags |= {"-c": PASSAGE_TOKENS, "-b": PASSAGE_TOKENS, "--chunks": passages, "-t": host.usable_cores()}
        command = [llama_perplexity, "--no-warmup", *(str(word) for flag in flags.items() for word in flag)]
        for cache, figure in ("f16", r"PPL = +"), ("q8_0", r"Mean +KLD: +"), ("q4_0", r"Mean +KLD: +"):
            extra = [] if cache == "f16" else ["--kl-divergence", "-ctk", cache, "-ctv", cache]
            done = subprocess.run(command + extra, capture_output=True, text=True, errors="replace")
            if not (found := re.search(figure + r"[\d.]+", done.stdout + done.stderr)):
                raise SystemExit(f"llama-perplexity failed:\n{done.stderr[-2000:]}")
            print(f"{cache:5}", *found[0].split(), flush=True)


@app.command()
def decode(model: str, context: int = 4096, rounds: int = 100, backend: str = "auto") -> None:
    """One decoding step at each level, taking turns. Goal: Q8 1.25 and Q4 1.4 times as fast as FP16."""
    loaded = load_model(model)
    count, size = pages_for(context), loaded.network.kv_shape.page_bytes
    limits = Limits(2 * PAGE_TOKENS, 1, 1, context, 3 * count * size)
    tables = [
        [
            page_reference((level * count + page) * size, level if 0 < page < count - 1 else F16)
            for page in range(count)
        ]
        for level in KvPrecision
    ]
    seconds: list[list[float]] = [[] for _ in tables]
    with closing(open_backend(backend).load(loaded.network, limits)) as executor:
        # The numbers in a page do not change the time, so one real page is copied into all the others.
        first, source, *others = (page for table in tables for page in table)
        tokens = loaded.tokenizer.encode(prose())[: 2 * PAGE_TOKENS]
        executor.run([Span(tokens, 0, [first, source])])
        executor.move_pages([(source, page) for page in others])
        for _ in range(rounds):
            for table, times in zip(tables, seconds, strict=True):
                started = time.perf_counter()
                executor.run([Span(tokens[:1], context - 1, table, [GREEDY])])
                times.append(time.perf_counter() - started)
    steps = list(map(median, seconds))
    for level, step in zip(KvPrecision, steps, strict=True):
        print(f"{level.name:3} {1 / step:6.1f} tokens/s  {steps[F16] / step:.2f}x")
    conclude(steps[F16] >= 1.25 * steps[Q8] and steps[F16] >= 1.4 * steps[Q4])


@app.command()
def prefix(model: str, tokens: int = 2000, rounds: int = 3, backend: str = "auto") -> None:
    """The time to a first token, cold and then cached. Goal: 20 times sooner."""
    prompt = load_model(model).tokenizer.encode(prose())[:tokens]

    async def first_token(engine: Engine, salt: int) -> float:
        started = time.perf_counter()
        await engine.complete(prompt, max_tokens=1, cache_salt=str(salt))
        return time.perf_counter() - started

    async def measure() -> list[list[float]]:
        async with Engine(model, backend=backend) as engine:
            return [[await first_token(engine, salt) for _ in range(2)] for salt in range(rounds)]

    cold, cached = np.median(anyio.run(measure), axis=0)
    print(f"cold {cold * 1000:.0f} ms  cached {cached * 1000:.0f} ms  {cold / cached:.0f}x")
    conclude(cold >= 20 * cached)


@app.command()
def load(
    model: str, requests: int = 5, prompt_tokens: int = 128, answer_tokens: int = 640, backend: str = "auto"
) -> None:
    """Requests that together need 2.5 pools, all sent at once. Goal: auto is 1.3 times as fast as f16."""
    loaded = load_model(model)
    prompts = cut_into_chunks(loaded, prose(), prompt_tokens)[:requests]
    pages = int(len(prompts) * pages_for(prompt_tokens + answer_tokens) / 2.5)
    kv_memory = str(pages * loaded.network.kv_shape.page_bytes)

    async def throughput(precision: str) -> float:
        async def ask(prompt: list[int]) -> None:
            results.append(await engine.complete(prompt, max_tokens=answer_tokens, ignore_eos=True, seed=1))

        results = []
        async with Engine(model, backend=backend, kv_memory=kv_memory, kv_precision=precision) as engine:
            await engine.complete([0], max_tokens=1)  # the policy starts from idle, as a server's would
            started = time.perf_counter()
            async with anyio.create_task_group() as tasks:
                for prompt in prompts:
                    tasks.start_soon(ask, prompt)
            rate = sum(result.usage.completion_tokens for result in results) / (time.perf_counter() - started)
            preemptions = engine.metrics_registry.get_sample_value("shohin_preemptions_total")
        used = " ".join(result.kv_precision for result in results)
        print(f"{precision:4} {rate:6.1f} tokens/s  {preemptions:.0f} preemptions  answered at: {used}")
        return rate

    exact, auto = (anyio.run(throughput, precision) for precision in ("f16", "auto"))
    print(f"{auto / exact:.2f}x")
    conclude(auto >= 1.3 * exact)


if __name__ == "__main__":
    app()
