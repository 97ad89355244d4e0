"""From what the user typed to a local path: a file, a folder, or a model on the Hugging Face hub."""

import os
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path, PurePosixPath

from shohin.errors import ModelError
from shohin.kernels.backend import Progress
from shohin.models.checkpoint import Notify
from shohin.models.files import reading
from shohin.models.gguf.reader import split_names
from shohin.models.huggingface.checkpoint import CONFIG_FILE
from shohin.models.huggingface.safetensors import INDEX_FILE, SINGLE_FILE
from shohin.models.huggingface.vocabulary import TOKENIZER_CONFIG_FILE, TOKENIZER_FILE, TOKENIZER_FILES

Source = str | os.PathLike[str]
Chooser = Callable[[Sequence[str], str | None], list[str]]  # a repository's files and a selector, to files

_HUB_ID = re.compile(r"(\w[\w.-]*/\w[\w.-]*)(?::(.+))?", re.ASCII)
_FILE_SUFFIXES = (".gguf", ".safetensors", ".json")
# An importance matrix names no quantization, and a model that was made with one does.
_NOT_LANGUAGE_MODELS = re.compile(
    r"mmproj|dspark|kv-bias|(^|/)\.|^(?!.*q\d_)(?!.*f16).*imatrix", re.IGNORECASE
)
_SHARD_NAME = re.compile(r"model-\d+-of-(\d+)\.safetensors")
# For a repository of several GGUF files: Bonsai's own formats, smallest first, then the usual choices.
_PREFERRED_QUANTS = ("Q1_0", "PQ2_0", "Q2_0", "Q2_0_g64", "Q4_K_M", "Q4_0", "Q8_0", "F16", "BF16")


class HubError(ModelError):
    """The hub refused a model or could not be reached, and the cache has no copy."""


def find_model(source: Source, progress: Progress, notify: Notify) -> Path:
    """A GGUF file, or a folder of safetensors."""
    path = locate(source, _model_files, progress, notify)
    if path.suffix.lower() == ".safetensors" or path.name in (CONFIG_FILE, INDEX_FILE):
        return path.parent
    if not path.is_dir() or any(path.glob("*.safetensors")):
        return path
    with reading(path):
        return path / _gguf_files([each.name for each in path.iterdir()], None)[0]


def find_tokenizer(source: Source, progress: Progress, notify: Notify) -> Path:
    """A tokenizer.json, or a GGUF file."""
    path = locate(source, _tokenizer_files, progress, notify)
    return path / TOKENIZER_FILE if path.is_dir() else path


def model_name(source: Source, path: Path) -> str:
    """A hub id as it was given, or else the name of the file or folder."""
    if _hub_id(source):
        return str(source)
    if path.is_dir():
        return Path(os.path.abspath(path)).name  # noqa: PTH100 - resolving would follow links
    return re.sub(r"(-\d{5}-of-\d{5})?\.gguf$", "", path.name, flags=re.IGNORECASE)


def _hub_id(source: Source) -> re.Match[str] | None:
    match = _HUB_ID.fullmatch(source) if isinstance(source, str) else None
    if match is None or match[1].lower().endswith(_FILE_SUFFIXES) or os.path.lexists(source):
        return None
    return match


def locate(source: Source, choose: Chooser, progress: Progress, notify: Notify) -> Path:
    """A local path as it is, or a hub repository's folder with at least the files that `choose` names."""
    if match := _hub_id(source):
        return _fetch(match[1], match[2], choose, progress, notify)
    path = Path(os.path.expanduser(source))  # noqa: PTH111 - Path's raises for an unknown user
    if not os.fspath(source) or not os.path.exists(path):  # noqa: PTH110 - Path's raises for a long name
        raise ModelError(f"{os.fspath(source)!r} is not a file, a folder or a hub id such as owner/repo")
    if not path.is_dir() and not path.is_file():
        raise ModelError(f"{path}: not a regular file")
    return path


def _fetch(repo: str, selector: str | None, choose: Chooser, progress: Progress, notify: Notify) -> Path:
    """The cache is used without asking the hub if it is known to hold the right files."""
    from shohin.models import hub  # importing the hub's client takes a good part of a second

    def chosen_from(names: Sequence[str]) -> list[str]:
        try:
            return choose(names, selector)
        except ModelError:
            return []

    folder, cached = hub.cached_files(repo)
    at_hand = chosen_from(cached)
    # Which GGUF file is preferred depends on all that the repository has, not on what was fetched before.
    if at_hand and (selector or not _ggufs(at_hand)):
        return _entry(folder, at_hand)
    if (names := chosen_from(hub.remembered_files(folder))) and set(names) <= set(cached):
        return _entry(folder, names)
    try:
        with _blaming_hub(repo, progress) as report:
            listing = hub.list_files(repo)
            names = choose(listing, selector)
            if not set(names) <= set(cached):
                folder = hub.download(repo, names, report)
    except HubError:
        if not at_hand:
            raise
        notify(
            f"{repo}: the hub is unavailable to choose a file, so the cached {_ggufs(at_hand)[0]!r} is used"
        )
        return _entry(folder, at_hand)
    hub.remember_files(folder, listing)
    return _entry(folder, names)


