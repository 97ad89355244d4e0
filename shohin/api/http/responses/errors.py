"""A failure in the middle of a stream of numbered events."""

import re

from shohin.api.http.errors import ErrorShape, HttpError
from shohin.api.http.events import named_event

_NUMBERED_EVENT = re.compile(rb'^data: \{"type":"[\w.]+","sequence_number":(\d+)', re.MULTILINE)


class ResponseErrors(ErrorShape):
    def event(self, failure: HttpError, latest: bytes) -> bytes:
        number = max(map(int, _NUMBERED_EVENT.findall(latest)), default=-1) + 1
        return named_event("error", sequence_number=number, **error_fields(failure))


def error_fields(failure: HttpError) -> dict[str, object]:
    """Clients that follow the events read the flat fields, and OpenAI's SDK raises the nested ones."""
    detail = failure.reply.error
    return {"code": detail.code, "message": detail.message, "param": detail.param, "error": detail}
