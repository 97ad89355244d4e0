import json

import pytest

from shohin import RequestError
from shohin.api.http.body import decode_fields


@pytest.mark.parametrize("size", range(2, 9))
def test_only_brackets_outside_strings_count_wherever_a_slice_ends(size, monkeypatch):
    monkeypatch.setattr("shohin.api.http.body._SLICE_BYTES", size)
    monkeypatch.setattr("shohin.api.http.body.MAX_CONTAINERS", 3)
    texts = ["\\" * count + ending for count in range(5) for ending in ("", '"[', "[" * 20, "\n")]
    assert decode_fields(json.dumps(fields := {"a": [*texts, []]}).encode()) == fields
    with pytest.raises(RequestError, match="more than 3 objects"):
        decode_fields(json.dumps({"a": [*texts, [[]]]}).encode())
