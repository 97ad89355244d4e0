"""The part of a model that deals in text."""

from dataclasses import dataclass
from typing import Self

from shohin.models import ChatTemplate, Model, Tokenizer


@dataclass(frozen=True)
class Language:
    """A model without its network, so that only the device thread keeps the weights and their files."""

    model_name: str
    tokenizer: Tokenizer
    template: ChatTemplate | None
    stop_tokens: frozenset[int]
    think_open: int | None
    think_close: int | None

    @classmethod
    def of(cls, model: Model) -> Self:
        tags = map(model.tokenizer.added_tokens.get, ("<think>", "</think>"))
        opening, closing = (None if tag is None else tag.id for tag in tags)
        return cls(model.name, model.tokenizer, model.template, model.stop_tokens, opening, closing)
