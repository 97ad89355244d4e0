"""One thread, one team and one budget for the models on a device."""

import threading
from functools import partial

import anyio
import numpy as np
import pytest

from shohin import BackendError, Device, Engine, ImageSession, SettingsError
from shohin.kernels.cpu import CpuBackend
from shohin.kernels.layers import Linear
from shohin.kernels.turns import Turns
from tests.kernels.cuda.layouts import dense
from tests.support.image_packs import write_tiny_pack
from tests.support.renders import OPTIONS, PROMPT
from tests.support.server import eventually
from tests.support.toy_model import until

pytestmark = pytest.mark.anyio


@pytest.fixture(scope="module")
def pack(tmp_path_factory):
    return write_tiny_pack(tmp_path_factory.mktemp("pack") / "tiny")


@pytest.fixture
def thread_names():
    """Of the device's threads that have started since the test did."""
    before, prefixes = set(threading.enumerate()), ("shohin-d", "shohin-cpu")
    return lambda: [
        each.name for each in set(threading.enumerate()) - before if each.name.startswith(prefixes)
    ]


def test_tasks_run_in_order_while_steps_pass_them(thread_names):
    device, events, asked = Device(), [], threading.Event()
    lease = device.lease()

    def first():
        asked.wait()
        eventually(lambda: device.give_way() or events)
        events.append("first")

    eventually(lease.start(first).running)
    lease.start(partial(events.append, "second"))
    lease.worker.submit(events.append, "step")
    asked.set()
    lease.close()
    assert (events, thread_names()) == (["step", "first", "second"], [])


def test_a_task_and_an_endless_stream_each_get_half_of_the_time(monkeypatch):
    device, spent = Device(), {"task": 0, "steps": 0}
    monkeypatch.setattr("shohin.actors.device.perf_counter", lambda: sum(spent.values()) / 1000)
    lease = device.lease()

    def step():
        spent["steps"] += 70
        if spent["task"] < 7000:
            lease.worker.submit(step)

    def task():
        lease.worker.submit(step)
        while spent["task"] < 7000:
            spent["task"] += 1
            device.give_way()

    lease.start(task).result()
    lease.close()
    assert spent["steps"] == pytest.approx(7000, rel=0.05)


def test_steps_go_on_while_a_task_waits_for_work_that_is_done_aside(thread_names):
    device, stepped = Device(), threading.Event()
    mine, other = device.lease(), device.lease()

    def download():
        other.worker.submit(stepped.set)
        return stepped.wait(60), device.is_calling

    assert mine.start(partial(device.aside, download)).result() == (True, True)
    mine.close()
    assert thread_names() == ["shohin-device"]
    other.close()
    assert thread_names() == []


def test_the_cpu_gives_way_inside_a_product_and_gets_the_same_result():
    class Counting(Turns):
        is_shared, given = True, 0

        def give_way(self):
            self.given += 1

    random, turns = np.random.default_rng(0), Counting()
    layer, x = Linear((dense(random.standard_normal((1024, 64))),)), random.standard_normal((600, 64))

    def product(backend):
        ops = backend.load_layers([layer])
        try:
            return ops.download(ops.linear(ops.upload(x), layer))
        finally:
            ops.close()

    assert np.array_equal(product(CpuBackend(2, turns=turns)), product(CpuBackend(2)))
    assert turns.given > 2  # there are two kernels


async def test_an_engine_answers_and_closes_in_the_middle_of_a_render(toy, pack, thread_names):
    toy.load_layers, device, rendering = CpuBackend(1).load_layers, Device(), threading.Event()

    def hold(*_):
        toy.threads.add(threading.current_thread())
        rendering.set()
        eventually(lambda: device.give_way() or toy.closed)

    session, engine = ImageSession(pack, device=device), Engine(device=device)
    async with session, anyio.create_task_group() as tasks, engine:
        tasks.start_soon(partial(session.render_async, PROMPT, progress=hold, **OPTIONS))
        await until(rendering.is_set)
        assert (await engine.complete("a", max_tokens=5)).usage.completion_tokens == 5
    assert (len(toy.threads), thread_names()) == (1, [])


@pytest.mark.parametrize("anyio_backend", ["asyncio"])
async def test_a_pool_that_is_still_empty_is_not_free_for_another_model(toy, pack):
    toy.load_layers, toy.free, device = CpuBackend(1).load_layers, 200 << 20, Device()
    async with Engine(device=device, kv_memory="197MiB"):
        with pytest.raises(BackendError, match=r"tiny needs at least .* free beside the other models"):
            await ImageSession(pack, device=device).__aenter__()
    async with Engine(device=device, kv_memory="150MiB"), ImageSession(pack, device=device) as session:
        with pytest.raises(BackendError, match=r"needs 80 MiB, and 4. MiB is free beside the other models"):
            await session.render_async(PROMPT)
    async with ImageSession(pack, device=device):
        with pytest.raises(SettingsError, match=r"150.0 MiB is more than the 11.\.. MiB that is free"):
            await Engine(device=device, kv_memory="150MiB").__aenter__()


def test_a_shared_device_decides_the_threads():
    Engine(device=Device(2), threads=2)
    for model in Engine, ImageSession:
        with pytest.raises(SettingsError, match="give it to Device"):
            model(device=Device(2), threads=3)
    with pytest.raises(SettingsError, match="threads"):
        Device(0)
