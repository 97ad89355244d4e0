"""Python functions as tools."""

import inspect
from collections.abc import Callable
from typing import Annotated, Any, get_args, get_origin

import msgspec

from shohin.chat.tools.toolbox import Json
from shohin.errors import RequestError


def describe_function(function: Callable[..., object]) -> Json:
    """The tool with the function's name, docstring and parameters."""
    name = getattr(function, "__name__", None)
    if name is None:
        raise RequestError(f"tools: a {type(function).__name__} has no name to be called by", param="tools")
    try:
        parameters = _parameters(function)
    except (NameError, TypeError, ValueError) as error:
        cause = str(error).partition("\n")[0]
        raise RequestError(f"tools: {name} cannot be described: {cause}", param="tools") from None
    described = {"name": name, "description": inspect.getdoc(function) or "", "parameters": parameters}
    return {"type": "function", "function": described}


def _parameters(function: Callable[..., object]) -> Json:
    definitions: Json = {}

    def of_pydantic(kind: Any) -> Json:
        if not hasattr(kind, "model_json_schema"):
            raise TypeError(f"{kind.__name__} has no JSON Schema")
        schema: Json = kind.model_json_schema()
        definitions.update(schema.pop("$defs", {}))
        return schema

    named = []
    for parameter in inspect.signature(function, eval_str=True).parameters.values():
        if parameter.kind is parameter.POSITIONAL_ONLY:
            raise TypeError(f"{parameter.name} cannot be given by name")
        if parameter.kind not in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
            named.append(parameter)
    schemas, components = msgspec.json.schema_components(list(map(_hint, named)), schema_hook=of_pydantic)
    properties = {each.name: schema | _default(each) for each, schema in zip(named, schemas, strict=True)}
    required = [each.name for each in named if each.default is each.empty]
    definitions |= components
    described = {"type": "object", "properties": properties, "required": required}
    return described | {"$defs": definitions} if definitions else described


def _hint(parameter: inspect.Parameter) -> Any:
    """Text in `Annotated` is the parameter's description."""
    hint = Any if parameter.annotation is parameter.empty else parameter.annotation
    notes = (
        [each for each in get_args(hint) if isinstance(each, str)] if get_origin(hint) is Annotated else []
    )
    return Annotated[hint, msgspec.Meta(description=notes[-1])] if notes else hint


def _default(parameter: inspect.Parameter) -> Json:
    return {"default": parameter.default} if isinstance(parameter.default, str | int | float) else {}