@contextmanager
def _blaming_hub(repo: str, progress: Progress) -> Iterator[Progress]:
    """What `progress` raises, as it does to cancel, comes out as it is, even if the client hid it."""
    from shohin.models import hub

    interruptions: list[Exception] = []

    def report(task: str, done: int, total: int) -> None:
        try:
            progress(task, done, total)
        except Exception as error:
            interruptions.append(error)
            raise

    try:
        yield report
    except ModelError as error:
        raise ModelError(f"{repo}: {error}") from error
    except Exception as error:  # the client lets through those of whichever HTTP library it uses
        raise HubError(f"{repo}: {hub.explain(error)}") from error
    finally:
        if interruptions:
            raise interruptions[0] from None


def _entry(folder: Path, names: Sequence[str]) -> Path:
    return folder / ggufs[0] if (ggufs := _ggufs(names)) else folder


def _ggufs(names: Sequence[str]) -> list[str]:
    return [name for name in names if name.lower().endswith(".gguf")]


def _model_files(names: Sequence[str], selector: str | None) -> list[str]:
    """The files to fetch. Weights come last, so that a cache which has them has the rest."""
    shards = sorted(name for name in names if _SHARD_NAME.fullmatch(name))
    if selector not in (None, SINGLE_FILE) or not (shards or SINGLE_FILE in names):
        return [name for name in (CONFIG_FILE, *TOKENIZER_FILES) if name in names] + _gguf_files(
            names, selector
        )
    weights = [SINGLE_FILE] if SINGLE_FILE in names else [INDEX_FILE, *shards]
    _require(names, [CONFIG_FILE, *weights])
    if SINGLE_FILE not in names and len(shards) < int(_SHARD_NAME.findall(shards[0])[0]):
        raise ModelError("a safetensors shard is missing")
    return [CONFIG_FILE, *_tokenizer_files(names, None), *weights]


def _tokenizer_files(names: Sequence[str], selector: str | None) -> list[str]:
    if selector is not None:
        return _gguf_files(names, selector)[:1]
    _require(names, [TOKENIZER_FILE, TOKENIZER_CONFIG_FILE])
    return [name for name in TOKENIZER_FILES if name in names]


def _gguf_files(names: Sequence[str], selector: str | None) -> list[str]:
    """All the parts of the one model that `selector`, a file name or a quantization, picks out."""
    ggufs = sorted({split_names(name)[0] for name in _ggufs(names)})
    models = [name for name in ggufs if not _NOT_LANGUAGE_MODELS.search(name)]
    if selector is not None:
        found = _named(ggufs, selector) or _quantized_as(models, selector)
    else:
        preferred = (_quantized_as(models, quant) for quant in _PREFERRED_QUANTS)
        found = next(filter(None, preferred), models)
    if not found and not models:
        raise ModelError("there is no .gguf file or model.safetensors here")
    if len(found) != 1:
        problem = "several GGUF files fit" if found else f"no GGUF file fits {selector!r}"
        raise ModelError(f"{problem}; name one of {', '.join(map(repr, (found or models)[:30]))}")
    _require(names, split_names(found[0]))
    return split_names(found[0])


def _named(ggufs: list[str], selector: str) -> list[str]:
    wanted = split_names(selector)[0].lower()
    return [name for name in ggufs if wanted in (name.lower(), PurePosixPath(name).name.lower())]


def _quantized_as(models: list[str], quant: str) -> list[str]:
    ending = re.compile(
        rf"(^|[-./]|(?<=\w\w)_(?=\D)){re.escape(quant)}([-._]imatrix)?(-\d{{5}}-of-\d{{5}})?\.gguf$",
        re.IGNORECASE,
    )
    found = [name for name in models if ending.search(name)]
    return [name for name in found if "imatrix" not in name.lower()] or found


def _require(names: Sequence[str], needed: Sequence[str]) -> None:
    for name in needed:
        if name not in names:
            raise ModelError(f"{name!r} is missing")
