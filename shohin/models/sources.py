"""From what the user typed to a local path: a file, a folder, or a model on the Hugging Face hub."""

import os
import re
from collections.abc import Callable, Sequence
from pathlib import Path, PurePosixPath

from shohin.errors import ModelError
from shohin.kernels.backend import Progress
from shohin.models.files import reading
from shohin.models.gguf.reader import split_names
from shohin.models.huggingface.checkpoint import CONFIG_FILE
from shohin.models.huggingface.safetensors import INDEX_FILE, SINGLE_FILE
from shohin.models.huggingface.vocabulary import TOKENIZER_CONFIG_FILE, TOKENIZER_FILE, TOKENIZER_FILES

Source = str | os.PathLike[str]
Chooser = Callable[[Sequence[str], str | None], list[str]]  # a repository's files and a selector, to files

_HUB_ID = re.compile(r"(\w[\w.-]*/\w[\w.-]*)(?::(.+))?", re.ASCII)
_FILE_SUFFIXES = (".gguf", ".safetensors", ".json")
_NOT_LANGUAGE_MODELS = re.compile(r"mmproj|dspark|kv-bias|imatrix|(^|/)\.", re.IGNORECASE)
_SHARD_NAME = re.compile(r"model-\d+-of-(\d+)\.safetensors")
# For a repository of several GGUF files: Bonsai's own formats, smallest first, then the usual choices.
_PREFERRED_QUANTS = ("Q1_0", "PQ2_0", "Q2_0", "Q2_0_g64", "Q4_K_M", "Q4_0", "Q8_0", "F16", "BF16")


class HubError(ModelError):
    """The hub refused a model or could not be reached, and the cache has no copy."""


def find_model(source: Source, progress: Progress) -> Path:
    """A GGUF file, or a folder of safetensors."""
    path = _locate(source, _model_files, progress)
    if path.suffix.lower() == ".safetensors" or path.name in (CONFIG_FILE, INDEX_FILE):
        return path.parent
    if not path.is_dir() or any(path.glob("*.safetensors")):
        return path
    with reading(path):
        return path / _gguf_files([each.name for each in path.iterdir()], None)[0]


def find_tokenizer(source: Source, progress: Progress) -> Path:
    """A tokenizer.json, or a GGUF file."""
    path = _locate(source, _tokenizer_files, progress)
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


def _locate(source: Source, choose: Chooser, progress: Progress) -> Path:
    if match := _hub_id(source):
        return _fetch(match[1], match[2], choose, progress)
    path = Path(os.path.expanduser(source))  # noqa: PTH111 - Path's raises for an unknown user
    if not os.fspath(source) or not os.path.exists(path):  # noqa: PTH110 - Path's raises for a long name
        raise ModelError(f"{os.fspath(source)!r} is not a file, a folder or a hub id such as owner/repo")
    if not path.is_dir() and not path.is_file():
        raise ModelError(f"{path}: not a regular file")
    return path


def _fetch(repo: str, selector: str | None, choose: Chooser, progress: Progress) -> Path:
    """A complete copy in the cache is used without asking the hub, so starting works offline."""
    from shohin.models import hub  # importing the hub's client takes a good part of a second

    folder, cached = hub.cached_files(repo)
    try:
        names = choose(cached, selector)
    except ModelError:
        try:
            names = choose(hub.list_files(repo), selector)
            folder = hub.download(repo, names, progress)
        except ModelError as error:
            raise ModelError(f"{repo}: {error}") from error
        except Exception as error:  # the client lets through those of whichever HTTP library it uses
            raise HubError(f"{repo}: {hub.explain(error)}") from error
    ggufs = [name for name in names if name.lower().endswith(".gguf")]
    return folder / ggufs[0] if ggufs else folder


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
    ggufs = [
        name for name in names if name.lower().endswith(".gguf") and not _NOT_LANGUAGE_MODELS.search(name)
    ]
    models = sorted({split_names(name)[0] for name in ggufs})
    if not models:
        raise ModelError("there is no .gguf file or model.safetensors here")
    if selector is not None:
        found = _matching(models, selector)
    else:
        preferred = (_matching(models, quant) for quant in _PREFERRED_QUANTS)
        found = next(filter(None, preferred), models)
    if len(found) != 1:
        problem = "several GGUF files fit" if found else f"no GGUF file fits {selector!r}"
        raise ModelError(f"{problem}; name one of {', '.join(map(repr, (found or models)[:30]))}")
    _require(names, split_names(found[0]))
    return split_names(found[0])


def _matching(models: list[str], selector: str) -> list[str]:
    wanted = split_names(selector)[0].lower()
    exact = [name for name in models if wanted in (name.lower(), PurePosixPath(name).name.lower())]
    ending = re.compile(
        rf"(^|[-./]|(?<=\w\w)_(?=\D)){re.escape(wanted)}(-\d{{5}}-of-\d{{5}})?\.gguf$", re.IGNORECASE
    )
    return exact or [name for name in models if ending.search(name)]


def _require(names: Sequence[str], needed: Sequence[str]) -> None:
    for name in needed:
        if name not in names:
            raise ModelError(f"{name!r} is missing")
