"""Getting some of a repository's files, all from one commit, and from the cache wherever it can."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from shohin.errors import ModelError
from shohin.kernels.backend import Progress
from shohin.models.checkpoint import Notify
from shohin.models.files import names_under
from shohin.models.hub.cache import Cache
from shohin.models.hub.offline import is_cached_only
from shohin.models.hub.preview import Check, preview
from shohin.models.hub.remote import HubError, HubRefusalError, Listing, Remote
from shohin.models.selection import Get, is_weights

Choose = Callable[[Sequence[str], Get], list[str]]  # a repository's files to those wanted, or ModelError


class Files(NamedTuple):
    folder: Path
    names: list[str]


class _Cached:
    """The snapshots that have the wanted files."""

    def __init__(self, cache: Cache, choose: Choose) -> None:
        self._cache = cache
        self._choose = choose
        self.current = cache.current()
        self.unchecked = _among(self.current, choose) if self.current else None
        self._whole = [files for folder, names in cache.listed() if (files := _among(folder, choose, names))]

    def sure(self) -> Files | None:
        """If another program has moved the branch on, its snapshot counts only if it seems whole."""
        return next(
            (files for files in self._whole if not self.unchecked or files.folder == self.current), None
        )

    def stand_in(self) -> Files | None:
        if self._whole or self.unchecked:
            return self._whole[0] if self._whole else self.unchecked
        return next(filter(None, (_among(folder, self._choose) for folder in self._cache.orphans())), None)


def is_cached(repo: str, revision: str | None, choose: Choose) -> bool:
    """Whether `fetch` would answer without asking the hub."""
    return _Cached(Cache(repo, revision), choose).sure() is not None


def fetch(
    repo: str,
    revision: str | None,
    choose: Choose,
    progress: Progress,
    notify: Notify,
    check: Check | None = None,
    *,
    update: bool = False,
) -> Files:
    """`check` may refuse the weights by their headers. With `update`, only the latest commit will do."""
    cache = Cache(repo, revision)
    cached = _Cached(cache, choose)
    if not update and (found := cached.sure()):
        return found
    stand_in = None if update else cached.stand_in()
    if is_cached_only.get():
        if stand_in is None:
            raise ModelError(f"{repo} is not in the cache; `shohin pull` fetches it")
        return stand_in

    remote = Remote(repo, progress, notify, is_patient=stand_in is None)
    try:
        listing = _listing(remote, revision, None if update else cached.unchecked)
        names = _chosen(remote, listing, choose)
        if check and not all(cache.has(name, listing.commit) for name in filter(is_weights, names)):
            preview(remote, listing.commit, names, check)
        folders = [remote.download(name, listing.commit) for name in names]
        # Fetching by the branch's name moves the branch in the cache, away from what other programs use.
        if update or cached.current is None:
            moved_to = remote.download(names[0], revision)
            if update and moved_to != folders[0]:
                raise HubError(f"{repo}: the hub did not confirm its latest commit; try again")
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
        cached = names_under(folder)
        names = choose(listed or cached, folder.joinpath)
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


def _chosen(remote: Remote, listing: Listing, choose: Choose) -> list[str]:
    try:
        return choose(listing.names, lambda name: remote.download(name, listing.commit) / name)
    except HubError:
        raise
    except ModelError as error:
        raise ModelError(f"{remote.repo}: {error}") from error
