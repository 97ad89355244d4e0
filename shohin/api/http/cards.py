"""GET /v1/models: what a client needs to know of each model."""

import time

import msgspec

from shohin.api.catalog.entry import Entry
from shohin.api.catalog.facts import Ability
from shohin.api.encoder import Encoder
from shohin.api.engine import Engine
from shohin.api.http.body import Fields
from shohin.api.http.service import Service
from shohin.api.images import ImageSession
from shohin.runtime.options import GenerationOptions
from shohin.sampling import Sampling

_KINDS: dict[type | None, str] = {Engine: "language", Encoder: "encoder", ImageSession: "image"}


class ModelCard(msgspec.Struct):
    id: str
    max_model_len: int | None  # the image model has none
    kind: str | None  # None if its files are missing
    abilities: list[Ability]
    max_tokens: int | None = None  # the server's ceiling on an answer
    sampling: Sampling | None = None  # what a request gets for the options that it leaves out
    thinking_sampling: Sampling | None = None  # the same, for a prompt that ends inside thinking
    created: int = int(time.time())
    object: str = "model"
    owned_by: str = "shohin"


class ModelList(msgspec.Struct):
    data: list[ModelCard]
    object: str = "list"


async def list_all(service: Service, _: Fields) -> ModelList:
    return ModelList([_card(entry) for entry in service.catalog.entries])


async def describe(service: Service, fields: Fields) -> ModelCard:
    return _card(service.find(None, fields["name"]))


def _card(entry: Entry) -> ModelCard:
    card = ModelCard(entry.name, entry.context_length, _KINDS.get(entry.kind), sorted(entry.abilities))
    if entry.kind is Engine:
        defaults = GenerationOptions.parse(entry.offer.defaults)
        card.max_tokens = entry.settings["max_tokens"]
        card.sampling = entry.profiles.settle(defaults, is_thinking=False)
        card.thinking_sampling = entry.profiles.settle(defaults, is_thinking=True)
    return card
