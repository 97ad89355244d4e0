"""Loading an encoder: its network, tokenizer and head."""

from collections import Counter
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal

import numpy as np

from shohin import host
from shohin.errors import ModelError
from shohin.kernels.backend import Progress, no_progress
from shohin.kernels.formats import FORMATS
from shohin.kernels.weights import dequantize
from shohin.models.architectures import assemble
from shohin.models.architectures.bert import Bert, BertConfig
from shohin.models.architectures.encoding import EncoderNetwork
from shohin.models.architectures.qwen3_encoder import Qwen3Encoder
from shohin.models.checkpoint import Checkpoint, Config, Notify, Tensor
from shohin.models.encoders.contents import Contents, read_contents
from shohin.models.encoders.head import Dense, Head, Pooling, Recipe
from shohin.models.encoders.vocabulary import Frame
from shohin.models.files import reading
from shohin.models.inventory import Inventory
from shohin.models.sources import Source, find_model, model_name
from shohin.models.tokenizer import Tokenizer

Task = Literal["embed", "rerank"]

# The prompt that Qwen3-Reranker was trained on, either side of the question.
_JUDGE = "Judge whether the Document meets the requirements based on the Query and the Instruct provided."
_SYSTEM = f'{_JUDGE} Note that the answer can only be "yes" or "no".'
_BEFORE_QUESTION = f"<|im_start|>system\n{_SYSTEM}<|im_end|>\n<|im_start|>user\n"
_AFTER_QUESTION = "<|im_end|>\n<|im_start|>assistant\n<think>\n\n</think>\n\n"


@dataclass(frozen=True, eq=False)
class EncoderModel:
    name: str
    path: Path
    config: BertConfig | Config
    tensors: dict[str, Tensor]
    network: EncoderNetwork
    tokenizer: Tokenizer
    frame: Frame
    recipe: Recipe
    head: Head

    @property
    def task(self) -> Task:
        return "rerank" if self.recipe.pooling == "rank" else "embed"

    @property
    def is_judge(self) -> bool:
        """Whether it scores by answering a question about a pair, which it reads as one text."""
        return self.task == "rerank" and isinstance(self.config, Config)

    @property
    def dimensions(self) -> int:
        return len(self.head.layers[-1].weight) if self.head.layers else self.config.hidden_size

    @property
    def most_tokens(self) -> int:
        """That the network can read, which may be more than the model is meant for."""
        window = self.config.sliding_window if isinstance(self.config, Config) else None
        return min(self.config.context_length, window or self.config.context_length)

    @property
    def context_length(self) -> int:
        return min(self.most_tokens, self.recipe.context_length or self.most_tokens)

    @property
    def weight_bytes(self) -> int:
        return sum(tensor.nbytes for tensor in self.tensors.values())

    def describe(self) -> dict[str, Any]:
        """Facts for people, as JSON values."""
        return {
            "name": self.name,
            "path": str(self.path),
            "architecture": self.config.architecture,
            "task": self.task,
            "parameters": sum(each.weight.rows * each.weight.columns for each in self.tensors.values()),
            "weight_bytes": self.weight_bytes,
            "formats": dict(Counter(tensor.format for tensor in self.tensors.values()).most_common()),
            "layers": self.config.layers,
            "hidden_size": self.config.hidden_size,
            "heads": self.config.heads,
            "vocab_size": self.tokenizer.vocab_size,
            "context_length": self.context_length,
            "pooling": self.recipe.pooling,
            "dimensions": self.dimensions,
        }


def load_encoder(
    source: Source,
    *,
    pooling: Pooling | None = None,
    quantize: bool = False,
    progress: Progress = no_progress,
    notify: Notify = lambda line: None,
) -> EncoderModel:
    """Open a GGUF file, a folder or a hub id. Everything is checked here, but no large matrix is read.

    `quantize` turns the blocks' matrices of floats into Q8_0.
    """
    path = find_model(source, progress, notify, lambda path, *reports: read_contents(path, pooling, *reports))
    contents = read_contents(path, pooling, progress, notify)
    if quantize:
        contents = contents._replace(tensors=_quantized(contents.tensors))
    with reading(path):
        model = _build(model_name(source, path), path, contents)
    del contents
    host.release_free_memory()
    return model


