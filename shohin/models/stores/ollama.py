"""Ollama's models. Each has a manifest, at manifests/HOST/NAMESPACE/MODEL/TAG, that names its blobs."""

import os
from contextlib import suppress
from pathlib import Path
from typing import Annotated, NamedTuple

import msgspec

from shohin.errors import ModelError
from shohin.models.checkpoint import Notify
from shohin.models.files import read_json
from shohin.models.stores.stored import StoredModel

STORE = "Ollama"

_USUAL_FOLDERS = ("~/.ollama/models", "/usr/share/ollama/.ollama/models")  # a user's, and the Linux service's
_DEFAULT_PLACE, _DEFAULT_TAG = ("registry.ollama.ai", "library"), "latest"
_LAYER_PREFIX = "application/vnd.ollama.image."
_UNAPPLIED_LAYERS = {
    "template": "template",
    "system": "system prompt",
    "params": "parameters",
    "messages": "messages",
}


class _Layer(msgspec.Struct, rename="camel"):
    media_type: str
    digest: Annotated[str, msgspec.Meta(pattern=r"\Asha256[:-][0-9a-fA-F]{64}\Z")]


class _Layers(msgspec.Struct):
    layers: list[_Layer] | None = None  # a model in Ollama's cloud has none


class Manifest(NamedTuple):
    folder: Path
    parts: tuple[str, ...]  # host, namespace, model and tag

    @property
    def name(self) -> str:
        """As `ollama list` has it."""
        *place, tag = self.parts
        implied = 2 if tuple(place[:2]) == _DEFAULT_PLACE else place[0] == _DEFAULT_PLACE[0]
        return f"{'/'.join(place[implied:])}:{tag}"

    def blobs(self) -> dict[str, Path]:
        """By the kind of layer."""
        layers = read_json(self.folder.joinpath("manifests", *self.parts), _Layers).layers or []
        return {
            layer.media_type.removeprefix(_LAYER_PREFIX): self.folder
            / "blobs"
            / layer.digest.replace(":", "-")
            for layer in layers
        }

    def weights(self, notify: Notify) -> Path:
        blobs = self.blobs()
        if "model" not in blobs:
            raise ModelError(f"Ollama keeps no GGUF file for {self.name}")
        if "adapter" in blobs:
            raise ModelError(f"Ollama's {self.name} has an adapter, which is not supported")
        unapplied = ", ".join(title for kind, title in _UNAPPLIED_LAYERS.items() if kind in blobs)
        notify(
            f"Using Ollama's {self.name}" + (f", without its Modelfile's {unapplied}" if unapplied else "")
        )
        return blobs["model"]


def find(name: str) -> Manifest | None:
    """As in Ollama, the host, the namespace and the tag may be left out, and letter case does not count."""
    *place, last = name.lower().split("/")
    model, _, tag = last.partition(":")
    wanted = (*_DEFAULT_PLACE[: max(2 - len(place), 0)], *place, model, tag or _DEFAULT_TAG)
    return next((each for each in _manifests() if tuple(map(str.lower, each.parts)) == wanted), None)


def stored_models(notify: Notify) -> list[StoredModel]:
    models = []
    for manifest in _manifests():
        try:
            if blob := manifest.blobs().get("model"):
                models.append(StoredModel.of(manifest.name, STORE, blob, [blob]))
        except (ModelError, OSError) as error:
            notify(f"Skipping Ollama's {manifest.name}: {error}")
    return models


def _manifests() -> list[Manifest]:
    chosen, manifests = os.environ.get("OLLAMA_MODELS"), []
    for folder in map(Path, map(os.path.expanduser, [chosen] if chosen else _USUAL_FOLDERS)):
        with suppress(OSError):  # the service's folder may be closed to this user
            paths = sorted(folder.glob("manifests/*/*/*/[!.]*"))
            manifests += [Manifest(folder, path.parts[-4:]) for path in paths]
    return manifests
