"""A tokenizer and its chat templates, as GGUF metadata."""

from typing import Any

import msgspec
import numpy as np

from shohin.errors import ModelError
from shohin.models.gguf.splitters import GPT2_WORDS, SPLITTERS
from shohin.models.gguf.vocabulary import (
    FINE_POINTS_KEY,
    PREFIX,
    TEMPLATE_KEYS,
    FinePoints,
    TokenType,
    gguf_vocabulary,
    has_vocabulary,
)
from shohin.models.tokenizer import Tokenizer
from shohin.models.vocabulary import BYTE_PIECE, Vocabulary, find_steps

_PROBE = "It's 2026: I'LL pay $1234.50!\r\n\n\tif (x)  {  return the hello; }\n盆栽 Привет cafe\u0301 👍🏽 "


class _Bpe(msgspec.Struct):
    vocab: dict[str, int]
    merges: list[str | tuple[str, str]] = []
    byte_fallback: bool = False
    unk_token: str | None = None


class _Pipeline(msgspec.Struct):
    model: _Bpe
    normalizer: Any = None
    pre_tokenizer: Any = None


def vocabulary_metadata(vocabulary: Vocabulary, vocab_size: int, old: dict[str, Any]) -> dict[str, Any]:
    """If `vocabulary` was read from the metadata `old`, its keys are kept as they are."""
    original = Tokenizer(vocabulary, vocab_size)
    if has_vocabulary(old):
        metadata = {key: value for key, value in old.items() if key.startswith("tokenizer.")}
        if metadata[PREFIX + "model"] == "gpt2" and metadata.get(PREFIX + "pre") in (None, "default"):
            metadata[PREFIX + "pre"] = _splitter_name(_pipeline(vocabulary).pre_tokenizer)  # as was assumed
    else:
        metadata = _describe(vocabulary, vocab_size)
    templates = vocabulary.templates
    metadata |= {key: templates[name] for name, key in TEMPLATE_KEYS.items() if name in templates}
    written = Tokenizer(gguf_vocabulary(metadata, lambda line: None), vocab_size)
    if written.encode(_PROBE) != original.encode(_PROBE):
        raise ModelError("GGUF cannot describe its tokenizer: the same text would give other tokens")
    spaced = " a" + "".join(f" {token.content} b{token.content}c" for token in vocabulary.added)
    if written.encode(spaced, parse_control=True) != original.encode(spaced, parse_control=True):
        metadata[FINE_POINTS_KEY] = msgspec.json.encode(_fine_points(vocabulary)).decode()
    return metadata


def _fine_points(vocabulary: Vocabulary) -> FinePoints:
    pipeline, stripping = (
        _pipeline(vocabulary),
        [each for each in vocabulary.added if each.lstrip or each.rstrip],
    )
    return FinePoints(pipeline.normalizer, pipeline.pre_tokenizer, vocabulary.pads_first_word, stripping)


def _pipeline(vocabulary: Vocabulary) -> _Pipeline:
    return msgspec.json.decode(vocabulary.pipeline, type=_Pipeline)


def _describe(vocabulary: Vocabulary, vocab_size: int) -> dict[str, Any]:
    pipeline = _pipeline(vocabulary)
    model = pipeline.model
    tokens, kinds = _tokens(model, vocabulary, vocab_size)
    merges = [merge if isinstance(merge, str) else " ".join(merge) for merge in model.merges]
    if model.byte_fallback:
        keys = {"model": "llama", "pre": "default", "scores": _scores(tokens, merges)}
        keys["add_space_prefix"] = vocabulary.pads_first_word or _prepends_space(pipeline)
    else:
        keys = {"model": "gpt2", "pre": _splitter_name(pipeline.pre_tokenizer), "merges": merges}
    ids = {token: index for index, token in enumerate(tokens)}
    stops = sorted(token for token in vocabulary.stop_tokens if 0 <= token < vocab_size)
    special = {
        "bos": vocabulary.bos,
        "eos": vocabulary.eos,
        "unknown": ids.get(vocabulary.named_tokens.get("unk_token", "")),
        "padding": ids.get(vocabulary.named_tokens.get("pad_token", "")),
        **dict(zip(("eot", "eom"), [stop for stop in stops if stop != vocabulary.eos], strict=False)),
    }
    if not set(stops) <= {special.get(name) for name in ("eos", "eot", "eom")}:
        keys["eos_token_ids"] = np.array(stops, np.int32)
    keys |= {"tokens": tokens, "token_type": kinds, "add_bos_token": vocabulary.wants_bos}
    keys |= {
        f"{name}_token_id": token
        for name, token in special.items()
        if token is not None and 0 <= token < vocab_size
    }
    return {PREFIX + key: value for key, value in keys.items()}


def _tokens(model: _Bpe, vocabulary: Vocabulary, vocab_size: int) -> tuple[list[str], Any]:
    """llama.cpp wants a distinct token for each row of the embedding, so the gaps are padded."""
    known = {token: (piece, TokenType.NORMAL) for piece, token in model.vocab.items()}
    for added in vocabulary.added:
        known[added.id] = added.content, TokenType.CONTROL if added.special else TokenType.USER_DEFINED
    if model.byte_fallback:
        for piece, token in model.vocab.items():
            if piece == model.unk_token or BYTE_PIECE.fullmatch(piece):
                known[token] = piece, TokenType.UNKNOWN if piece == model.unk_token else TokenType.BYTE
    is_used = dict(enumerate(vocabulary.token_bytes)).get
    rows = [known[n] if is_used(n) else (f"[PAD{n}]", TokenType.UNUSED) for n in range(vocab_size)]
    return [piece for piece, _ in rows], np.array([kind for _, kind in rows], np.int32)


def _scores(tokens: list[str], merges: list[str]) -> Any:
    """tokenizer.json has no SentencePiece scores, but it ranks the merges by them."""
    ranks: dict[str, int] = {}
    for merge in merges:
        ranks.setdefault(merge.replace(" ", ""), len(ranks))
    return np.array([-ranks.get(token, len(ranks)) for token in tokens], np.float32)


def _prepends_space(pipeline: _Pipeline) -> bool:
    return any(find_steps("Prepend", pipeline.normalizer)) or any(
        step.get("prepend_scheme") != "never" and step.get("add_prefix_space", True)
        for step in find_steps("Metaspace", pipeline.pre_tokenizer)
    )


def _splitter_name(pre_tokenizer: Any) -> str:
    patterns = (
        *(r"\p{N}" for step in find_steps("Digits", pre_tokenizer) if step.get("individual_digits")),
        *(step["pattern"].get("Regex") for step in find_steps("Split", pre_tokenizer)),
        *(GPT2_WORDS for step in find_steps("ByteLevel", pre_tokenizer) if step.get("use_regex", True)),
    )
    for name, splitter in SPLITTERS.items():
        if splitter.patterns == patterns:
            return name
    raise ModelError("its tokenizer cuts text into words in a way for which no GGUF name is known")
