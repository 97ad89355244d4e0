"""Writing other people's text, such as a model's, where a terminal would obey its escape sequences."""

import sys
from collections.abc import Mapping, Sequence

_CONTROLS = (*range(0x20), *range(0x7F, 0xA0), *range(0x2028, 0x202F), *range(0x2066, 0x206A))
_ONE_LINE = {code: chr(code).encode("unicode_escape").decode() for code in _CONTROLS}
_LINES = _ONE_LINE | {ord("\n"): "\n", ord("\t"): "\t", ord("\r"): ""}


def one_line(text: str) -> str:
    """Spell out control characters, line breaks among them."""
    return text.translate(_ONE_LINE)


def say(line: str) -> None:
    """Tell the user something, apart from a command's output."""
    print(one_line(line), file=sys.stderr, flush=True)


def show(text: str) -> None:
    """Write output at once: made harmless for a terminal, and untouched, as UTF-8, for a pipe or file."""
    if sys.stdout.isatty():
        encoding = sys.stdout.encoding
        sys.stdout.write(text.translate(_LINES).encode(encoding, "backslashreplace").decode(encoding))
    else:
        sys.stdout.buffer.write(text.encode(errors="backslashreplace"))
    sys.stdout.flush()


def show_aside(text: str) -> None:
    """Write a model's text to stderr, made harmless for a terminal."""
    print(text.translate(_LINES), end="", file=sys.stderr, flush=True)


def show_table(rows: Mapping[str, object]) -> None:
    show_columns([(name, str(value)) for name, value in rows.items()])


def show_columns(rows: Sequence[Sequence[str]]) -> None:
    cells = [[one_line(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    for *first, last in cells:
        show("  ".join([*map(str.ljust, first, widths), last]) + "\n")
