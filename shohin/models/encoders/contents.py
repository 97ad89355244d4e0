"""Reading what an encoder's files hold, whichever kind they are."""

import re
from pathlib import Path
from typing import Any, Literal, NamedTuple

import msgspec

from shohin.errors import ModelError
from shohin.kernels.backend import Progress
from shohin.kernels.eager import Gelu
from shohin.models.architectures import BERT_FAMILY
from shohin.models.architectures.bert import BertConfig
from shohin.models.checkpoint import Config, Count, Epsilon, Notify, Tensor
from shohin.models.encoders.detection import is_classifier, is_encoder, is_gguf_encoder
from shohin.models.encoders.head import Pooling, Recipe
from shohin.models.encoders.stages import folder_recipe
from shohin.models.encoders.vocabulary import Frame, gguf_tokenizer, read_tokenizer
from shohin.models.files import read_json, reading, without_nulls
from shohin.models.gguf.checkpoint import gguf_checkpoint
from shohin.models.gguf.reader import read_gguf
from shohin.models.gguf.vocabulary import gguf_vocabulary
from shohin.models.huggingface.checkpoint import CONFIG_FILE, folder_checkpoint
from shohin.models.huggingface.safetensors import read_safetensors
from shohin.models.huggingface.vocabulary import TOKENIZER_FILE
from shohin.models.vocabulary import TokenId, Vocabulary

_GGUF_POOLINGS: dict[int, Pooling] = {1: "mean", 2: "first", 3: "last", 4: "rank"}
_GELUS = {"gelu": Gelu.EXACT, "gelu_new": Gelu.TANH, "gelu_pytorch_tanh": Gelu.TANH}
_DISTILBERT_KEYS = {
    "n_layers": "num_hidden_layers",
    "dim": "hidden_size",
    "n_heads": "num_attention_heads",
    "activation": "hidden_act",
}
_UNUSED_TENSORS = (
    "position_ids",
    "token_type_ids",
    "cls.",
    "lm_head.",
    "vocab_",
)  # buffers, and pretraining's heads
_TENSOR_NAME = re.compile(
    r"(?:\w*berta?\.)?(?:(?:encoder|transformer)\.layer\.(\d+)\.)?(.+)\.(weight|gamma|bias|beta)"
)
_GGUF_MODULES = {
    module: name
    for name, modules in {
        "token_embd": ["embeddings.word_embeddings"],
        "position_embd": ["embeddings.position_embeddings"],
        "token_types": ["embeddings.token_type_embeddings"],
        "token_embd_norm": ["embeddings.LayerNorm"],
        "attn_q": ["attention.self.query", "attention.q_lin"],
        "attn_k": ["attention.self.key", "attention.k_lin"],
        "attn_v": ["attention.self.value", "attention.v_lin"],
        "attn_output": ["attention.output.dense", "attention.out_lin"],
        "attn_output_norm": ["attention.output.LayerNorm", "sa_layer_norm"],
        "ffn_up": ["intermediate.dense", "ffn.lin1"],
        "ffn_down": ["output.dense", "ffn.lin2"],
        "layer_output_norm": ["output.LayerNorm", "output_layer_norm"],
        "cls": ["pooler.dense", "classifier.dense"],
        "cls.output": ["classifier", "classifier.out_proj", "score"],
    }.items()
    for module in modules
}


class Contents(NamedTuple):
    config: BertConfig | Config
    tensors: dict[str, Tensor]  # under GGUF's names
    vocabulary: Vocabulary
    frame: Frame
    recipe: Recipe
    rerank_template: str = ""


class _Fields(msgspec.Struct):
    model_type: str
    num_hidden_layers: Count
    hidden_size: Count
    num_attention_heads: Count
    max_position_embeddings: Count = 512
    layer_norm_eps: Epsilon = 1e-12
    hidden_act: str = "gelu"
    pad_token_id: TokenId = 1
    position_embedding_type: Literal["absolute"] = "absolute"
    is_decoder: bool = False


class _Keys(msgspec.Struct):
    layers: Count = msgspec.field(name="bert.block_count")
    hidden_size: Count = msgspec.field(name="bert.embedding_length")
    heads: Count = msgspec.field(name="bert.attention.head_count")
    context_length: Count = msgspec.field(name="bert.context_length")
    epsilon: Epsilon = msgspec.field(name="bert.attention.layer_norm_epsilon")


def read_contents(path: Path, pooling: Pooling | None, progress: Progress, notify: Notify) -> Contents:
    """With `pooling`, any Qwen3 is taken for an encoder."""
    return (
        _read_folder(path, pooling, progress, notify) if path.is_dir() else _read_gguf(path, pooling, notify)
    )


