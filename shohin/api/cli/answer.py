"""Showing an answer as it arrives."""

from shohin.api.cli.terminal import show, show_aside
from shohin.api.engine import Engine, Stream
from shohin.chat.reasoning import ReasoningSplitter
from shohin.runtime.options import GenerationOptions


async def show_answer(engine: Engine, stream: Stream, options: GenerationOptions, said: list[str]) -> None:
    """Thinking goes to stderr, so that a pipe gets only the answer, which is also added to `said`."""
    splitter = ReasoningSplitter.of(engine.language, stream.prompt_tokens, options)
    thinking = False
    async for delta in stream:
        thought, text = splitter.feed(delta)
        if thought:
            thinking = True
            show_aside(thought)
        if thinking and (text or delta.finish_reason):
            thinking = False
            show_aside("\n\n")
        said.append(text)
        show(text)
