from functools import partial

import pytest

from shohin import BackendError, EngineSettings, SettingsError
from shohin.kernels.backend import Footprint
from shohin.kernels.cuda import CudaBackend
from shohin.runtime.sizing import choose_capacity
from tests.support.toy_model import HYBRID_SHAPE, KV_SHAPE, ToyBackend, toy_model

PAGE = KV_SHAPE.page_bytes
MODEL = toy_model(context_length=1024)  # 32 pages


def capacity(spare_pages=10**6, backend=ToyBackend, **settings):
    device = ToyBackend(free=MODEL.weight_bytes + spare_pages * PAGE)
    device.step_tokens, device.pool_share = backend.step_tokens, partial(backend.pool_share, device)
    return choose_capacity(EngineSettings.parse(settings), MODEL, device)


def test_the_default_pool_is_a_share_of_what_the_weights_leave():
    assert capacity(100).kv_bytes == 50 * PAGE
    assert [CudaBackend.pool_share(None, spare << 30, 0) >> 30 for spare in (1, 2, 10)] == [1, 2, 8]


@pytest.mark.mlx
def test_a_pool_that_is_all_taken_at_the_start_is_smaller_but_tries_for_one_context():
    from shohin.kernels.mlx.backend import MlxBackend

    assert [capacity(spare, MlxBackend).kv_bytes // PAGE for spare in (40, 100, 400)] == [20, 32, 50]


def test_the_default_pool_is_no_larger_than_a_full_batch_needs():
    assert capacity(max_sequences=3).kv_bytes == 3 * 32 * PAGE


def test_the_default_context_shrinks_to_the_pool_but_not_for_concurrency():
    assert capacity(kv_memory=str(10 * PAGE + 5)).context == 320
    assert capacity(kv_memory=str(32 * PAGE), max_sequences=64).context == 1024


def test_the_default_pool_grows_to_a_context_that_was_asked_for():
    assert capacity(40, context_length=1024).kv_bytes == 32 * PAGE


def test_steps_are_shorter_on_a_cpu_and_while_streaming():
    chosen = capacity(), capacity(backend=CudaBackend), capacity(step_tokens=1000)
    assert [(each.step_tokens, each.streaming_step_tokens) for each in chosen] == [
        (256, 64),
        (2048, 512),
        (1000, 250),
    ]


@pytest.mark.parametrize(
    ("spare_pages", "settings", "step_tokens", "context"),
    [
        (300, {}, 2048, 1024),
        (287, {}, 1024, 1024),
        (287, {"context_length": 64}, 2048, 64),
        (287, {"kv_memory": str(200 * PAGE)}, 512, 1024),
        (140, {"step_tokens": 1024}, 1024, 192),
        (42, {}, 256, 160),
    ],
)
def test_steps_shrink_before_the_context_does(spare_pages, settings, step_tokens, context):
    device = ToyBackend(free=MODEL.weight_bytes + spare_pages * PAGE)
    device.step_tokens = 2048
    device.footprint = lambda _, limits, file_bytes: Footprint(file_bytes, limits.tokens // 8 * PAGE)
    device.pool_share = lambda spare, context_bytes: spare if spare >= context_bytes else spare // 2
    chosen = choose_capacity(EngineSettings.parse(settings), MODEL, device)
    assert (chosen.step_tokens, chosen.context) == (step_tokens, context)
    assert sum(chosen.footprint) + chosen.kv_bytes <= device.free


@pytest.mark.parametrize(("spare_pages", "sequences"), [(1000, 64), (200, 8), (101, 1)])
def test_fewer_sequences_run_at_once_where_each_slot_takes_memory_beside_the_pool(spare_pages, sequences):
    def footprint(_, limits, file_bytes):
        return Footprint(file_bytes, 10 * PAGE * limits.spans if limits.kv_bytes >= 100 * PAGE else 0)

    device = ToyBackend(free=MODEL.weight_bytes + spare_pages * PAGE)
    device.footprint = footprint
    settings = EngineSettings.parse({"kv_memory": str(100 * PAGE)})
    chosen = choose_capacity(settings, toy_model(shape=HYBRID_SHAPE), device)
    assert (chosen.sequences, chosen.footprint.buffers) == (sequences, 0)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"context_length": 1025}, "1025 is more than the model's 1024"),
        ({"context_length": 1024, "kv_memory": str(31 * PAGE)}, "1024 tokens need"),
        ({"kv_memory": "1"}, "one page"),
        ({"kv_memory": "1TiB"}, "is free"),
    ],
)
def test_settings_that_cannot_be_met_are_refused(settings, message):
    with pytest.raises(SettingsError, match=message):
        capacity(**settings)


def test_a_pool_that_was_asked_for_must_fit_beside_the_weights():
    assert capacity(40, kv_memory=str(40 * PAGE)).kv_bytes == 40 * PAGE
    with pytest.raises(SettingsError, match=r"is free beside 1\.0 MiB of weights"):
        capacity(40, kv_memory=str(41 * PAGE))


@pytest.mark.parametrize("kv_memory", [None, str(PAGE)])
def test_a_model_that_does_not_fit_is_refused(kv_memory):
    with pytest.raises(BackendError, match=r"toy needs 1\.0 MiB"):
        capacity(-1, kv_memory=kv_memory)
