"""The turns of `shohin chat`, and the settings that they are taken with."""

from bisect import bisect_left
from collections.abc import Mapping, Sequence
from functools import cache
from typing import Any

from msgspec.structs import asdict

from shohin.api.cli.answer import report_cut, report_speed, show_answer, writing_plainly
from shohin.api.cli.attachments import check_sees
from shohin.api.cli.chat_settings import ChatSettings
from shohin.api.cli.interrupts import interruptible
from shohin.api.cli.markdown import can_draw, drawing_markdown
from shohin.api.cli.terminal import say, show
from shohin.api.cli.transcript import ChatMessage, Transcript, for_engine
from shohin.api.sync import SyncEngine
from shohin.errors import RequestError
from shohin.runtime.fields import check_known, parse_settings
from shohin.runtime.options import PER_REQUEST, GenerationOptions
from shohin.runtime.results import Delta

SETTABLE: dict[str, type[ChatSettings | GenerationOptions]] = {
    name: kind
    for kind in (ChatSettings, GenerationOptions)
    for name in kind.__struct_fields__
    if name not in PER_REQUEST
}


class Chat:
    def __init__(self, engine: SyncEngine, settings: ChatSettings, options: GenerationOptions) -> None:
        self.engine = engine
        self.settings, self.options = settings, options
        self.attached: tuple[bytes, ...] = ()  # pictures for the next message
        self._at_start = asdict(settings) | asdict(options)
        self._changes: dict[str, Any] = {}
        self._messages: list[ChatMessage] = []
        self._dropped = 0  # the messages that the model no longer sees
        self._unanswered: ChatMessage | None = None

    @property
    def transcript(self) -> Transcript:
        settings = self._changes | {"system": self.settings.system}
        return Transcript(self.engine.model_name, settings, self._messages)

    def resume(self, transcript: Transcript) -> None:
        if any(message.images for message in transcript.messages):
            check_sees(self.engine.language)
        self._take_changes(transcript.settings)
        self.clear()
        self._messages = transcript.messages

    def clear(self) -> None:
        self._messages, self._dropped, self._unanswered, self.attached = [], 0, None, ()

    def change(self, name: str, value: object) -> None:
        """None means the default."""
        self._take_changes(self._changes | {name: value})

    def attach(self, pictures: Sequence[bytes]) -> None:
        if pictures:
            check_sees(self.engine.language)
        self.attached += tuple(pictures)

    def ask(self, text: str) -> None:
        self._unanswered, self.attached = ChatMessage("user", text, images=self.attached), ()
        self.retry()

    def retry(self) -> None:
        """The last answer is replaced, but only once the new one has begun."""
        if self._unanswered:
            self._answer([*self._messages, self._unanswered])
        elif starts := _turn_starts(self._messages):
            self._answer(self._messages[: starts[-1] + 1])
        else:
            raise RequestError("there is nothing to answer again")

    def _take_changes(self, changes: Mapping[str, Any]) -> None:
        check_known(changes, SETTABLE)
        values = self._at_start | dict(changes)
        settings, options = parse_settings(ChatSettings, values), parse_settings(GenerationOptions, values)
        self.settings, self.options, self._changes = settings, options, dict(changes)

    def _answer(self, messages: list[ChatMessage]) -> None:
        """What was said before a Ctrl-C stays in the conversation."""
        is_markdown = self.settings.markdown and not self.options.describes_output and can_draw()
        said: list[Delta] = []
        try:
            with interruptible():
                first = self._first_that_fits(messages)
                with self.engine.stream_chat(**self._request(messages[first:])) as stream:
                    self._drop_before(first, messages)
                    with drawing_markdown() if is_markdown else writing_plainly() as write:
                        show_answer(stream, write, said)
        except KeyboardInterrupt:
            pass
        show("\n")
        if said:
            text, thought = "".join(each.text for each in said), "".join(each.reasoning for each in said)
            self._messages, self._unanswered = [*messages, ChatMessage("assistant", text, thought)], None
            if self.settings.verbose:
                report_speed(stream)
            report_cut(self.engine, stream, said[-1])

    def _request(self, messages: list[ChatMessage]) -> dict[str, Any]:
        return asdict(self.options) | {
            "messages": for_engine(self.settings.system, messages),
            "reasoning_effort": self.settings.reasoning_effort,
        }

    def _first_that_fits(self, messages: list[ChatMessage]) -> int:
        """The message to start from, so that the context has room for an answer."""
        context = self.engine.context_length
        most = context - min(context // 4, self.options.max_tokens or context)

        @cache
        def tokens_from(start: int) -> int:
            return len(self.engine.tokenize_chat(**self._request(messages[start:])))

        if tokens_from(self._dropped) <= most:
            return self._dropped
        starts = [start for start in _turn_starts(messages) if start >= self._dropped]

        def fewest_to_drop(limit: int, at_most: int) -> int:
            return bisect_left(
                starts, True, hi=max(0, at_most), key=lambda start: tokens_from(start) <= limit
            )

        # After a drop the whole prompt is read again, so room is made for several turns.
        # The latest turn is not given up for that.
        needed, ample = fewest_to_drop(most, len(starts) - 1), fewest_to_drop(context // 2, len(starts) - 2)
        return starts[max(needed, ample)]

    def _drop_before(self, first: int, messages: list[ChatMessage]) -> None:
        if turns := len(_turn_starts(messages[self._dropped : first])):
            oldest = "the oldest turn is" if turns == 1 else f"the {turns} oldest turns are"
            say(f"The context of {self.engine.context_length:,} tokens is full, so {oldest} dropped.")
        self._dropped = first


def _turn_starts(messages: list[ChatMessage]) -> list[int]:
    return [index for index, message in enumerate(messages) if message.role == "user"]
