"""The tables of docs/reference/options.md. Each follows a comment that names the Struct it is made from."""

import pkgutil
import re

from msgspec import NODEFAULT, inspect

from shohin.api.spellings import fields_of, plain_type
from tests.docs.pages import ROOT

PAGE = ROOT / "docs/reference/options.md"
TABLE = re.compile(r"^<!-- (shohin[\w.]+) -->\n(?:\|.*\n)*", re.MULTILINE)
HEADER = "| Name | Takes | Default | Meaning |\n|---|---|---|---|\n"
NOUNS = {
    inspect.IntType: "integer",
    inspect.FloatType: "number",
    inspect.BoolType: "switch",
    inspect.StrType: "text",
    inspect.VarTupleType: "list",
    inspect.DictType: "table",
    inspect.AnyType: "any",
}
NO_REAL_LIMIT = 2**31 - 1


def with_current_tables(page):
    return TABLE.sub(lambda old: f"<!-- {old[1]} -->\n{table_of(pkgutil.resolve_name(old[1]))}", page)


def table_of(kind):
    return HEADER + "".join(map(_row, fields_of(kind)))


def _row(field):
    assert isinstance(field.type, inspect.Metadata), f"{field.name} needs a Meta(description=...)"
    meaning, _, default = field.type.extra_json_schema["description"].partition(" Default: ")
    cells = f"`{field.name}`", _takes(plain_type(field.type)), default.rstrip(".") or _default(field), meaning
    return f"| {' | '.join(cells)} |\n"


def _takes(kind):
    if isinstance(kind, inspect.LiteralType):
        return ", ".join(f"`{value}`" for value in kind.values)
    if isinstance(kind, inspect.IntType | inspect.FloatType):
        least = f"over {kind.gt:,}" if kind.gt is not None else None if kind.ge is None else f"{kind.ge:,}"
        if least and kind.le is not None and kind.le < NO_REAL_LIMIT:
            return f"{least} to {kind.le:,}"
        if least:
            return f"{least} and up"
    if isinstance(kind, inspect.VarTupleType) and kind.max_length:
        return f"list of up to {kind.max_length:,}"
    return NOUNS[type(kind)]


def _default(field):
    match field.default:
        case bool(is_on):
            return "on" if is_on else "off"
        case int(number) | float(number):
            return str(number).removesuffix(".0")
        case str(text) if text:
            return f"`{text}`"
    return "required" if field.default is field.default_factory is NODEFAULT else "none"
