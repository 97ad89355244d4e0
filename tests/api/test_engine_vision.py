"""Pictures through the whole engine, on real kernels: caches, batches, drafts, bystanders and failures."""

import threading

import anyio
import numpy as np
import pytest

from shohin import Engine, EngineError, OverloadedError, RequestError
from shohin.chat.pictures.decoding import decode
from shohin.kernels.cpu import CpuBackend
from shohin.models import load_model
from shohin.models.architectures.vit import Tower
from tests.support import vision_files as files
from tests.support.disk_rig import needs_kv_disk
from tests.support.messages import said
from tests.support.model_files import CHATML
from tests.support.photos import file_of
from tests.support.vision_cases import asking
from tests.support.vision_files import noise

pytestmark = pytest.mark.anyio

PLAIN = {"backend": "cpu", "kv_precision": "f16", "speculation": "off", "prefix_cache": False}
CACHED = PLAIN | {"prefix_cache": True}
OPTIONS = {"max_tokens": 12, "ignore_eos": True, "top_logprobs": 2, "seed": 1}  # so that any change shows
WORDS = "the hello in the tree, " * 3
CHATS = [
    asking(WORDS, noise(256, 256, 1), "hello?"),
    asking(WORDS, noise(256, 256, 2), "hello?"),
    asking(noise(100, 300), WORDS, noise(256, 256, 1), WORDS),
    asking(WORDS),
]


@pytest.fixture(scope="module")
def anyio_backend():
    return "asyncio"


@pytest.fixture(
    scope="module",
    params=[files.write_seeing_model, pytest.param(files.write_smolvlm_folder, marks=pytest.mark.slow)],
    ids=["qwen35", "smolvlm"],
)
def model(request, tmp_path_factory):
    return request.param(tmp_path_factory.mktemp("model"))


@pytest.fixture(scope="module")
def qwen35(tmp_path_factory):
    return files.write_seeing_model(tmp_path_factory.mktemp("model"))


@pytest.fixture
def encoded(monkeypatch):
    """The size of each view that has been encoded."""
    sizes, encode = [], Tower.encode

    def counting(tower, ops, view, pause):
        sizes.append(view.size)
        return encode(tower, ops, view, pause)

    monkeypatch.setattr(Tower, "encode", counting)
    return sizes


@pytest.fixture
def endless(monkeypatch):
    """A view never ends, though it pauses. The event is set while one is being encoded."""
    is_encoding, encode = threading.Event(), Tower.encode

    def again_and_again(*arguments):
        is_encoding.set()
        try:
            while True:
                encode(*arguments)
        finally:
            is_encoding.clear()

    monkeypatch.setattr(Tower, "encode", again_and_again)
    return is_encoding


async def until(condition):
    with anyio.fail_after(120):
        while not condition():  # noqa: ASYNC110 - it is another thread's
            await anyio.sleep(0.005)


async def together(engine, chats=CHATS, **options):
    async with engine.map(chats, progress_bar=False, **OPTIONS | options) as results:
        return [result.choices async for result in results]


async def in_turn(engine, chats=CHATS, **options):
    return [(await engine.chat(chat, **OPTIONS | options)).choices for chat in chats]


@pytest.fixture(scope="module")
async def alone(model):
    async with Engine(model, **PLAIN) as engine:
        return await in_turn(engine)


async def test_two_pictures_behind_the_same_words_differ_even_from_the_cache(model, alone):
    assert alone[0] != alone[1]
    async with Engine(model, **CACHED) as engine:
        assert await in_turn(engine, CHATS * 2) == alone * 2


@pytest.mark.parametrize(
    "more", [{"step_tokens": 7, "threads": 1}, {"prefix_cache": True, "draft_tokens": 5}]
)
async def test_batched_chunked_and_drafted(model, alone, more):
    drafting = {"speculation": "auto", "draft": model} if "draft_tokens" in more else {}
    async with Engine(model, **PLAIN | more | drafting) as engine:
        assert await together(engine) == alone
        assert [choices[:1] for choices in await together(engine, n=2)] == alone
        drafted = engine.metrics_registry.get_sample_value("shohin_drafted_tokens_total", {"source": "model"})
    assert bool(drafted) == bool(drafting)