def _read_folder(folder: Path, pooling: Pooling | None, progress: Progress, notify: Notify) -> Contents:
    values = read_json(folder / CONFIG_FILE, dict[str, Any])
    kind, config = str(values.get("model_type")), None
    with reading(folder / CONFIG_FILE):
        is_causal = values.get("is_causal", True) and not values.get("use_bidirectional_attention")
        _check(kind, bool(pooling) or is_encoder(folder), is_causal)
        config = _bert_config(values) if kind in BERT_FAMILY else None
    recipe, (vocabulary, frame) = (
        folder_recipe(folder, values, pooling),
        read_tokenizer(folder / TOKENIZER_FILE),
    )
    if config:
        return Contents(
            config, _renamed(read_safetensors(folder, _UNUSED_TENSORS)[0]), vocabulary, frame, recipe
        )
    checkpoint = folder_checkpoint(
        folder, progress, notify, needs_head=recipe.pooling == "rank" and not is_classifier(values)
    )
    template = vocabulary.templates.get("default", "") if recipe.answers else ""
    return Contents(checkpoint.config, _renamed(checkpoint.tensors), vocabulary, frame, recipe, template)


def _read_gguf(path: Path, pooling: Pooling | None, notify: Notify) -> Contents:
    gguf = read_gguf(path)
    metadata, kind = gguf.metadata, str(gguf.metadata["general.architecture"])
    with reading(path):
        _check(kind, bool(pooling) or is_gguf_encoder(metadata), metadata.get("qwen3.attention.causal", True))
        own = _GGUF_POOLINGS.get(msgspec.convert(metadata.get(f"{kind}.pooling_type", 0), int), "mean")
        # GGUF has no key for normalising. llama.cpp always does.
        recipe = Recipe(pooling or ("rank" if "cls.output.weight" in gguf.tensors else own), normalises=True)
        if kind in BERT_FAMILY:
            config = BertConfig(kind, **msgspec.structs.asdict(msgspec.convert(metadata, _Keys)))
            return Contents(config, gguf.tensors, *gguf_tokenizer(metadata, notify), recipe)
        checkpoint, vocabulary = gguf_checkpoint(gguf, notify), gguf_vocabulary(metadata, notify)
        # Qwen3-Embedding was trained on this ending, whichever token a file calls its EOS.
        frame = Frame(after=tuple(token.id for token in vocabulary.added if token.content == "<|endoftext|>"))
        template = str(metadata.get("tokenizer.chat_template.rerank", ""))
        return Contents(checkpoint.config, checkpoint.tensors, vocabulary, frame, recipe, template)


def _check(architecture: str, is_marked: bool, is_causal: object) -> None:
    if architecture == "qwen3" and is_causal is not True:
        raise ModelError("a qwen3 whose attention is not causal is not supported")
    if architecture == "qwen3" and not is_marked:
        raise ModelError(
            "it generates text, so open it with shohin.Engine; if it is an encoder, set `pooling`"
        )
    if architecture not in (*BERT_FAMILY, "qwen3"):
        raise ModelError(
            f"the architecture {architecture!r} is not supported as an encoder; {', '.join(BERT_FAMILY)} and "
            "qwen3 are. Open a model that generates text with shohin.Engine"
        )


def _bert_config(values: dict[str, Any]) -> BertConfig:
    values = {_DISTILBERT_KEYS.get(key, key): value for key, value in without_nulls(values).items()}
    fields = msgspec.convert(values, _Fields, strict=False)
    if fields.hidden_act not in _GELUS:
        raise ModelError(f"hidden_act is {fields.hidden_act!r}, which is not supported")
    if fields.is_decoder:
        raise ModelError("is_decoder is set, which is not supported")
    first = 0 if fields.model_type in ("bert", "distilbert") else fields.pad_token_id + 1
    return BertConfig(
        architecture=fields.model_type,
        layers=fields.num_hidden_layers,
        hidden_size=fields.hidden_size,
        heads=fields.num_attention_heads,
        context_length=fields.max_position_embeddings - first,
        epsilon=fields.layer_norm_eps,
        gelu=_GELUS[fields.hidden_act],
        first_position=first,
    )


def _renamed(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """A name that is not known stays as it is, to be refused when the network is assembled."""

    def gguf_name(name: str) -> str:
        match = _TENSOR_NAME.fullmatch(name)
        if match is None or match[2] not in _GGUF_MODULES:
            return name
        block = "" if match[1] is None else f"blk.{match[1]}."
        return f"{block}{_GGUF_MODULES[match[2]]}.{'weight' if match[3] in ('weight', 'gamma') else 'bias'}"

    return {gguf_name(name): tensor for name, tensor in tensors.items()}
