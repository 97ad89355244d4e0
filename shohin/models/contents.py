"""Reading what a model's files hold, whichever kind they are."""

from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from shohin.errors import ModelError
from shohin.kernels.backend import Progress
from shohin.models.checkpoint import Checkpoint, Notify, report_skipped
from shohin.models.files import reading
from shohin.models.gguf.checkpoint import gguf_checkpoint, omits_rope_scaling
from shohin.models.gguf.reader import read_gguf, read_metadata
from shohin.models.gguf.vocabulary import gguf_vocabulary, has_vocabulary
from shohin.models.huggingface.checkpoint import CONFIG_FILE, folder_checkpoint, read_config
from shohin.models.huggingface.vocabulary import TOKENIZER_FILE, folder_templates, folder_vocabulary
from shohin.models.vocabulary import Vocabulary


class Contents(NamedTuple):
    checkpoint: Checkpoint
    vocabulary: Vocabulary
    metadata: dict[str, Any]  # a GGUF file's; empty for a folder


def read_contents(path: Path, tokenizer: Path | None, progress: Progress, notify: Notify) -> Contents:
    """`path` is a GGUF file or a folder of safetensors, and `tokenizer` takes the place of its own."""
    metadata: dict[str, Any] = {}
    if path.is_dir():
        folder, checkpoint = path, folder_checkpoint(path, progress, notify)
    else:
        folder, (checkpoint, metadata) = path.parent, _read_gguf(path, notify)

    if tokenizer is None and has_vocabulary(metadata):
        with reading(path):
            vocabulary = gguf_vocabulary(metadata, notify)
    elif tokenizer is None and not (folder / TOKENIZER_FILE).exists():
        raise ModelError(f"{path}: it has no tokenizer and no {TOKENIZER_FILE}; name one with --tokenizer")
    else:
        vocabulary = _read_tokenizer(tokenizer or folder / TOKENIZER_FILE, notify)
    if "default" not in vocabulary.templates:
        own = metadata.get("tokenizer.chat_template")
        vocabulary = replace(vocabulary, templates={"default": str(own)} if own else folder_templates(folder))
    return Contents(checkpoint, vocabulary, metadata)


def _read_gguf(path: Path, notify: Notify) -> tuple[Checkpoint, dict[str, Any]]:
    gguf = read_gguf(path)
    report_skipped(gguf.skipped, notify)
    with reading(path):
        checkpoint = gguf_checkpoint(gguf)
    if omits_rope_scaling(gguf):
        if (path.parent / CONFIG_FILE).exists():
            config = replace(checkpoint.config, rope=read_config(path.parent).rope)
            checkpoint = replace(checkpoint, config=config)
        else:
            notify(
                f"{path.name} records no rope scaling; if the model has any, put its {CONFIG_FILE} beside it"
            )
    return checkpoint, gguf.metadata


def _read_tokenizer(path: Path, notify: Notify) -> Vocabulary:
    if path.suffix.lower() != ".gguf":
        return folder_vocabulary(path)
    metadata = read_metadata(path)
    with reading(path):
        return gguf_vocabulary(metadata, notify)
