import asyncio
import selectors

import pytest

from shohin.api.ray import calls
from shohin.api.ray.calls import Answerer, Call, Head

CALL = Call("POST", "/", body=b"abcdefgh")
START = {"type": "http.response.start", "status": 200, "headers": [(b"X-Kind", b"echo")]}


async def collect(app):
    return [piece async for piece in Answerer(app).answer(CALL)]


def test_a_quick_stream_is_sent_in_batches_after_its_first_pieces(monkeypatch):
    async def echo_by_letter(_scope, receive, send):
        await send(START)
        for letter in (await receive())["body"]:
            await send({"type": "http.response.body", "body": bytes([letter]), "more_body": True})
            for _ in range(5):
                await asyncio.sleep(0)

    monkeypatch.setattr(calls, "_PIECES_PER_SECOND", 1 / 3600)
    monkeypatch.setattr(calls, "_LONGEST_PAUSE", 3600)
    pieces = asyncio.run(collect(echo_by_letter))
    assert [piece.body for piece in pieces] == [b"a", b"b", b"c", b"defgh"]
    assert [piece.head for piece in pieces] == [Head(200, {"x-kind": "echo"}), None, None, None]


class VirtualLoop(asyncio.SelectorEventLoop):
    """Its clock jumps over every wait."""

    def __init__(self):
        loop = self

        class Selector(selectors.DefaultSelector):
            def select(self, timeout):
                loop.now += timeout
                return super().select(0)

        loop.now = 0.0
        super().__init__(Selector())

    def time(self):
        return self.now


def run_virtually(coroutine):
    with asyncio.Runner(loop_factory=VirtualLoop) as runner:
        return runner.run(coroutine)


async def tick_for_two_seconds(_scope, receive, send):
    await send(START)
    if not (await receive())["body"]:  # as if it were queued
        await asyncio.sleep(2)
        return
    for _ in range(1000):
        await asyncio.sleep(0.002)
        await send({"type": "http.response.body", "body": b".", "more_body": True})


@pytest.mark.parametrize(("streams", "queued"), [(1, 0), (1, 100), (10, 0)])
def test_streams_share_250_pieces_a_second_and_lose_nothing(streams, queued):
    answerer = Answerer(tick_for_two_seconds)

    async def read(body):
        return [piece.body async for piece in answerer.answer(Call("POST", "/", body=body))]

    async def read_all():
        return await asyncio.gather(*map(read, [b"go"] * streams + [b""] * queued))

    replies = run_virtually(read_all())[:streams]
    assert {b"".join(reply) for reply in replies} == {b"." * 1000}
    assert sum(map(len, replies)) == pytest.approx(2 * 250, rel=0.15)


@pytest.mark.parametrize(("release", "resumed"), [(True, 3), (False, 10)])
def test_a_held_call_writes_nothing_until_it_is_released_or_the_hold_lapses(release, resumed):
    async def first_write():
        answerer, loop = Answerer(tick_for_two_seconds), asyncio.get_running_loop()
        answerer.hold({CALL.name: True})
        loop.call_later(3, answerer.hold, {CALL.name if release else "another": False})
        times = [loop.time() async for piece in answerer.answer(CALL) if piece.body]
        return times[0]

    assert run_virtually(first_write()) == pytest.approx(resumed, abs=0.2)


def test_closing_the_reply_is_a_disconnect():
    async def leave_early():
        heard = asyncio.get_running_loop().create_future()

        async def app(_scope, receive, send):
            await receive()
            await send(START)
            heard.set_result(await receive())

        pieces = Answerer(app).answer(CALL)
        await anext(pieces)
        await pieces.aclose()
        return await heard

    assert asyncio.run(leave_early()) == {"type": "http.disconnect"}


def test_a_crash_of_the_application_is_raised():
    async def app(*_):
        raise LookupError

    with pytest.raises(LookupError):
        asyncio.run(collect(app))
