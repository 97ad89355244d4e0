"""The short form of the soak. It counts rounds and not seconds, so a busy machine only takes longer."""

import pytest

from tests.soak.soak import soak
from tests.support.server import LOOPS


@pytest.mark.slow
@pytest.mark.timeout(900)
@pytest.mark.parametrize("loop", LOOPS)
def test_mixed_traffic_is_all_answered_and_leaves_nothing_behind(tmp_path, loop):
    soak(tmp_path, loop, seconds=0)
