"""The networks that Shohin runs, under GGUF's names for them. Each is one file."""

from dataclasses import replace

from shohin.errors import ModelError
from shohin.models.architectures import dense, qwen35
from shohin.models.architectures.qwen35_vision import Qwen35Tower
from shohin.models.architectures.smolvlm import SmolVlmTower
from shohin.models.architectures.vit import Tower, TowerConfig
from shohin.models.assembly import Assembly
from shohin.models.checkpoint import Checkpoint, Config, Tensor
from shohin.models.decoder import Decoder
from shohin.models.draft_head import DraftHead
from shohin.models.inventory import Inventory
from shohin.models.rope import even_sections

_BLOCKS = {"llama": dense.blocks, "qwen2": dense.blocks, "qwen3": dense.blocks, "qwen35": qwen35.blocks}
_TOWERS: dict[str, tuple[type[Qwen35Tower | SmolVlmTower], str]] = {  # each with its language model
    "qwen3vl_merger": (Qwen35Tower, "qwen35"),
    "idefics3": (SmolVlmTower, "llama"),
}
BERT_FAMILY = ("bert", "roberta", "xlm-roberta", "camembert", "distilbert")  # GGUF calls them all bert


def check_architecture(name: str) -> None:
    if name not in (known := (*_BLOCKS, *BERT_FAMILY)):
        raise ModelError(f"the architecture {name!r} is not supported; {', '.join(known)} are")


def assemble(checkpoint: Checkpoint) -> Decoder:
    parts = Assembly(checkpoint)
    return parts.decoder(_BLOCKS[checkpoint.config.architecture](parts, checkpoint.config))


def assemble_head(checkpoint: Checkpoint, target: Decoder) -> DraftHead:
    tensors = checkpoint.head_tensors
    parts = Assembly(Checkpoint(checkpoint.config, tensors))
    network = qwen35.draft_head(parts, checkpoint.config, target)
    parts.refuse_leftovers()
    size = sum(tensor.nbytes for tensor in tensors.values())
    return DraftHead(replace(target, gives_hidden=True), network, network.likely_part(), size)


def check_tower(name: str) -> None:
    if name not in _TOWERS:
        raise ModelError(f"the projector type {name[:80]!r} is not supported; {' and '.join(_TOWERS)} are")


def assemble_tower(
    config: TowerConfig, tensors: dict[str, Tensor], model: Config, most_tokens: int | None
) -> Tower:
    """`most_tokens` is for a picture, in place of the architecture's usual limit."""
    (kind, language), inventory = _TOWERS[config.architecture], Inventory(tensors)
    if model.architecture != language:
        raise ModelError(f"this tower is for a {language} model, and not for a {model.architecture} one")
    tower = kind(config, inventory, model.hidden_size, most_tokens)
    inventory.refuse_leftovers(f"a {config.architecture} tower")
    if tower.sight.has_grid_rope:
        _check_sections(model)
    return tower


def _check_sections(model: Config) -> None:
    """Every back end turns pair i by position i mod 3. A shorter section leaves its last pairs to another."""
    given, needed = model.rope.mrope_section, even_sections(model.rope_size)
    if any(own < least for own, least in zip(given, needed, strict=False)):
        raise ModelError(f"the model's M-RoPE sections are {list(given)}; only {list(needed)} is supported")
