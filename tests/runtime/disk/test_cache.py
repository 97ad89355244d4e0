"""Saving and restoring, with no event loop and no weights. A new rig on the same folder is a restart."""

import shutil
import tempfile
import time
from itertools import count
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from shohin import KvCacheLevel
from tests.support.disk_rig import FILE_BYTES, DiskRig, files_in, needs_kv_disk
from tests.support.rig import alone, prompt
from tests.support.toy_model import HYBRID_SHAPE, KV_SHAPE

pytestmark = needs_kv_disk

each_shape = pytest.mark.parametrize("shape", [KV_SHAPE, HYBRID_SHAPE], ids=["dense", "hybrid"])


@pytest.fixture(autouse=True, scope="module")
def batches_of_three_pages():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("shohin.runtime.disk.store._BATCH_BYTES", 3 * KV_SHAPE.page_bytes)
        yield


def damage(file):
    file.write_bytes(file.read_bytes()[:-1] + b"!")


def conversation(tokens, answer):
    return (*tokens, *(token for delta in answer[0] for token in delta.tokens), *prompt(20, 9))


@each_shape
def test_a_prompt_outlives_its_engine(tmp_path, shape):
    assert DiskRig(tmp_path, shape=shape).ask(prompt(330)) == (alone(prompt(330)), 0)
    rig = DiskRig(tmp_path, shape=shape)
    assert rig.ask(prompt(330)) == (alone(prompt(330)), 320)
    assert (rig.backend.computed_tokens, rig.backend.copied_out) == (10 + 7, [])
    assert max(rig.backend.copied_in) == 3


@each_shape
def test_a_reply_outlives_it_too_and_leaves_one_checkpoint(tmp_path, shape):
    answer, _ = DiskRig(tmp_path, shape=shape).ask(prompt(70), 130)
    assert len(files_in(tmp_path)) == 6 + 2 * shape.committed_pages
    tokens = conversation(prompt(70), answer)
    assert DiskRig(tmp_path, shape=shape).ask(tokens) == (alone(tokens), 192)


@each_shape
def test_a_prompt_is_written_while_its_request_still_runs(tmp_path, shape):
    killed = DiskRig(tmp_path, shape=shape)
    request = killed.add(prompt(330), 500)
    while request.completion_tokens < 5:
        killed.step()
    assert DiskRig(tmp_path, shape=shape).ask(prompt(330))[1] == 320


def test_a_hybrid_resumes_only_where_it_has_a_checkpoint(tmp_path):
    system = (*prompt(70), 256)
    DiskRig(tmp_path, shape=HYBRID_SHAPE).ask(system + prompt(200, 1))
    tokens = system + prompt(100, 1) + prompt(100, 2)
    assert DiskRig(tmp_path, shape=HYBRID_SHAPE).ask(tokens) == (alone(tokens), 64)


@each_shape
def test_no_hit_crosses_salts_or_models(tmp_path, shape):
    cases = [(b"a", "x"), (b"a", ""), (b"b", "x"), (b"a", "\ud800"), (b"a", "x")]
    rigs = (DiskRig(tmp_path, shape=shape, identity=identity) for identity, _ in cases)
    hits = [rig.ask(prompt(100), cache_salt=salt)[1] for rig, (_, salt) in zip(rigs, cases, strict=True)]
    assert hits == [0, 0, 0, 0, 96]


def test_a_prompt_is_scored_in_full_even_when_it_is_on_the_disk(tmp_path):
    DiskRig(tmp_path).ask(prompt(100))
    options = {"echo": True, "logprobs": True}
    assert DiskRig(tmp_path).ask(prompt(100), **options) == (alone(prompt(100), **options), 0)


@each_shape
def test_a_shared_prefix_is_copied_once_each_way(tmp_path, shape):
    for copied in "copied_out", "copied_in":
        rig = DiskRig(tmp_path, shape=shape)
        for first in range(4):
            rig.add(prompt(320) + prompt(5, first), 2, n=2)
        rig.run()
        assert sum(getattr(rig.backend, copied)) == 10 + shape.committed_pages


