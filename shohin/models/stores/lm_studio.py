"""LM Studio's models, which lie in a folder for each owner and repository on the hub."""

import os
from contextlib import suppress
from pathlib import Path

import msgspec

from shohin.errors import ModelError
from shohin.models.checkpoint import Notify
from shohin.models.files import names_under, read_json, read_text
from shohin.models.names import HubId
from shohin.models.selection import model_files, model_path
from shohin.models.stores.stored import StoredModel, models_among

STORE = "LM Studio"


class _Settings(msgspec.Struct, rename="camel"):
    downloads_folder: str = ""


def find(hub_id: HubId) -> Path | None:
    """LM Studio records no revision, so an id that has one is not looked for."""
    for repo, folder in _repositories().items():
        if repo.lower() == hub_id.repo.lower() and hub_id.revision is None:
            with suppress(ModelError, OSError):
                return model_path(folder, model_files(names_under(folder), folder.joinpath, hub_id.selector))
    return None


def stored_models(notify: Notify) -> list[StoredModel]:
    models = []
    for repo, folder in _repositories().items():
        try:
            for selector, names in models_among(names_under(folder)).items():
                name, path = str(HubId(repo, None, selector)), model_path(folder, names)
                models.append(StoredModel.of(name, STORE, path, map(folder.joinpath, names)))
        except OSError as error:
            notify(f"Skipping LM Studio's {repo}: {error}")
    return models


def _repositories() -> dict[str, Path]:
    with suppress(OSError):
        folders = sorted(_models_folder().glob("[!.]*/[!.]*"))
        return {f"{folder.parent.name}/{folder.name}": folder for folder in folders if folder.is_dir()}
    return {}


def _models_folder() -> Path:
    """Found as LM Studio's own command line finds it."""
    user = Path(os.path.expanduser("~"))  # noqa: PTH111 - Path's raises for a user with no home
    home = older if (older := user / ".cache/lm-studio").exists() else user / ".lmstudio"
    with suppress(ModelError):
        home = Path(read_text(user / ".lmstudio-home-pointer").strip() or home)
    with suppress(ModelError):
        return home / (read_json(home / "settings.json", _Settings).downloads_folder or "models")
    return home / "models"
