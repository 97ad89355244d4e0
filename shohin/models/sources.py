"""From what the user typed to a local path: a file, a folder, or a model on the hub or of another program."""

import os
import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from shohin.errors import ModelError
from shohin.kernels.backend import Progress, no_progress
from shohin.models.checkpoint import Notify
from shohin.models.contents import contents_check
from shohin.models.encoders import contents as encoder_contents
from shohin.models.encoders.detection import is_encoder
from shohin.models.encoders.head import Pooling
from shohin.models.files import names_under, reading
from shohin.models.huggingface.checkpoint import CONFIG_FILE
from shohin.models.huggingface.safetensors import INDEX_FILE, weight_files
from shohin.models.huggingface.vocabulary import TOKENIZER_FILE
from shohin.models.names import HubId, parse_hub_id
from shohin.models.selection import (
    Get,
    check_one_model,
    gguf_files,
    language_models,
    model_files,
    model_path,
    projector_of,
    tokenizer_files,
)
from shohin.models.stores import lm_studio, ollama

if TYPE_CHECKING:
    from shohin.models.hub.fetching import Files

Source = str | os.PathLike[str]
Chooser = Callable[[Sequence[str], str | None], list[str]]  # a repository's files and a selector, to files
ModelChooser = Callable[[Sequence[str], Get, str | None], list[str]]  # the same, and may read small files
Read = Callable[[Path, Progress, Notify], object]  # opens a model, or raises ModelError


def find_model(
    source: Source, progress: Progress, notify: Notify, read: Read | None = None, *, sees: bool = False
) -> Path:
    """A GGUF file, or a folder of safetensors. No weights are downloaded if `read` refuses their headers.

    If it is wanted as a model that `sees`, any projector is downloaded with it.
    """
    if (name := _as_name(source)) and (path := _held_elsewhere(name, notify)):
        return path
    if hub_id := _hub_id(source):
        choose, check = partial(model_files, sees=sees), read or any_model_check()
        return model_path(*_fetch_model(hub_id, choose, check, progress, notify, update=False))
    path = _existing(source)
    if path.is_file() and path.suffix.lower() == ".safetensors":
        if not any(each.exists() and each.samefile(path) for each in weight_files(path.parent)):
            raise ModelError(
                f"{path}: the model in its folder has other weights; give it a folder of its own"
            )
        return path.parent
    if path.name in (CONFIG_FILE, INDEX_FILE):
        return path.parent
    if not path.is_dir() or any(path.glob("*.safetensors")):
        return path
    with reading(path):
        names = [each.name for each in path.iterdir()]
        check_one_model(language_models(names))
        return path / gguf_files(names, None)[0]


def pull_files(name: str, choose: ModelChooser, read: Read, progress: Progress, notify: Notify) -> "Files":
    """Bring the cache up to date with a model on the hub."""
    if not (hub_id := parse_hub_id(name)):
        raise ModelError(f"{name!r} is not a hub id such as owner/repo or bonsai:8b")
    return _fetch_model(hub_id, choose, read, progress, notify, update=True)


def any_model_check(tokenizer: Path | None = None, pooling: Pooling | None = None) -> Read:
    """For a model that may either generate or be an encoder."""

    def check(path: Path, progress: Progress, notify: Notify) -> None:
        if pooling or is_encoder(path):
            encoder_contents.read_contents(path, pooling, progress, notify)
        else:
            contents_check(tokenizer)(path, progress, notify)

    return check


def find_tokenizer(source: Source | None, progress: Progress, notify: Notify) -> Path | None:
    """A tokenizer.json or a GGUF file, if one is named."""
    if source is None:
        return None
    path = locate(source, tokenizer_files, progress, notify)
    return path / TOKENIZER_FILE if path.is_dir() else path


def find_projector(source: Source, path: Path) -> Path | None:
    """What may hold the vision tower of the model at `path`: its own folder, or an mmproj file."""
    if path.is_dir():
        return path
    name = _as_name(source)
    with suppress(OSError):  # a folder may let its files be read, and not be listed
        if name and (manifest := ollama.find(name)) and (blobs := manifest.blobs()).get("model") == path:
            return blobs.get("projector")
        folder, names = path.parent, [each.name for each in path.parent.iterdir()]
        if name and folder.parent.parent.name == "snapshots":  # a repository with a folder for each format
            folder, names = folder.parent, names_under(folder.parent)
        if found := projector_of(path.relative_to(folder).as_posix(), names):
            return folder / found
    return None


def find_mmproj(source: Source, progress: Progress, notify: Notify) -> Path:
    """A file that was named: here, or on the hub as owner/repo:FILE."""
    return locate(source, gguf_files, progress, notify)


def model_name(source: Source, path: Path) -> str:
    """A name as it was given, or else that of the file or folder."""
    if (name := _as_name(source)) and (ollama.find(name) or parse_hub_id(name)):
        return name
    if path.is_dir():
        return Path(os.path.abspath(path)).name  # noqa: PTH100 - resolving would follow links
    return re.sub(r"(-\d{5}-of-\d{5})?\.gguf$", "", path.name, flags=re.IGNORECASE)


def locate(source: Source, choose: Chooser, progress: Progress, notify: Notify) -> Path:
    """A local path as it is, or a hub repository's folder with at least the files that `choose` names."""
    if not (hub_id := _hub_id(source)):
        return _existing(source)
    from shohin.models.hub.fetching import fetch

    repo, revision, selector = hub_id
    return model_path(*fetch(repo, revision, lambda names, _: choose(names, selector), progress, notify))


def _as_name(source: Source) -> str | None:
    """A file or a folder wins over a model of the same name."""
    return source if isinstance(source, str) and not os.path.lexists(source) else None


def _hub_id(source: Source) -> HubId | None:
    return parse_hub_id(name) if (name := _as_name(source)) else None


def _existing(source: Source) -> Path:
    path = Path(os.path.expanduser(source))  # noqa: PTH111 - Path's raises for an unknown user
    if not os.fspath(source) or not os.path.exists(path):  # noqa: PTH110 - Path's raises for a long name
        raise ModelError(
            f"{os.fspath(source)!r} is not a file, a folder or a hub id such as owner/repo or bonsai:8b, "
            "and Ollama has no model of that name"
        )
    if not path.is_dir() and not path.is_file():
        raise ModelError(f"{path}: not a regular file")
    return path


def _held_elsewhere(name: str, notify: Notify) -> Path | None:
    """Ollama's or LM Studio's copy, unless the hub's cache has the model too."""
    if manifest := ollama.find(name):
        return None if _is_cached(name) else manifest.weights(notify)
    if (hub_id := parse_hub_id(name)) and (path := lm_studio.find(hub_id)) and not _is_cached(name):
        notify(f"Using LM Studio's copy of {name}, at {path}")
        return path
    return None


def _is_cached(name: str) -> bool:
    with suppress(ModelError):  # one of Ollama's names may look like a wrong short name
        if hub_id := parse_hub_id(name):
            from shohin.models.hub.fetching import is_cached

            return is_cached(hub_id.repo, hub_id.revision, partial(model_files, selector=hub_id.selector))
    return False


def _fetch_model(
    hub_id: HubId, choose: ModelChooser, read: Read, progress: Progress, notify: Notify, *, update: bool
) -> "Files":
    from shohin.models.hub.fetching import fetch

    def wanted(names: Sequence[str], get: Get) -> list[str]:
        return choose(names, get, hub_id.selector)

    def check(path: Path) -> None:
        read(path, no_progress, lambda line: None)

    return fetch(hub_id.repo, hub_id.revision, wanted, progress, notify, check, update=update)
