"""The one definition of a request's options."""

from collections.abc import Mapping
from typing import Annotated, Any, Self

from msgspec import Meta

from shohin.runtime.fields import bad_request, parse_fields
from shohin.sampling import SamplingOptions

StopString = Annotated[str, Meta(min_length=1, max_length=1024)]

# Options that belong to one request, and that no command or server has a default for.
PER_REQUEST = frozenset({"n", "logprobs", "top_logprobs", "echo", "cache_salt"})


class GenerationOptions(SamplingOptions, frozen=True, kw_only=True):
    """What `Engine.chat`, `Engine.complete` and their streaming forms take by name."""

    max_tokens: Annotated[
        Annotated[int, Meta(ge=0)] | None,
        Meta(description="A ceiling on the answer's tokens. Default: up to the end of the context."),
    ] = None
    logit_bias: Annotated[
        dict[int, Annotated[float, Meta(ge=-100, le=100)]] | None,
        Meta(description="Added to the logits of these token ids."),
    ] = None
    seed: Annotated[int | None, Meta(description="Makes sampling repeatable. Default: a random one.")] = None
    stop: Annotated[
        tuple[StopString, ...],
        Meta(max_length=64, description="End the answer before the first of these strings."),
    ] = ()
    ignore_eos: Annotated[bool, Meta(description="Go on past the model's end-of-turn tokens.")] = False
    regex: Annotated[str | None, Meta(description="The whole answer matches this regular expression.")] = None
    choice: Annotated[
        Annotated[tuple[str, ...], Meta(min_length=1)] | None,
        Meta(description="The answer is one of these strings."),
    ] = None
    grammar: Annotated[
        str | None, Meta(description="The answer is a sentence of this GBNF or BNF grammar.")
    ] = None
    json_schema: Annotated[
        dict[str, Any] | bool | str | None, Meta(description="The answer is JSON that fits this schema.")
    ] = None
    json_object: Annotated[bool, Meta(description="The answer is a JSON object.")] = False
    min_tokens: Annotated[int, Meta(ge=0, description="Hold back end-of-turn tokens for this many.")] = 0
    close_on_length: Annotated[
        bool, Meta(description="Steer a constrained answer to a valid end before its tokens run out.")
    ] = True
    thinking_budget: Annotated[
        Annotated[int, Meta(ge=0)] | None,
        Meta(description="End a thinking model's thinking after this many tokens."),
    ] = None
    n: Annotated[int, Meta(ge=1, le=128, description="How many answers to generate.")] = 1
    logprobs: Annotated[bool, Meta(description="Report each token's log-probability.")] = False
    top_logprobs: Annotated[
        int, Meta(ge=0, le=20, description="Also report this many likeliest tokens; implies logprobs.")
    ] = 0
    echo: Annotated[
        bool, Meta(description="Begin the answer with the prompt, which logprobs then scores too.")
    ] = False
    cache_salt: Annotated[
        str, Meta(max_length=1024, description="Cached prefixes are shared only under the same salt.")
    ] = ""
    pin_fp16: Annotated[
        bool, Meta(description="Keep this request's KV at FP16, whatever the pressure on the cache.")
    ] = False

    @classmethod
    def parse(cls, values: Mapping[str, object]) -> Self:
        """Check `values`, where None means the default, and raise RequestError for a bad one.

        `stop` may be a single string, and the keys of `logit_bias` may be strings, as they are in JSON.
        """
        if isinstance(stop := values.get("stop"), str):
            values = {**values, "stop": (stop,)}
        return parse_fields(cls, values, bad_request)

    @property
    def describes_output(self) -> bool:
        """Whether a regex, a choice, a grammar or JSON says what the answer's text may be."""
        descriptions = self.regex, self.choice, self.grammar, self.json_schema
        return self.json_object or any(each is not None for each in descriptions)

    @property
    def needs_matcher(self) -> bool:
        return self.describes_output or self.min_tokens > 0 or self.thinking_budget is not None

    @property
    def wants_logprobs(self) -> bool:
        return self.logprobs or self.top_logprobs > 0
