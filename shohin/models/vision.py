"""A model's vision: its tower, from the model's own folder or from an mmproj file."""

from dataclasses import dataclass
from pathlib import Path

from shohin.errors import ModelError
from shohin.models.architectures import assemble_tower
from shohin.models.architectures.vit import Tower
from shohin.models.checkpoint import Config, Tensor
from shohin.models.files import reading
from shohin.models.gguf.tower import gguf_tower
from shohin.models.huggingface.tower import folder_tower
from shohin.models.tokenizer import Tokenizer


@dataclass(frozen=True, eq=False)
class Vision:
    path: Path
    tower: Tower
    tensors: dict[str, Tensor]

    @property
    def bytes_needed(self) -> int:
        """For its weights at up to 16 bits, and for encoding the largest view."""
        weights = (weight for layer in self.tower.layers for weight in layer.weights)
        return self.tower.buffer_bytes + sum(2 * weight.rows * weight.columns for weight in weights)


def read_vision(path: Path, model: Config, tokenizer: Tokenizer, most_tokens: int | None) -> Vision | None:
    """None for a folder without a tower. Everything is checked, but no matrix of a block is read."""
    if (found := folder_tower(path) if path.is_dir() else gguf_tower(path)) is None:
        return None
    config, tensors = found
    with reading(path):
        tower = assemble_tower(config, tensors, model, most_tokens)
        if (placeholder := tower.sight.placeholder) not in tokenizer.added_tokens:
            raise ModelError(f"the model's tokenizer has no token {placeholder} for its pictures")
    return Vision(path, tower, tensors)