@pytest.mark.parametrize(("shape", "cached"), [(KV_SHAPE, 160), (HYBRID_SHAPE, 0)], ids=["dense", "hybrid"])
def test_a_damaged_page_is_computed_and_written_again(tmp_path, shape, cached):
    DiskRig(tmp_path, shape=shape).ask(prompt(330))
    for file in files_in(tmp_path)[5:]:
        damage(file)
    assert DiskRig(tmp_path, shape=shape).ask(prompt(330)) == (alone(prompt(330)), cached)
    assert DiskRig(tmp_path, shape=shape).ask(prompt(330)) == (alone(prompt(330)), 320)


@pytest.mark.parametrize("block", [0, 1])
@pytest.mark.parametrize("is_under_way", [False, True])
@pytest.mark.parametrize("has_fallback", [False, True])
def test_a_damaged_checkpoint_leaves_no_trace_in_the_slot(tmp_path, block, is_under_way, has_fallback):
    tokens = (*prompt(140), 256, *prompt(190)) if has_fallback else prompt(330)
    DiskRig(tmp_path, shape=HYBRID_SHAPE).ask(tokens)
    damage(sorted(files_in(tmp_path)[-2:])[block])
    rig = DiskRig(tmp_path, shape=HYBRID_SHAPE)
    if is_under_way:
        rig.ask(tokens[:40])
    answer, cached = rig.ask(tokens)
    assert (answer, cached) == (alone(tokens), 128 if has_fallback else 32 * is_under_way)


@each_shape
def test_pages_in_memory_are_written_again_if_their_files_have_gone(tmp_path, shape):
    rig = DiskRig(tmp_path, shape=shape)
    rig.ask(prompt(330))
    shutil.rmtree(tmp_path)
    rig.ask(prompt(330))
    assert DiskRig(tmp_path, shape=shape).ask(prompt(330))[1] == 320


def test_a_prompt_that_is_over_the_limit_keeps_its_beginning(tmp_path):
    DiskRig(tmp_path, limit=4 * FILE_BYTES).ask(prompt(330))
    assert DiskRig(tmp_path, limit=4 * FILE_BYTES).ask(prompt(330))[1] == 128


def test_the_least_recently_used_prompt_goes_first_from_its_end(tmp_path):
    rig = DiskRig(tmp_path, limit=10 * FILE_BYTES)
    for first, pages in (1, 4), (2, 6), (1, 4), (3, 2):  # the third is a hit in memory
        rig.ask(prompt(32 * pages + 1, first))
    assert [DiskRig(tmp_path).ask(prompt(200, first), 0)[1] for first in (1, 2, 3)] == [128, 128, 64]


def test_nothing_is_written_once_the_arithmetic_has_changed(tmp_path):
    rig = DiskRig(tmp_path)
    rig.backend.arithmetic = "another"
    assert rig.ask(prompt(100))[0] == alone(prompt(100))
    assert files_in(tmp_path) == []


def test_what_follows_a_compressed_page_is_not_written(tmp_path):
    rig = DiskRig(tmp_path, pages=12, kv_precision="q4")
    requests = [rig.add(prompt(100, first), 200) for first in (1, 2)]
    rig.run()
    assert all(request.kv_precision is not KvCacheLevel.FP16 for request in requests)
    assert 6 <= len(files_in(tmp_path)) < 18  # and the back end has checked each


def test_reading_and_other_prompts_take_equal_turns_while_streams_go_on(tmp_path, monkeypatch):
    def prompt_tokens_in_a_step_of(seconds):
        rig.step()
        clock.append(clock[-1] + seconds)
        return sum(length for _, length in rig.backend.steps[-1]) - 1

    DiskRig(tmp_path).ask(prompt(330))
    rig, clock = DiskRig(tmp_path, speculation="off"), [0]
    monkeypatch.setattr("time.monotonic", lambda: clock[-1])
    rig.add(prompt(5, 1), 50), rig.add(prompt(900, 2))
    while not rig.backend.steps or len(rig.backend.steps[-1]) == 1:
        rig.step()
    restored = rig.add(prompt(330))
    assert [prompt_tokens_in_a_step_of(seconds) for seconds in (2, 1, 1, 2, 1)] == [64, 0, 0, 64, 0]
    rig.run()
    assert restored.cached_tokens == 320


