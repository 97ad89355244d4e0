"""The WordPiece and Unigram tokenizers of encoders, and the tokens that they put round a text."""

import base64
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import msgspec
import numpy as np

from shohin.errors import ModelError
from shohin.models.checkpoint import Notify
from shohin.models.files import read_json, reading
from shohin.models.gguf.vocabulary import PREFIX, TokenType, gguf_vocabulary
from shohin.models.huggingface.vocabulary import folder_vocabulary
from shohin.models.tokenizer import PLAIN_MARK
from shohin.models.vocabulary import SPACE_MARK, AddedToken, TokenId, Vocabulary, find_steps, write_pipeline

_CONTROL = (TokenType.CONTROL, TokenType.UNKNOWN)


class Frame(NamedTuple):
    """The tokens before a text, between the two of a pair, and after."""

    before: tuple[int, ...] = ()
    between: tuple[int, ...] = ()
    after: tuple[int, ...] = ()
    is_typed: bool = False  # a pair's second text has type 1


class _Pipeline(msgspec.Struct):
    model: dict[str, msgspec.Raw]
    added_tokens: list[AddedToken] = []
    normalizer: Any = None
    pre_tokenizer: Any = None
    post_processor: Any = None


class _Place(msgspec.Struct):
    id: str
    type_id: int


class _Special(msgspec.Struct):
    ids: list[TokenId]


class _Template(msgspec.Struct):
    single: list[dict[str, _Place]]
    pair: list[dict[str, _Place]]
    special_tokens: dict[str, _Special]


class _Marks(msgspec.Struct):
    cls: tuple[str, TokenId]
    sep: tuple[str, TokenId]


class _Keys(msgspec.Struct):
    """The ids' defaults are llama.cpp's for WordPiece."""

    model: str
    tokens: list[str]
    token_type: list[int]
    scores: list[float] = []
    bos_token_id: TokenId = 101
    cls_token_id: TokenId | None = None
    seperator_token_id: TokenId | None = None  # GGUF's spelling
    eos_token_id: TokenId = 102
    unknown_token_id: TokenId = 100
    lowercase: bool = msgspec.field(name="normalizer.lowercase", default=True)
    strip_accents: bool | None = msgspec.field(name="normalizer.strip_accents", default=None)
    precompiled_charsmap: list[Annotated[int, msgspec.Meta(ge=-128, lt=256)]] = []
    add_space_prefix: bool = False


def read_tokenizer(path: Path) -> tuple[Vocabulary, Frame]:
    """`path` is a tokenizer.json."""
    pipeline = read_json(path, _Pipeline)
    with reading(path):
        frame = _frame(pipeline.post_processor)
        if "merges" not in pipeline.model:
            return _folder_vocabulary(pipeline), frame
    return folder_vocabulary(path), frame


def gguf_tokenizer(metadata: dict[str, Any], notify: Notify) -> tuple[Vocabulary, Frame]:
    """For the BERT family."""
    values = {
        key.removeprefix(PREFIX): value.tolist() if isinstance(value, np.ndarray) else value
        for key, value in metadata.items()
        if key.startswith(PREFIX)
    }
    keys = msgspec.convert(values, _Keys)
    if len(keys.token_type) != len(keys.tokens) or (
        keys.model == "t5" and len(keys.scores) != len(keys.tokens)
    ):
        raise ModelError("corrupt: its tokens, their types and their scores differ in number")
    first = keys.bos_token_id if keys.cls_token_id is None else keys.cls_token_id
    last = keys.eos_token_id if keys.seperator_token_id is None else keys.seperator_token_id
    if keys.model == "bert":
        return _gguf_word_pieces(keys), _bert_frame(first, last)
    vocabulary = _gguf_unigrams(keys) if keys.model == "t5" else gguf_vocabulary(metadata, notify)
    return vocabulary, _roberta_frame(first, last)


def _bert_frame(first: int, last: int) -> Frame:
    return Frame((first,), (last,), (last,), is_typed=True)


def _roberta_frame(first: int, last: int) -> Frame:
    return Frame((first,), (last, last), (last,))


def _frame(post_processor: Any) -> Frame:
    for kind, make in ("BertProcessing", _bert_frame), ("RobertaProcessing", _roberta_frame):
        for step in find_steps(kind, post_processor):
            marks = msgspec.convert(step, _Marks)
            return make(marks.cls[1], marks.sep[1])
    for step in find_steps("TemplateProcessing", post_processor):
        template = msgspec.convert(step, _Template)
        single, pair = (
            _between_texts(each, template.special_tokens) for each in (template.single, template.pair)
        )
        if len(single) != 2:
            raise ModelError("its post-processor does not place one text")
        is_typed = any(place.type_id for piece in template.pair for place in piece.values())
        return Frame(single[0], pair[1] if len(pair) == 3 else (), single[1], is_typed)
    return Frame()


