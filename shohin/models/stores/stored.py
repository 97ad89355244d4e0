"""A model in a store, and how the files of a repository group into models."""

from collections.abc import Iterable, Sequence
from datetime import datetime
from pathlib import Path
from typing import NamedTuple

from shohin.models.gguf.reader import split_names
from shohin.models.selection import language_models, selector_of


class StoredModel(NamedTuple):
    name: str  # as --model takes it
    store: str
    path: Path
    files: frozenset[Path]  # its weights, with links followed
    size: int
    modified: datetime

    @classmethod
    def of(cls, name: str, store: str, path: Path, files: Iterable[Path]) -> "StoredModel":
        facts = {file.resolve(): file.stat() for file in files}
        size, modified = (
            sum(each.st_size for each in facts.values()),
            max(each.st_mtime for each in facts.values()),
        )
        return cls(name, store, path, frozenset(facts), size, datetime.fromtimestamp(modified).astimezone())


def models_among(names: Sequence[str], listed: Sequence[str] = ()) -> dict[str | None, list[str]]:
    """The weights of each model, by its selector; safetensors have none. The hub may list more files."""
    models: dict[str | None, list[str]] = {
        selector_of(first, [*names, *listed]): [part for part in split_names(first) if part in names]
        for first in language_models(names)
    }
    if safetensors := [name for name in names if name.endswith(".safetensors")]:
        models[None] = safetensors
    return models
