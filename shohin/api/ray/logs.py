"""Keeping the log in the server's own form, in a process that has imported Ray."""

import logging
import re

# Serve says these for each call that was open, and the gateway has its own single warning.
_OF_A_LOST_REPLICA = re.compile(r"because it has died|is temporarily unavailable|Failed to \w+ queue length")


def tidy_logs(**fields: str) -> None:
    """Add `fields` to every line, and drop the second timestamp that Ray adds."""

    def amend(record: logging.LogRecord) -> bool:
        vars(record).update(fields)
        return True

    logging.setLogRecordFactory(logging.LogRecord)
    for handler in logging.getLogger().handlers:
        handler.addFilter(amend)


def adopt_serve_log() -> None:
    """Show Serve's warnings like any other library's. Importing Serve gives it a handler of its own."""

    def hand_over(record: logging.LogRecord) -> bool:
        root = logging.getLogger()
        if root.isEnabledFor(record.levelno) and not _OF_A_LOST_REPLICA.search(record.getMessage()):
            root.handle(record)
        return False

    logging.getLogger("ray.serve").addFilter(hand_over)
