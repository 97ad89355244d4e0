"""What a model may write as one tool's arguments."""

import json
from collections.abc import Callable, Iterator
from contextlib import suppress
from weakref import WeakValueDictionary

from msgspec.structs import replace

from shohin.chat.tools.formats import CallFormat
from shohin.chat.tools.toolbox import Json, Parameters
from shohin.chat.tools.xml import XmlWriter
from shohin.errors import RequestError
from shohin.grammar.expressions import Expr, Sealed
from shohin.grammar.language import COMPILE_STEPS, Source, seal
from shohin.grammar.schema.document import IMPOSSIBLE, Claim, Document, Node
from shohin.grammar.schema.keywords import Reader
from shohin.grammar.schema.shapes import Members, Shape
from shohin.grammar.schema.sloppy import as_meant
from shohin.grammar.schema.writer import Writer

# Less than a schema gets on its own, so that giving up on some tools leaves enough for the others.
_STEPS, _STEPS_PER_BYTE = 150_000, 10

# Each lasts as long as a compiled set of tools has it.
_compiled: WeakValueDictionary[tuple[Parameters, bool], Sealed] = WeakValueDictionary()


def arguments_of(name: str, parameters: Parameters, form: CallFormat) -> Sealed:
    key = parameters, form.is_xml
    if (found := _compiled.get(key)) is None:
        try:
            found = _compiled[key] = _compile(*key)
        except RequestError as error:
            raise RequestError(f"tools: {name!r}: {error}", param="tools", code=error.code) from None
    return found


def _compile(parameters: Parameters, is_xml: bool) -> Sealed:
    text, strict = parameters

    def attempt(read: Callable[[Json], Json], steps: int = COMPILE_STEPS) -> Sealed:
        def build() -> Expr:
            document = Document(read(json.loads(text) or {"properties": {}}))
            reader = Reader(document, lenient=not strict)
            writer = (XmlWriter if is_xml else Writer)(reader, any_order=True)
            shapes = [each for each in reader.shapes((Claim(document.root),)) if each.kind == "object"]
            return writer.finish(writer.objects(_declared_only(shapes, document.root.schema)))

        return seal(Source("parameters", text, build, steps=steps))

    if strict:
        return attempt(lambda schema: schema)
    with suppress(RequestError):
        return attempt(as_meant, min(_STEPS + _STEPS_PER_BYTE * len(text), COMPILE_STEPS))
    with suppress(RequestError):
        return attempt(_outline)
    return attempt(lambda _: {})


def _outline(schema: Json) -> Json:
    """The arguments' names and types, for a schema that is too complex or that nothing satisfies."""
    schema = as_meant(schema)
    types = {
        name: {key: each[key] for key in ("type", "nullable") if isinstance(each, dict) and key in each}
        for name, each in schema.get("properties", {}).items()
    }
    return {"properties": types, "required": schema.get("required", []), "additionalProperties": True}


def _declared_only(shapes: list[Shape], schema: Json) -> Iterator[Shape]:
    """A function takes no argument that it does not declare, and small models like to invent some."""
    names = dict.fromkeys(name for shape in shapes for name in (*dict(shape.properties), *shape.required))
    anything = Claim(Node(True))
    for shape in shapes:
        wants_others = shape.members or shape.names or shape.low > len(names)
        if wants_others or schema.get("unevaluatedProperties") or not (names or "properties" in schema):
            yield shape
        else:
            named = (*shape.properties, *((name, anything) for name in names))
            yield replace(shape, properties=named, members=(Members(IMPOSSIBLE, None, frozenset(names)),))
