"""What names a request in logs, headers and traces."""

import re
from typing import Self
from uuid import UUID, uuid4

import msgspec

TRACE_FIELDS = ("trace_id", "parent_id", "trace_flags")

_ID = re.compile(r"[0-9a-f]{32}|[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}", re.IGNORECASE | re.ASCII)
_TRACEPARENT = re.compile(
    r"(?!ff)(?P<version>[0-9a-f]{2})-(?!0{32})(?P<trace_id>[0-9a-f]{32})"
    r"-(?!0{16})(?P<parent_id>[0-9a-f]{16})-(?P<trace_flags>[0-9a-f]{2})(?P<rest>-.*)?"
)


class RequestId(msgspec.Struct, frozen=True):
    """128 bits, written as 32 hex digits or as 8-4-4-4-12. `str()` gives them as they were written."""

    text: str

    def __post_init__(self) -> None:
        if not _ID.fullmatch(self.text):
            raise ValueError("a request id is 32 hex digits, or a UUID in 8-4-4-4-12 form")

    def __str__(self) -> str:
        return self.text

    @classmethod
    def new(cls) -> Self:
        return cls.from_uuid(uuid4())

    @classmethod
    def from_header(cls, text: str | None) -> Self:
        """The id in `text`, or a new one if it is absent or malformed."""
        return cls(text) if text and _ID.fullmatch(text) else cls.new()

    @classmethod
    def from_uuid(cls, uuid: UUID) -> Self:
        return cls(str(uuid))

    @classmethod
    def from_bytes(cls, raw: bytes) -> Self:
        return cls.from_uuid(UUID(bytes=raw))

    def to_uuid(self) -> UUID:
        return UUID(self.text)

    def to_bytes(self) -> bytes:
        return self.to_uuid().bytes


def trace_fields(traceparent: str | None) -> dict[str, str]:
    """The ids in a W3C traceparent. An invalid one is ignored, as the standard asks."""
    found = _TRACEPARENT.fullmatch((traceparent or "").strip())
    if not found or (found["version"] == "00" and found["rest"]):
        return {}
    return {name: found[name] for name in TRACE_FIELDS}
