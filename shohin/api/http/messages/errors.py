"""Every failure, in the shape of Anthropic's error object."""

import msgspec

from shohin.api.http.errors import ErrorShape, HttpError
from shohin.api.http.events import named_event
from shohin.api.http.exchange import current_exchange

_KINDS = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    500: "api_error",
    503: "overloaded_error",
}


class MessageError(msgspec.Struct, omit_defaults=True):
    type: str
    message: str
    details: dict[str, str] | None = None


class MessageErrorReply(msgspec.Struct, tag="error"):
    error: MessageError
    request_id: str


class MessageErrors(ErrorShape):
    reply = MessageErrorReply

    def body(self, failure: HttpError) -> MessageErrorReply:
        # Agents compact their conversation when an error begins with these words.
        preface = "prompt is too long: " if failure.reply.error.code == "context_length_exceeded" else ""
        error = MessageError(_KINDS.get(failure.status, "invalid_request_error"), f"{preface}{failure}")
        if failure.reply.error.param == "thread":
            error.details = {"error_code": "thread_unsupported_request"}  # the SDK then sends whole histories
        return MessageErrorReply(error, str(current_exchange.get().request_id))

    def event(self, failure: HttpError, latest: bytes) -> bytes:
        return named_event("error", **msgspec.structs.asdict(self.body(failure)))
