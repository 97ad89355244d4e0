"""model.json, and the pieces that it names. static/engine/types.d.ts has the same shapes."""

import hashlib
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from shohin.kernels.backend import Progress
from shohin.kernels.cpu.abi import Address
from shohin.kernels.wasm.machine import Machine
from shohin.kernels.weights import Bytes
from shohin.models import ChatTemplate, Model
from shohin.models.vocabulary import Vocabulary
from shohin.runtime.language import Language
from shohin.sampling import SamplingOptions

VERSION = 1
PIECE_BYTES = 4 << 20  # Cloudflare Pages, the strictest of the common hosts, takes 25 MiB


def write_model(
    folder: Path,
    model: Model,
    template: ChatTemplate,
    vocabulary: Vocabulary,
    machine: Machine,
    progress: Progress,
) -> dict[str, Any]:
    """Write the pieces into `folder`, and give the manifest."""
    folder.mkdir()

    def write(content: bytes) -> dict[str, Any]:
        digest = hashlib.sha256(content).hexdigest()
        (folder / f"{digest}.bin").write_bytes(content)
        return {"sha256": digest, "bytes": len(content)}

    image: list[dict[str, Any]] = []
    contents = list(machine.memory.contents())
    total = sum(len(part) for _, part in contents)
    for parts in _in_pieces(contents):
        places = [(address, len(part)) for address, part in parts]
        image.append(write(b"".join(part.data for _, part in parts)) | {"places": places})
        progress("Writing the site", sum(piece["bytes"] for piece in image), total)
    (pipeline, lines), tokenizer = _split_pipeline(vocabulary), model.tokenizer
    spellings = [
        b"" if token in tokenizer.control_tokens else data for token, data in enumerate(tokenizer.token_bytes)
    ]
    return {
        "version": VERSION,
        "name": model.name,
        "map": machine.map,
        "code": [
            write(b"".join(modules)) | {"simd": simd, "ends": np.cumsum(list(map(len, modules))).tolist()}
            for simd, modules in machine.modules.items()
        ],
        "image": image,
        "pipeline": pipeline,
        "vocabulary": [write(lines[at : at + PIECE_BYTES]) for at in range(0, len(lines), PIECE_BYTES)],
        "spellings": write(np.array(list(map(len, spellings)), "<u2").tobytes() + b"".join(spellings)),
        "language": _language(model, template, vocabulary),
        "profiles": {
            name: model.profiles.settle(SamplingOptions(), is_thinking=name == "thinking")
            for name in ("thinking", "otherwise")
        },
        "ranges": _ranges(),
    }


def _in_pieces(contents: Iterable[tuple[Address, Bytes]]) -> Iterator[list[tuple[Address, Bytes]]]:
    parts, room = [], PIECE_BYTES
    for address, rest in contents:
        while len(rest):
            parts.append((address, part := rest[:room]))
            address, rest, room = address + len(part), rest[room:], room - len(part)
            if not room:
                yield parts
                parts, room = [], PIECE_BYTES
    if parts:
        yield parts


def _split_pipeline(vocabulary: Vocabulary) -> tuple[dict[str, Any], bytes]:
    """A tokenizer.json without its tokens and merges, and those as lines that JavaScript finds sorted.

    A line is a token or a pair in JSON, and then its id or rank.
    """
    pipeline = msgspec.json.decode(vocabulary.pipeline)
    bpe = pipeline["model"]
    ids, unknown = bpe["vocab"], bpe.get("unk_token")
    ranks = {
        tuple(pair.split(" ") if isinstance(pair, str) else pair): rank
        for rank, pair in enumerate(bpe["merges"])
    }
    lines = [f"{msgspec.json.encode(key).decode()}{number}\n" for key, number in (ids | ranks).items()]
    bpe.update(type="BPE", vocab={unknown: ids[unknown]} if unknown in ids else {}, merges=[])
    return pipeline, "".join(sorted(lines, key=lambda line: line.encode("utf-16-be"))).encode()


def _language(model: Model, template: ChatTemplate, vocabulary: Vocabulary) -> dict[str, Any]:
    tokenizer, language = model.tokenizer, Language.of(model)
    return {
        "template": template.source,
        "namedTokens": template.named_tokens,
        "added": list(tokenizer.added_tokens.values()),
        "quoted": sorted(template.quoted_tokens),
        "quotedInReplies": sorted(template.quoted_reply_tokens),
        "bos": vocabulary.bos if vocabulary.wants_bos else None,
        "padsFirstWord": vocabulary.pads_first_word,
        "padsText": language.pads_text,
        "longestToken": max(map(len, tokenizer.token_bytes)),
        "stopTokens": sorted(model.stop_tokens),
        "thinkOpen": None if language.think_close is None else language.think_open,
        "thinkClose": language.think_close,
    }


def _ranges() -> dict[str, Any]:
    """Of the options that are numbers, as JSON Schema."""
    fields = msgspec.json.schema(SamplingOptions)["$defs"]["SamplingOptions"]["properties"]
    others = {"seed": {"type": "integer"}, "max_tokens": {"type": "integer", "minimum": 1}}
    return {name: field["anyOf"][0] for name, field in fields.items()} | others
