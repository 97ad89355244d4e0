"""Decoding speed with speculation over the speed without, prompt by prompt.

    python benchmarks/speculation.py --target 1.7b.gguf --draft 135m.gguf --small-target 360m.gguf

Plain and speculative runs alternate, so that a machine whose speed drifts is fair to both. Speed is counted
from an answer's first token to its last, which includes the time that the draft model takes over the prompt.
"""

import argparse
import asyncio
import shutil
import socket
import tempfile
import time
import tomllib
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from dataclasses import dataclass, field
from itertools import groupby
from pathlib import Path
from statistics import fmean, median
from typing import NamedTuple

import gguf
import httpx

from shohin import Engine
from shohin.host import usable_cores

PROMPTS = tomllib.loads(Path(__file__).with_name("speculation_prompts.toml").read_text(encoding="utf-8"))
MIXED = [prompt for pair in zip(PROMPTS["prose"], PROMPTS["code"], strict=True) for prompt in pair]
EXTRACTIONS = [
    f"Extract the name, age, city, occupation and employer as JSON.\n{text}" for text in PROMPTS["extraction"]
]
FIELDS = {"name": "string", "age": "integer", "city": "string", "occupation": "string", "employer": "string"}
PERSON = {
    "type": "object",
    "properties": {name: {"type": kind} for name, kind in FIELDS.items()},
    "required": list(FIELDS),
    "additionalProperties": False,
}
IDENTIFIER = "[A-Z]{3}-[0-9]{4}"
IDENTIFIER_GBNF = 'root ::= [A-Z]{3} "-" [0-9]{4}'


@dataclass
class Row:
    floor: float
    prompts: list[str]
    options: dict = field(default_factory=dict)
    target: str = "target"
    draft: str | None = "draft"
    streams: int = 1


ROWS = {
    "greedy": Row(1.5, MIXED),
    "sampled": Row(1.25, PROMPTS["prose"], {"temperature": 0.7}),
    "schema": Row(2.5, EXTRACTIONS, {"json_schema": PERSON, "max_tokens": 200}),
    "regex": Row(1.3, PROMPTS["identifiers"], {"regex": IDENTIFIER, "max_tokens": 200}),
    "streams": Row(0.97, MIXED, streams=8),
    "edit": Row(2.0, PROMPTS["edits"], draft=None),
    "useless": Row(0.97, MIXED, draft="useless"),
    "small": Row(0.97, MIXED, target="small_target"),
}


class Run(NamedTuple):
    text: str
    tokens_per_second: float
    seconds: float  # with the prompt
    acceptance: float  # percent


def conversation(prompt):
    return [{"role": "system", "content": "Be helpful."}, {"role": "user", "content": prompt}]


@asynccontextmanager
async def open_shohin(target, draft, speculate):
    async def ask(prompt, options):
        result = await engine.chat(conversation(prompt), **options)
        metrics = result.metrics
        return Run(
            result.text, metrics.tokens_per_second, result.rates.elapsed_seconds, metrics.acceptance_rate
        )

    settings = {"draft": draft} if speculate else {"speculation": "off"}
    async with Engine(target, context_length=1024, max_sequences=8, **settings) as engine:
        yield ask


@asynccontextmanager
async def open_llama(program, target, draft, speculate):
    async def ask(prompt, options):
        body = {"messages": conversation(prompt), "top_k": 0, "top_p": 1, "min_p": 0, **options}
        if body.pop("regex", None):
            body["grammar"] = IDENTIFIER_GBNF
        started = time.perf_counter()
        reply = (await client.post("/v1/chat/completions", json=body)).raise_for_status().json()
        timings = reply["timings"]
        return Run(
            reply["choices"][0]["message"]["content"],
            1000 * (timings["predicted_n"] - 1) / timings["predicted_ms"],
            time.perf_counter() - started,
            100 * timings.get("draft_n_accepted", 0) / max(1, timings.get("draft_n", 0)),
        )

    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    command = [program, "-m", target, "-c", 4096, "-np", 8, "-t", usable_cores(), "--port", port]
    if speculate:
        command += ["--spec-type", "draft-simple", "-md", draft] if draft else ["--spec-type", "ngram-simple"]
    silent = asyncio.subprocess.DEVNULL
    server = await asyncio.create_subprocess_exec(*map(str, command), stdout=silent, stderr=silent)
    try:
        async with httpx.AsyncClient(base_url=f"http://127.0.0.1:{port}", timeout=600) as client:
            while server.returncode is None:
                with suppress(httpx.TransportError):
                    if (await client.get("/health")).is_success:
                        break
                await asyncio.sleep(0.2)
            else:
                raise SystemExit(f"{' '.join(map(str, command))} ended with status {server.returncode}")
            yield ask
    finally:
        if server.returncode is None:
            server.terminate()
        await server.wait()


