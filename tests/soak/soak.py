"""Rounds of mixed traffic against a server, and what must hold once they are over."""

import asyncio
import time

from tests.soak.client import scrape
from tests.soak.process import server_process
from tests.soak.traffic import Traffic

MEMORY_GROWTH = 0.05
SETTLING_SECONDS = 30  # well short of the 75 for which the server keeps an idle connection
TIDYING_SECONDS = 1.5  # an idle server returns its freed memory within a second

_FLAGS = "--max-sequences 16 --max-queued-requests 64 --reader-timeout 3"
# The warm-up and the rest: the share of the time at which each ends, and the rounds that it takes anyway.
_PARTS = (0.2, 3), (0.4, 0), (0.6, 0), (0.8, 0), (1, 1)
# Drafting is the same on both loops, so one forces it and the other leaves it to the cost gate.
_DRAFTING = {"asyncio": "--draft-tokens 3", "trio": ""}
_IDLE_GAUGES = ("running_sequences", "queued_requests", "queued_tokens", "kv_cache_used_bytes")
_EXERCISED = [
    *(f"requests_total {outcome}" for outcome in ("cancelled", "stalled", "invalid", "overloaded")),
    *("preemptions_total", "cached_prompt_tokens_total", "generated_tokens_total"),
]


def soak(folder, loop, *, seconds, seed=0):
    """Print a summary, and raise AssertionError if anything is amiss."""
    with server_process(folder, loop, *_FLAGS.split(), *_DRAFTING[loop].split()) as server:
        asyncio.run(_drive(server, loop, seconds, seed))
        server.process.terminate()
        assert server.process.wait(SETTLING_SECONDS) == 0
        complaints = [line for line in server.log() if line["level"] != "info" or line.get("status") == 500]
        assert not complaints, complaints[:3]


async def _drive(server, loop, seconds, seed):
    traffic, started = Traffic(server.port, seed), time.monotonic()
    idle, resident, objects = server.holdings(), [], []
    for share, least_rounds in _PARTS:
        rounds = 0
        while rounds < least_rounds or time.monotonic() < started + share * seconds:
            await traffic.round()
            rounds += 1
        held = await _settle(server, idle)
        await asyncio.sleep(TIDYING_SECONDS)
        resident.append(server.resident_bytes() / 2**20)
        objects.append(server.ask("live_objects"))

    metrics = await scrape(server.port)
    drafted, accepted = (
        sum(count for name, count in metrics.items() if name.startswith(f"{kind}_tokens_total"))
        for kind in ("drafted", "accepted")
    )
    exercised = {name.replace("_total", "").replace("_", " "): metrics[name] for name in _EXERCISED}
    exercised |= {"drafted tokens": drafted, "accepted tokens": accepted}
    print(f"{loop}, seed {seed}, {time.monotonic() - started:.0f} s")
    print(f"  clients: {_listed(dict(sorted(traffic.counts.items())))}")
    print(f"  server: {_listed(exercised)}")
    print(f"  at the start: {_listed(idle)}; at the end: {_listed(held)}")
    print(f"  MiB after each fifth: {', '.join(f'{each:.1f}' for each in resident)}")
    print(f"  live objects after each fifth: {', '.join(f'{each:,}' for each in objects)}")
    assert all(exercised.values()), exercised
    assert not metrics["requests_total error"]
    assert resident[-1] <= (1 + MEMORY_GROWTH) * resident[0]


async def _settle(server, idle):
    """Wait until the server holds no more than it did before its first request."""
    deadline = time.monotonic() + SETTLING_SECONDS
    while True:
        held, metrics = server.holdings(), await scrape(server.port)
        excess = {name: count - idle[name] for name, count in held.items() if count > idle[name]}
        excess |= {name: metrics[name] for name in _IDLE_GAUGES if metrics[name]}
        if not excess:
            assert not (fault := server.ask("audit")), fault
            return held
        assert time.monotonic() < deadline, f"the idle server still holds {excess}"
        await asyncio.sleep(0.25)


def _listed(counts):
    return ", ".join(f"{name} {count:,.0f}" for name, count in counts.items())
