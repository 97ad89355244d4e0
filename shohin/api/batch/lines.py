"""The input: a request on each line."""

import io
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import NamedTuple

import msgspec

from shohin.api.http.body import Fields, decode_fields
from shohin.errors import RequestError, SettingsError

MAX_LINE_CHARACTERS = 8 << 20

_BOM = "\ufeff"  # files that were joined have one each
_UTF16_BOMS = ("\udcff\udcfe", "\udcfe\udcff")


class Line(NamedTuple):
    number: int
    text: str  # cut short just past the limit
    is_plain: bool  # a prompt as it stands, and not JSON

    @property
    def raw(self) -> bytes:
        return self.text.encode(errors="surrogateescape")

    def fields(self) -> Fields:
        """A prompt by itself becomes the field `prompt`."""
        if len(self.text) > MAX_LINE_CHARACTERS:
            raise RequestError(f"the line is longer than {MAX_LINE_CHARACTERS:,} characters")
        try:
            raw = self.text.encode()
        except UnicodeEncodeError:
            raise RequestError("the line is not UTF-8 text; save the file as UTF-8") from None
        if self.is_plain:
            return {"prompt": self.text}
        if not raw.lstrip().startswith((b"{", b'"')):
            raise RequestError("the line must be a JSON object or string; plain prompts go in a .txt file")
        if raw.lstrip().startswith(b"{"):
            return decode_fields(raw, "the line")
        try:
            return {"prompt": msgspec.json.decode(raw)}
        except msgspec.DecodeError as error:
            raise RequestError(f"the line is not valid JSON: {error}") from None


@contextmanager
def open_lines(source: str) -> Iterator[tuple[Iterator[Line], int]]:
    """The lines that are not blank, and how many there are, or 0 for a pipe. `-` is stdin."""
    try:
        raw = sys.stdin.buffer if source == "-" else Path(source).expanduser().open("rb")
    except OSError as error:
        raise SettingsError(f"cannot read {source}: {error.strerror}") from None
    with io.TextIOWrapper(raw, "utf-8", "surrogateescape") as file:
        total = 0
        if file.seekable():
            start = file.tell()
            total = sum(1 for _ in _read(file, source))
            file.seek(start)
        yield _read(file, source), total


def _read(file: io.TextIOBase, source: str) -> Iterator[Line]:
    is_plain, is_first = source.lower().endswith(".txt"), True
    read = partial(file.readline, len(_BOM) + MAX_LINE_CHARACTERS + 1)
    for number, text in enumerate(iter(read, ""), 1):
        rest = text
        while rest and not rest.endswith("\n"):
            rest = read()
        text = text.removeprefix(_BOM).removesuffix("\n")
        if text.strip():
            if is_first:
                _check_form(text, source, is_plain=is_plain)
            is_first = False
            yield Line(number, text, is_plain)


def _check_form(first: str, source: str, *, is_plain: bool) -> None:
    """Read line by line, such a file would give nothing but errors, or answers to scraps of it."""
    if "\0" in first or first.startswith(_UTF16_BOMS):
        raise SettingsError(f"{source} is not UTF-8 text; save it as UTF-8")
    if not is_plain and (first.lstrip().startswith("[") or first.strip() == "{"):
        fix = "`jq -c '.[]'` does that for an array, and `jq -c .` for indented objects"
        raise SettingsError(f"{source} must have one whole request on each line; {fix}")
