"""The OpenAPI description, made from the types that the routes read and write."""

import re
from collections.abc import Sequence
from importlib.metadata import version
from typing import Any

import msgspec

from shohin.api.http.generation import BOOKKEEPING, GenerationRequest
from shohin.api.http.images import ImageRequest
from shohin.api.http.route import Route
from shohin.runtime.options import GenerationOptions

Json = dict[str, Any]

_PATH_PARAMETER = re.compile(r"<\w+:(\w+)>")


def describe(routes: Sequence[Route], *, keyed: bool) -> Json:
    requests = [route.request for route in routes if route.request]
    replies = [kind for route in routes for kind in (route.reply, route.errors.reply)]
    types = list(dict.fromkeys([GenerationOptions, *requests, *replies]))
    schemas, components = msgspec.json.schema_components(types, ref_template="#/components/schemas/{name}")
    options = components.pop(GenerationOptions.__name__)["properties"]
    options["stop"] = {"anyOf": [options["stop"]["items"], options["stop"]]}
    for request in requests:
        schema = components[request.__name__]
        if issubclass(request, GenerationRequest):
            unused = {name: {"description": "Accepted and not used."} for name in sorted(BOOKKEEPING)}
            taken = {name: option for name, option in options.items() if name not in request.unsupported}
            schema["properties"] = taken | unused | schema["properties"]
        elif issubclass(request, ImageRequest):
            schema["properties"] |= {
                name: {"enum": values} for name, values in request.unsupported.items() if values
            }
    schema_of = dict(zip(types, schemas, strict=True))
    paths: dict[str, Json] = {}
    for route in routes:
        operations = paths.setdefault(_PATH_PARAMETER.sub(r"{\1}", route.path), {})
        operations[route.method.lower()] = _operation(route, schema_of, keyed)
    return {
        "openapi": "3.1.0",
        "info": {"title": "Shohin", "version": version("shohin")},
        "paths": paths,
        "components": {
            "schemas": components,
            "securitySchemes": {"apiKey": {"type": "http", "scheme": "bearer"}},
        },
    }


def _operation(route: Route, schema_of: dict[Any, Json], keyed: bool) -> Json:
    def content(kind: Any) -> Json:
        return {"text/plain" if kind is str else "application/json": {"schema": schema_of[kind]}}

    success = content(route.reply)
    failure = content(route.reply if route.public else route.errors.reply)
    operation: Json = {
        "summary": route.summary,
        "parameters": [
            {"name": name, "in": "path", "required": True, "schema": {"type": "string"}}
            for name in _PATH_PARAMETER.findall(route.path)
        ],
        "responses": {
            "200": {"description": "Success", "content": success},
            "default": {"description": "Failure", "content": failure},
        },
    }
    if route.request:
        operation["requestBody"] = {"required": True, "content": content(route.request)}
        if "stream" in route.request.__struct_fields__:
            success[route.stream_type] = {"schema": {"type": "string"}}
    if keyed and not route.public:
        operation["security"] = [{"apiKey": []}]
    return operation