def _between_texts(pieces: list[dict[str, _Place]], special: Mapping[str, _Special]) -> list[tuple[int, ...]]:
    runs: list[tuple[int, ...]] = [()]
    for piece in pieces:
        if (token := piece.get("SpecialToken")) is None:
            runs.append(())
        elif token.id in special:
            runs[-1] += tuple(special[token.id].ids)
        else:
            raise ModelError(f"its post-processor does not define {token.id!r}")
    return runs


def _folder_vocabulary(pipeline: _Pipeline) -> Vocabulary:
    model: dict[str, Any] = dict(pipeline.model)
    vocab = msgspec.json.decode(model.get("vocab", b""), type=dict[str, TokenId] | list[tuple[str, float]])
    if isinstance(vocab, list):
        model |= {"type": "Unigram", "vocab": _without_control_tokens(vocab, pipeline.added_tokens)}
    size = len(vocab) if isinstance(vocab, list) else 1 + max(vocab.values(), default=0)
    return _vocabulary(
        {"type": "WordPiece"} | model,
        size,
        pipeline.added_tokens,
        pipeline.normalizer,
        pipeline.pre_tokenizer,
    )


def _gguf_word_pieces(keys: _Keys) -> Vocabulary:
    """GGUF marks the piece that starts a word, where WordPiece marks those that continue one."""
    added, pieces = _added(keys), [t[1:] if t.startswith(SPACE_MARK) else f"##{t}" for t in keys.tokens]
    for token in added:
        pieces[token.id] = token.content
    if keys.unknown_token_id >= len(pieces):
        raise ModelError("corrupt: its unknown token is not in its vocabulary")
    model = {
        "type": "WordPiece",
        "vocab": {piece: token for token, piece in enumerate(pieces)},
        "unk_token": pieces[keys.unknown_token_id],
        "continuing_subword_prefix": "##",
        "max_input_chars_per_word": 100,
    }
    normalizer = {
        "type": "BertNormalizer",
        "clean_text": True,
        "handle_chinese_chars": True,
        "lowercase": keys.lowercase,
        "strip_accents": keys.strip_accents,
    }
    return _vocabulary(model, len(pieces), added, normalizer, {"type": "BertPreTokenizer"})


def _gguf_unigrams(keys: _Keys) -> Vocabulary:
    added = _added(keys)
    vocab = _without_control_tokens(list(zip(keys.tokens, keys.scores, strict=True)), added)
    charsmap = base64.b64encode(bytes(byte & 0xFF for byte in keys.precompiled_charsmap)).decode()
    normalizer = {"type": "Precompiled", "precompiled_charsmap": charsmap} if charsmap else None
    scheme = "always" if keys.add_space_prefix else "never"
    spaces = {"type": "Metaspace", "replacement": SPACE_MARK, "prepend_scheme": scheme, "split": True}
    steps = [{"type": "WhitespaceSplit"}, spaces] if keys.add_space_prefix else [spaces]
    model = {"type": "Unigram", "vocab": vocab, "unk_id": keys.unknown_token_id}
    return _vocabulary(model, len(vocab), added, normalizer, {"type": "Sequence", "pretokenizers": steps})


def _added(keys: _Keys) -> list[AddedToken]:
    return [
        AddedToken(token, keys.tokens[token].removeprefix(SPACE_MARK), special=kind in _CONTROL)
        for token, kind in enumerate(keys.token_type)
        if kind in (*_CONTROL, TokenType.USER_DEFINED)
    ]


def _without_control_tokens(
    vocab: list[tuple[str, float]], added: Sequence[AddedToken]
) -> list[tuple[str, float]]:
    """Unigram would find "</s>" in a user's text like any other piece, so it is spelt as no text is."""
    control = {token.content for token in added if token.special}
    return [(PLAIN_MARK + piece if piece in control else piece, score) for piece, score in vocab]


def _vocabulary(
    model: Any, size: int, added: list[AddedToken], normalizer: Any, pre_tokenizer: Any
) -> Vocabulary:
    """An encoder never turns ids into text, so `token_bytes` tells only which ids there are."""
    return Vocabulary(
        pipeline=write_pipeline(model, normalizer, pre_tokenizer),
        token_bytes=[b"?"] * max([size, *(token.id + 1 for token in added)]),
        added=added,
        bos=None,
        eos=None,
        wants_bos=False,
        stop_tokens=frozenset(),
        templates={},
        named_tokens={},
    )