def _quantized(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    form = FORMATS["Q8_0"]
    return tensors | {
        name: replace(tensor, format=form.name, weight=form.quantize(tensor.weight))
        for name, tensor in tensors.items()
        if name.startswith("blk.")
        and len(tensor.shape) == 2
        and tensor.weight.layout.bits >= 16
        and tensor.shape[1] % form.block_size == 0
    }


def _build(name: str, path: Path, contents: Contents) -> EncoderModel:
    config, tensors, vocabulary, frame, recipe, template = contents
    body = {key: tensor for key, tensor in tensors.items() if not key.startswith(("cls.", "output."))}
    network = _network(config, body)
    tokenizer = Tokenizer(vocabulary, network.words.rows)
    if recipe.pooling != "rank":
        head = Head(recipe.pooling, recipe.layers)
    elif isinstance(config, BertConfig):
        head = Head("first", _bert_classifier(Inventory(tensors), config.hidden_size))
    else:
        if template and _JUDGE not in template:
            raise ModelError("its prompt is not Qwen3-Reranker's, which is the one supported")
        before, after = (
            tokenizer.encode(text, parse_control=True) for text in (_BEFORE_QUESTION, _AFTER_QUESTION)
        )
        frame, recipe = Frame(tuple(before), (), tuple(after)), replace(recipe, sigmoid=True)
        head = Head("last", (_odds(tensors, config.hidden_size, recipe.answers or _answers(tokenizer)),))
    widths = [config.hidden_size, *(len(layer.weight) for layer in head.layers)]
    if widths[:-1] != [layer.weight.shape[1] for layer in head.layers]:
        raise ModelError("a Dense stage does not fit what comes before it")
    if any(token >= tokenizer.vocab_size for token in (*frame.before, *frame.between, *frame.after)):
        raise ModelError("the tokenizer adds a token that the model does not have")
    return EncoderModel(name, path, config, body, network, tokenizer, frame, recipe, head)


def _network(config: BertConfig | Config, tensors: dict[str, Tensor]) -> EncoderNetwork:
    if isinstance(config, BertConfig):
        return Bert(config, Inventory(tensors))
    if (checkpoint := Checkpoint(config, tensors)).is_rotated:
        raise ModelError("an encoder with rotated weights is not supported")
    return Qwen3Encoder(assemble(checkpoint))


def _bert_classifier(tensors: Inventory, hidden: int) -> tuple[Dense, Dense]:
    score = _score_rows(tensors, hidden, most=1)
    if "cls.weight" not in tensors:
        raise ModelError(
            "its pooler is missing, so its scores would be wrong. llama.cpp's converter drops it; "
            "use the model's own folder"
        )
    return Dense.take(tensors, "cls", hidden, tanh=True), score


def _score_rows(tensors: Inventory, hidden: int, most: int) -> Dense:
    if "cls.output.weight" not in tensors:
        raise ModelError("it has no classifier, so it cannot rerank")
    score = Dense.take(tensors, "cls.output", hidden)
    if len(score.weight) > most:
        raise ModelError(f"it tells {len(score.weight)} classes apart, where a reranker gives one score")
    return score


def _answers(tokenizer: Tokenizer) -> tuple[int, ...]:
    tokens = (*tokenizer.encode("yes"), *tokenizer.encode("no"))
    if len(tokens) != 2:
        raise ModelError('it cannot rerank, since "yes" and "no" are not one token each')
    return tokens


def _odds(tensors: dict[str, Tensor], hidden: int, answers: tuple[int, ...]) -> Dense:
    """The logit of yes, less that of no. Their rows are the decoder's head's, unless a file has its own."""
    if "cls.output.weight" in tensors:
        rows = _score_rows(Inventory(tensors), hidden, most=2).weight
    else:
        head = tensors.get("output.weight", tensors["token_embd.weight"]).weight
        if max(answers) >= head.rows or head.columns != hidden:
            raise ModelError("its head has no rows for the answers that it scores by")
        rows = np.vstack([dequantize(head.layout, head.read(token, token + 1)) for token in answers])
    return Dense(rows[:1] - rows[1:].sum(axis=0), np.zeros(1, np.float32))
