"""Showing an answer as it arrives."""

from shohin.api.cli.terminal import say, show, show_aside
from shohin.api.engine import Engine, Stream
from shohin.errors import ShohinError
from shohin.runtime.results import Delta


class CutAnswerError(ShohinError):
    """A constrained answer was cut. It may even be valid, so the program that reads it must be told."""


async def show_answer(stream: Stream, said: list[Delta]) -> None:
    """Thinking goes to stderr, so that a pipe gets only the answer. What was shown is added to `said`."""
    thinking = False
    async for delta in stream:
        if delta.reasoning:
            thinking = True
            show_aside(delta.reasoning)
        if thinking and (delta.text or delta.finish_reason):
            thinking = False
            show_aside("\n\n")
        said.append(delta)
        show(delta.text)


def report_cut(engine: Engine, stream: Stream, last: Delta) -> None:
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
