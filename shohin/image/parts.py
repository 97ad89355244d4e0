"""Finding the parts of a model, in a folder or on the hub. Only the files that they need are fetched."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from shohin.errors import ModelError
from shohin.kernels.backend import Progress
from shohin.models.checkpoint import Notify
from shohin.models.huggingface.checkpoint import CONFIG_FILE
from shohin.models.huggingface.vocabulary import TOKENIZER_FILE
from shohin.models.sources import locate

QUANTIZATION_FILE = "quantization_config.json"

_USUAL_FILE = "diffusion_pytorch_model.safetensors"
_WEIGHTS = re.compile(r"(?:diffusion_pytorch_)?model(?:-\d+-of-(\d+))?\.safetensors")


@dataclass(frozen=True)
class Part:
    title: str
    folders: tuple[str, ...]  # where a pack may keep it, best first
    small_files: tuple[str, ...]  # the first is required
    has_weights: bool = True

    def find(self, model: str, override: str | None, progress: Progress, notify: Notify) -> Path:
        """Its folder or file. An override is another pack to take it from, or the part itself."""
        source, folders = (model, self.folders) if override is None else (override, (*self.folders, ""))
        path = locate(source, partial(self.files_among, folders=folders), progress, notify)
        if path.is_file():
            if override is None or path.suffix.lower() != ".safetensors":
                wanted = "a pack's folder" if override is None else "a folder or a .safetensors file"
                raise ModelError(f"{path}: this is not {wanted}")
            return path
        for folder in (path / name for name in folders):
            if (folder / _USUAL_FILE).is_file():  # some repositories keep other forms of it alongside
                return folder / _USUAL_FILE
            if any(folder.glob("*.safetensors" if self.has_weights else self.small_files[0])):
                return folder
        raise ModelError(f"{source}: {self._absence}")

    def files_among(
        self, names: Sequence[str], selector: str | None, folders: Sequence[str] = ()
    ) -> list[str]:
        """Weights come last, so that a cache which has them has the rest."""
        if selector is not None:
            raise ModelError(f"an image model is named as owner/repo, without ':{selector}'")
        for prefix in (folder and f"{folder}/" for folder in folders or self.folders):
            inside = [name.removeprefix(prefix) for name in names if name.startswith(prefix)]
            weights = _whole_weights(inside) if self.has_weights else []
            if self.small_files[0] in inside and (weights or not self.has_weights):
                return [prefix + name for name in (*self.small_files, *weights) if name in inside]
        raise ModelError(self._absence)

    @property
    def _absence(self) -> str:
        files = ".safetensors file" if self.has_weights else self.small_files[0]
        return f"the {self.title} is missing: there is no {files} in {self.folders[0]}/"


DIT = Part(
    "diffusion transformer", ("transformer-packed-mflux", "transformer"), (CONFIG_FILE, QUANTIZATION_FILE)
)
TEXT_ENCODER = Part("text encoder", ("text_encoder-mlx-4bit", "text_encoder"), (CONFIG_FILE, TOKENIZER_FILE))
TOKENIZER = Part("tokenizer", ("tokenizer",), (TOKENIZER_FILE,), has_weights=False)
VAE = Part("VAE", ("vae",), (CONFIG_FILE,))


def is_pack(names: Sequence[str]) -> bool:
    return any(f"{folder}/{CONFIG_FILE}" in names for folder in DIT.folders)


def pack_files(names: Sequence[str], selector: str | None) -> list[str]:
    """Those of all its parts."""
    files = [name for part in (DIT, TEXT_ENCODER, VAE) for name in part.files_among(names, selector)]
    has_tokenizer = any(name.endswith(f"/{TOKENIZER_FILE}") for name in files)
    return files if has_tokenizer else TOKENIZER.files_among(names, selector) + files


def _whole_weights(names: Sequence[str]) -> list[str]:
    """Nothing, if a shard is missing."""
    found = [match for name in sorted(names) if (match := _WEIGHTS.fullmatch(name))]
    return [match[0] for match in found] if found and len(found) == int(found[0][1] or 1) else []
