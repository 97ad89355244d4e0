"""Where pictures are saved. A file appears whole or not at all, and replaces another only when asked to."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import chain, count
from pathlib import Path

from shohin.errors import SettingsError
from shohin.saving import check_replaceable, claim, durable_file, partial_path

_NAME_CHARACTERS = 48  # of a prompt; at four bytes each, they still fit a file's name


class Destination:
    """A PNG file, or a folder in which each picture is named for its prompt and seed."""

    def __init__(self, text: str, *, overwrite: bool = False) -> None:
        self._text = text
        self.path = Path(os.path.expanduser(text))  # noqa: PTH111 (pathlib's raises for an unknown user)
        with self._writing():
            if text.endswith(("/", os.sep)):
                self.path.mkdir(parents=True, exist_ok=True)
            self._is_folder = self.path.is_dir()
        if not self._is_folder and self.path.suffix.lower() != ".png":
            raise SettingsError(f"cannot write {text}: end a file's name with .png, or a new folder's with /")
        self._folder = self.path if self._is_folder else self.path.parent
        self._overwrite = overwrite and not self._is_folder
        self.check()

    @property
    def is_taken(self) -> bool:
        """Whether the next picture would have to take another name than the one given."""
        return not (self._is_folder or self._overwrite) and os.path.lexists(self.path)

    def check(self) -> None:
        """Raise if a picture could not be saved now."""
        with self._writing(), self._partial_file(b""), suppress(FileNotFoundError):
            self.path.stat()  # which refuses a name that no file can have
            if self._overwrite:
                check_replaceable(self.path)

    def save(self, png: bytes, prompt: str, seed: int) -> Path:
        """A name that is taken gets a number: cat.png, cat-2.png, cat-3.png."""
        path = self.path / f"{_name_for(prompt)}-{seed}.png" if self._is_folder else self.path
        with self._writing(), self._partial_file(png) as partial:
            if self._overwrite:
                return partial.replace(path)
            numbered = (path.with_stem(f"{path.stem}-{number}") for number in count(2))
            return next(name for name in chain([path], numbered) if claim(name, partial))

    @contextmanager
    def _partial_file(self, content: bytes) -> Iterator[Path]:
        with partial_path(self._folder) as partial:
            with durable_file(partial) as file:
                file.write(content)
            yield partial

    @contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except (OSError, ValueError) as error:
            no_folder = isinstance(error, FileNotFoundError) and not self.path.parent.is_dir()
            reason = "its folder does not exist" if no_folder else getattr(error, "strerror", error)
            where = "to the working folder, so give --out" if self.path == Path() else self._text
            raise SettingsError(f"cannot write {where}: {reason}") from None


def _name_for(prompt: str) -> str:
    return re.sub(r"[\W_]+", "-", prompt.lower())[:_NAME_CHARACTERS].strip("-") or "image"
