import pytest

from shohin import EngineError
from shohin.actors.watchdog import Watchdog


@pytest.fixture
def watch(monkeypatch):
    """Run a step of so many tokens and seconds under one watchdog, which wakes after each `nap`."""
    now, watchdog = [0.0], Watchdog()
    monkeypatch.setattr("shohin.actors.watchdog.monotonic", lambda: now[0])

    def step(tokens, seconds, nap=1):
        watchdog.begin(tokens)
        for _ in range(seconds // nap):
            now[0] += nap
            watchdog.check()
        watchdog.end()

    return step


def test_a_step_is_overdue_by_the_pace_of_those_before_it(watch):
    for _ in range(50):
        watch(256, 1)
    watch(1, 30)
    watch(1, 500)  # this device has just shown that it can be slow
    for _ in range(100):
        watch(256, 1)
    with pytest.raises(EngineError, match="taken 31 seconds"):
        watch(256, 60)


def test_a_process_that_was_suspended_has_not_hung(watch):
    watch(1, 3600, nap=3600)
    with pytest.raises(EngineError, match="has hung"):
        watch(1, 100_000)
