"""Names of models on the hub: ids such as owner/repo@revision:Q8_0, and the Bonsai family's short names."""

import re
from typing import NamedTuple
from urllib.parse import unquote

from shohin.errors import ModelError

_WORD = r"\w[\w.-]*"
_HUB_ID = re.compile(rf"({_WORD}/{_WORD})(?:@({_WORD}(?:/{_WORD})*))?(?::(.+))?", re.ASCII)
_HOST = re.compile(r"(?:https?://)?(?:www\.)?(?:hf|huggingface)\.co/", re.IGNORECASE)
_PAGE = re.compile(rf"({_WORD}/{_WORD})/(?:tree|blob|resolve)/({_WORD})(?:/(.+))?", re.ASCII)
_SHORT_NAME = re.compile(r"((?:ternary-)?bonsai(?:-[\d.]+)?)(?::([^:-]*)(?:[:-](.+))?)?")
_FILE_SUFFIXES = (".gguf", ".safetensors", ".json")

_FAMILIES = {  # how their repositories' names start, and their sizes
    "bonsai": ("Bonsai", ("1.7b", "4b", "8b", "27b")),
    "ternary-bonsai": ("Ternary-Bonsai", ("1.7b", "4b", "8b", "27b")),
    "bonsai-2": ("Ternary-Bonsai-2", ("2b", "4b", "9b", "27b")),
    "bonsai-2.5": ("Ternary-Bonsai-2.5", ("27b",)),
}
SHORT_NAMES = {
    f"{family}:{size}": f"prism-ml/{stem}-{size.upper()}-gguf"
    for family, (stem, sizes) in _FAMILIES.items()
    for size in sizes
}


class HubId(NamedTuple):
    repo: str
    revision: str | None
    selector: str | None  # a GGUF file's name, or its quantization

    def __str__(self) -> str:
        return (
            self.repo
            + (f"@{self.revision}" if self.revision else "")
            + (f":{self.selector}" if self.selector else "")
        )


def parse_hub_id(text: str) -> HubId | None:
    if match := _SHORT_NAME.fullmatch(text.lower()):
        family, size, selector = match.groups()
        name = f"{family.replace('ternary-bonsai-', 'bonsai-')}:{size}"
        if name not in SHORT_NAMES:
            raise ModelError(f"{text!r} is not a file, a folder or one of {', '.join(SHORT_NAMES)}")
        return HubId(SHORT_NAMES[name], None, selector)
    if host := _HOST.match(text):
        return _parse_address(unquote(text[host.end() :].partition("?")[0]).rstrip("/"))
    return _parse_id(text)


def _parse_address(path: str) -> HubId | None:
    """What follows the hub's host, in a name as Ollama writes it or in the address of a page."""
    if not (page := _PAGE.fullmatch(path)):
        return _parse_id(path.removesuffix(":latest"))
    repo, revision, file = page.groups()
    return HubId(repo, None if revision == "main" else revision, file)


def _parse_id(text: str) -> HubId | None:
    match = _HUB_ID.fullmatch(text)
    if match is None or match[1].lower().endswith(_FILE_SUFFIXES):
        return None
    return HubId(*match.groups())
