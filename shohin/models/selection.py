"""Which of the files in a repository or a folder make up the model that was asked for."""

import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path, PurePosixPath

from shohin.errors import ModelError
from shohin.models.gguf.reader import split_names
from shohin.models.huggingface.checkpoint import CONFIG_FILE, HEAD_FILE
from shohin.models.huggingface.safetensors import INDEX_FILE, SINGLE_FILE, weight_names
from shohin.models.huggingface.tower import PREPROCESSOR_FILE
from shohin.models.huggingface.vocabulary import TOKENIZER_CONFIG_FILE, TOKENIZER_FILE, TOKENIZER_FILES

Get = Callable[[str], Path]  # from a small file's name to a copy that can be read

# An importance matrix names no quantization, and a model that was made with one does.
_NOT_LANGUAGE_MODELS = re.compile(
    r"mmproj|dspark|kv-bias|(^|/)(\.|mtp-)|^(?!.*q\d_)(?!.*f16).*imatrix", re.IGNORECASE
)
_PROJECTOR = re.compile(r"mmproj[-._]?", re.IGNORECASE)
_PREFERRED_PROJECTORS = ("Q8_0", "F16", "BF16", "F32")
_USUAL_SAFETENSORS = re.compile(r"model[^/]*\.safetensors")  # these win over GGUF files beside them
# How sentence-transformers pools and scores an encoder's output.
_ENCODER_FILE = re.compile(
    r"(modules|sentence_bert_config|config_sentence_transformers)\.json"
    r"|\d+_\w+/(config\.json|model\.safetensors)"
)
# For a repository of several GGUF files: Bonsai's own formats, fastest first, then the usual choices.
_PREFERRED_QUANTS = (
    *("Q1_0", "PQ2_0", "Q2_0", "Q2_0_g64", "Q2_g64", "PTQ1_0"),
    *("Q4_K_M", "Q4_0", "Q8_0", "Q5_K_M", "Q6_K", "Q5_K_S", "Q4_K_S", "IQ4_XS", "IQ4_NL", "F16", "BF16"),
)
_QUANT = r"[ipt]*q\d(?:_[a-z\d]+)*|b?f(?:16|32)|f8_e\dm\d"
_FORMAT_WORDS = re.compile(rf"(?:^|[-._])(?:{_QUANT}|ud|imatrix|mtp|\d{{5}}-of-\d{{5}})(?=[-._])")
_MTP = re.compile(r"(?:^|[-._])mtp(?=(-\d{5}-of-\d{5})?\.gguf$|$)", re.IGNORECASE)  # with a draft block


def model_files(names: Sequence[str], get: Get, selector: str | None, *, sees: bool = False) -> list[str]:
    """Weights come last, so that a cache which has them has the rest. One that `sees` gets a projector."""
    has_safetensors = CONFIG_FILE in names and any(map(_USUAL_SAFETENSORS.fullmatch, names))
    if selector not in (None, SINGLE_FILE) or (ggufs(names) and not has_safetensors):
        beside = [name for name in (CONFIG_FILE, *TOKENIZER_FILES) if name in names]
        weights = gguf_files(names, selector)
        projector = projector_of(weights[0], names) if sees else None
        return [*beside, projector, *weights] if projector else beside + weights
    weights = weight_names(names, get)
    _require(names, [CONFIG_FILE])
    index = [INDEX_FILE] if INDEX_FILE in names and SINGLE_FILE not in names else []
    return [
        CONFIG_FILE,
        *tokenizer_files(names, None),
        *filter(_ENCODER_FILE.fullmatch, names),
        *[name for name in names if name in (PREPROCESSOR_FILE, HEAD_FILE)],
        *index,
        *weights,
    ]


def tokenizer_files(names: Sequence[str], selector: str | None) -> list[str]:
    if selector is not None:
        return gguf_files(names, selector)[:1]
    _require(names, [TOKENIZER_FILE, TOKENIZER_CONFIG_FILE])
    return [name for name in TOKENIZER_FILES if name in names]


def model_path(folder: Path, chosen: Sequence[str]) -> Path:
    """The first GGUF file that was chosen, and by preference no projector, or else the folder."""
    return folder / min(ggufs(chosen), key=is_projector, default="")


def projector_of(model: str, names: Sequence[str]) -> str | None:
    """The mmproj file that bears the name of a GGUF model or, if there is no other model, any."""
    projectors = sorted(name for name in ggufs(names) if is_projector(name) and name != model)
    fitting = [name for name in projectors if _stem(name) == _stem(model)]
    if not fitting and {*map(_stem, language_models(names))} == {_stem(model)}:
        fitting = projectors
    preferred = (_quantized_as(fitting, each) for each in _PREFERRED_PROJECTORS)
    return next(iter(next(filter(None, preferred), fitting)), None)


def is_projector(name: str) -> bool:
    """macOS leaves a hidden file of the same name beside each."""
    file = PurePosixPath(name).name
    return bool(_PROJECTOR.search(file)) and not file.startswith(".")


def _stem(name: str) -> str:
    """What the files of one model have in common."""
    file = _PROJECTOR.sub("", PurePosixPath(name).name.lower())
    return _FORMAT_WORDS.sub("", file).removesuffix("gguf").rstrip("-._")


def gguf_files(names: Sequence[str], selector: str | None) -> list[str]:
    """All the parts of the one model that `selector` picks out."""
    parts = split_names(select_gguf(names, selector))
    _require(names, parts)
    return parts


def select_gguf(names: Sequence[str], selector: str | None) -> str:
    """The first part of the model that `selector`, a file name or a quantization, picks out."""
    models = language_models(names)
    found = (selector and _named(_first_parts(names), selector)) or _best(models, selector or "")
    if not found and not models:
        raise ModelError("there is no .gguf file or model.safetensors here")
    if len(found) != 1:
        problem = "several GGUF files fit" if found else f"no GGUF file fits {selector!r}"
        raise ModelError(f"{problem}; name one of {', '.join(map(repr, (found or models)[:30]))}")
    return found[0]


def selector_of(model: str, names: Sequence[str]) -> str:
    """Its quantization, where that is enough to pick it out of `names`, and otherwise its file name."""
    for quant in re.findall(rf"[-._]((?:{_QUANT})(?:-mtp)?)(?=[-._])", model, re.IGNORECASE):
        with suppress(ModelError):
            if select_gguf(names, quant) == model:
                return str(quant)
    return model


def is_weights(name: str) -> bool:
    return name.lower().endswith((".gguf", ".safetensors"))


def ggufs(names: Sequence[str]) -> list[str]:
    return [name for name in names if name.lower().endswith(".gguf")]


def _first_parts(names: Sequence[str]) -> list[str]:
    return sorted({split_names(name)[0] for name in ggufs(names)})


def language_models(names: Sequence[str]) -> list[str]:
    return [name for name in _first_parts(names) if not _NOT_LANGUAGE_MODELS.search(name)]


def check_one_model(models: list[str]) -> None:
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


def _named(files: list[str], selector: str) -> list[str]:
    wanted = split_names(selector)[0].lower()
    return [name for name in files if wanted in (name.lower(), PurePosixPath(name).name.lower())]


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
