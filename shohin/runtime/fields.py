"""Checking named values against the Struct that defines them."""

import difflib
import re
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import NamedTuple, TypeVar

import msgspec

from shohin.errors import RequestError, SettingsError

Fields = TypeVar("Fields", bound=msgspec.Struct)
Refusal = Callable[[str, str | None], Exception]  # from a message, and the name of the field if it is known

_LOCATED = re.compile(r"(?P<problem>.*) - at (?:`key` in )?`\$(?P<path>.*)`", re.DOTALL)
_LONGEST_PROBLEM = 200  # it may quote the value


class Mistake(NamedTuple):
    path: str  # such as .stop[2], and empty for the whole value
    problem: str


def bad_setting(message: str, _name: str | None) -> SettingsError:
    return SettingsError(message)


def bad_request(message: str, name: str | None) -> RequestError:
    return RequestError(message, param=name)


def parse_fields(kind: type[Fields], values: Mapping[str, object], refusal: Refusal) -> Fields:
    """Build `kind`, taking None to mean the default."""
    check_known(values, kind.__struct_fields__, refusal, "name")
    given = {name: value for name, value in values.items() if value is not None}
    try:
        return msgspec.convert(given, kind, str_keys=True)
    except (msgspec.ValidationError, UnicodeEncodeError) as error:
        path, problem = explain(error)
        if field := re.match(r"\.(\w+)", path):
            raise refusal(f"{field[1]}: {problem}", field[1]) from None
        raise refusal(problem, None) from None


def parse_settings(kind: type[Fields], values: Mapping[str, object]) -> Fields:
    """Build `kind` from those of `values` that are its own."""
    return parse_fields(kind, {name: values.get(name) for name in kind.__struct_fields__}, bad_setting)


def check_known(
    names: Iterable[str], known: Collection[str], refusal: Refusal = bad_setting, noun: str = "setting"
) -> None:
    for name in names:
        if name not in known:
            raise refusal(f"unknown {noun} {name!r}{did_you_mean(name, known)}", name)


def explain(error: Exception) -> Mistake:
    """msgspec tells where a value is wrong only within its message."""
    found = _LOCATED.fullmatch(str(error))
    path, problem = (found["path"], found["problem"]) if found else ("", str(error))
    problem = problem.replace("`", "").replace(" | null", "")
    return Mistake(path, problem[:1].lower() + problem[1:_LONGEST_PROBLEM])


def did_you_mean(name: str, known: Iterable[str]) -> str:
    """The end of a message about an unknown name; empty if no known one is near it."""
    nearest = difflib.get_close_matches(name, known, n=1)
    return f"; did you mean {nearest[0]!r}?" if nearest else ""
