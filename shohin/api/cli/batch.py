"""`shohin batch`."""

import logging
from collections.abc import Iterator
from contextlib import closing, contextmanager
from functools import partial
from itertools import chain, islice
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from shohin.api.batch.job import Job
from shohin.api.cli.chat_settings import ChatSettings
from shohin.api.cli.flags import SERVING_ONLY, Omit, SoloOptions
from shohin.api.cli.interrupts import ended_in_order
from shohin.api.cli.terminal import say
from shohin.errors import ShohinError
from shohin.runtime.settings import EngineSettings

if TYPE_CHECKING:
    from shohin.api.batch.lines import Line
    from shohin.api.batch.output import Output
    from shohin.api.http.errors import ErrorDetail

_INPUT_HELP = "JSON lines of prompts or OpenAI batch requests, or a .txt file of prompts; - reads stdin."
_OUTPUT_HELP = "Where the answers go. If it has some of this batch's, the batch goes on from there."
_RAW_HELP = "Continue each prompt, with no chat template."


class _Tally:
    def __init__(self, total: int) -> None:
        self.total, self.done, self.failed = total, 0, 0

    def note(self, line: "Line", error: "ErrorDetail | None") -> None:
        self.done += 1
        if error:
            self.failed += 1
            say(f"line {line.number}: {error.message}")


def batch(
    file: Annotated[str, typer.Argument(metavar="FILE", help=_INPUT_HELP)],
    output: Annotated[Path, typer.Option("--output", "-o", metavar="FILE", help=_OUTPUT_HELP)],
    manner: Annotated[ChatSettings, Omit({"markdown", "verbose"})],
    settings: Annotated[EngineSettings, Omit(SERVING_ONLY - {"max_sequences"})],
    options: SoloOptions,
    raw: Annotated[bool, typer.Option("--raw", help=_RAW_HELP)] = False,
) -> None:
    """Answer a file of prompts or requests, many at once. Run it again to go on after an interruption.

    Flags for sampling set the defaults for lines that leave those fields out.
    """
    from shohin.api.batch.lines import open_lines
    from shohin.api.batch.output import open_output

    job = Job(settings, options, manner.system, manner.reasoning_effort, raw)
    with (
        ended_in_order(),
        open_lines(file) as (lines, total),
        open_output(output.expanduser(), job.fingerprint()) as answers,
    ):
        tally = _Tally(total)
        lines = answers.resume(lines, tally.note)
        if first := list(islice(lines, 1)):  # or else no model is needed
            if tally.done:
                say(f"Going on after the {tally.done:,} lines that {output} answers.")
            try:
                _answer(job, chain(first, lines), answers, tally)
            except KeyboardInterrupt:
                say(f"Interrupted. The same command goes on from where {output} ends.")
                raise
    if tally.failed:
        raise ShohinError(f"{tally.failed:,} of {tally.done:,} lines failed; {output} has the rest")
    say(f"{output} answers every line: {tally.done:,} in all.")


def _answer(job: Job, lines: Iterator["Line"], answers: "Output", tally: _Tally) -> None:
    from shohin.api.batch.answering import answer, open_service
    from shohin.api.cli.progress import show_progress
    from shohin.api.cli.session import load_in_view
    from shohin.api.ordered import InOrder
    from shohin.api.portal import Portal

    with load_in_view() as progress, _saying_notices():
        portal = Portal(open_service(job, progress))
    service = portal.held
    work = InOrder(partial(answer, service, job), job.settings.max_sequences, lambda: service.status == "ok")
    with closing(portal), show_progress(say) as progress, closing(work.blocking(portal, lines)) as outcomes:
        progress("Answering", tally.done, tally.total)
        for outcome in outcomes:
            if isinstance(outcome, Exception):
                raise outcome
            line, answered = outcome
            answers.add(line, answered)
            tally.note(line, answered.error)
            progress("Answering", tally.done, tally.total)


@contextmanager
def _saying_notices() -> Iterator[None]:
    """A catalog logs what `run` would say of a model, such as that another stands in for it."""

    class Saying(logging.Handler):
        def emit(self, record: logging.LogRecord) -> None:
            if record.msg not in (
                "model loaded",
                "model unloaded",
                "model failed",
            ):  # which are a server's events
                say(record.getMessage())

    log, handler = logging.getLogger("shohin.api.catalog"), Saying()
    log.addHandler(handler)
    log.setLevel(logging.INFO)
    log.propagate = False
    try:
        yield
    finally:
        log.removeHandler(handler)
        log.setLevel(logging.NOTSET)
        log.propagate = True
