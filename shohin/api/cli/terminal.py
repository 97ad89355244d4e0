"""Writing other people's text, such as a model's, where a terminal would obey its escape sequences."""

import sys
from collections.abc import Mapping, Sequence

from shohin.api.escapes import in_lines, one_line


def say(line: str) -> None:
    """Tell the user something, apart from a command's output."""
    print(one_line(line), file=sys.stderr, flush=True)


def show(text: str) -> None:
    """Write output at once: made harmless for a terminal, and untouched, as UTF-8, for a pipe or file."""
    if sys.stdout.isatty():
        encoding = sys.stdout.encoding
        sys.stdout.write(in_lines(text).encode(encoding, "backslashreplace").decode(encoding))
    else:
        sys.stdout.buffer.write(text.encode(errors="backslashreplace"))
    sys.stdout.flush()


def show_table(rows: Mapping[str, object]) -> None:
    show_columns([(name, str(value)) for name, value in rows.items()])


def show_columns(rows: Sequence[Sequence[str]]) -> None:
    cells = [[one_line(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    for *first, last in cells:
        show("  ".join([*map(str.ljust, first, widths), last]) + "\n")
