"""OpenAI's fields that shape an answer, as generation options."""

from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta

from shohin.api.http.generation import Generation
from shohin.chat.reasoning import THINKING_BUDGETS, Effort
from shohin.chat.tools.toolbox import Json
from shohin.errors import RequestError

_LABELS = {"name", "description", "strict"}


class OutputFormat(msgspec.Struct):
    """A chat request nests the schema in `json_schema`, and a request for a response does not."""

    type: Literal["text", "json_object", "json_schema"]
    json_schema: Annotated[
        Json | None, Meta(description="A schema under the key `schema`. Always enforced, strict or not.")
    ] = None
    schema: Json | None = None
    description: str | None = None

    def wanted(self) -> Any:
        """The schema, wherever a client has put it, with what the client says it is for."""
        named = self.json_schema or {}
        bare = named if named.keys() - _LABELS - {"schema"} and "schema" not in named else None
        schema = next((each for each in (named.get("schema"), self.schema, bare) if each is not None), None)
        purpose = named.get("description") or self.description
        return {"description": purpose} | schema if purpose and isinstance(schema, dict) else schema


def apply_format(generation: Generation[Any], form: OutputFormat | None, param: str) -> None:
    if form is None or form.type == "text":
        return
    schema, has_other = form.wanted(), generation.was_given("json_schema")
    if schema is not None and has_other:
        raise RequestError(f"json_schema and {param} both describe the output; give only one", param=param)
    if schema is None and form.type == "json_schema" and not has_other:
        raise RequestError(f"{param}: the type json_schema needs a schema", param=param)
    if not has_other:
        generation.set_option("json_schema", {"type": "object"} if schema is None else schema, param)


def apply_effort(generation: Generation[Any], effort: Effort | None, param: str) -> None:
    """An effort's budget outranks the server's default one."""
    if not generation.was_given("thinking_budget"):
        generation.set_option("thinking_budget", THINKING_BUDGETS.get(effort), param)
