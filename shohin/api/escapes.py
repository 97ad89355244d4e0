"""Spelling out the characters in other people's text that a terminal would obey."""

_CONTROLS = (*range(0x20), *range(0x7F, 0xA0), *range(0x2028, 0x202F), *range(0x2066, 0x206A))
_ONE_LINE = {code: chr(code).encode("unicode_escape").decode() for code in _CONTROLS}
_LINES = _ONE_LINE | {ord("\n"): "\n", ord("\t"): "\t", ord("\r"): ""}


def one_line(text: str) -> str:
    """Spell out control characters, line breaks among them."""
    return text.translate(_ONE_LINE)


def in_lines(text: str) -> str:
    """Spell out control characters, but keep line breaks and tabs."""
    return text.translate(_LINES)
