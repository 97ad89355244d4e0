import asyncio

import pytest

from shohin.api.ray import calls
from shohin.api.ray.calls import Call, Head, pieces_of

CALL = Call("POST", "/", body=b"abcdefgh")
START = {"type": "http.response.start", "status": 200, "headers": [(b"X-Kind", b"echo")]}


async def collect(app):
    return [piece async for piece in pieces_of(app, CALL)]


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


def test_closing_the_reply_is_a_disconnect():
    async def leave_early():
        heard = asyncio.get_running_loop().create_future()

        async def app(_scope, receive, send):
            await receive()
            await send(START)
            heard.set_result(await receive())

        pieces = pieces_of(app, CALL)
        await anext(pieces)
        await pieces.aclose()
        return await heard

    assert asyncio.run(leave_early()) == {"type": "http.disconnect"}


def test_a_crash_of_the_application_is_raised():
    async def app(*_):
        raise LookupError

    with pytest.raises(LookupError):
        asyncio.run(collect(app))
