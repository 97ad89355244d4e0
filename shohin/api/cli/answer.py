"""Showing an answer as it arrives."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.console import Console

from shohin.api.cli.terminal import say, show
from shohin.api.escapes import in_lines
from shohin.api.sync import SyncEngine, SyncStream
from shohin.errors import ShohinError
from shohin.runtime.results import Delta

Write = Callable[[str], None]


class CutAnswerError(ShohinError):
    """A constrained answer was cut. It may even be valid, so the program that reads it must be told."""


@contextmanager
def writing_plainly() -> Iterator[Write]:
    """Yields the function that takes each piece of the text. The last line is ended."""
    try:
        yield show
    finally:
        show("\n")


def show_answer(stream: SyncStream, write: Write, said: list[Delta]) -> None:
    """Thinking goes to stderr, so that a pipe gets only the answer. What was shown is added to `said`."""
    aside, is_thinking = Console(stderr=True), False
    while deltas := stream.receive():
        said += deltas
        text = "".join(delta.text for delta in deltas)
        if thought := "".join(delta.reasoning for delta in deltas):
            is_thinking = True
            aside.out(in_lines(thought), style="dim", end="", highlight=False)
        if is_thinking and (text or deltas[-1].finish_reason):
            is_thinking = False
            aside.line(2)
        write(text)


def report_speed(stream: SyncStream) -> None:
    usage, metrics = stream.usage, stream.metrics
    prompt = f"{usage.prompt_tokens:,} tokens, {metrics.ttft_ms / 1000:.2f} s to the first of the answer"
    answer = f"{usage.completion_tokens:,} tokens, {metrics.tokens_per_second:.1f} a second"
    say(f"Prompt: {prompt}. Answer: {answer}.")


def report_cut(engine: SyncEngine, stream: SyncStream, last: Delta) -> None:
    """Say why an answer did not end by itself, or raise that if it was constrained."""
    if last.finish_reason != "length":
        return
    if last.stop_reason:
        cause = f"the stop string {last.stop_reason!r}"
    elif stream.usage.total_tokens >= engine.context_length:
        cause = f"the end of the context, at {engine.context_length:,} tokens"
    else:
        cause = "--max-tokens"
    if stream.metrics.grammar_constrained:
        raise CutAnswerError(f"the answer was cut short by {cause}")
    say(f"The answer was cut short by {cause}.")