async def test_after_preemption(qwen35, encoded):
    """Two prompts fit in the pool, but two whole answers do not."""
    pool = 2 * load_model(qwen35).network.kv_shape.sequence_bytes(192)
    async with Engine(qwen35, kv_memory=str(pool), **PLAIN) as engine:
        answers = await together(engine, CHATS[:2], max_tokens=150)
        assert len(encoded) > 2
        assert answers == await in_turn(engine, CHATS[:2], max_tokens=150)


async def test_a_follow_up_encodes_nothing_again(model, encoded):
    async with Engine(model, **CACHED) as engine, Engine(model, **PLAIN) as cold:
        first = await engine.chat(CHATS[0], **OPTIONS)
        views, follow_up = len(encoded), [*CHATS[0], said("assistant", "a tree"), said("user", "and?")]
        second = await engine.chat(follow_up, **OPTIONS)
        await engine.chat(asking("other words first", noise(256, 256, 1), "hello?"), **OPTIONS)
        assert len(encoded) == views
        assert second.usage.cached_tokens > first.usage.prompt_tokens - 64
        assert second.choices == (await cold.chat(follow_up, **OPTIONS)).choices


async def test_another_salt_shares_no_encoding_and_old_rows_are_forgotten(qwen35, encoded, monkeypatch):
    monkeypatch.setattr("shohin.actors.scheduler.RECENT_BYTES", 2 * 64 * 128 * 4)
    async with Engine(qwen35, **CACHED) as engine:
        for words, salt in enumerate("abacb"):
            await engine.chat(asking(str(words), noise(256, 256), "?"), cache_salt=salt, max_tokens=1)
    assert len(encoded) == 4


@pytest.mark.parametrize(("settings", "expected"), [(CACHED, [2, 0, 2, 2]), (PLAIN, [2] * 4)])
async def test_a_file_is_decoded_once_for_a_salt_while_it_is_recent(qwen35, monkeypatch, settings, expected):
    decoded, counts, answers = [], [], []
    monkeypatch.setattr("shohin.runtime.admission.RECENT_PIXELS", 2 * 256 * 256)
    monkeypatch.setattr(
        "shohin.chat.pictures.reader.decode", lambda *each: decoded.append(1) or decode(*each)
    )
    own, tools = (file_of(noise(256, 256, seed)) for seed in (1, 2))
    chat = [*asking(own, "?"), {"role": "tool", "content": [tools]}]
    async with Engine(qwen35, **settings) as engine:
        for salt in "aaba":
            answers += await in_turn(engine, [chat], cache_salt=salt, max_tokens=1)
            counts.append(len(decoded) - sum(counts))
    assert counts == expected and answers == answers[:1] * 4


@needs_kv_disk
async def test_the_disk_keys_on_the_pixels_and_on_the_tower(tmp_path, encoded):
    model = files.write_seeing_model(tmp_path / "model")
    same, other = (asking(noise(256, 256, seed), WORDS * 2) for seed in (1, 2))

    async def after_a_restart(chat):
        async with Engine(model, kv_disk=tmp_path / "kv", **CACHED) as engine:
            return await engine.chat(chat, **OPTIONS)

    first, again = await after_a_restart(same), await after_a_restart(same)
    assert (again.choices, len(encoded)) == (first.choices, 1)
    assert (await after_a_restart(other)).usage.cached_tokens == 0
    files.write_mmproj(model.with_name("tiny-mmproj-F32.gguf"), seed=1)
    assert (await after_a_restart(same)).usage.cached_tokens == 0


async def test_an_echo_scores_the_placeholders_as_ordinary_tokens(qwen35):
    async with Engine(qwen35, **PLAIN) as engine:
        scored = (await engine.chat(CHATS[0], echo=True, max_tokens=0, top_logprobs=1)).choices[0].logprobs
        assert [each.token for each in scored] == engine.tokenize_chat(CHATS[0])


