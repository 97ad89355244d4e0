"""What `shohin image` and `shohin repl` do with a prompt: render it, save the picture and show it."""

import os
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, Literal

import msgspec

from shohin.api.cli.destination import Destination
from shohin.api.cli.detection import detect_graphics, measure_window
from shohin.api.cli.graphics import Graphics, Protocol
from shohin.api.cli.interrupts import INTERRUPTED, interruptible, uninterrupted
from shohin.api.cli.progress import show_progress
from shohin.api.cli.terminal import say, show
from shohin.api.images import ImageSession, RenderOutcome
from shohin.errors import SettingsError
from shohin.image.settings import ImageSettings, RenderOptions


class Studio:
    def __init__(self, session: ImageSession, graphics: Graphics | None) -> None:
        self.session = session
        self.latest: Path | None = None
        self._graphics = graphics

    def make(self, prompt: str, options: RenderOptions, destination: Destination, *, view: bool) -> None:
        destination.check()
        with uninterrupted():  # a finished picture is always saved
            with show_progress(say) as progress, interruptible():
                outcome = self.session.render(prompt, progress=progress, **msgspec.structs.asdict(options))
            png, seed = outcome.png(), outcome.options.seed or 0
            try:
                self.latest = destination.save(png, prompt, seed)
            except SettingsError as error:
                private = tempfile.mkdtemp(prefix="shohin-")  # the file and its name both hold the prompt
                self.latest = Destination(private).save(png, prompt, seed)
                raise SettingsError(f"{error}; the picture is in {self.latest} instead") from None
        if self._graphics:
            _write_raw(self._graphics.draw(png, outcome.image.size, measure_window()))
        show(f"{self.latest}\n")
        say(_caption(outcome))
        if view:
            open_viewer(self.latest)


@contextmanager
def open_studio(
    model: str | None, settings: ImageSettings, inline: Literal["auto", "off"] | Protocol
) -> Iterator[Studio]:
    """Load with progress in view."""
    graphics = detect_graphics(inline)
    values: dict[str, Any] = msgspec.structs.asdict(settings) | {"model": model}
    with ExitStack() as stack:
        try:
            with show_progress(say) as progress:
                session = stack.enter_context(ImageSession(progress=progress, notify=say, **values))
            yield Studio(session, graphics)
        except KeyboardInterrupt:
            # A download or a compiler cannot be interrupted, and no file is half written.
            os._exit(INTERRUPTED)


def open_viewer(path: Path) -> None:
    """The viewer outlives the command, and is out of reach of its Ctrl-C."""
    program = "open" if sys.platform == "darwin" else "xdg-open"

    def report_failure(wait: Callable[[], int]) -> None:
        if status := wait():
            say(f"cannot open a viewer: {program} failed with status {status}")

    try:
        if sys.platform == "win32":
            os.startfile(path.absolute())
        else:
            quiet: dict[str, Any] = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.DEVNULL)
            viewer = subprocess.Popen([program, path.absolute()], start_new_session=True, **quiet)
            watcher = threading.Thread(target=report_failure, args=(viewer.wait,), daemon=True)
            watcher.start()
            watcher.join(0.5)  # so that a quick failure is told before the next prompt, or the exit
    except OSError as error:
        say(f"cannot open a viewer: {error.filename}: {error.strerror}")


def describe(options: RenderOptions) -> str:
    seed = "random seed" if options.seed is None else f"seed {options.seed}"
    return f"{options.width}x{options.height}, {options.steps} step{'s' * (options.steps > 1)}, {seed}"


def _caption(outcome: RenderOutcome) -> str:
    timings = outcome.timings
    stages = (
        f"text {timings.text_encoding:.1f}, sampling {timings.sampling:.1f}, decoding {timings.decoding:.1f}"
    )
    return f"{describe(outcome.options)}: {timings.total:.1f} s ({stages})"


def _write_raw(sequences: str) -> None:
    try:
        with interruptible():
            sys.stdout.buffer.write(sequences.encode())
            sys.stdout.flush()
    except KeyboardInterrupt:
        print("\x1b\\", flush=True)  # or the terminal would take all that follows for part of the picture
        raise
