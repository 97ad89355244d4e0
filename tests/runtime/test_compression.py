"""What the planner compresses and when, and who may read it afterwards."""

import pytest

from shohin import KvCacheLevel
from shohin.kernels.kv import PAGE_TOKENS, KvPrecision, page_precision
from shohin.runtime.compression import PAGES_PER_STEP
from tests.support.rig import Rig, alone, prompt

F16, Q8, Q4 = KvPrecision


def precisions(request):
    return [page.precision for page in request.sequences[0].table.pages]


def decoding(rig, pages, first=0, **options):
    """A request that has read a prompt, which ends early in the last of `pages`."""
    request = rig.add(prompt(pages * PAGE_TOKENS - 30, first), 25, **options)
    while not request.completion_tokens:
        assert rig.step()
    return request


def test_a_pool_with_room_compresses_nothing():
    rig = Rig(pages=20, kv_precision="q4")
    request = decoding(rig, 19)
    rig.run()
    assert (request.kv_precision, rig.backend.moves) == ("fp16", [])


@pytest.mark.parametrize(
    ("newcomer", "expected"),
    [
        (1, [F16, Q8, Q8, Q8, Q8, Q8, F16, F16, F16, F16]),
        (3, [F16, Q4, Q4, Q8, Q8, Q8, Q8, Q8, Q8, F16]),
        (4, [F16, Q4, Q4, Q4, Q4, Q4, Q4, Q8, Q8, F16]),
    ],
)
def test_a_full_pool_compresses_no_more_than_it_must_and_to_q8_first(newcomer, expected):
    rig = Rig(pages=10, kv_precision="q4")
    request = decoding(rig, 10)
    assert rig.roster.pool.allocator.available == 0
    decoding(rig, newcomer, 1)
    assert precisions(request) == expected


@pytest.mark.parametrize(("level", "newcomer"), [("f16", 1), ("q8", 3), ("q4", 5)])
def test_nothing_is_compressed_for_a_request_that_would_still_not_fit(level, newcomer):
    rig = Rig(pages=10, kv_precision=level)
    request = decoding(rig, 10)
    decoding(rig, newcomer, 1)
    assert (rig.finished, request.kv_precision, rig.backend.moves) == ([request], "fp16", [])


def test_cached_pages_are_evicted_before_live_ones_are_compressed():
    rig = Rig(pages=12, kv_precision="q4")
    decoding(rig, 10)
    rig.run()
    requests = [decoding(rig, 5, first) for first in (1, 2)]
    assert [request.kv_precision for request in requests] == ["fp16", "fp16"]


def test_each_step_compresses_a_bounded_number_of_pages():
    rig = Rig(pages=130, kv_precision="q4", step_tokens=2048)
    requests = [rig.add(prompt(120, first), 60) for first in range(40)]
    rig.run()
    compressed = [
        sum(page_precision(old) != page_precision(new) for old, new in moves) for moves in rig.backend.moves
    ]
    assert max(compressed) == PAGES_PER_STEP
    assert [rig.answer(each) for each in requests] == [alone(prompt(120, first), 60) for first in range(40)]


def test_sequences_wait_a_step_for_room_rather_than_be_preempted():
    rig = Rig(pages=180, kv_precision="q4", step_tokens=8192)
    for first in range(30):
        rig.add(prompt(159, first), 40)
    rig.run()
    assert min(map(len, rig.backend.steps[1:38])) < 30
    assert rig.roster.tally.preemptions == 0


@pytest.mark.parametrize(
    ("level", "requests", "preempted"), [("q8", 2, False), ("q4", 3, False), ("q4", 6, True)]
)
def test_requests_that_fit_only_alone_share_the_pool_or_take_turns(level, requests, preempted):
    rig = Rig(pages=20, kv_precision=level)
    added = [rig.add(prompt(40, first), 340) for first in range(requests)]
    rig.run()
    assert bool(rig.roster.tally.preemptions) == preempted
    assert [rig.answer(each) for each in added] == [alone(prompt(40, n), 340) for n in range(requests)]
    assert max(request.kv_precision.ordinal for request in added) == KvCacheLevel(level).ordinal


def test_a_pinned_request_protects_the_pages_that_it_shares():
    rig = Rig(pages=14, kv_precision="q8")
    sharer, pinned = decoding(rig, 10), decoding(rig, 5, pin_fp16=True)
    decoding(rig, 3, 1)
    assert precisions(sharer) == [F16] * 4 + [Q8] * 5 + [F16]
    rig.run()
    assert (pinned.usage.cached_tokens, pinned.kv_precision, sharer.kv_precision) == (128, "fp16", "q8")


@pytest.mark.parametrize(
    ("level", "pin", "inherits"), [("q8", False, True), ("q8", True, False), ("fp16", False, False)]
)
def test_lossy_pages_are_inherited_only_where_the_level_allows(level, pin, inherits):
    rig = Rig(pages=12, kv_precision="q8")
    decoding(rig, 10)
    decoding(rig, 2, 1)
    rig.run()
    rig.roster.set_level(KvCacheLevel(level))
    heir = decoding(rig, 10, pin_fp16=pin)
    assert (heir.usage.cached_tokens, heir.kv_precision) == ((288, "q8") if inherits else (32, "fp16"))
    rig.run()
    assert decoding(rig, 10, pin_fp16=pin).usage.cached_tokens == 288  # what it computed again is filed


def test_pressure_counts_present_tokens_at_f16():
    rig = Rig(pages=10, kv_precision="q4")
    decoding(rig, 10)
    rig.add(prompt(70, 1), 1000)
    assert rig.roster.load().pressure == 1.3
    rig.step()
    assert (rig.roster.load().pressure, rig.roster.waiting) == (1.3, [])
    rig.run()
    assert (rig.roster.load().pressure, rig.roster.pool.cached_bytes > 0) == (0, True)


def test_compressing_for_a_newcomer_goes_on_while_everyone_else_sits_out():
    rig = Rig(pages=100, kv_precision="q4")
    (sleeper,) = decoding(rig, 95).sequences
    sleeper.sits_out = True  # as when its constraint is slow
    request = rig.add(prompt(40 * PAGE_TOKENS, 1), 1)
    while rig.step():
        pass
    assert rig.finished == [request]


def test_pages_that_only_paused_choices_share_are_no_pressure():
    rig = Rig(pages=20)
    request = decoding(rig, 15, n=3)
    rig.step()
    rig.roster.set_paused(request, True)
    assert (len(rig.roster.running), rig.roster.load().pressure) == (3, 0)
