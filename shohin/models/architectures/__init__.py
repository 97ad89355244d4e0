"""The networks that Shohin runs, under GGUF's names for them. Each is one file."""

from shohin.errors import ModelError
from shohin.models.architectures import dense, qwen35
from shohin.models.assembly import Assembly
from shohin.models.checkpoint import Checkpoint
from shohin.models.decoder import Decoder

_BLOCKS = {"llama": dense.blocks, "qwen2": dense.blocks, "qwen3": dense.blocks, "qwen35": qwen35.blocks}
BERT_FAMILY = ("bert", "roberta", "xlm-roberta", "camembert", "distilbert")  # GGUF calls them all bert


def check_architecture(name: str) -> None:
    if name not in (known := (*_BLOCKS, *BERT_FAMILY)):
        raise ModelError(f"the architecture {name!r} is not supported; {', '.join(known)} are")


def assemble(checkpoint: Checkpoint) -> Decoder:
    parts = Assembly(checkpoint)
    return parts.decoder(_BLOCKS[checkpoint.config.architecture](parts, checkpoint.config))
