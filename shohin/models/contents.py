"""Reading what a model's files hold, whichever kind they are."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from shohin.errors import ModelError
from shohin.kernels.backend import Progress
from shohin.models.checkpoint import Checkpoint, Config, Notify
from shohin.models.encoders.detection import cannot_generate, is_encoder, is_gguf_encoder
from shohin.models.files import WeightsAbsentError, folder_of, reading
from shohin.models.gguf.checkpoint import gguf_checkpoint, omits_rope_scaling
from shohin.models.gguf.reader import read_gguf, read_metadata
from shohin.models.gguf.vocabulary import TEMPLATE_KEYS, gguf_vocabulary, has_vocabulary
from shohin.models.huggingface.checkpoint import CONFIG_FILE, folder_checkpoint, read_config
from shohin.models.huggingface.vocabulary import (
    TOKENIZER_CONFIG_FILE,
    TOKENIZER_FILE,
    folder_templates,
    folder_vocabulary,
)
from shohin.models.profiles import choose_profiles, folder_profile, gguf_profile
from shohin.models.vocabulary import Vocabulary
from shohin.sampling import Profile, Profiles


class Contents(NamedTuple):
    checkpoint: Checkpoint
    vocabulary: Vocabulary
    metadata: dict[str, Any]  # a GGUF file's; empty for a folder
    profile: Profile  # the sampling that the files ask for

    def profiles(self, name: str) -> Profiles:
        """`name` is the one that the model was asked for by."""
        whole, base, size = (
            self.metadata.get(f"general.{key}") for key in ("name", "basename", "size_label")
        )
        return choose_profiles(self.profile, self.checkpoint, [name, str(whole), f"{base} {size}"])


def contents_check(tokenizer: Path | None) -> Callable[[Path, Progress, Notify], None]:
    """For a model whose weights may be absent. Its tokenizer can be judged without them."""

    def check(path: Path, progress: Progress, notify: Notify) -> None:
        with suppress(WeightsAbsentError):
            read_checkpoint(path, progress, notify)
        _read_vocabulary(path, {} if path.is_dir() else read_metadata(path), tokenizer, notify)

    return check


def read_contents(path: Path, tokenizer: Path | None, progress: Progress, notify: Notify) -> Contents:
    """`path` is a GGUF file or a folder of safetensors, and `tokenizer` takes the place of its own."""
    checkpoint, metadata = read_checkpoint(path, progress, notify)
    folder, vocabulary = folder_of(path), _read_vocabulary(path, metadata, tokenizer, notify)
    if "default" not in vocabulary.templates:
        own = {name: str(metadata[key]) for name, key in TEMPLATE_KEYS.items() if metadata.get(key)}
        vocabulary = replace(vocabulary, templates=own if "default" in own else folder_templates(folder))
    # A GGUF file that is whole may lie among other models' files.
    beside = {} if has_vocabulary(metadata) else folder_profile(folder, notify)
    return Contents(checkpoint, vocabulary, metadata, {**beside, **gguf_profile(metadata, notify)})


def read_checkpoint(path: Path, progress: Progress, notify: Notify) -> tuple[Checkpoint, dict[str, Any]]:
    """With a GGUF file's metadata."""
    if path.is_dir():
        if is_encoder(path):
            raise cannot_generate(path)
        return folder_checkpoint(path, progress, notify), {}
    gguf = read_gguf(path)
    if is_gguf_encoder(gguf.metadata):
        raise cannot_generate(path)
    with reading(path):
        checkpoint = gguf_checkpoint(gguf, notify)
    if omits_rope_scaling(gguf):
        checkpoint = replace(checkpoint, config=_with_rope_from_beside(path, checkpoint.config))
    return checkpoint, gguf.metadata


def _with_rope_from_beside(path: Path, config: Config) -> Config:
    if not (path.parent / CONFIG_FILE).exists():
        raise ModelError(
            f"{path}: OxiBonsai's converter left out its rope scaling and tokenizer; put the original "
            f"model's {CONFIG_FILE}, {TOKENIZER_FILE} and {TOKENIZER_CONFIG_FILE} beside it"
        )
    original = read_config(path.parent)
    for name in ("architecture", "layers", "hidden_size", "heads", "kv_heads", "head_size"):
        if (theirs := getattr(original, name)) != (ours := getattr(config, name)):
            raise ModelError(
                f"{path}: the {CONFIG_FILE} beside it is another model's ({name} is {theirs}, not {ours})"
            )
    return replace(config, rope=original.rope)


def _read_vocabulary(
    path: Path, metadata: dict[str, Any], tokenizer: Path | None, notify: Notify
) -> Vocabulary:
    if tokenizer is not None:
        return _read_tokenizer(tokenizer, notify)
    if has_vocabulary(metadata):
        with reading(path):
            return gguf_vocabulary(metadata, notify)
    if not (beside := folder_of(path) / TOKENIZER_FILE).exists():
        raise ModelError(f"{path}: it has no tokenizer and no {TOKENIZER_FILE}; name one with --tokenizer")
    return folder_vocabulary(beside)


def _read_tokenizer(path: Path, notify: Notify) -> Vocabulary:
    if path.suffix.lower() != ".gguf":
        return folder_vocabulary(path)
    metadata = read_metadata(path)
    with reading(path):
        return gguf_vocabulary(metadata, notify)
