"""Names, loading on first use, and unloading."""

import shutil
from contextlib import asynccontextmanager

import anyio
import pytest

from shohin import (
    Device,
    Encoder,
    Engine,
    EngineError,
    ImageSession,
    ModelError,
    OverloadedError,
    RequestError,
)
from shohin.api.catalog.catalog import Catalog
from shohin.api.catalog.lineup import Lineup
from shohin.kernels.backend import no_progress
from shohin.kernels.reference import ReferenceBackend
from tests.support.disk_rig import needs_kv_disk
from tests.support.encoders import write_encoder
from tests.support.hub import installed_hub
from tests.support.model_files import write_tiny_model
from tests.support.renders import OPTIONS, PROMPT

pytestmark = pytest.mark.anyio

MIB = 1 << 20
on_one_loop = pytest.mark.parametrize("anyio_backend", ["asyncio"])


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    return write_tiny_model(tmp_path_factory.mktemp("catalog") / "tiny.gguf", context_length=1024)


@pytest.fixture(autouse=True)
def _files(original, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in "abc":
        shutil.copy(original, f"{name}.gguf")


@pytest.fixture
def memory(monkeypatch):
    return lambda size: monkeypatch.setattr(ReferenceBackend, "free_memory", lambda _: size)


@asynccontextmanager
async def started(first="a.gguf", *others, **settings):
    values = {"model": first, "extra_model": others, "backend": "reference", "kv_memory": "16MiB"}
    catalog = Catalog(Lineup.parse(values | settings), Device())
    async with catalog.running():
        await catalog.start(no_progress)
        yield catalog


def borrow(catalog, name, keep_alive=None):
    return catalog.borrow(Engine, catalog.find(Engine, name), keep_alive)


async def use(catalog, name, keep_alive=None):
    async with borrow(catalog, name, keep_alive) as engine:
        return (await engine.complete("Hello", max_tokens=1)).usage.completion_tokens


def present(catalog):
    return [entry.name for entry in catalog.entries if entry.present]


async def until(condition):
    while not condition():  # noqa: ASYNC110
        await anyio.sleep(0.002)


@on_one_loop
async def test_a_model_answers_to_each_of_its_names_and_to_no_other(tmp_path):
    (tmp_path / "new").mkdir()
    shutil.copy("a.gguf", "new/a.gguf")
    table = {"Small": {"model": "c.gguf", "aliases": ["gpt-4o-mini"]}}
    async with started("a.gguf", "new/a.gguf", "./b.gguf", models=table) as catalog:
        meant = {"": "a.gguf", "new/a.gguf": "new/a.gguf", "./b.gguf": "b", "B:latest": "b", "small": "Small"}
        meant |= dict.fromkeys(["gpt-4o-mini", "c", "c.gguf"], "Small")
        assert {name: catalog.find(Engine, name).name for name in meant} == meant
        for name in ("a", str(tmp_path / "b.gguf"), "owner/repo", "b:q8_0"):
            with pytest.raises(RequestError, match=r"has a\.gguf, new/a\.gguf, b, Small$") as refusal:
                catalog.find(Engine, name)
            assert refusal.value.code == "model_not_found"
        assert present(catalog) == ["a.gguf"]


async def test_the_least_recently_used_makes_room_unless_it_is_in_use(memory):
    memory(40 * MIB)
    async with started("a.gguf", "b.gguf", "c.gguf") as catalog:
        for name, then in ("b", "ab"), ("a", "ab"), ("c", "ac"):
            assert await use(catalog, name) and present(catalog) == [*then]
        async with borrow(catalog, "a") as engine:
            assert await use(catalog, "c") and await use(catalog, "b")
            assert present(catalog) == ["a", "b"] and engine.healthy
    assert not engine.healthy and not present(catalog)


async def test_a_load_waits_for_a_model_in_use_which_newcomers_cannot_keep(memory):
    memory(20 * MIB)
    served = []

    async def ask(name):
        await use(catalog, name)
        served.append(name)

    async with started("a.gguf", models={"b": {"model": "b.gguf", "max_queued_requests": 2}}) as catalog:
        a, b = catalog.entries
        async with anyio.create_task_group() as tasks, borrow(catalog, "a") as engine:
            tasks.start_soon(ask, "b")
            tasks.start_soon(ask, "b")
            await until(lambda: a.present.is_leaving)
            tasks.start_soon(ask, "a")
            with pytest.raises(OverloadedError, match="2 requests are waiting for b"):
                await ask("b")
            assert (await engine.complete("Hello", max_tokens=2)).choices and not served
        assert served == ["b", "b", "a"] and (a.loads, b.loads) == ({"loaded": 2}, {"loaded": 1})


async def test_a_load_whose_requests_left_before_its_turn_unloads_nothing(memory):
    memory(20 * MIB)
    async with started("a.gguf", "b.gguf", "c.gguf") as catalog:
        a, b, c = catalog.entries
        async with anyio.create_task_group() as tasks, borrow(catalog, "a"):
            tasks.start_soon(use, catalog, "b")
            await until(lambda: a.present.is_leaving)
            abandoned = c.stay
            with anyio.move_on_after(0.01):
                await use(catalog, "c")
        await abandoned.arrived.wait()
        assert present(catalog) == ["b"] and not c.loads
        assert await use(catalog, "c") and b.loads == {"loaded": 1}


async def test_a_model_in_use_answers_again_once_nobody_waits_for_its_memory(memory):
    memory(20 * MIB)
    async with started("a.gguf", "b.gguf") as catalog, borrow(catalog, "a"):
        a, b = catalog.entries
        with anyio.fail_after(30):
            async with anyio.create_task_group() as patient, anyio.create_task_group() as impatient:
                impatient.start_soon(use, catalog, "b")
                await until(lambda: a.present.is_leaving)
                patient.start_soon(use, catalog, "a")
                await until(lambda: a.stay.users)
                impatient.cancel_scope.cancel()
        assert present(catalog) == ["a"] and (a.loads, b.loads) == ({"loaded": 1}, {})


async def test_closing_tells_those_who_wait_for_a_model_to_come_back():
    async def wait_in_vain():
        with pytest.raises(EngineError, match="shutting down"):
            await use(catalog, "a")

    with anyio.fail_after(30):
        async with anyio.create_task_group() as tasks, started() as catalog:
            [entry] = catalog.entries
            entry.present.users += 1
            entry.turn_away(entry.present)
            tasks.start_soon(wait_in_vain)
            await until(lambda: entry.stay.users)


async def test_a_cancelled_request_does_not_waste_the_load_and_closing_ends_one():
    async with started("a.gguf", "b.gguf", "c.gguf") as catalog:
        for entry in catalog.entries[1:]:
            async with anyio.create_task_group() as tasks:
                tasks.start_soon(use, catalog, entry.name)
                await anyio.wait_all_tasks_blocked()
                tasks.cancel_scope.cancel()
            await until(lambda: "b" in present(catalog))
    assert not present(catalog)
    await until(lambda: not catalog._device.claims())  # the last is given up on the device's thread


@on_one_loop
async def test_default_pools_leave_room_for_each_other(memory):
    async with started("a.gguf", "b.gguf", kv_memory=None) as catalog:
        wanted = catalog.entries[0].wanted_bytes
    memory(wanted * 31 // 10)
    async with started("a.gguf", "b.gguf", "c.gguf", kv_memory=None) as catalog:
        assert await use(catalog, "b") and await use(catalog, "c") and present(catalog) == ["a", "b", "c"]
        assert sum(entry.last_claimed for entry in catalog.entries) <= wanted * 31 // 10
    memory(100 * wanted)
    async with started("a.gguf", "b.gguf", kv_memory=None) as catalog:
        await use(catalog, "b")
        first, second = (entry.last_claimed for entry in catalog.entries)
        assert 0.5 < first / second < 2


async def test_keep_alive_counts_from_the_last_use():
    async with started() as catalog:
        [entry] = catalog.entries
        async with borrow(catalog, "any", keep_alive=0.01) as engine:
            await anyio.sleep(0.03)
            assert engine.healthy
        await until(lambda: not entry.present)
        assert await use(catalog, "any", keep_alive=3600) and 3590 < entry.present.seconds_left <= 3600
        catalog.dismiss(entry)
        await until(lambda: not entry.present)
        assert catalog.healthy and entry.loads == {"loaded": 2}


@on_one_loop
async def test_a_model_that_fails_harms_no_other_and_may_be_mended(memory, tmp_path):
    memory(20 * MIB)
    table = {"huge": {"model": "b.gguf", "kv_memory": "1GiB"}}
    async with started("late.gguf", "a.gguf", "c.gguf", models=table) as catalog:
        assert await use(catalog, "")
        (tmp_path / "c.gguf").write_bytes(b"GGUF")
        for name, cause in ("late", "not a file"), ("c", r"c\.gguf"), ("huge", "kv_memory"):
            with pytest.raises(EngineError, match=f"^{name} could not be loaded: .*{cause}"):
                await use(catalog, name)
            assert present(catalog) == ["a"] and catalog.healthy
        shutil.copy("a.gguf", "late.gguf")
        assert await use(catalog, "late.gguf") and present(catalog) == ["late"]
    with pytest.raises(ModelError, match=r"x\.gguf"):
        async with started("x.gguf", "y.gguf"):
            pass


@on_one_loop
async def test_a_model_that_was_cut_short_at_the_start_gets_room_once_it_is_whole(memory, tmp_path):
    memory(20 * MIB)
    (tmp_path / "b.gguf").write_bytes((tmp_path / "a.gguf").read_bytes()[:-999])
    async with started("b.gguf", "a.gguf") as catalog:
        assert catalog.find(Engine, "").name == "a"
        shutil.copy("a.gguf", "b.gguf")
        assert await use(catalog, "b") and present(catalog) == ["b"]


@on_one_loop
async def test_an_encoder_shares_the_budget_or_serves_alone(memory, tmp_path):
    source = str(write_encoder("bert", tmp_path))
    async with started(source) as catalog:
        encoder = catalog.find(Encoder, "any")
        assert encoder.last_claimed == (await catalog.facts(encoder)).least_bytes
        with pytest.raises(RequestError, match="no language model"):
            catalog.find(Engine, "any")
    async with started() as catalog:
        memory(catalog.entries[0].last_claimed + encoder.last_claimed - 1)
    async with started("a.gguf", source) as catalog:
        with pytest.raises(RequestError, match=r"language models here: a$"):
            catalog.find(Engine, "bert")
        with pytest.raises(RequestError, match="has no reranker"):
            catalog.find(Encoder, "", "rerank")
        async with catalog.borrow(Encoder, catalog.find(Encoder, "")) as lent:
            assert len((await lent.embed("a")).vectors) == 1 and present(catalog) == ["bert"]


@on_one_loop
async def test_the_start_judges_a_tokenizer_before_the_download(tmp_path):
    with installed_hub(tmp_path) as hub:
        (hub / "owner/repo").mkdir(parents=True)
        write_tiny_model(hub / "owner/repo/m.gguf", layers=1, metadata={"tokenizer.ggml.pre": "newer"})
        with pytest.raises(ModelError, match=r"^owner/repo/m\.gguf: its pre-tokenizer"):
            async with started("owner/repo"):
                pass
        async with started("owner/repo", tokenizer="a.gguf") as catalog:
            assert await use(catalog, "owner/repo")


@on_one_loop
async def test_pooling_lets_a_qwen3_with_no_head_be_downloaded(tmp_path):
    with installed_hub(tmp_path) as hub:
        (write_encoder("qwen3", hub / "owner") / "modules.json").unlink()
        with pytest.raises(ModelError):
            async with started("owner/qwen3"):
                pass
        async with started("owner/qwen3", pooling="last") as catalog:
            assert catalog.find(Encoder, "any").present


@on_one_loop
async def test_only_the_start_downloads(tmp_path):
    with installed_hub(tmp_path) as hub:
        (hub / "owner/repo").mkdir(parents=True)
        shutil.copy("b.gguf", hub / "owner/repo")
        async with started("a.gguf", "owner/repo") as catalog:
            asked = len(hub.requests)
            assert asked and await use(catalog, "owner/repo", keep_alive=0)
            await until(lambda: present(catalog) == ["a"])
            shutil.rmtree(next(tmp_path.rglob("models--owner--repo")))
            with pytest.raises(EngineError, match="not in the cache"):
                await use(catalog, "owner/repo")
            assert len(hub.requests) == asked


@on_one_loop
@pytest.mark.image
async def test_the_image_model_and_an_engine_take_turns_in_one_budget(memory, pack, expected):
    memory(90 * MIB)
    async with started(image_model=str(pack)) as catalog:
        assert present(catalog) == ["a"]
        async with catalog.borrow(ImageSession, catalog.find(ImageSession, "any")) as session:
            image = (await session.render_async(PROMPT, **OPTIONS)).image
            assert (image.size, image.tobytes()) == expected and present(catalog) == [pack.name]
        assert await use(catalog, "any") and present(catalog) == ["a"]


@on_one_loop
@needs_kv_disk
async def test_a_prompt_outlives_its_models_unloading_if_pages_go_to_disk(memory):
    async def cached(name):
        async with borrow(catalog, name) as engine:
            return (await engine.complete("a" * 200, max_tokens=1)).usage.cached_tokens

    memory(20 * MIB)
    write_tiny_model("b.gguf", context_length=1024, seed=99)
    async with started("a.gguf", "b.gguf", kv_disk="pages") as catalog:
        assert [await cached(name) for name in "abab"] == [0, 0, 192, 192]
        assert catalog.entries[0].loads == {"loaded": 2}
