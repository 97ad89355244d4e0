"""The `shohin` command. Until `main` has taken over Ctrl-C, an import here would only widen the gap."""

import os
import signal
import sys
from contextlib import suppress
from types import FrameType

from shohin.api.cli.interrupts import INTERRUPTED
from shohin.errors import ShohinError


def main() -> None:
    previous = signal.getsignal(signal.SIGINT)
    if previous != signal.SIG_IGN:
        signal.signal(signal.SIGINT, _interrupt)
    from shohin.api.cli.commands import app
    from shohin.api.cli.terminal import say

    try:
        app(prog_name="shohin", windows_expand_args=False)  # a prompt's * and $HOME are only text
    except ShohinError as error:
        say(f"shohin: error: {error}")
        sys.exit(1)
    except OSError as error:  # the machine's trouble and not ours, such as a full disk
        where = f"{error.filename}: " if error.filename else ""
        say(f"shohin: error: {where}{error.strerror or error}")
        with suppress(OSError):
            sys.stdout.close()  # or Python would try to write it again, and complain
        sys.exit(1)
    finally:
        signal.signal(signal.SIGINT, previous)


def _interrupt(_: int, frame: FrameType | None) -> None:
    """An import may swallow KeyboardInterrupt, or turn it into a long ImportError, so there we just leave."""
    while frame:
        if frame.f_code.co_filename.startswith("<frozen importlib"):
            with suppress(OSError):
                os.write(2, b"shohin: interrupted\n")
            os._exit(INTERRUPTED)
        frame = frame.f_back
    raise KeyboardInterrupt
