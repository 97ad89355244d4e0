"""The steps of a conversion, and its checks on where the result goes."""

import os
from collections import Counter
from pathlib import Path
from typing import Any

from shohin.errors import ModelError, SettingsError
from shohin.kernels.backend import Progress, no_progress
from shohin.models.architectures import assemble
from shohin.models.checkpoint import Notify
from shohin.models.contents import contents_check, read_contents
from shohin.models.export.config import config_metadata, rope_tensors
from shohin.models.export.tensors import choose_target, encode_tensors
from shohin.models.export.vocabulary import vocabulary_metadata
from shohin.models.files import reading
from shohin.models.gguf.reader import split_names
from shohin.models.gguf.writer import write_gguf
from shohin.models.huggingface.tower import tower_tensors
from shohin.models.profiles import profile_metadata
from shohin.models.sources import Source, find_model, find_tokenizer, model_name
from shohin.saving import check_replaceable

_OF_THE_OLD_FILE = ("general.alignment", "general.file_type", "general.quantization_version")


def convert_model(
    source: Source,
    output: Path,
    quant: str,
    *,
    tokenizer: Source | None = None,
    force: bool = False,
    overwrite: bool = False,
    progress: Progress = no_progress,
    notify: Notify,
) -> Counter[str]:
    """Write `output` whole or not at all, and return how many tensors it has in each format.

    Without `force`, a 1- or 2-bit `quant` is refused unless the weights already fit it.
    """
    target = choose_target(quant)
    _check_output(output, overwrite)
    override = find_tokenizer(tokenizer, progress, notify)
    path = find_model(source, progress, notify, contents_check(override))
    _check_apart(output, [path] if override is None else [path, override])
    contents, name = read_contents(path, override, progress, notify), model_name(source, path)
    checkpoint, vocabulary, old, _ = contents
    if path.is_dir() and tower_tensors(path):
        notify("The vision tower is left out; to see, the file needs an mmproj beside it")
    if checkpoint.head_tensors:
        notify("The draft head is left out")
    with reading(path):
        vocab_size = assemble(checkpoint).vocab_size
        metadata: dict[str, Any] = {
            "general.architecture": checkpoint.config.architecture,
            "general.name": name,
            **{k: v for k, v in old.items() if k.startswith("general.") and k not in _OF_THE_OLD_FILE},
            **profile_metadata(contents.profiles(name).thinking),
            **target.metadata,
            **config_metadata(checkpoint),
            **vocabulary_metadata(vocabulary, vocab_size, old if override is None else {}),
        }
        tensors = rope_tensors(checkpoint) + encode_tensors(checkpoint, target, force, notify)
    try:
        write_gguf(output, metadata, tensors, progress, overwrite=overwrite)
    except OSError as error:
        raise ModelError(f"cannot write {output}: {error.strerror or error}") from error
    return Counter(tensor.format.name for tensor in tensors)


def _check_output(output: Path, overwrite: bool) -> None:
    if output.suffix.lower() != ".gguf" or split_names(output.name) != [output.name]:
        raise SettingsError(f"{output}: the name must end in .gguf, and not be that of a split model's part")
    with reading(output):
        if not output.parent.is_dir() or (output.exists() and not output.is_file()):
            raise SettingsError(f"cannot write {output}: it is not a file in a folder that exists")
    if os.path.lexists(output) and not overwrite:
        raise SettingsError(f"{output} exists already; --overwrite replaces it")
    with reading(output):
        check_replaceable(output)


def _check_apart(output: Path, inputs: list[Path]) -> None:
    """Of a model's files, only GGUF ones can have the output's name, but any may be behind a link."""
    for path in inputs:
        files = path.iterdir() if path.is_dir() else map(path.with_name, split_names(path.name))
        for file in files:
            is_read = not path.is_dir() or file.suffix.lower() != ".gguf"
            if is_read and output.exists() and file.exists() and output.samefile(file):
                raise SettingsError(f"{output} is an input of this conversion; name another file")
