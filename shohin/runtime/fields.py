"""Checking named values against the Struct that defines them."""

import difflib
import re
from collections.abc import Callable, Iterable, Mapping
from typing import TypeVar

import msgspec

Fields = TypeVar("Fields", bound=msgspec.Struct)

_LOCATED = re.compile(r"(?P<problem>.*) - at (?:`key` in )?`\$\.(?P<name>\w+).*", re.DOTALL)


def parse_fields(
    kind: type[Fields], values: Mapping[str, object], refusal: Callable[[str, str | None], Exception]
) -> Fields:
    """Build `kind`, taking None to mean the default. A bad value raises `refusal(message, its name)`."""
    known = kind.__struct_fields__
    for name in values:
        if name not in known:
            raise refusal(f"unknown name {name!r}{did_you_mean(name, known)}", name)
    given = {name: value for name, value in values.items() if value is not None}
    try:
        return msgspec.convert(given, kind, str_keys=True)
    except (msgspec.ValidationError, UnicodeEncodeError) as error:
        if found := _LOCATED.fullmatch(str(error)):
            problem = found["problem"].replace("`", "").replace(" | null", "")
            raise refusal(f"{found['name']}: {problem[0].lower()}{problem[1:]}", found["name"]) from None
        raise refusal(str(error), None) from None


def did_you_mean(name: str, known: Iterable[str]) -> str:
    """The end of a message about an unknown name; empty if no known one is near it."""
    nearest = difflib.get_close_matches(name, known, n=1)
    return f"; did you mean {nearest[0]!r}?" if nearest else ""
