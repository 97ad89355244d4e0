from uuid import UUID

import pytest

from shohin import RequestId
from shohin.runtime.request_id import trace_fields

DASHED = "0123ABCD-4567-89ab-cdef-0123456789ab"
TRACE, PARENT = "1f" * 16, "2e" * 8


@pytest.mark.parametrize("text", [DASHED, DASHED.replace("-", "")])
def test_an_id_keeps_its_spelling_and_converts(text):
    request_id = RequestId.from_header(text)
    assert (str(request_id), request_id.to_uuid()) == (text, UUID(text))
    assert RequestId.from_bytes(request_id.to_bytes()) == RequestId(DASHED.lower())


@pytest.mark.parametrize(
    "text", ["", f"{{{DASHED}}}", f"urn:uuid:{DASHED}", DASHED + "\n", DASHED[:-1], "g" * 32]
)
def test_a_malformed_id_is_refused_or_replaced(text):
    with pytest.raises(ValueError, match="32 hex digits"):
        RequestId(text)
    assert RequestId.from_header(text).to_uuid().version == 4


@pytest.mark.parametrize("header", [f"00-{TRACE}-{PARENT}-01", f"01-{TRACE}-{PARENT}-00-more"])
def test_a_traceparent_gives_its_ids(header):
    assert trace_fields(header) == {"trace_id": TRACE, "parent_id": PARENT, "trace_flags": header[53:55]}


@pytest.mark.parametrize(
    "header",
    [
        None,
        f"ff-{TRACE}-{PARENT}-01",
        f"00-{TRACE}-{PARENT}-01-more",
        f"00-{'0' * 32}-{PARENT}-01",
        f"00-{TRACE}-{'0' * 16}-01",
        f"00-{TRACE.upper()}-{PARENT}-01",
    ],
)
def test_an_invalid_traceparent_is_ignored(header):
    assert trace_fields(header) == {}
