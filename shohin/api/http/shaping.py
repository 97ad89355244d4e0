"""OpenAI's fields that shape an answer, as generation options."""

from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta

from shohin.api.http.generation import Generation
from shohin.errors import RequestError

Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]

_THINKING_BUDGETS: dict[Effort | None, int] = {"none": 0, "minimal": 256, "low": 1024, "medium": 4096}


class NamedSchema(msgspec.Struct):
    schema: Annotated[dict[str, Any] | None, Meta(description="Always enforced, strict or not.")] = None


class OutputFormat(msgspec.Struct):
    """A chat request nests the schema in `json_schema`, and a request for a response does not."""

    type: Literal["text", "json_object", "json_schema"]
    json_schema: NamedSchema | None = None
    schema: dict[str, Any] | None = None


def apply_format(generation: Generation[Any], form: OutputFormat | None, param: str) -> None:
    if form is None or form.type == "text":
        return
    if generation.was_given("json_schema"):
        raise RequestError(f"json_schema and {param} both describe the output; give only one", param=param)
    schema = form.json_schema.schema if form.json_schema else form.schema
    if schema is None and form.type == "json_schema":
        raise RequestError(f"{param}: the type json_schema needs a schema", param=param)
    generation.set_option("json_schema", {"type": "object"} if schema is None else schema, param)


def apply_effort(generation: Generation[Any], effort: Effort | None, param: str) -> None:
    """The higher efforts set no budget."""
    if not generation.was_given("thinking_budget"):
        generation.set_option("thinking_budget", _THINKING_BUDGETS.get(effort), param)
