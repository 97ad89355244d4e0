"""From what the user typed to a local path: a file, a folder, or a model on the Hugging Face hub."""

import os
import re
from collections.abc import Callable, Sequence
from pathlib import Path, PurePosixPath

from shohin.errors import ModelError
from shohin.kernels.backend import Progress
from shohin.models.checkpoint import Notify
from shohin.models.files import reading
from shohin.models.gguf.reader import split_names
from shohin.models.huggingface.checkpoint import CONFIG_FILE
from shohin.models.huggingface.safetensors import INDEX_FILE, SINGLE_FILE, weight_files
from shohin.models.huggingface.vocabulary import TOKENIZER_CONFIG_FILE, TOKENIZER_FILE, TOKENIZER_FILES
from shohin.models.names import HubId, parse_hub_id

Source = str | os.PathLike[str]
Chooser = Callable[[Sequence[str], str | None], list[str]]  # a repository's files and a selector, to files

# An importance matrix names no quantization, and a model that was made with one does.
_NOT_LANGUAGE_MODELS = re.compile(
    r"mmproj|dspark|kv-bias|(^|/)(\.|mtp-)|^(?!.*q\d_)(?!.*f16).*imatrix", re.IGNORECASE
)
_SHARD_NAME = re.compile(r"model-\d+-of-(\d+)\.safetensors")
# How sentence-transformers pools and scores an encoder's output.
_ENCODER_FILE = re.compile(
    r"(modules|sentence_bert_config|config_sentence_transformers)\.json"
    r"|\d+_\w+/(config\.json|model\.safetensors)"
)
# For a repository of several GGUF files: Bonsai's own formats, fastest first, then the usual choices.
_PREFERRED_QUANTS = (
    "Q1_0",
    "PQ2_0",
    "Q2_0",
    "Q2_0_g64",
    "Q2_g64",
    "PTQ1_0",
    "Q4_K_M",
    "Q4_0",
    "Q8_0",
    "F16",
    "BF16",
)
_FORMAT_WORDS = re.compile(
    r"(?:^|[-._])(?:[ipt]*q\d(?:_[a-z\d]+)*|b?f(?:16|32)|f8_e\dm\d|ud|imatrix|mtp|\d{5}-of-\d{5})(?=[-._])"
)
_MTP = re.compile(r"(?:^|[-._])mtp(?=(-\d{5}-of-\d{5})?\.gguf$|$)", re.IGNORECASE)  # with a draft block


def find_model(source: Source, progress: Progress, notify: Notify) -> Path:
    """A GGUF file, or a folder of safetensors."""
    path = locate(source, _model_files, progress, notify)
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
        _check_one_model(_language_models(names))
        return path / _gguf_files(names, None)[0]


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


def _hub_id(source: Source) -> HubId | None:
    return parse_hub_id(source) if isinstance(source, str) and not os.path.lexists(source) else None


def locate(source: Source, choose: Chooser, progress: Progress, notify: Notify) -> Path:
    """A local path as it is, or a hub repository's folder with at least the files that `choose` names."""
    if hub_id := _hub_id(source):
        return _fetch(hub_id, choose, progress, notify)
    path = Path(os.path.expanduser(source))  # noqa: PTH111 - Path's raises for an unknown user
    if not os.fspath(source) or not os.path.exists(path):  # noqa: PTH110 - Path's raises for a long name
        raise ModelError(
            f"{os.fspath(source)!r} is not a file, a folder or a hub id such as owner/repo or bonsai:8b"
        )
    if not path.is_dir() and not path.is_file():
        raise ModelError(f"{path}: not a regular file")
    return path


def _fetch(hub_id: HubId, choose: Chooser, progress: Progress, notify: Notify) -> Path:
    from shohin.models.hub.fetching import fetch

    repo, revision, selector = hub_id
    folder, names = fetch(repo, revision, lambda names: choose(names, selector), progress, notify)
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
    return [CONFIG_FILE, *_tokenizer_files(names, None), *filter(_ENCODER_FILE.fullmatch, names), *weights]


def _tokenizer_files(names: Sequence[str], selector: str | None) -> list[str]:
    if selector is not None:
        return _gguf_files(names, selector)[:1]
    _require(names, [TOKENIZER_FILE, TOKENIZER_CONFIG_FILE])
    return [name for name in TOKENIZER_FILES if name in names]


def _gguf_files(names: Sequence[str], selector: str | None) -> list[str]:
    """All the parts of the one model that `selector`, a file name or a quantization, picks out."""
    models = _language_models(names)
    found = (selector and _named(_first_parts(names), selector)) or _best(models, selector or "")
    if not found and not models:
        raise ModelError("there is no .gguf file or model.safetensors here")
    if len(found) != 1:
        problem = "several GGUF files fit" if found else f"no GGUF file fits {selector!r}"
        raise ModelError(f"{problem}; name one of {', '.join(map(repr, (found or models)[:30]))}")
    _require(names, split_names(found[0]))
    return split_names(found[0])


def _first_parts(names: Sequence[str]) -> list[str]:
    return sorted({split_names(name)[0] for name in _ggufs(names)})


def _language_models(names: Sequence[str]) -> list[str]:
    return [name for name in _first_parts(names) if not _NOT_LANGUAGE_MODELS.search(name)]


def _check_one_model(models: list[str]) -> None:
    """A repository holds one model in several formats, but a folder may hold anything."""
    if len({_FORMAT_WORDS.sub("", name.lower()) for name in models}) > 1:
        raise ModelError(f"it holds several models; name one of {', '.join(map(repr, models[:30]))}")


def _best(models: list[str], selector: str) -> list[str]:
    """A file with a draft block is taken only if it is asked for, or no other fits."""
    quant, wants_mtp = _MTP.subn("", selector)
    with_mtp = [name for name in models if _MTP.search(name)]
    without = [] if wants_mtp else [name for name in models if name not in with_mtp]
    if quant:
        return _quantized_as(without, quant) or _quantized_as(with_mtp, quant)
    preferred = (_quantized_as(without or with_mtp, each) for each in _PREFERRED_QUANTS)
    return next(filter(None, preferred), without or with_mtp)


def _named(ggufs: list[str], selector: str) -> list[str]:
    wanted = split_names(selector)[0].lower()
    return [name for name in ggufs if wanted in (name.lower(), PurePosixPath(name).name.lower())]


def _quantized_as(models: list[str], quant: str) -> list[str]:
    ending = re.compile(
        rf"(^|[-./]|(?<=\w\w)_(?=\D)){re.escape(quant)}([-._]imatrix)?(-\d{{5}}-of-\d{{5}})?\.gguf$",
        re.IGNORECASE,
    )
    found = [name for name in models if ending.search(_MTP.sub("", name))]
    return [name for name in found if "imatrix" not in name.lower()] or found


def _require(names: Sequence[str], needed: Sequence[str]) -> None:
    for name in needed:
        if name not in names:
            raise ModelError(f"{name!r} is missing")
