"""Getting some of a repository's files, all from one commit, and from the cache wherever it can."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from shohin.errors import ModelError
from shohin.kernels.backend import Progress
from shohin.models.checkpoint import Notify
from shohin.models.hub.cache import Cache
from shohin.models.hub.offline import is_cached_only
from shohin.models.hub.remote import HubError, HubRefusalError, Listing, Remote

Choose = Callable[[Sequence[str]], list[str]]  # a repository's files to those wanted, or ModelError


class Files(NamedTuple):
    folder: Path
    names: list[str]


def fetch(repo: str, revision: str | None, choose: Choose, progress: Progress, notify: Notify) -> Files:
    cache = Cache(repo, revision)
    current = cache.current()
    unchecked = _among(current, choose) if current else None
    whole = [files for folder, names in cache.listed() if (files := _among(folder, choose, names))]
    # Where another program has moved the branch on, its snapshot counts only if it seems to hold a model.
    if found := next((files for files in whole if not unchecked or files.folder == current), None):
        return found

    orphans = (_among(folder, choose) for folder in cache.orphans())
    stand_in = whole[0] if whole else unchecked or next(filter(None, orphans), None)
    if is_cached_only.get():
        if stand_in is None:
            raise ModelError(f"{repo} is not in the cache, and only a server's start may download it")
        return stand_in
    remote = Remote(repo, progress, is_patient=stand_in is None)
    try:
        listing = _listing(remote, revision, unchecked)
        names = _chosen(repo, listing, choose)
        if current is None:  # otherwise this would move the branch away from what is cached
            remote.download(names[0], revision)
        folders = [remote.download(name, listing.commit) for name in names]
    except HubError as error:
        if stand_in is None:
            raise
        notify(f"{error}; using the cached {stand_in.names[-1]!r} and what is beside it")
        return stand_in
    cache.remember(listing)
    return Files(folders[0], names)


def _among(folder: Path, choose: Choose, listed: list[str] | None = None) -> Files | None:
    """The wanted files, if a snapshot has them. Without a listing, it is taken to be all that there is."""
    with suppress(ModelError, OSError):
        cached = [path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file()]
        names = choose(listed or cached)
        if set(names) <= set(cached):
            return Files(folder, names)
    return None


def _listing(remote: Remote, revision: str | None, cached: Files | None) -> Listing:
    """That of the cached commit if the hub still has it, since completing it spares new weights."""
    listing = remote.listing(revision)
    if cached and cached.folder.name != listing.commit:
        with suppress(HubRefusalError):
            return remote.listing(cached.folder.name)
    return listing


def _chosen(repo: str, listing: Listing, choose: Choose) -> list[str]:
    try:
        return choose(listing.names)
    except ModelError as error:
        raise ModelError(f"{repo}: {error}") from error
