"""Whole engines with a folder: closing, failing, sharing it, and being killed."""

import errno
import json
import os
import subprocess
import sys
import threading

import anyio
import pytest

from shohin import Engine, EngineError, SettingsError
from shohin.runtime.disk.folder import Folder
from tests.support.backends import open_for_test
from tests.support.disk_rig import files_in, needs_kv_disk
from tests.support.hybrid_files import write_tiny_hybrid
from tests.support.model_files import write_tiny_model
from tests.support.rig import prompt
from tests.support.threads import engine_threads
from tests.support.toy_model import until

pytestmark = [pytest.mark.anyio, needs_kv_disk]

PROMPT, OPTIONS = prompt(200), {"max_tokens": 6, "seed": 1, "logprobs": True, "ignore_eos": True}


async def ask(model=None, **settings):
    async with Engine(model, **settings) as engine:
        result = await engine.complete(PROMPT, **OPTIONS)
    return [[each.token, each.logprob] for each in result.choices[0].logprobs], result.usage.cached_tokens


@pytest.fixture
def gate(monkeypatch):
    """Writes wait until it is set."""
    gate, write = threading.Event(), Folder.write
    monkeypatch.setattr(Folder, "write", lambda *arguments: gate.wait(60) and write(*arguments))
    yield gate
    gate.set()


@pytest.mark.parametrize("is_cancelled", [False, True])
async def test_closing_finishes_the_writes(toy, tmp_path, gate, monkeypatch, is_cancelled):
    monkeypatch.setattr("shohin.runtime.disk.store._BATCH_BYTES", 1)
    with anyio.CancelScope() as scope:
        async with Engine(kv_disk=tmp_path) as engine:
            await engine.complete(PROMPT, **OPTIONS)
            threading.Timer(0.02, gate.set).start()
            if is_cancelled:
                scope.cancel()
                await anyio.sleep_forever()
    assert (len(files_in(tmp_path)), engine_threads()) == (6, [])
    assert {thread.name for thread in toy.threads} == {"shohin-device"}
    assert await ask(kv_disk=tmp_path) == ((await ask())[0], 192)


async def test_closing_gives_up_on_a_disk_that_hangs(toy, tmp_path, gate, monkeypatch):
    monkeypatch.setattr("shohin.actors.scheduler._SAVING_SECONDS", 0.01)
    monkeypatch.setattr("shohin.actors.disk._CLOSING_SECONDS", 0.01)
    await ask(kv_disk=tmp_path)
    assert toy.closed and not files_in(tmp_path)
    gate.set()
    await until(lambda: not engine_threads())


async def test_a_fault_in_copying_leaves_no_thread_waiting(toy, tmp_path):
    toy.read_pages = lambda pages: 1 / 0
    with pytest.raises(EngineError, match="ZeroDivisionError"):
        await ask(kv_disk=tmp_path)
    await until(lambda: not engine_threads())


async def test_a_read_only_disk_harms_no_request(toy, tmp_path, monkeypatch):
    def refuse(*_):
        raise OSError(errno.EROFS, os.strerror(errno.EROFS))

    answer, _ = await ask(kv_disk=tmp_path)
    monkeypatch.setattr("os.mkdir", refuse)
    notices = []
    assert await ask(kv_disk=tmp_path, notify=notices.append) == (answer, 192)
    assert await ask(kv_disk=tmp_path / "new", notify=notices.append) == (answer, 0)
    assert notices == [
        f"The KV cache cannot be written to {tmp_path / 'new'} for now: Read-only file system."
    ]


@pytest.mark.parametrize(
    ("settings", "problem"),
    [
        ({"kv_disk": __file__}, "kv_disk: .*test_disk.py cannot be its folder"),
        ({"kv_disk": f"{__file__}/kv"}, "kv_disk: .*Not a directory"),
        ({"kv_disk": "a\0b"}, "kv_disk: .*null"),
        ({"kv_disk": "kv", "prefix_cache": False}, "prefix_cache must be on"),
        ({"kv_disk_limit": "lots"}, "kv_disk_limit: 'lots' is not a size"),
    ],
)
async def test_a_bad_setting_is_named(toy, settings, problem):
    with pytest.raises(SettingsError, match=problem):
        await ask(**settings)


@pytest.mark.parametrize("anyio_backend", ["asyncio"])
@pytest.mark.parametrize("write_model", [write_tiny_model, write_tiny_hybrid])
@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=getattr(pytest.mark, name)) for name in ("cuda", "mlx")]
)
async def test_a_gpus_pages_outlive_its_engine(tmp_path, monkeypatch, name, write_model):
    backend, model = open_for_test(name), write_model(tmp_path / "model.gguf")
    monkeypatch.setattr("shohin.kernels.resources.open_backend", lambda *_: backend)
    settings = {"kv_memory": "2MiB", "max_sequences": 1, "step_tokens": 64, "speculation": "off"}
    (cold, _), (warm, cached) = [await ask(model, **settings, kv_disk=tmp_path) for _ in range(2)]
    assert (warm, cached) == ([pytest.approx(each, abs=1e-2) for each in cold], 192)


KILLED = """
import json, sys, anyio
from shohin import Engine
model, settings, prompt, options = json.loads(sys.argv[1])
async def main():
    async with Engine(model, **settings) as engine:
        result = await engine.complete(prompt, **options)
        print(json.dumps([[each.token, each.logprob] for each in result.choices[0].logprobs]), flush=True)
        await anyio.sleep_forever()
anyio.run(main)
"""


@pytest.mark.parametrize("anyio_backend", ["asyncio"])
@pytest.mark.parametrize("write_model", [write_tiny_model, write_tiny_hybrid])
async def test_after_kill_9_the_prompt_is_cached_and_the_answer_the_same_to_the_bit(tmp_path, write_model):
    model, folder = write_model(tmp_path / "model.gguf"), tmp_path / "killed"
    settings = {"backend": "cpu", "kv_memory": "8MiB", "threads": 1}
    await ask(model, **settings, kv_disk=tmp_path / "closed")
    expected = {file.name for file in files_in(tmp_path / "closed")}
    given = json.dumps([str(model), settings | {"kv_disk": str(folder)}, PROMPT, OPTIONS])
    async with await anyio.open_process(
        [sys.executable, "-c", KILLED, given], stderr=subprocess.DEVNULL
    ) as process:
        try:
            answer = json.loads(await process.stdout.receive())
            await until(lambda: expected <= {file.name for file in files_in(folder)})
        finally:
            process.kill()
    assert await ask(model, **settings | {"threads": 2, "step_tokens": 5}, kv_disk=folder) == (answer, 192)
    assert (await ask(model, **settings | {"backend": "reference"}, kv_disk=folder))[1] == 0
    assert (await ask(model, **settings | {"backend": "reference"}, kv_disk=folder))[1] == 192