def test_a_disk_that_hangs_holds_up_no_stream_and_soon_no_prompt(tmp_path, monkeypatch):
    rig = DiskRig(tmp_path)
    streaming = rig.add(prompt(40, 1), 60)
    while not streaming.completion_tokens:
        rig.step()
    rig.reader.hangs = rig.writer.hangs = True
    waiting = rig.add(prompt(100))
    while rig.step():
        pass
    assert rig.finished == [streaming]
    monkeypatch.setattr("time.monotonic", count(time.monotonic(), 100).__next__)
    for _ in range(3):
        assert not rig.step()  # a long pause is not a hang
    for _ in range(3):
        rig.step()
    rig.run()
    assert rig.answer(waiting) == alone(prompt(100))
    jobs = len(rig.reader.jobs), len(rig.writer.jobs)
    assert rig.ask(prompt(100, 2))[0] == alone(prompt(100, 2))
    assert (len(rig.reader.jobs), len(rig.writer.jobs)) == jobs


REQUESTS = st.tuples(
    st.builds(
        lambda shared, turn, own, first: prompt(shared) + turn + prompt(own, first),
        *map(st.sampled_from, ([64, 70, 130], [(), (256,)], [1, 26, 64], [1, 2])),
    ),
    st.sampled_from([0, 1, 5, 40]),
    st.sampled_from([{}, {}, {"n": 2}, {"pin_fp16": True}, {"cache_salt": "other"}]),
)
KINDS = [*["add"] * 4, "restart", "restart", "cancel", "pause", "level", "damage", "delete", "slow"]
EVENTS = st.tuples(st.sampled_from(KINDS), REQUESTS, st.integers(0, 14))


@each_shape
@settings(max_examples=25)
@given(
    st.lists(EVENTS, min_size=8, max_size=16),
    st.integers(8, 16),
    st.sampled_from([5, 12, 100]),
    st.sampled_from([20, 256]),
    st.sampled_from(["q4", "f16"]),
)
def test_no_history_of_the_folder_changes_an_answer(shape, events, pages, files, step_tokens, level):
    def start():
        values = {"shape": shape, "step_tokens": step_tokens, "kv_precision": level}
        return DiskRig(path, pages + 2 * shape.slot_pages, limit=files * FILE_BYTES, **values)

    with tempfile.TemporaryDirectory() as scratch:
        path = Path(scratch)
        start().ask((*prompt(130), 256, *prompt(64, 1)))
        rig, expected = start(), {}
        for event, (tokens, max_tokens, options), number in events:
            if event == "restart":
                assert all(rig.answer(each) == expected[each] for each in rig.finished if each in expected)
                rig, expected = start(), {}
            if event == "add" or not expected:
                expected[rig.add(tokens, max_tokens, **options)] = alone(tokens, max_tokens, **options)
            request, stored = list(expected)[number % len(expected)], files_in(path)
            if event == "cancel":
                rig.roster.remove(request)
                del expected[request]
            elif event == "pause":
                rig.roster.set_paused(request, True)
            elif event == "level":
                rig.roster.set_level(list(KvCacheLevel)[number % 3])
            elif event in ("damage", "delete") and stored:
                (damage if event == "damage" else Path.unlink)(stored[-number % len(stored)])
            elif event == "slow":
                rig.reader.hangs, rig.writer.hangs = number % 2, number % 3
            for _ in range(number):
                rig.step()
            assert len(files_in(path)) <= files
        rig.reader.hangs = rig.writer.hangs = False
        for request in expected:
            rig.roster.set_paused(request, False)
        rig.run()
        assert {request: rig.answer(request) for request in expected} == expected
        assert not (rig.disk.saver.is_busy or rig.disk.restorer.restoring)
