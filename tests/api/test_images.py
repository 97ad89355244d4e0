"""ImageSession."""

import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import anyio
import pytest

from shohin import (
    EngineError,
    ImageSession,
    ModelError,
    RenderOutcome,
    RequestError,
    SettingsError,
    StageTimings,
)
from tests.support.renders import OPTIONS, PROMPT, pixels_of
from tests.support.server import eventually
from tests.support.threads import engine_threads

pytestmark = pytest.mark.image


def test_callers_on_any_thread_share_the_sessions_own(pack, expected, gate):
    gate.open()
    session = ImageSession(pack, backend="reference")  # the first render loads it
    with ThreadPoolExecutor(2) as pool:
        outcomes = list(pool.map(partial(session.render, **OPTIONS), [PROMPT] * 2))
    session.close()
    assert [pixels_of(outcome.png()) for outcome in outcomes] == [expected] * 2
    assert isinstance(outcomes[0], RenderOutcome) and isinstance(outcomes[0].timings, StageTimings)
    [thread] = gate.threads
    assert not thread.is_alive()
    with pytest.raises(EngineError, match="closed"):
        session.render(PROMPT)


@pytest.mark.anyio
async def test_cancelling_ends_a_render_and_the_session_goes_on(pack, expected, gate):
    async with ImageSession(pack, backend="reference") as session:
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(partial(session.render_async, "running", **OPTIONS))
            await anyio.to_thread.run_sync(gate.wait_until_held)
            tasks.start_soon(partial(session.render_async, "waiting", **OPTIONS))
            await anyio.wait_all_tasks_blocked()
            tasks.cancel_scope.cancel()
        gate.open()
        outcome = await session.render_async(PROMPT, **OPTIONS)
    assert pixels_of(outcome.png()) == expected
    assert (gate.begun, gate.abandoned) == (["running", PROMPT], ["running"])


@pytest.mark.anyio
async def test_closing_ends_a_render_with_an_error(pack, gate):
    async def render():
        with pytest.raises(EngineError, match="closed"):
            await session.render_async(PROMPT, **OPTIONS)

    async with ImageSession(pack, backend="reference") as session, anyio.create_task_group() as tasks:
        tasks.start_soon(render)
        await anyio.to_thread.run_sync(gate.wait_until_held)
        tasks.start_soon(session.aclose)
        await anyio.wait_all_tasks_blocked()
        gate.open()
    assert gate.abandoned == [PROMPT]


def test_a_callback_may_close_the_session_but_not_render(pack):
    with ImageSession(pack, backend="reference") as session:
        with pytest.raises(EngineError, match="own progress"):
            session.render(PROMPT, progress=lambda *_: session.render(PROMPT), **OPTIONS)
        with pytest.raises(EngineError, match="closed"):
            session.render(PROMPT, progress=lambda *_: session.close(), **OPTIONS)


def test_ctrl_c_ends_a_render(pack, gate):
    interrupter = threading.Thread(
        target=lambda: (gate.wait_until_held(), signal.raise_signal(signal.SIGINT))
    )
    with ImageSession(pack, backend="reference") as session:
        with pytest.raises(KeyboardInterrupt):
            interrupter.start()
            session.render(PROMPT, **OPTIONS)
        gate.open()
        eventually(lambda: gate.abandoned)
    interrupter.join()


@pytest.mark.parametrize(
    ("prompt", "options", "param", "complaint"),
    [
        (" \n", {}, "prompt", "describe"),
        (None, {}, "prompt", "describe"),
        ("\udcff", {}, "prompt", "Unicode"),
        ("a", {"height": 500}, "height", "nearest is 496"),
        ("a", {"steps": 0}, "steps", ">= 1"),
        ("a", {"sed": 1}, "sed", "did you mean 'seed'"),
    ],
)
def test_a_bad_request_is_refused_before_anything_loads(tmp_path, prompt, options, param, complaint):
    with pytest.raises(RequestError, match=complaint) as refusal:
        ImageSession(tmp_path).render(prompt, **options)
    assert refusal.value.param == param


def test_a_session_that_cannot_open_leaves_no_thread(tmp_path):
    with pytest.raises(SettingsError, match="did you mean 'resident'"):
        ImageSession(tmp_path, residnet=False)
    before = set(engine_threads("shohin-device"))
    with pytest.raises(ModelError), ImageSession(tmp_path, backend="reference"):
        pass
    eventually(lambda: set(engine_threads("shohin-device")) <= before)
