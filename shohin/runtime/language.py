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

    @classmethod
    def of(cls, model: Model) -> Self:
        return cls(model.name, model.tokenizer, model.template, model.stop_tokens)
