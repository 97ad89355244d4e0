import gc
import weakref

import pytest

from shohin.api.collector import Collector


class Cycle:
    def __init__(self):
        self.itself = self


@pytest.fixture
def collector():
    collector, thresholds = Collector(), gc.get_threshold()
    collector.take_over()
    yield collector
    gc.callbacks.pop()
    gc.set_threshold(*thresholds)
    gc.unfreeze()


def test_a_few_survivors_are_freed_by_the_next_collection(collector):
    cycle = Cycle()
    watched = weakref.ref(cycle)
    gc.collect()
    del cycle
    gc.collect()
    assert not watched()


@pytest.mark.parametrize("is_ever_idle", [True, False])
def test_many_survivors_are_not_walked_again_but_are_freed_in_the_end(collector, is_ever_idle):
    cycle = Cycle()
    cycle.others = [[] for _ in range(100_000)]
    watched = weakref.ref(cycle)
    gc.collect()
    assert not any(each is cycle for each in gc.get_objects())
    del cycle
    gc.collect()
    assert watched()
    if is_ever_idle:
        collector.catch_up()
    else:
        for _ in range(299):
            gc.collect()
    assert not watched()
