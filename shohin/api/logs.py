"""Logging to stderr. Only the command sets it up; the library leaves that to its host."""

import logging
import sys
from typing import Any

import structlog
from structlog.typing import EventDict, Processor

from shohin.api.escapes import one_line


def configure_logging(level: str = "warning", form: str = "console") -> None:
    """Shohin's lines from `level` up, and other libraries' warnings, all in one form."""
    gathering: list[Processor] = [
        structlog.contextvars.merge_contextvars,
        structlog.stdlib.ExtraAdder(),
        structlog.stdlib.add_log_level,
        structlog.processors.TimeStamper(fmt="iso"),
    ]
    console = structlog.dev.ConsoleRenderer(
        colors=sys.stderr.isatty() and sys.platform != "win32",
        pad_event_to=12,
        sort_keys=False,
        exception_formatter=structlog.dev.plain_traceback,  # Rich's would print locals, prompts among them
    )
    rendering: list[Processor] = [_defuse, console]
    if form == "json":
        rendering = [structlog.processors.format_exc_info, structlog.processors.JSONRenderer()]
    handler = _StderrHandler()
    handler.setFormatter(
        structlog.stdlib.ProcessorFormatter(
            processors=[structlog.stdlib.ProcessorFormatter.remove_processors_meta, *rendering],
            foreign_pre_chain=gathering,
        )
    )
    logging.basicConfig(handlers=[handler], level=logging.ERROR if level == "error" else logging.WARNING)
    logging.getLogger("shohin").setLevel(level.upper())
    logging.captureWarnings(True)


class _StderrHandler(logging.Handler):
    """Looks stderr up for each line, since progress bars stand in for it while they show."""

    def emit(self, record: logging.LogRecord) -> None:
        try:
            sys.stderr.write(self.format(record) + "\n")
        except (OSError, ValueError):
            self.handleError(record)


def _defuse(_logger: Any, _method: str, line: EventDict) -> EventDict:
    return {key: one_line(value) if isinstance(value, str) else value for key, value in line.items()}
