"""How large the result of a template's filter or method would be, worked out before it is built."""

import re
from collections.abc import Collection, Mapping
from typing import Any

from jinja2.utils import Namespace

_PADDING = {"center", "ljust", "rjust", "zfill", "to_bytes", "batch", "slice"}
_WIDTH = re.compile(r"[%:.)][^%:.)\d{}]*(\d+)")
_COMPUTED_WIDTH = re.compile(r"%[-+ #.\d]*\*|\{[^{}:]*:[^{}]*\{")
_MAX_PRECISION = 400  # beyond any float's digits


def text_size(value: Any, limit: int, margin: int = 0, depth: int = 1) -> int:
    """About the length of `value` as text, with `margin` more for each level of each item.

    A list that holds one long string many times is small, and its text is not. Counting stops past `limit`.
    """
    size = 1 + margin * depth
    if isinstance(value, str | bytes):
        return size + len(value)
    if isinstance(value, Namespace):
        value = value._Namespace__attrs
    if isinstance(value, Collection):
        for item in (*value, *value.values()) if isinstance(value, Mapping) else value:
            size += text_size(item, limit - size, margin, depth + 1)
            if size > limit:
                break
    return size


def forecast(name: str, value: Any, args: tuple[Any, ...], kwargs: Mapping[str, Any], limit: int) -> int:
    """A bound, to within a small factor, on what the filter or method `name` makes of `value`."""
    arguments = [*args, *kwargs.values()]
    size, texts = text_size(value, limit), text_size(arguments, limit)
    if max(size, texts) > limit:
        return max(size, texts)
    number = max([0, *(each for each in arguments if isinstance(each, int))])
    match name:
        case "replace":
            old = kwargs.get("old", args[0] if args else "")
            return size + texts * (value.count(old) if type(value) is type(old) is str else size)
        case "join":
            return size + texts * len(value)
        case "translate" | "expandtabs":
            return size * (texts + number)
        case "indent":
            return size + (texts + number) * (1 + len(str(value).splitlines()))
        case "tojson" if arguments:
            return text_size(value, limit, margin=texts + number)
        case "format" | "format_map":
            return size + _formatted(str(value), texts, limit)
        case "round" if number > _MAX_PRECISION:
            return limit + 1
    return size + number * (name in _PADDING)


def _formatted(pattern: str, texts: int, limit: int) -> int:
    if _COMPUTED_WIDTH.search(pattern):
        return limit + 1
    widths = sum(int(width.lstrip("0")[:18] or 0) for width in _WIDTH.findall(pattern))
    return widths + texts * (pattern.count("%") + pattern.count("{"))
