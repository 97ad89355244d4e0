"""Structured logs that go through the standard `logging` module and leave its setup to the host."""

import logging
import sys

import structlog

Log = structlog.stdlib.BoundLogger

_SILENCE = logging.NullHandler()
logging.getLogger("shohin").addHandler(_SILENCE)


def get_log(name: str) -> Log:
    """Each event becomes a record of the logger `name`, with its fields as the record's extra attributes."""
    processors = [structlog.stdlib.filter_by_level, structlog.stdlib.render_to_log_kwargs]
    return Log(logging.getLogger(name), processors, {})


def log_notice(line: str) -> None:
    """A warning that must be seen, such as which model runs. Until logging is set up, it goes to stderr."""
    get_log("shohin.engine").warning(line)
    if not logging.getLogger().handlers and logging.getLogger("shohin").handlers == [_SILENCE]:
        print(line, file=sys.stderr)
