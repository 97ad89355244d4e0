"""What a tokenizer and a chat template are made from, whichever file described them."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Annotated, Any

import msgspec

MAX_VOCAB_SIZE = 1 << 22
TokenId = Annotated[int, msgspec.Meta(ge=0, lt=MAX_VOCAB_SIZE)]

SPACE_MARK = "▁"  # SentencePiece's
BYTE_PIECE = re.compile(r"<0x([0-9A-Fa-f]{2})>")
_VISIBLE_BYTES = [*range(33, 127), *range(161, 173), *range(174, 256)]
_HIDDEN_BYTES = [byte for byte in range(256) if byte not in _VISIBLE_BYTES]

# Byte-level vocabularies spell each byte as one visible character.
BYTE_CHARACTERS = {byte: chr(byte) for byte in _VISIBLE_BYTES} | {
    byte: chr(256 + index) for index, byte in enumerate(_HIDDEN_BYTES)
}
_CHARACTER_BYTES = {ord(character): byte for byte, character in BYTE_CHARACTERS.items()}


class AddedToken(msgspec.Struct, frozen=True):
    """A token that is matched in the text as it stands, before the rest is split and merged."""

    id: TokenId
    content: str
    special: bool = False  # a control token
    lstrip: bool = False  # swallows the white space before it
    rstrip: bool = False


@dataclass(frozen=True)
class Vocabulary:
    pipeline: str  # a tokenizer.json without added tokens or post-processing
    token_bytes: list[bytes]  # empty for an unused id
    added: list[AddedToken]
    bos: int | None
    eos: int | None
    wants_bos: bool
    stop_tokens: frozenset[int]
    templates: dict[str, str]  # by name: "default", and perhaps "tool_use"
    named_tokens: dict[str, str]  # template variables, such as bos_token
    pads_first_word: bool = False  # with a space, at the very start of a text only


def write_pipeline(model: Any, normalizer: Any, pre_tokenizer: Any) -> str:
    parts = {"model": model, "normalizer": normalizer, "pre_tokenizer": pre_tokenizer}
    return msgspec.json.encode({"version": "1.0", "added_tokens": [], **parts}).decode()


def find_steps(kind: str, component: Any) -> Iterator[dict[str, Any]]:
    """The steps of one type in a component, which may be a sequence of steps."""
    if isinstance(component, dict):
        if component.get("type") == kind:
            yield component
        component = list(component.values())
    if isinstance(component, list):
        for part in component:
            yield from find_steps(kind, part)


def spell_out(pieces: Sequence[str], added: Sequence[AddedToken], *, byte_level: bool) -> list[bytes]:
    """The bytes of text that each token stands for."""
    token_bytes = list(map(_byte_level_bytes if byte_level else _sentencepiece_bytes, pieces))
    for token in added:
        token_bytes[token.id] = token.content.encode()
    return token_bytes


def _byte_level_bytes(piece: str) -> bytes:
    try:
        return piece.translate(_CHARACTER_BYTES).encode("latin-1")
    except UnicodeEncodeError:
        return piece.encode()


def _sentencepiece_bytes(piece: str) -> bytes:
    if match := BYTE_PIECE.fullmatch(piece):
        return bytes.fromhex(match[1])
    return piece.replace(SPACE_MARK, " ").encode()
