from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st

from shohin.api.ray import affinity
from shohin.api.ray.affinity import UNCONFIRMED_SECONDS, Affinity, prefix_keys

REPLICAS = ("a", "b")


def chat(system, *turns):
    messages = [{"role": "system", "content": system * 300}]
    return prefix_keys([messages + [{"role": "user", "content": t * 300} for t in turns]])


def visit(router, keys, replicas=REPLICAS):
    chosen = router.place("visit", keys, replicas)[0]
    router.finish("visit")
    return chosen


def test_a_longer_conversation_begins_with_the_keys_of_the_shorter():
    short, longer = chat("s", "1"), chat("s", "1", "2")
    assert len(longer) > len(short) > 2 and longer[: len(short) - 1] == short[:-1]


def test_a_request_goes_home_however_busy_that_is_and_elsewhere_if_it_has_died():
    router = Affinity(1)
    assert [router.place(str(turn), (), REPLICAS, "b") for turn in range(9)] == [["b"]] * 9
    assert router.place("lost", (), REPLICAS, "c") == ["a", "b"]


def test_a_huge_prompt_has_few_keys():
    assert len(prefix_keys({"prompt": "x" * (8 << 20)})) < 200


def test_new_prefixes_are_spread_and_then_stay():
    router = Affinity(64)
    homes = {system: visit(router, chat(system)) for system in "pqrs"}
    assert Counter(homes.values()) == {"a": 2, "b": 2}
    assert {system: visit(router, chat(system, "1")) for system in "sqpr"} == homes


def test_a_busy_replica_sheds_and_each_conversation_keeps_its_home():
    router = Affinity(64)
    homes = {user: router.place(user, chat("s", user), REPLICAS)[0] for user in "1234"}
    assert list(homes.values()) == ["a", "a", "a", "b"]
    for user in homes:
        router.finish(user)
    assert {user: visit(router, chat("s", user, "more")) for user in homes} == homes


def test_nothing_queues_for_a_full_replica_while_another_has_a_place():
    router = Affinity(1)
    assert [router.place(name, chat("s"), REPLICAS)[0] for name in "12"] == ["a", "b"]


def test_a_replica_that_has_gone_is_forgotten():
    router = Affinity(64)
    assert visit(router, chat("s")) == "a"
    assert visit(router, chat("s"), ["b", "c"]) == "b"
    assert visit(router, chat("s")) == "b"


def test_the_oldest_prefixes_are_forgotten(monkeypatch):
    monkeypatch.setattr(affinity, "REMEMBERED_PREFIXES", 2)
    router = Affinity(64)
    assert [visit(router, chat(system)) for system in "pqrp"] == ["a", "b", "a", "b"]


@pytest.mark.parametrize(("confirmed", "second"), [(True, "b"), (False, "a")])
def test_a_placement_lapses_unless_it_is_confirmed(confirmed, second):
    now = [0.0]
    router = Affinity(1, lambda: now[0])
    router.place("first", chat("s"), REPLICAS)
    if confirmed:
        router.confirm("first", "a")
    now[0] += UNCONFIRMED_SECONDS + 1
    assert visit(router, chat("s")) == second


def test_a_request_that_finishes_before_it_is_confirmed_leaves_no_load():
    router = Affinity(1)
    visit(router, chat("s"))
    router.confirm("visit", "a")
    assert router.place("next", chat("s"), REPLICAS)[0] == "a"


@given(st.lists(st.sampled_from("pqr"), max_size=80), st.integers(1, 20))
def test_load_stays_balanced_whatever_the_prefixes(systems, places):
    router, loads = Affinity(places), dict.fromkeys("abc", 0)
    for number, system in enumerate(systems):
        ranked = router.place(str(number), chat(system), loads)
        least, load = min(loads.values()), loads[ranked[0]]
        assert sorted(ranked) == ["a", "b", "c"]
        assert load <= least * 1.25 + 2 and (load < places or load == least)
        loads[ranked[0]] += 1
