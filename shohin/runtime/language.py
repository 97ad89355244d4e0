"""The part of a model that deals in text."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Self

from shohin.errors import RequestError
from shohin.grammar import Reasoning
from shohin.models import ChatTemplate, Model, Tokenizer
from shohin.models.architectures.vit import Sight
from shohin.runtime.results import Choice
from shohin.runtime.thinking import CLOSING, OPENING, Thinking
from shohin.sampling import Profiles


@dataclass(frozen=True)
class Language:
    """A model without its network, so that only the device thread keeps the weights and their files."""

    model_name: str
    tokenizer: Tokenizer
    template: ChatTemplate | None
    stop_tokens: frozenset[int]
    think_open: int | None
    think_close: int | None
    profiles: Profiles = field(default_factory=Profiles)
    sight: Sight | None = None

    @classmethod
    def of(cls, model: Model) -> Self:
        tags = map(model.tokenizer.added_tokens.get, (OPENING, CLOSING))
        opening, closing = (None if tag is None else tag.id for tag in tags)
        text, sight = (model.tokenizer, model.template), model.vision.tower.sight if model.vision else None
        return cls(model.name, *text, model.stop_tokens, opening, closing, model.profiles, sight)

    @property
    def picture_pixels(self) -> int:
        """The most that it takes in from one picture, or 0 if it cannot see."""
        return self.sight.most_pixels if self.sight else 0

    @cached_property
    def control_ids(self) -> dict[str, int]:
        """The tokens that add no text to an answer, by name."""
        silent = self.tokenizer.control_tokens | self.stop_tokens
        return {name: token.id for name, token in self.tokenizer.added_tokens.items() if token.id in silent}

    @cached_property
    def pads_text(self) -> bool:
        """Whether the tokenizer puts a space before a text, as SentencePiece does."""
        return self._pads_after("")

    @property
    def pads_answer(self) -> bool:
        """Whether a space at the start of the assistant's turn is the tokenizer's or the template's."""
        return self.pads_text or bool(self.template and self.template.pads_answer)

    def _pads_after(self, start: str) -> bool:
        return self.spell(self.tokenizer.encode(f"{start}a", parse_control=True)).endswith(" a")

    def check_ids(self, tokens: Iterable[int], param: str) -> None:
        size = self.tokenizer.vocab_size
        for token in tokens:
            if not 0 <= token < size:
                raise RequestError(f"{param}: token {token} is outside the vocabulary of {size}", param=param)

    def spell(self, tokens: Iterable[int]) -> str:
        """Control tokens are spelt too, and stray bytes become U+FFFD."""
        return b"".join(self.tokenizer.token_bytes[token] for token in tokens).decode(errors="replace")

    def detokenize(self, tokens: Iterable[int]) -> str:
        """As `spell`, but without the spaces that tokenizing the text would put in again."""
        if not self.pads_text:
            return self.spell(tokens)
        added = {token.id: name for name, token in self.tokenizer.added_tokens.items()}
        pads_all = self._pads_after(next(iter(added.values()), ""))  # or only the first stretch of text
        pieces, is_padded = [], True
        for token in tokens:
            piece = self.tokenizer.token_bytes[token]
            pieces.append(piece.removeprefix(b" ") if is_padded and token not in added else piece)
            is_padded = token in added and (is_padded or pads_all)
        return b"".join(pieces).decode(errors="replace")

    def reasoning_after(self, prompt: Sequence[int], *, is_chat: bool) -> Reasoning:
        """A template may open the thinking, close it at once, or leave it to the model."""
        if self.think_close is None:
            return "off"
        for token in reversed(prompt):
            if token == self.think_open:
                return "open"
            if token == self.think_close:
                return "off"
            if token in self.stop_tokens:
                break
        return "optional" if is_chat else "off"

    def answer_in(self, completion: Choice, prompt: Sequence[int]) -> str:
        """Its text, without the thinking that its prompt had opened."""
        if self.reasoning_after(prompt, is_chat=False) == "off":
            return completion.text
        thinking = Thinking(self.think_open, self.think_close, is_open=True, exact=True)
        answer = (thinking.feed(token, self.tokenizer.token_bytes[token])[1] for token in completion.tokens)
        return b"".join(answer).decode(errors="replace")
