"""The turns of `shohin chat`."""

import signal
import sys
from collections.abc import AsyncIterator
from typing import Any

import anyio
from prompt_toolkit import PromptSession

from shohin.api.cli.answer import CutAnswerError, report_cut, show_answer
from shohin.api.cli.config import decode_text
from shohin.api.cli.signals import on_signals
from shohin.api.cli.terminal import say, show
from shohin.api.engine import Engine
from shohin.errors import RequestError, ShohinError
from shohin.runtime.results import Delta


class Conversation:
    def __init__(self, engine: Engine, options: dict[str, Any], opening: list[dict[str, str]]) -> None:
        self._engine = engine
        self._options = options
        self._opening = opening
        self._turns: list[dict[str, str]] = []

    async def run(self) -> None:
        """Nobody watches piped lines, so the end is an error if any of them failed."""
        is_typed, failures = sys.stdin.isatty(), 0
        say(f"{self._engine.model_name}: Ctrl-C stops a reply, /clear starts again, Ctrl-D leaves.")
        async for line in _typed_lines() if is_typed else _piped_lines():
            command = line.strip().lower()
            if command in ("/exit", "/quit"):
                break
            if command == "/clear":
                self._turns.clear()
            elif command:
                try:
                    await self._answer(line)
                except (RequestError, CutAnswerError) as error:
                    failures += 1
                    is_full = isinstance(error, RequestError) and error.code == "context_length_exceeded"
                    say(f"error: {error}{' (/clear forgets the conversation)' if is_full else ''}")
        if failures and not is_typed:
            raise ShohinError(f"{failures} of the lines failed")

    async def _answer(self, line: str) -> None:
        """What was said before a Ctrl-C stays in the conversation."""
        turns = [*self._turns, {"role": "user", "content": line}]
        said: list[Delta] = []
        with anyio.CancelScope() as scope, on_signals(scope.cancel, signal.SIGINT):
            async with self._engine.stream_chat([*self._opening, *turns], **self._options) as stream:
                await show_answer(stream, said)
        show("\n\n")
        if said:
            text, thought = "".join(each.text for each in said), "".join(each.reasoning for each in said)
            self._turns = [*turns, {"role": "assistant", "content": text, "reasoning_content": thought}]
            report_cut(self._engine, stream, said[-1])


async def _typed_lines() -> AsyncIterator[str]:
    session: PromptSession[str] = PromptSession("> ")
    while True:
        try:
            yield await session.prompt_async()
        except KeyboardInterrupt:
            continue
        except EOFError:
            return


async def _piped_lines() -> AsyncIterator[str]:
    while line := await anyio.to_thread.run_sync(sys.stdin.buffer.readline, abandon_on_cancel=True):
        yield decode_text(line, "stdin").rstrip("\r\n")
