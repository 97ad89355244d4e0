"""The files in which sentence-transformers says how a folder's model is used."""

from dataclasses import replace
from pathlib import Path
from typing import Any, TypeVar

import msgspec

from shohin.errors import ModelError
from shohin.models.checkpoint import Count
from shohin.models.encoders.detection import MODULES_FILE, is_classifier
from shohin.models.encoders.head import Dense, Pooling, Recipe
from shohin.models.files import read_json, reading
from shohin.models.huggingface.checkpoint import CONFIG_FILE
from shohin.models.huggingface.safetensors import read_safetensors
from shohin.models.huggingface.vocabulary import TOKENIZER_CONFIG_FILE
from shohin.models.inventory import Inventory
from shohin.models.vocabulary import TokenId

T = TypeVar("T")

_POOLINGS: dict[str, Pooling] = {
    **dict.fromkeys(("mean", "mean_tokens"), "mean"),
    **dict.fromkeys(("cls", "cls_token"), "first"),
    **dict.fromkeys(("max", "max_tokens"), "max"),
    "lasttoken": "last",
}


class _Stage(msgspec.Struct):
    type: str
    path: str = ""


class _Text(msgspec.Struct):
    max_seq_length: Count | None = None
    do_lower_case: bool = False
    model_max_length: float | None = None  # the tokenizer's, which is 1e30 when it has none


class _Use(msgspec.Struct):
    prompts: dict[str, str | None] = {}
    default_prompt_name: str | None = None
    activation_fn: str | None = None


class _OlderUse(msgspec.Struct):
    """Where config.json has it."""

    sentence_transformers: _Use = msgspec.field(default_factory=_Use)
    sbert_ce_default_activation_function: str | None = None


class _Dense(msgspec.Struct):
    in_features: Count
    activation_function: str = "Tanh"
    module_output_name: str | None = None
    use_residual: bool = False


class _Answers(msgspec.Struct):
    true_token_id: TokenId
    false_token_id: TokenId | None = None


def folder_recipe(folder: Path, config: dict[str, Any], pooling: Pooling | None) -> Recipe:
    """`pooling` takes the place of the folder's own. With no stages it is the mean, as it is there."""
    text = _optional(folder / "sentence_bert_config.json", _Text)
    length = text.max_seq_length or _optional(folder / TOKENIZER_CONFIG_FILE, _Text).model_max_length
    use = _optional(folder / "config_sentence_transformers.json", _Use)
    prompts = {name: prompt or "" for name, prompt in use.prompts.items()}
    with reading(folder):
        older = msgspec.convert(config, _OlderUse)
        activation = use.activation_fn or older.sentence_transformers.activation_fn
        sigmoid = _applies("Sigmoid", activation or older.sbert_ce_default_activation_function or "Sigmoid")
    recipe = Recipe(
        pooling or ("rank" if is_classifier(config) else "mean"),
        sigmoid=sigmoid,
        context_length=int(length) if length and 0 < length < 2**31 else None,
        lowercases=text.do_lower_case,
        prompts=prompts,
        default_prompt=prompts.get(use.default_prompt_name or "", ""),
    )
    stages = [(each.type.rpartition(".")[2], each) for each in _optional(folder / MODULES_FILE, list[_Stage])]
    for kind, stage in stages:
        if Path(stage.path).name != stage.path or stage.path == "..":
            raise ModelError(f"{folder / MODULES_FILE}: it names a stage outside its folder")
        if kind not in ("Transformer", "Dropout") and not (kind == "Pooling" and pooling):
            recipe = _with_stage(recipe, kind, folder / stage.path)
    if stages and not pooling and recipe.pooling != "rank" and "Pooling" not in dict(stages):
        raise ModelError(f"{folder / MODULES_FILE}: it has no Pooling stage, so it gives no single vector")
    return recipe


def _with_stage(recipe: Recipe, kind: str, folder: Path) -> Recipe:
    match kind:
        case "Pooling":
            return replace(recipe, pooling=_pooling(folder / CONFIG_FILE, any(recipe.prompts.values())))
        case "Dense" if not recipe.normalises:
            return replace(recipe, layers=(*recipe.layers, _dense(folder)))
        case "Normalize":
            return replace(recipe, normalises=True)
        case "LogitScore":
            answers = msgspec.structs.astuple(read_json(folder / CONFIG_FILE, _Answers))
            return replace(
                recipe, pooling="rank", answers=tuple(each for each in answers if each is not None)
            )
    raise ModelError(f"{folder}: the stage {kind!r} is not supported here")


def _pooling(path: Path, has_prompts: bool) -> Pooling:
    values = read_json(path, dict[str, Any])
    flags = [
        key.removeprefix("pooling_mode_") for key in values if key.startswith("pooling_mode_") and values[key]
    ]
    modes = values.get("pooling_mode") or flags or "mean"
    mode = " and ".join(map(str, modes)) if isinstance(modes, list) else str(modes)
    if mode not in _POOLINGS:
        raise ModelError(f"{path}: pooling by {mode!r} is not supported")
    if has_prompts and not values.get("include_prompt", True):
        raise ModelError(f"{path}: pooling that leaves out the prompt is not supported")
    return _POOLINGS[mode]


def _dense(folder: Path) -> Dense:
    fields, tensors = read_json(folder / CONFIG_FILE, _Dense), Inventory(read_safetensors(folder, ())[0])
    with reading(folder):
        if fields.use_residual or fields.module_output_name not in (None, "sentence_embedding"):
            raise ModelError("only a plain Dense stage after the pooling is supported")
        return Dense.take(tensors, "linear", fields.in_features, _applies("Tanh", fields.activation_function))


def _applies(expected: str, activation: str) -> bool:
    """Whether it is the expected one, and not the identity."""
    if (name := activation.rpartition(".")[2]) not in (expected, "Identity"):
        raise ModelError(f"the activation {activation!r} is not supported")
    return name == expected


def _optional(path: Path, shape: type[T]) -> T:
    return read_json(path, shape) if path.exists() else shape()
