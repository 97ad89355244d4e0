"""The sampling options, which both a request and a model's files may give."""

from collections.abc import Mapping
from typing import Annotated

import msgspec
from msgspec import Meta

Profile = Mapping[str, float]  # some of the options, by name


def _described(text: str) -> Meta:
    return Meta(description=f"{text} Default: the model's own.")


class SamplingOptions(msgspec.Struct, frozen=True, kw_only=True):
    temperature: Annotated[
        Annotated[float, Meta(ge=0, le=100)] | None,
        _described("Divides the logits; 0 always takes the likeliest token."),
    ] = None
    top_k: Annotated[
        Annotated[int, Meta(ge=-1)] | None,
        _described("Sample among this many likeliest tokens; 0 or -1 keeps all."),
    ] = None
    top_p: Annotated[
        Annotated[float, Meta(ge=0, le=1)] | None,
        _described("Sample among the likeliest tokens that add up to this share."),
    ] = None
    min_p: Annotated[
        Annotated[float, Meta(ge=0, le=1)] | None,
        _described("Drop tokens less likely than this share of the likeliest."),
    ] = None
    repetition_penalty: Annotated[
        Annotated[float, Meta(gt=0, le=100)] | None,
        _described("Above 1, weakens tokens that the prompt or the answer holds."),
    ] = None
    presence_penalty: Annotated[
        Annotated[float, Meta(ge=-2, le=2)] | None,
        _described("Taken once from the logit of each token in the answer."),
    ] = None
    frequency_penalty: Annotated[
        Annotated[float, Meta(ge=-2, le=2)] | None,
        _described("Taken from a token's logit for each time the answer holds it."),
    ] = None
    repeat_last_n: Annotated[
        Annotated[int, Meta(ge=-1)] | None,
        _described("All three penalties count this many last tokens of prompt and answer; -1 counts all."),
    ] = None

    @property
    def profile(self) -> Profile:
        """The sampling options that were given."""
        values = {name: getattr(self, name) for name in SamplingOptions.__struct_fields__}
        return {name: value for name, value in values.items() if value is not None}


class Sampling(msgspec.Struct, frozen=True):
    """Every option, settled. The defaults leave the model's distribution as it is."""

    temperature: float = 1.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repeat_last_n: int | None = None


class Profiles(msgspec.Struct, frozen=True):
    """How a model's makers meant it to be sampled."""

    thinking: Profile = {}  # for a prompt that ends inside thinking
    otherwise: Profile = {}

    def settle(self, asked: SamplingOptions, *, is_thinking: bool) -> Sampling:
        profile = self.thinking if is_thinking else self.otherwise
        return msgspec.convert({**profile, **asked.profile}, Sampling)
