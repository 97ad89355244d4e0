"""Structured logs that go through the standard `logging` module and leave its setup to the host."""

import logging

import structlog

Log = structlog.stdlib.BoundLogger

logging.getLogger("shohin").addHandler(logging.NullHandler())


def get_log(name: str) -> Log:
    """Each event becomes a record of the logger `name`, with its fields as the record's extra attributes."""
    processors = [structlog.stdlib.filter_by_level, structlog.stdlib.render_to_log_kwargs]
    return Log(logging.getLogger(name), processors, {})
