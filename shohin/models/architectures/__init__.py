"""The networks that Shohin runs, under GGUF's names for them. Each is one file."""

from shohin.errors import ModelError
from shohin.models.architectures import dense, qwen35
from shohin.models.assembly import Assembly
from shohin.models.checkpoint import Checkpoint
from shohin.models.decoder import Decoder

_BLOCKS = {"llama": dense.blocks, "qwen2": dense.blocks, "qwen3": dense.blocks, "qwen35": qwen35.blocks}


def check_architecture(name: str) -> None:
    if name not in _BLOCKS:
        raise ModelError(f"the architecture {name!r} is not supported; {', '.join(_BLOCKS)} are")


def assemble(checkpoint: Checkpoint) -> Decoder:
    parts = Assembly(checkpoint)
    return parts.decoder(_BLOCKS[checkpoint.config.architecture](parts, checkpoint.config))