async def test_the_tower_loads_with_the_first_picture(qwen35, monkeypatch):
    loads, load = [], CpuBackend.load_layers
    monkeypatch.setattr(CpuBackend, "load_layers", lambda *each: loads.append(1) or load(*each))
    async with Engine(qwen35, **PLAIN) as engine:
        await engine.chat("hello", max_tokens=1)
        assert not loads
        await in_turn(engine, max_tokens=1)
    assert len(loads) == 1


async def test_others_stream_while_a_picture_is_encoded_and_leaving_ends_it(qwen35, endless):
    async with Engine(qwen35, **PLAIN) as engine:
        expected = await in_turn(engine, CHATS[-1:])
        async with engine.stream_chat(CHATS[0]):
            await until(endless.is_set)
            assert await in_turn(engine, CHATS[-1:]) == expected
            assert endless.is_set()
        await until(lambda: not endless.is_set())
        assert await in_turn(engine, CHATS[-1:]) == expected


async def test_closing_ends_an_encoding(qwen35, endless):
    async def ask():
        with pytest.raises(EngineError, match="closed"):
            await engine.chat(CHATS[0])

    async with anyio.create_task_group() as tasks, Engine(qwen35, **PLAIN) as engine:
        tasks.start_soon(ask)
        await until(endless.is_set)
    assert not endless.is_set()


async def test_waiting_pixels_fill_the_queue(qwen35, endless, monkeypatch):
    monkeypatch.setattr("shohin.runtime.admission.MOST_QUEUED_PIXELS", 256 * 256)
    async with Engine(qwen35, max_sequences=1, **PLAIN) as engine:
        async with engine.stream_chat(CHATS[0]), engine.stream_chat(CHATS[1]):
            with pytest.raises(OverloadedError, match="65536 pixels"):
                await engine.chat(CHATS[2], when_full="refuse")
        assert (await engine.chat(CHATS[3], max_tokens=1)).usage.completion_tokens == 1


async def test_a_damaged_tower_fails_only_the_requests_with_pictures(tmp_path):
    model = files.write_seeing_model(tmp_path)
    damage = {"mm.2.weight": np.full((128, 384), np.nan, np.float32)}
    files.write_mmproj(tmp_path / "tiny-mmproj-F32.gguf", edit=lambda tensors: tensors | damage)
    async with Engine(model, **CACHED) as engine, engine.map(CHATS, progress_bar=False, **OPTIONS) as results:
        *failures, answer = [result async for result in results]
        assert engine.healthy
    assert all(isinstance(each, EngineError) and "not finite" in str(each) for each in failures)
    assert answer.usage.completion_tokens == OPTIONS["max_tokens"]


async def test_a_gpu_without_room_leaves_the_tower_to_the_cpu(qwen35, monkeypatch):
    monkeypatch.setattr("shohin.kernels.reference.ReferenceBackend.in_main_memory", False)
    monkeypatch.setattr("shohin.kernels.reference.ReferenceBackend.load_layers", None)
    monkeypatch.setattr("shohin.models.vision.Vision.bytes_needed", 1 << 50)
    lines = []
    async with Engine(qwen35, notify=lines.append, **PLAIN | {"backend": "reference"}) as engine:
        assert (await engine.chat(CHATS[0], max_tokens=1)).usage.completion_tokens == 1
    assert "encoded on the CPU" in lines[0]


async def test_a_placeholder_in_the_users_text_stays_text(model):
    async with Engine(model, **PLAIN) as engine:
        prompts = [engine.tokenize_chat(asking(noise(64, 64), text)) for text in ("", "<image><|image_pad|>")]
    assert prompts[0].count(files.PLACEHOLDER) == prompts[1].count(files.PLACEHOLDER) > 0


async def test_what_cannot_be_shown_is_refused_before_any_encoding(qwen35, tmp_path, encoded):
    (template := tmp_path / "chat.jinja").write_text(
        CHATML.replace("message.content", "message.content|string")
    )
    async with Engine(qwen35, chat_template=template, **PLAIN) as engine:
        with pytest.raises(RequestError, match="places for 0 of the 2 pictures"):
            await engine.chat(CHATS[2])
    async with Engine(qwen35, context_length=100, **PLAIN) as engine:
        with pytest.raises(RequestError, match="maximum context length is 100"):
            await engine.chat(CHATS[2])
    assert not encoded
