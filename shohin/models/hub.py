"""The Hugging Face hub and its local cache."""

import io
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import huggingface_hub
import msgspec
from huggingface_hub import constants, errors
from huggingface_hub.utils.tqdm import tqdm

from shohin.kernels.backend import Progress

_LISTING_SECONDS = 15


def cached_files(repo: str) -> tuple[Path, list[str]]:
    """The folder of the cached main branch, and the files that it has so far."""
    root = Path(constants.HF_HUB_CACHE) / f"models--{repo.replace('/', '--')}"
    try:
        folder = root / "snapshots" / (root / "refs" / "main").read_text().strip()
        return folder, [path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file()]
    except OSError:
        return root, []


def list_files(repo: str) -> list[str]:
    siblings = huggingface_hub.model_info(repo, timeout=_LISTING_SECONDS).siblings
    return [sibling.rfilename for sibling in siblings or ()]


def remember_files(folder: Path, names: Sequence[str]) -> None:
    """Keep the hub's listing beside a cached snapshot, if the cache is writable."""
    with suppress(OSError):
        _listing_path(folder).parent.mkdir(exist_ok=True)
        _listing_path(folder).write_bytes(msgspec.json.encode(names))


def remembered_files(folder: Path) -> list[str]:
    try:
        return msgspec.json.decode(_listing_path(folder).read_bytes(), type=list[str])
    except (OSError, ValueError, msgspec.DecodeError):
        return []


def download(repo: str, names: Sequence[str], progress: Progress) -> Path:
    """Fetch the files into the cache, and return the folder that holds them."""
    for name in names:
        huggingface_hub.hf_hub_download(repo, name, tqdm_class=_reporter(f"Downloading {name}", progress))
    return cached_files(repo)[0]


def explain(error: Exception) -> str:
    if isinstance(error, errors.GatedRepoError):
        return "it is gated; accept its terms on huggingface.co and set HF_TOKEN"
    if isinstance(error, errors.RepositoryNotFoundError):
        return "there is no such file, folder or public model on the hub"
    if isinstance(error, errors.OfflineModeIsEnabled):
        return "it is not in the cache, and HF_HUB_OFFLINE is set"
    if isinstance(error, errors.HfHubHTTPError):
        return f"the hub refused it (HTTP {error.response.status_code})"
    return f"it could not be downloaded ({' '.join(str(error).split())[:200] or type(error).__name__})"


def _listing_path(folder: Path) -> Path:
    """It is named for the snapshot's commit, so updating the cache makes it lapse."""
    return folder.parent.parent / "shohin-listings" / f"{folder.name}.json"


def _reporter(task: str, progress: Progress) -> Any:
    """The client reports only to a tqdm class; this one draws nothing and passes the counts on."""

    class Reporter(tqdm):
        monitor_interval = 0  # no background thread

        def __init__(self, *args: Any, **options: Any) -> None:
            super().__init__(*args, **options | {"file": io.StringIO(), "disable": False})  # type: ignore[no-untyped-call]

        def display(self, *args: Any, **options: Any) -> None:
            if self.total:
                progress(task, int(self.n), int(self.total))

    return Reporter
