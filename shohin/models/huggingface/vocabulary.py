"""The tokenizer that tokenizer.json and the files beside it describe."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any, Literal, TypeVar

import msgspec

from shohin.errors import ModelError
from shohin.models.files import read_json, read_text, reading
from shohin.models.profiles import GENERATION_FILE
from shohin.models.vocabulary import AddedToken, TokenId, Vocabulary, find_steps, spell_out, write_pipeline

T = TypeVar("T")

TOKENIZER_FILE = "tokenizer.json"
TOKENIZER_CONFIG_FILE = "tokenizer_config.json"
_TEMPLATE_FILES = {"default": "chat_template.jinja", "tool_use": "additional_chat_templates/tool_use.jinja"}
TOKENIZER_FILES = (
    TOKENIZER_FILE,
    TOKENIZER_CONFIG_FILE,
    "special_tokens_map.json",
    GENERATION_FILE,
    *_TEMPLATE_FILES.values(),
    "chat_template.json",
)
_NAMED_TOKENS = ("bos_token", "eos_token", "unk_token", "pad_token")


class _Pipeline(msgspec.Struct):
    model: msgspec.Raw
    added_tokens: list[AddedToken] = []
    normalizer: dict[str, Any] | None = None
    pre_tokenizer: dict[str, Any] | None = None
    post_processor: dict[str, Any] | None = None
    decoder: dict[str, Any] | None = None


class _Bpe(msgspec.Struct):
    vocab: dict[str, TokenId]
    type: Literal["BPE"] = "BPE"


class _Token(msgspec.Struct):
    content: str
    special: bool = False
    lstrip: bool = False
    rstrip: bool = False


class _NamedTemplate(msgspec.Struct):
    name: str
    template: str


class _Settings(msgspec.Struct):
    """tokenizer_config.json; special_tokens_map.json and chat_template.json each have some of its fields."""

    bos_token: str | _Token | None = None
    eos_token: str | _Token | None = None
    unk_token: str | _Token | None = None
    pad_token: str | _Token | None = None
    added_tokens_decoder: dict[TokenId, _Token] = {}
    chat_template: str | list[_NamedTemplate] | None = None


class _Stops(msgspec.Struct):
    eos_token_id: int | list[int] | None = None
    text_config: "_Stops | None" = None


def folder_vocabulary(path: Path) -> Vocabulary:
    """`path` is a tokenizer.json."""
    folder, pipeline = path.parent, read_json(path, _Pipeline)
    settings = _optional(folder / TOKENIZER_CONFIG_FILE, _Settings)
    named = _named_tokens(_optional(folder / "special_tokens_map.json", _Settings)) | _named_tokens(settings)
    listed = {
        token: AddedToken(token, **msgspec.structs.asdict(fields))
        for token, fields in settings.added_tokens_decoder.items()
    }
    added = list((listed | {token.id: token for token in pipeline.added_tokens}).values())
    with reading(path):
        ids = msgspec.json.decode(pipeline.model, type=_Bpe).vocab
        byte_level = any(find_steps("ByteLevel", [pipeline.pre_tokenizer, pipeline.decoder]))
        if not byte_level and not any(find_steps("ByteFallback", pipeline.decoder)):
            raise ModelError("only byte-level and SentencePiece BPE tokenizers are supported")
    pieces = [""] * (1 + max([*ids.values(), *(token.id for token in added)], default=0))
    for piece, token in ids.items():
        pieces[token] = piece
    ids.update((token.content, token.id) for token in added)
    bos, eos = (ids.get(named[name]) if name in named else None for name in ("bos_token", "eos_token"))

    # The pipeline sees each stretch between added tokens on its own, and cannot tell which came first.
    first_only = [
        s for s in find_steps("Metaspace", pipeline.pre_tokenizer) if s.get("prepend_scheme") == "first"
    ]
    for step in first_only:
        step["prepend_scheme"] = "never"
    leading = ids.get(_leading_token(pipeline.post_processor))
    return Vocabulary(
        pipeline=write_pipeline(pipeline.model, pipeline.normalizer, pipeline.pre_tokenizer),
        token_bytes=spell_out(pieces, added, byte_level=byte_level),
        added=added,
        bos=bos if leading is None else leading,
        eos=eos,
        wants_bos=leading is not None,  # as in transformers, whatever add_bos_token says
        stop_tokens=frozenset(token for token in (eos, *_configured_stops(folder)) if token is not None),
        templates=folder_templates(folder),
        named_tokens=named,
        pads_first_word=bool(first_only),
    )


def folder_templates(folder: Path) -> dict[str, str]:
    paths = {name: folder / file for name, file in _TEMPLATE_FILES.items()}
    files = {name: read_text(path) for name, path in paths.items() if path.exists()}
    return files if "default" in files else _listed_templates(folder) | files


def _listed_templates(folder: Path) -> dict[str, str]:
    for name in (TOKENIZER_CONFIG_FILE, "chat_template.json"):
        if found := _optional(folder / name, _Settings).chat_template:
            return {"default": found} if isinstance(found, str) else {t.name: t.template for t in found}
    return {}


def _optional(path: Path, shape: type[T]) -> T:
    return read_json(path, shape) if path.exists() else shape()


def _named_tokens(settings: _Settings) -> dict[str, str]:
    tokens = {name: getattr(settings, name) for name in _NAMED_TOKENS}
    return {name: getattr(token, "content", token) for name, token in tokens.items() if token}


def _configured_stops(folder: Path) -> Iterator[int | None]:
    for name in (GENERATION_FILE, "config.json"):
        stops = _optional(folder / name, _Stops)
        for found in (stops.eos_token_id, (stops.text_config or stops).eos_token_id):
            yield from found if isinstance(found, list) else [found]


def _leading_token(post_processor: Any) -> Any:
    """The text of the token that the post-processor puts before a prompt, if it puts one."""
    for step in find_steps("TemplateProcessing", post_processor):
        match step.get("single"):
            case [{"SpecialToken": {"id": str(text)}}, *_]:
                return text
    return None
