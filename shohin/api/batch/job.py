"""What a batch is given beside its lines."""

import hashlib
from pathlib import Path

import msgspec
from msgspec.structs import asdict

from shohin.runtime.options import GenerationOptions
from shohin.runtime.settings import EngineSettings

_SAMPLE_BYTES = 1 << 20


class Job(msgspec.Struct, frozen=True):
    settings: EngineSettings
    defaults: GenerationOptions  # for the fields that a line leaves out

    # How a line that is not a whole request is put to the model.
    system: str | None = None
    reasoning_effort: str | None = None
    raw: bool = False

    def fingerprint(self) -> bytes:
        """Of all that shapes the answers. Defaults are left out, so that a later release may add options."""
        settings, usual = self.settings, asdict(GenerationOptions())
        given = {name: value for name, value in asdict(self.defaults).items() if value != usual[name]}
        others = {
            "model": _identify(settings.model),
            "tokenizer": _identify(settings.tokenizer),
            "chat_template": _identify(settings.chat_template),
            "mmproj": _identify(settings.mmproj),
            "picture_tokens": settings.picture_tokens,
            "quantize": settings.quantize,
            "system": self.system,
            "reasoning_effort": self.reasoning_effort,
            "raw": self.raw,
        }
        given |= {name: value for name, value in others.items() if value}
        return hashlib.sha256(ascii(sorted(given.items())).encode()).digest()


def _identify(source: str | None) -> str | None:
    """A file, or a folder of weights, is known by its size and its end, wherever it is. The rest, by name."""
    if source is None:
        return None
    path = Path(source).expanduser()
    files = [path] if path.is_file() else sorted([*path.glob("*.gguf"), *path.glob("*.safetensors")])
    digest = hashlib.sha256()
    for each in files:
        with each.open("rb") as file:
            start = file.seek(max(0, each.stat().st_size - _SAMPLE_BYTES))
            digest.update(b"%d %b" % (start, file.read()))
    return digest.hexdigest() if files else source
