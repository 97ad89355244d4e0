"""The errors that Shohin raises on purpose. Each message is one line that names the cause."""


class ShohinError(Exception):
    """The base of every error below."""


class ModelError(ShohinError):
    """A model cannot be found, read or run."""


class BackendError(ShohinError):
    """A back end is unavailable on this machine, or the model does not fit on it."""


class SettingsError(ShohinError, ValueError):
    """An engine or server setting is invalid."""


class RequestError(ShohinError, ValueError):
    """The caller's request is invalid. `param` and `code` are the fields of OpenAI's error object."""

    def __init__(self, message: str, *, param: str | None = None, code: str | None = None) -> None:
        super().__init__(message)
        self.param = param
        self.code = code


class OverloadedError(ShohinError):
    """The queue is full; the same request may succeed later."""


class EngineError(ShohinError):
    """The engine failed, was closed, or gave up on a reader that had stalled."""
