"""The calls in one choice's answer."""

from uuid import uuid4

from msgspec.structs import replace

from shohin.chat.tools.reader import CallReader
from shohin.runtime.results import GRAMMAR_COMPLETE, Delta, ToolCall


class CallSplitter:
    def __init__(self, reader: CallReader) -> None:
        self._reader = reader
        self._latest = ToolCall(-1, "", "")

    def split(self, delta: Delta) -> Delta:
        """The same delta, with its calls taken out of its text."""
        pieces, ending = self._reader.feed(delta.text), delta.finish_reason
        if ending:
            pieces += self._reader.end(cut_short=delta.stop_reason != GRAMMAR_COMPLETE)
        if ending == "stop" and self._reader.is_cut_off:
            ending = "length"  # a stop string fell inside a call, which must not look whole
        elif ending == "stop" and self._reader.calls:
            ending = "tool_calls"
        text = ""
        arguments: dict[ToolCall, str] = {}
        for kind, piece in pieces:
            if kind == "content":
                text += piece
            elif kind == "name":
                self._latest = ToolCall(self._latest.index + 1, f"call_{uuid4().hex[:24]}", piece)
                arguments[self._latest] = ""
            else:
                arguments[self._latest] = arguments.get(self._latest, "") + piece
        calls = tuple(replace(call, arguments_json=written) for call, written in arguments.items())
        return replace(delta, text=text, tool_calls=calls, finish_reason=ending)
