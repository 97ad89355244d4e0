"""Streams of JSON objects, one to a line, and failures in Ollama's shape."""

import msgspec

from shohin.api.http.errors import ErrorShape, HttpError

NDJSON = "application/x-ndjson"

# JSON may hold these as they are, but Python's clients split lines at them.
_LINE_BREAKS = {chr(code).encode(): b"\\u%04x" % code for code in (0x85, 0x2028, 0x2029)}


def line(payload: msgspec.Struct) -> bytes:
    data = msgspec.json.encode(payload)
    if not data.isascii():
        for raw, escaped in _LINE_BREAKS.items():
            data = data.replace(raw, escaped)
    return data + b"\n"


class OllamaError(msgspec.Struct):
    error: str


class OllamaErrors(ErrorShape):
    reply = OllamaError

    def body(self, failure: HttpError) -> OllamaError:
        return OllamaError(str(failure))

    def event(self, failure: HttpError, latest: bytes) -> bytes:
        return line(self.body(failure))
