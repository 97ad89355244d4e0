"""The tokenizer that a GGUF file's metadata describes."""

from dataclasses import replace
from enum import IntEnum
from typing import Any

import msgspec
import numpy as np

from shohin.errors import ModelError
from shohin.models.checkpoint import Notify
from shohin.models.gguf.splitters import SPLITTERS, Splitter
from shohin.models.vocabulary import SPACE_MARK, AddedToken, Vocabulary, spell_out, write_pipeline

PREFIX = "tokenizer.ggml."
TEMPLATE_KEYS = {"default": "tokenizer.chat_template", "tool_use": "tokenizer.chat_template.tool_use"}
FINE_POINTS_KEY = "tokenizer.shohin.v1"
_MAX_PIECE_LENGTH = 256  # of a SentencePiece token that merges can reach


class TokenType(IntEnum):
    NORMAL = 1
    UNKNOWN = 2
    CONTROL = 3
    USER_DEFINED = 4
    UNUSED = 5
    BYTE = 6


class FinePoints(msgspec.Struct):
    """What a tokenizer.json says of white space, where GGUF's keys cannot. It is stored as JSON."""

    normalizer: Any
    pre_tokenizer: Any
    pads_first_word: bool
    stripping: list[AddedToken]


class _Keys(msgspec.Struct):
    model: str
    tokens: list[str]
    token_type: list[int] = []
    scores: list[float] = []
    merges: list[str] = []
    pre: str | None = None
    bos_token_id: int | None = None
    eos_token_id: int | None = None
    eot_token_id: int | None = None
    eom_token_id: int | None = None
    eos_token_ids: list[int] = []  # Ollama's key, for more than those three
    unknown_token_id: int | None = None
    padding_token_id: int | None = None
    add_bos_token: bool | None = None
    add_space_prefix: bool = True

    def known(self, token: int | None) -> int | None:
        return token if token is not None and 0 <= token < len(self.tokens) else None


def has_vocabulary(metadata: dict[str, Any]) -> bool:
    return PREFIX + "tokens" in metadata


def gguf_vocabulary(metadata: dict[str, Any], notify: Notify) -> Vocabulary:
    keys = _read_keys(metadata)
    if keys.model == "gpt2":
        splitter = _splitter(keys, str(metadata.get("general.architecture")), notify)
        pipeline, wants_bos = _byte_level_pipeline(keys, splitter), splitter.wants_bos
    elif keys.model == "llama":
        pipeline, wants_bos = _sentencepiece_pipeline(keys), True
    else:
        raise ModelError(f"the tokenizer {keys.model!r} is not supported; name another with --tokenizer")

    kinds = np.array(keys.token_type)
    is_added = np.isin(kinds, (TokenType.UNKNOWN, TokenType.CONTROL, TokenType.USER_DEFINED))
    added = [
        AddedToken(token, keys.tokens[token], special=keys.token_type[token] != TokenType.USER_DEFINED)
        for token in np.flatnonzero(is_added).tolist()
    ]
    token_bytes = spell_out(keys.tokens, added, byte_level=keys.model == "gpt2")
    for token in np.flatnonzero(kinds == TokenType.UNUSED).tolist():
        token_bytes[token] = b""
    bos, eos = keys.known(keys.bos_token_id), keys.known(keys.eos_token_id)
    unknown, padding = keys.known(keys.unknown_token_id), keys.known(keys.padding_token_id)
    named = {"bos_token": bos, "eos_token": eos, "unk_token": unknown, "pad_token": padding}
    stops = (eos, *map(keys.known, (keys.eot_token_id, keys.eom_token_id, *keys.eos_token_ids)))
    vocabulary = Vocabulary(
        pipeline=pipeline,
        token_bytes=token_bytes,
        added=added,
        bos=bos,
        eos=eos,
        wants_bos=wants_bos if keys.add_bos_token is None else keys.add_bos_token,
        stop_tokens=frozenset(token for token in stops if token is not None),
        templates={name: str(metadata[key]) for name, key in TEMPLATE_KEYS.items() if key in metadata},
        named_tokens={name: keys.tokens[token] for name, token in named.items() if token is not None},
    )
    if (text := metadata.get(FINE_POINTS_KEY)) is None:
        return vocabulary
    return _refined(vocabulary, msgspec.json.decode(str(text), type=FinePoints))


