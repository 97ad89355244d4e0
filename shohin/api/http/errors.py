"""Every failure, and the shape that OpenAI's protocols give it."""

from typing import ClassVar

import msgspec
from werkzeug.exceptions import HTTPException, MethodNotAllowed

from shohin.api.http.events import event
from shohin.api.http.exchange import current_exchange
from shohin.errors import EngineError, OverloadedError, RequestError, ShohinError

_RETRY_SOON = {"Retry-After": "1"}


class ErrorDetail(msgspec.Struct):
    message: str
    type: str
    param: str | None
    code: str | None


class ErrorReply(msgspec.Struct):
    error: ErrorDetail


class HttpError(ShohinError):
    """A failure with its status. A caller's mistake is never a 5xx, which clients would retry."""

    def __init__(
        self,
        status: int,
        message: str,
        *,
        code: str | None = None,
        param: str | None = None,
        headers: dict[str, str] | None = None,
    ) -> None:
        super().__init__(message)
        kind = "server_error" if status >= 500 else "invalid_request_error"
        self.status = status
        self.headers = headers or {}
        self.reply = ErrorReply(
            ErrorDetail(message, "rate_limit_error" if status == 429 else kind, param, code)
        )

    def note(self) -> None:
        """Name this in the request's last log line. The message stays out, since it may quote a prompt."""
        detail = self.reply.error
        current_exchange.get().about |= {"code": detail.code, "param": detail.param and detail.param[:64]}


class ErrorShape:
    """How a route tells of a failure. A protocol that differs from OpenAI's chat has a subclass."""

    reply: ClassVar[type[msgspec.Struct]] = ErrorReply

    def body(self, failure: HttpError) -> msgspec.Struct:
        return failure.reply

    def event(self, failure: HttpError, latest: bytes) -> bytes:
        """The end of a stream, whose `latest` events are given."""
        return event(failure.reply)


def unavailable(reason: str, code: str) -> HttpError:
    return HttpError(503, reason, code=code, headers=_RETRY_SOON)


def as_http_error(error: BaseException) -> HttpError | None:
    """What the client is told of `error`, or None if it is a bug."""
    match error:
        case BaseExceptionGroup():
            return as_http_error(error.exceptions[0])
        case HttpError():
            return error
        case RequestError():
            status = 404 if error.code == "model_not_found" else 400
            return HttpError(status, str(error), code=error.code, param=error.param)
        case OverloadedError():
            return HttpError(429, str(error), code="queue_full", headers=_RETRY_SOON)
        case EngineError():
            return HttpError(500, str(error), code="engine_error")
        case MethodNotAllowed():
            allowed = ", ".join(sorted(error.valid_methods or ()))
            message = f"this route takes only {allowed}"
            return HttpError(405, message, code="method_not_allowed", headers={"Allow": allowed})
        case HTTPException(code=int(status)):
            hint = "no such route; /openapi.json lists them" if status == 404 else error.name.lower()
            return HttpError(status, hint, code=error.name.lower().replace(" ", "_"))
    return None
