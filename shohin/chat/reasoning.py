"""A model's thinking, told apart from its answer."""

import codecs
from collections.abc import Sequence
from typing import Literal, NamedTuple, Self

from shohin.grammar import Reasoning
from shohin.runtime.language import Language
from shohin.runtime.options import GenerationOptions
from shohin.runtime.results import Choice, Delta

PieceKind = Literal["reasoning", "content", "name", "arguments"]


class Piece(NamedTuple):
    kind: PieceKind
    text: str


class ReasoningSplitter:
    """For one choice. Only the tags' own tokens count, as they do for a constraint; their spelling is text.

    Text may lag its tokens, so the tokens say at which characters the thinking begins and ends.
    """

    def __init__(self, language: Language, reasoning: Reasoning, *, exact: bool = False) -> None:
        """Newlines around the thinking are dropped, except that an `exact` answer keeps its own."""
        self.reasoning_tokens = 0
        self._language = language
        self._state = reasoning
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        # Characters yet to arrive: of the opening tag, of the thinking, and of the closing tag.
        self._opening = self._thinking = self._closing = 0
        self._newlines = ""  # held, in case the thinking ends with them
        self._has_thought = False
        self._exact = exact
        self._trims_answer = False

    @classmethod
    def of(cls, language: Language, prompt: Sequence[int], options: GenerationOptions) -> Self:
        reasoning = language.reasoning_after(prompt, is_chat=True)
        return cls(language, reasoning, exact=options.describes_output)

    def feed(self, delta: Delta | Choice) -> tuple[str, str]:
        """The thinking and the answer that `delta` adds."""
        self._follow(delta.tokens)
        text, self._opening = delta.text[self._opening :], max(0, self._opening - len(delta.text))
        if self._state == "open":
            self._thinking -= len(text)
            return self._trim(text), ""
        thought, text = text[: self._thinking], text[self._thinking :]
        self._thinking -= len(thought)
        text, self._closing = text[self._closing :], max(0, self._closing - len(text))
        if self._trims_answer:
            text = text.lstrip("\n")
            self._trims_answer = not text
        return self._trim(thought) if thought else "", text

    def _follow(self, tokens: Sequence[int]) -> None:
        for token in tokens:
            if self._state == "optional" and token != self._language.think_open:
                self._state = "off"
            if self._state == "off":
                return
            self.reasoning_tokens += 1
            tokenizer = self._language.tokenizer
            data = b"" if token in tokenizer.control_tokens else tokenizer.token_bytes[token]
            if self._state == "optional":
                self._state, self._opening = "open", len(data)
            elif token == self._language.think_close:
                self._thinking += len(self._decoder.decode(b"", final=True))
                self._state, self._closing, self._trims_answer = "off", len(data), not self._exact
            else:
                self._thinking += len(self._decoder.decode(data))

    def _trim(self, thought: str) -> str:
        thought = self._newlines + thought if self._has_thought else thought.lstrip("\n")
        kept = thought.rstrip("\n")
        self._newlines = thought[len(kept) :]
        self._has_thought |= bool(kept)
        return kept