def spoil(draft, path):
    """A copy that costs as much to run and guesses nothing right: each layer's outputs are in reverse."""
    for tensor in gguf.GGUFReader(shutil.copyfile(draft, path), "r+").tensors:
        if "ffn_down" in tensor.name or "attn_output" in tensor.name:
            tensor.data[:] = tensor.data[::-1].copy()
    return path


async def measure(row, contestants, arguments):
    """Each contestant's runs, in the order of the prompts."""
    runs = {name: [] for name in contestants}
    options = {"temperature": 0, "max_tokens": arguments.tokens, **row.options}
    for turn, first in enumerate(range(0, min(arguments.prompts, len(row.prompts)), row.streams)):
        batch = list(enumerate(row.prompts[first : first + row.streams], first))
        for name in reversed(contestants) if turn % 2 else contestants:
            asking = (contestants[name](prompt, {"seed": seed, **options}) for seed, prompt in batch)
            runs[name] += await asyncio.gather(*asking)
    return runs


def report(name, floor, system, plain, fast):
    pairs = [(slow, quick) for slow, quick in zip(plain, fast, strict=True) if slow.tokens_per_second]
    ratios = sorted(quick.tokens_per_second / slow.tokens_per_second for slow, quick in pairs)
    cells = [
        name,
        system,
        f"{median(run.tokens_per_second for run in plain):.1f}",
        f"{median(run.tokens_per_second for run in fast):.1f}",
        f"**{median(ratios):.2f}x**",
        f"{floor}x",
        f"{ratios[0]:.2f}-{ratios[-1]:.2f}",
        f"{median(slow.seconds / quick.seconds for slow, quick in pairs):.2f}x",
        f"{fmean(run.acceptance for run in fast):.0f}%",
        f"{sum(slow.text == quick.text for slow, quick in pairs)} of {len(pairs)}",
    ]
    print("|", " | ".join(cells), "|", flush=True)


async def main(arguments, folder):
    models = {None: None, **vars(arguments)}
    if "useless" in arguments.rows:
        models["useless"] = spoil(arguments.draft, folder / "useless.gguf")
    print(
        "| Row | System | Plain tok/s | Drafting | Median | Floor | Range | With prompt | Accepted | Same |"
    )
    print("|---" * 10 + "|")
    chosen = [name for name in ROWS if name in arguments.rows]
    for (target, draft), names in groupby(chosen, lambda name: (ROWS[name].target, ROWS[name].draft)):
        async with AsyncExitStack() as stack:
            contestants = {}
            for speculate in (False, True):
                setup = models[target], models[draft], speculate
                contestants["shohin", speculate] = await stack.enter_async_context(open_shohin(*setup))
                if arguments.llama_server:
                    opening = open_llama(arguments.llama_server, *setup)
                    contestants["llama-server", speculate] = await stack.enter_async_context(opening)
            for ask in contestants.values():
                await ask("Count to twenty.", {"max_tokens": 12, "temperature": 0})
            for name in names:
                runs = await measure(ROWS[name], contestants, arguments)
                for system in dict.fromkeys(system for system, _ in runs):
                    report(name, ROWS[name].floor, system, runs[system, False], runs[system, True])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--target", required=True, help="a GGUF file")
    parser.add_argument("--draft", required=True, help="a GGUF file")
    parser.add_argument("--small-target", help="for the row `small`")
    parser.add_argument("--rows", nargs="+", choices=ROWS, default=list(ROWS))
    parser.add_argument("--prompts", type=int, default=12, help="for each row")
    parser.add_argument("--tokens", type=int, default=32, help="in each answer that has no constraint")
    parser.add_argument("--llama-server", metavar="PROGRAM", help="run it too, with its default drafting")
    parsed = parser.parse_args()
    if "small" in parsed.rows and not parsed.small_target:
        parser.error("the row `small` needs --small-target")
    with tempfile.TemporaryDirectory() as scratch:
        asyncio.run(main(parsed, Path(scratch)))
