"""A server's time and memory at the usual size of each job, and at ten times that size.

    python -m benchmarks.growth [prompt] [schema] [tools] [queue]

Each row is from a fresh server with a tiny model, once it has done a small job of the same kind. It gives the
median processor time of three different jobs, and the most resident memory that they added. The kernels are
timed apart, since attention's arithmetic grows as the square of the context.
"""

import asyncio
import resource
import string
import sys
import tempfile
from pathlib import Path
from random import Random
from statistics import median

from tests.soak.client import fetch
from tests.soak.process import server_process
from tests.support.server import CHAT
from tests.support.tools import closed, tool

FLAGS = "--kv-memory 64MiB --max-queued-requests 4096"
CONTEXT = 32768
REPEATS = 3


def text(random, length):
    return "".join(random.choices(string.ascii_uppercase, k=length))


def fields(random, count):
    kinds = [{"type": "boolean"}, {"type": "string", "maxLength": 4}, {"enum": ["low", "high"]}]
    return closed(**{text(random, 6): kinds[index % len(kinds)] for index in range(count)})


def ask(random, **options):
    return {"messages": [{"role": "user", "content": text(random, 40)}], "seed": 1, **options}


def prompt(random, tokens):
    """A conversation, with about a hundred tokens to a message."""
    messages = [{"role": "user", "content": text(random, 90)} for _ in range(tokens // 100)]
    return [{"messages": messages, "max_tokens": 32, "ignore_eos": True}]


def schema(random, properties):
    """Compiled, and then answered in full."""
    return [ask(random, json_schema=fields(random, properties))]


def tools(random, count):
    offered = [tool(text(random, 8), fields(random, 1)) for _ in range(count)]
    return [ask(random, tools=offered, tool_choice="required", parallel_tool_calls=False)]


def queue(random, requests):
    return [ask(random, max_tokens=4) for _ in range(requests)]


JOBS = [(prompt, 2000, "tokens"), (schema, 40, "properties"), (tools, 12, "tools"), (queue, 256, "requests")]


async def measure(server, job, size):
    """Seconds outside the kernels, seconds inside them, and MiB."""

    async def run(bodies):
        before = server.ask("processor_seconds")
        for reply in await asyncio.gather(*(fetch(server.port, CHAT, body) for body in bodies)):
            if reply.status != 200:
                raise RuntimeError(reply.error)
        return [now - then for now, then in zip(server.ask("processor_seconds"), before, strict=True)]

    async def watch():
        while True:
            resident.append(server.resident_bytes())
            await asyncio.sleep(0.01)

    random = Random(0)
    await run(job(random, 100 if job is prompt else 3))
    resident = [server.resident_bytes()]
    watching = asyncio.create_task(watch())
    times = [await run(job(random, size)) for _ in range(REPEATS)]
    watching.cancel()
    return *map(median, zip(*times, strict=True)), (max(resident) - resident[0]) / 2**20


def main():
    resource.setrlimit(resource.RLIMIT_NOFILE, (4096, resource.getrlimit(resource.RLIMIT_NOFILE)[1]))
    print("| Job | Size | Runtime | Kernels | Memory |\n|---|---|---|---|---|")
    for job, usual, unit in JOBS:
        if sys.argv[1:] and job.__name__ not in sys.argv[1:]:
            continue
        for size in (usual, 10 * usual):
            with (
                tempfile.TemporaryDirectory() as folder,
                server_process(Path(folder), "asyncio", *FLAGS.split(), context=CONTEXT) as server,
            ):
                runtime, kernels, mib = asyncio.run(measure(server, job, size))
            figures = f"{1e3 * runtime:,.0f} ms | {1e3 * kernels:,.0f} ms | {mib:.1f} MiB"
            print(f"| {job.__name__} | {size:,} {unit} | {figures} |", flush=True)


if __name__ == "__main__":
    main()
