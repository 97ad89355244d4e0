"""One turn of an assistant that may think and call tools: how to ask for it, and how to read it."""

from collections.abc import Sequence
from contextlib import AbstractAsyncContextManager
from typing import Any, Literal

from shohin.api.engine import Engine, Stream
from shohin.chat.reasoning import Piece, ReasoningSplitter
from shohin.chat.tools.formats import GENERIC, CallFormat
from shohin.chat.tools.grammar import tool_language
from shohin.chat.tools.prompt import adapt
from shohin.chat.tools.reader import CallReader
from shohin.chat.tools.toolbox import Json, Toolbox
from shohin.errors import RequestError
from shohin.grammar.language import from_schema
from shohin.runtime.options import GenerationOptions
from shohin.runtime.results import GRAMMAR_COMPLETE, Choice, Delta

Ending = Literal["stop", "length", "tool_calls"]


class TurnReader:
    """For one choice."""

    def __init__(self, splitter: ReasoningSplitter, calls: CallReader | None) -> None:
        self.splitter = splitter
        self.ending: Ending | None = None
        self._calls = calls

    def feed(self, delta: Delta | Choice) -> list[Piece]:
        thought, answer = self.splitter.feed(delta)
        pieces = [Piece("reasoning", thought)] if thought else []
        self.ending = delta.finish_reason
        if self._calls is None:
            return [*pieces, Piece("content", answer)] if answer else pieces
        pieces += self._calls.feed(answer)
        if self.ending:
            pieces += self._calls.end(cut_short=delta.stop_reason != GRAMMAR_COMPLETE)
        if self.ending == "stop" and self._calls.is_cut_off:
            self.ending = "length"  # a stop string fell inside a call, which must not look whole
        elif self.ending == "stop" and self._calls.calls:
            self.ending = "tool_calls"
        return pieces


class Turn:
    def __init__(self, toolbox: Toolbox, form: CallFormat, options: GenerationOptions) -> None:
        self._toolbox = toolbox
        self._options = options
        if options.json_object and options.json_schema is not None:
            message = "json_schema and json_object both describe the output; give only one"
            raise RequestError(message, param="json_object")
        self._schema = {"type": "object"} if options.json_object else options.json_schema
        self._may_call = toolbox.mode != "none"
        self._answers_in_json = self._schema is not None and toolbox.mode == "auto"
        # Without a tag, a call could not be told from an answer in JSON.
        self._form = GENERIC if self._answers_in_json and not form.tag else form
        for name in ("regex", "choice", "grammar"):
            if self._may_call and getattr(options, name) is not None:
                raise RequestError(f"{name}: it can go with tools only if tool_choice is 'none'", param=name)

    def open(
        self, engine: Engine, messages: Sequence[Json], variables: Json, options: dict[str, Any]
    ) -> AbstractAsyncContextManager[Stream]:
        """`options` are the turn's own by name, with any others that the engine takes."""
        toolbox, form = self._toolbox, self._form
        if self._may_call or (toolbox.withheld and form.tag and not self._options.describes_output):
            answer = from_schema(self._schema) if self._answers_in_json and self._schema is not None else None
            language = tool_language(toolbox, form, answer)
            options = options | {"json_schema": None, "json_object": False, "constraints": [language]}
        return engine.stream_chat(
            adapt(messages, toolbox.shown, form),
            tools=toolbox.shown if form.in_template else None,
            chat_template_kwargs=variables,
            **options,
        )

    def reader(self, engine: Engine, stream: Stream) -> TurnReader:
        calls = None
        if self._may_call:
            required = self._toolbox.mode == "required"
            calls = CallReader(self._form, required=required, first_only=self._answers_in_json)
        return TurnReader(ReasoningSplitter.of(engine.language, stream.prompt_tokens, self._options), calls)
