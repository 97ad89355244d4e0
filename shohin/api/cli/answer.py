"""Showing an answer as it arrives."""

from shohin.api.cli.terminal import show, show_aside
from shohin.api.engine import Stream
from shohin.runtime.results import Delta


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
