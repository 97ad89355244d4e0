"""What the client's cache holds of one revision of a repository."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any
from urllib.parse import quote, unquote

import huggingface_hub
import msgspec
from huggingface_hub import constants, errors
from huggingface_hub.file_download import repo_folder_name

from shohin.models.hub.remote import Listing

_LISTINGS = "shohin-listings"


class Cache:
    """A snapshot is a folder of some of one commit's files. Only the hub's listing tells which it lacks."""

    def __init__(self, repo: str, revision: str | None) -> None:
        self._repo = repo
        self._revision = revision
        home = Path(constants.HF_HUB_CACHE).expanduser() / repo_folder_name(repo_id=repo, repo_type="model")
        self._listings = home / _LISTINGS / quote(revision or constants.DEFAULT_REVISION, safe="")

    def current(self) -> Path | None:
        """The snapshot that the revision stood for when some program last fetched by its name."""
        return self._snapshot(self._revision)

    def listed(self) -> Iterator[tuple[Path, list[str]]]:
        """The snapshots whose listings are remembered, with those, the latest first."""
        with suppress(OSError):
            for path in sorted(self._listings.iterdir(), key=lambda path: -path.stat().st_mtime_ns):
                with suppress(ValueError, msgspec.DecodeError):
                    if folder := self._snapshot(path.name):
                        yield folder, msgspec.json.decode(path.read_bytes(), type=list[str])

    def orphans(self) -> list[Path]:
        """Snapshots that the main branch may have left behind, the latest first."""
        if self._revision is not None:
            return []
        try:
            repos = huggingface_hub.scan_cache_dir(constants.HF_HUB_CACHE).repos
        except (errors.CacheNotFound, OSError, ValueError):
            return []
        ours = (repo for repo in repos if (repo.repo_type, repo.repo_id) == ("model", self._repo))
        orphans = [each for repo in ours for each in repo.revisions if not each.refs]
        return [each.snapshot_path for each in sorted(orphans, key=lambda each: -each.last_modified)]

    def remember(self, listing: Listing) -> None:
        with suppress(OSError):  # a cache may be read-only
            self._listings.mkdir(parents=True, exist_ok=True)
            (self._listings / listing.commit).write_bytes(msgspec.json.encode(listing.names))

    def has(self, name: str, commit: str) -> bool:
        return isinstance(huggingface_hub.try_to_load_from_cache(self._repo, name, revision=commit), str)

    def _snapshot(self, revision: str | None) -> Path | None:
        options: dict[str, Any] = {"revision": revision, "local_files_only": True, "ignore_patterns": "*"}
        with suppress(OSError, ValueError):
            return Path(huggingface_hub.snapshot_download(self._repo, **options))
        return None


def listed_revisions(home: Path, commit: str) -> set[str]:
    """The revisions by which a commit was fetched into `home`, a repository's folder in the cache."""
    return {unquote(path.parent.name) for path in (home / _LISTINGS).glob(f"*/{commit}")}