def _refined(vocabulary: Vocabulary, points: FinePoints) -> Vocabulary:
    model = msgspec.json.decode(vocabulary.pipeline, type=dict[str, msgspec.Raw])["model"]
    stripping = {(token.id, token.content): token for token in points.stripping}
    return replace(
        vocabulary,
        pipeline=write_pipeline(model, points.normalizer, points.pre_tokenizer),
        added=[stripping.get((token.id, token.content), token) for token in vocabulary.added],
        pads_first_word=points.pads_first_word,
    )


def _read_keys(metadata: dict[str, Any]) -> _Keys:
    values = {
        key.removeprefix(PREFIX): value.tolist() if isinstance(value, np.ndarray) else value
        for key, value in metadata.items()
        if key.startswith(PREFIX)
    }
    keys = msgspec.convert(values, _Keys)
    keys.token_type = keys.token_type or [TokenType.NORMAL] * len(keys.tokens)
    if len(keys.token_type) != len(keys.tokens):
        raise ModelError("corrupt: its tokens and token types differ in number")
    return keys


def _splitter(keys: _Keys, architecture: str, notify: Notify) -> Splitter:
    if keys.pre in (None, "default") and architecture.startswith("qwen"):
        notify("The file names no pre-tokenizer, so Qwen's is used; --tokenizer overrides it")
        return SPLITTERS["qwen35" if architecture == "qwen35" else "qwen2"]
    if keys.pre in SPLITTERS:
        return SPLITTERS[keys.pre]
    problem = (
        "it names no pre-tokenizer" if keys.pre is None else f"its pre-tokenizer, {keys.pre!r}, is unknown"
    )
    raise ModelError(f"{problem} (tokenizer.ggml.pre); name the model's tokenizer with --tokenizer")


def _byte_level_pipeline(keys: _Keys, splitter: Splitter) -> str:
    vocab = dict(zip(keys.tokens, range(len(keys.tokens)), strict=True))
    model = {
        "type": "BPE",
        "vocab": vocab,
        "merges": keys.merges,
        "ignore_merges": splitter.keeps_whole_words,
    }
    steps: list[dict[str, Any]] = [
        {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": False}
        for pattern in splitter.patterns
    ]
    steps.append({"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False, "use_regex": False})
    normalizer = {"type": "NFC"} if splitter.composes else None
    return write_pipeline(model, normalizer, {"type": "Sequence", "pretokenizers": steps})


def _sentencepiece_pipeline(keys: _Keys) -> str:
    """SentencePiece joins the neighbours that make the best-scoring token, which is BPE ranked by score."""
    if len(keys.scores) != len(keys.tokens):
        raise ModelError("corrupt: its tokens and scores differ in number")
    scores = {
        piece: score
        for piece, score, kind in zip(keys.tokens, keys.scores, keys.token_type, strict=True)
        if kind == TokenType.NORMAL and len(piece) <= _MAX_PIECE_LENGTH
    }
    merges = [
        (piece[:cut], piece[cut:])
        for piece in sorted(scores, key=lambda piece: -scores[piece])
        for cut in range(len(piece) - 1, 0, -1)
        if piece[:cut] in scores and piece[cut:] in scores
    ]
    vocab = {piece: token for token, piece in enumerate(keys.tokens)}
    model = {"type": "BPE", "vocab": vocab, "merges": merges, "byte_fallback": True, "fuse_unk": True}
    if TokenType.UNKNOWN in keys.token_type:
        model["unk_token"] = keys.tokens[keys.token_type.index(TokenType.UNKNOWN)]
    steps: list[dict[str, Any]] = (
        [{"type": "Prepend", "prepend": SPACE_MARK}] if keys.add_space_prefix else []
    )
    steps.append({"type": "Replace", "pattern": {"String": " "}, "content": SPACE_MARK})
    return write_pipeline(model, {"type": "Sequence", "normalizers": steps}, None)
