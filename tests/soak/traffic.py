"""What the server's users do, well or badly, and what each of them must get back."""

import asyncio
from collections import Counter
from contextlib import AsyncExitStack, suppress
from random import Random

from tests.soak import cases
from tests.soak.client import connect, fetch, scrape
from tests.soak.process import MAX_BODY_BYTES
from tests.support.server import CHAT, COMPLETIONS

BURST = 500
PATIENCE = 120  # seconds after which a request is taken to hang

_USERS = 24
_ASKED = {
    cases.chat: 30,
    cases.stopped: 6,
    cases.response: 6,
    cases.long_prompt: 8,
    cases.crowded: 1,
    cases.regex: 8,
    cases.choice: 4,
    cases.grammar: 6,
    cases.schema: 10,
    cases.tools: 6,
    **dict.fromkeys([cases.biased, cases.scored, cases.ambiguous, cases.many_choices], 1),
}


class Traffic:
    """The requests follow from the seed. How they interleave is up to the machine."""

    def __init__(self, port, seed):
        self.counts = Counter()
        self._port = port
        self._random = Random(seed)
        self._first_answers = {}

    async def round(self):
        """Every kind of visit, from several users at once, with a burst in the middle."""
        visits = [(self._ask, kind) for kind, count in _ASKED.items() for _ in range(count)]
        visits += [(self._repeat,), (self._look,)] * 6 + [(self._err,), (self._hang_up,)] * 20
        visits += [(self._send_too_much,), (self._stall,)] * 2
        self._random.shuffle(visits)
        visits.insert(len(visits) * 3 // 4, (self._burst,))
        pending = iter([(*visit, Random(self._random.getrandbits(64))) for visit in visits])

        async def user():
            for visit, *arguments in pending:
                try:
                    await asyncio.wait_for(visit(*arguments), PATIENCE)
                except Exception as error:
                    error.add_note(f"in {visit.__name__}")
                    raise

        await asyncio.gather(*(user() for _ in range(_USERS)))

    async def _ask(self, kind, random):
        case = kind(random)
        self._check(kind, case, await self._insist(case.path, case.body))

    async def _repeat(self, random):
        """Whatever else the server is doing, a seeded answer at FP16 is the same."""
        seed = random.randrange(3)
        body = {"prompt": f"Story {seed}. " * 12, "seed": seed, "max_tokens": 64, "pin_fp16": True}
        choices = (await self._insist(COMPLETIONS, body)).documents[0]["choices"]
        assert choices == self._first_answers.setdefault(seed, choices)
        self.counts["repeated"] += 1

    async def _look(self, random):
        async with connect(self._port) as connection:
            for path in ("/health", "/metrics", "/admin/workload-stats", f"/v1/models/{random.random()}"):
                assert (await connection.request(path)).status == 200
            assert (await connection.request(f"/{random.random()}")).error["code"] == "not_found"
        self.counts["looked"] += 1

    async def _err(self, random):
        reply = await self._insist(CHAT, body := cases.malformed(random))
        assert reply.status == 400 and reply.error["message"], (reply, body)
        self.counts["malformed"] += 1

    async def _send_too_much(self, random):
        """The refusal may close the connection while the body is still being sent."""
        async with connect(self._port) as connection:
            with suppress(ConnectionError):
                await connection.send(CHAT, bytes(MAX_BODY_BYTES + random.randint(1, MAX_BODY_BYTES)))
            with suppress(ConnectionError):
                assert (await connection.reply()).status == 413
        self.counts["oversized"] += 1

    async def _hang_up(self, random):
        case = random.choice([cases.endless, cases.long_prompt, cases.schema])(random)
        moment = random.choice(["connected", "uploading", "sent", "waiting", "answering", "pipelining"])
        async with connect(self._port) as connection:
            if moment != "connected":
                await connection.send(case.path, case.body, withheld=9 * (moment == "uploading"))
            if moment == "pipelining":
                await connection.send_bytes(b"GET /health HTTP/1.1\r\nHost: localhost\r\n\r\n")
            if moment == "answering":
                await connection.head()
            if moment != "sent":
                await asyncio.sleep(random.uniform(0, 0.2))
            if random.random() < 0.5:
                connection.reset_on_close()
        self.counts["hung up"] += 1

    async def _stall(self, random):
        """Read nothing until the server has dropped some stream, and then wake up or leave."""
        case, wakes = cases.endless(random), random.random() < 0.5
        async with connect(self._port, buffer=4096) as connection:
            dropped = await self._dropped()
            await connection.send(case.path, case.body)
            while (head := await connection.head()).status_code == 429:
                await connection.reply(head)
                await asyncio.sleep(0.5)
                await connection.send(case.path, case.body)
            while await self._dropped() == dropped:  # noqa: ASYNC110 - only the server knows
                await asyncio.sleep(0.5)
            if wakes and (reply := await connection.reply(head)).error:
                assert "its reader stayed behind" in reply.error["message"]
            elif wakes:
                case.check(reply)
        self.counts["stalled"] += 1

    async def _burst(self, random):
        async def ask(connection, case):
            reply = await connection.request(case.path, case.body)
            if not self._is_turned_away(reply):
                self._check(cases.brief, case, reply)

        async with AsyncExitStack() as stack:
            connections = [await stack.enter_async_context(connect(self._port)) for _ in range(BURST)]
            await asyncio.gather(*(ask(each, cases.brief(random)) for each in connections))
        self.counts["bursts"] += 1

    async def _insist(self, path, body):
        while self._is_turned_away(reply := await fetch(self._port, path, body)):  # noqa: ASYNC110
            await asyncio.sleep(0.5)
        return reply

    async def _dropped(self):
        return (await scrape(self._port))["requests_total stalled"]

    def _is_turned_away(self, reply):
        if reply.status == 429:
            assert reply.error["code"] == "queue_full" and reply.headers[b"retry-after"]
            self.counts["turned away"] += 1
        return reply.status == 429

    def _check(self, kind, case, reply):
        assert reply.status == 200 and not reply.error, (reply.status, reply.error, case.body)
        case.check(reply)
        self.counts[kind.__name__.replace("_", " ")] += 1
        self.counts["with compressed KV"] += b'"kv_precision":"q' in reply.body
