"""Whichever actor crashes, nothing hangs: one request fails and the rest go on, or the process ends."""

import asyncio
from contextlib import AsyncExitStack

import pytest

from tests.soak.client import connect, fetch, scrape
from tests.soak.process import server_process
from tests.support.server import COMPLETIONS, LOOPS, PATIENCE

pytestmark = [pytest.mark.slow, pytest.mark.parametrize("loop", LOOPS)]

PLAIN = {"prompt": "Hello", "max_tokens": 8}
CONSTRAINED = PLAIN | {"regex": "[a-z]{8}"}
LONG = {"prompt": "Once", "max_tokens": 600, "ignore_eos": True, "stream": True}

# For each actor, a function that it calls, and a request that makes it do so.
FATAL = {
    "intake": ("shohin.actors.intake.Intake._find_room", PLAIN),
    "constrained intake": ("shohin.actors.intake.Intake._find_room", CONSTRAINED),
    "scheduler, on an arrival": ("shohin.runtime.roster.Roster.add", PLAIN),
    "scheduler, after a step": ("shohin.runtime.harvest.Harvest.take_step", PLAIN),
    "drafter": ("shohin.runtime.speculation.speculator.Speculator.draft", PLAIN),
    "target": ("shohin.kernels.cpu.executor.CpuExecutor.run", PLAIN),
    "masker": ("shohin.actors.masker.Masker._rule", CONSTRAINED),
    "pressure": ("shohin.runtime.kv_policy.KvCachePolicy.observe", PLAIN),
    "metrics": ("shohin.runtime.meters.Meters.record_work", PLAIN),
}
CONFINED = {
    "intake's thread": ("shohin.models.tokenizer.Tokenizer.encode", PLAIN),
    "constrained intake's thread": ("shohin.grammar.compiler.CompiledLanguage", CONSTRAINED),
    "masker, in a matcher": ("shohin.runtime.guide.Guide._advance", CONSTRAINED),
}


async def open_streams(server, stack):
    """Three streams that stay open, since each step is slowed, and a task that reads each."""
    server.ask("pace", 0.1)
    readers = []
    for _ in range(3):
        connection = await stack.enter_async_context(connect(server.port))
        await connection.send(COMPLETIONS, LONG)
        head = await connection.head()
        assert head.status_code == 200
        readers.append(asyncio.create_task(connection.reply(head)))
    return readers


@pytest.mark.parametrize("actor", FATAL)
def test_a_dead_actor_ends_every_stream_with_an_error_and_the_process_with_1(tmp_path, loop, actor):
    place, request = FATAL[actor]

    async def crash(server):
        async with asyncio.timeout(PATIENCE), AsyncExitStack() as stack:
            readers = await open_streams(server, stack)
            last = await stack.enter_async_context(connect(server.port))
            await last.send(COMPLETIONS, request, withheld=1)
            server.ask("crash", place)
            await last.send_bytes(b"}")
            return await asyncio.gather(*readers)

    with server_process(tmp_path, loop) as server:
        for reply in asyncio.run(crash(server)):
            assert reply.error["code"] == "engine_error" and "an injected crash" in reply.error["message"]
        assert server.process.wait(PATIENCE) == 1
        (failure,) = (line for line in server.log() if line["event"] == "engine failed")
        assert "an injected crash" in failure["exception"]
        assert "Traceback" not in "".join(line["event"] for line in server.log())


def test_a_crash_in_the_work_for_one_request_ends_that_request_alone(tmp_path, loop):
    async def crash(server):
        async with asyncio.timeout(PATIENCE), AsyncExitStack() as stack:
            readers = await open_streams(server, stack)
            for actor, (place, request) in CONFINED.items():
                server.ask("crash", place)
                failed = await fetch(server.port, COMPLETIONS, request)
                assert failed.status == 500 and "an injected crash" in failed.error["message"], actor
                assert (await fetch(server.port, COMPLETIONS, request)).status == 200, actor
            server.ask("pace", 0)
            for reply in await asyncio.gather(*readers):
                assert reply.documents[-2]["choices"][0]["finish_reason"] == "length"
            return await scrape(server.port)

    with server_process(tmp_path, loop, "--speculation", "off") as server:
        metrics = asyncio.run(crash(server))
        assert (metrics["requests_total error"], metrics["kv_cache_used_bytes"]) == (len(CONFINED), 0)
        assert server.ask("audit") is None
