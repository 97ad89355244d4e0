"""The models in the Hugging Face cache, and removing one. Other programs keep their files there too."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path

import huggingface_hub
from huggingface_hub import CachedFileInfo, CachedRepoInfo, CachedRevisionInfo, HFCacheInfo, constants, errors

from shohin.errors import ModelError
from shohin.models.checkpoint import Notify
from shohin.models.gguf.reader import split_names
from shohin.models.hub.cache import Cache, listed_revisions
from shohin.models.huggingface.safetensors import SINGLE_FILE
from shohin.models.names import HubId, parse_hub_id
from shohin.models.selection import is_projector, model_path, select_gguf
from shohin.models.stores.stored import StoredModel, models_among

STORE = "Hugging Face"

_SMALL_FILES = (".json", ".jinja")  # settings, tokenizers and templates, which a repository's models share

_Copies = dict[str, list[CachedFileInfo]]  # by name, a file in each snapshot that has it, the latest first


class NotCachedError(ModelError):
    def __init__(self, name: str) -> None:
        super().__init__(f"{name} is not in the Hugging Face cache; `shohin list` shows what is")
        self.name = name


@dataclass(frozen=True)
class Removal:
    files: dict[Path, int]  # with their sizes
    blobs: frozenset[Path]  # those of their contents that no other file shares
    freed: int
    _strategy: huggingface_hub.DeleteCacheStrategy
    _repos: frozenset[Path]

    def execute(self) -> None:
        self._strategy.execute()
        if left := [blob for blob in self._strategy.blobs if blob.exists()]:  # the client only logs that
            raise ModelError(f"{left[0]}: it could not be deleted")
        cache = _scan(lambda line: None)
        for repo in cache.repos:
            if (
                repo.repo_path in self._repos
                and not repo.nb_files
                and not any(repo.repo_path.glob("blobs/*"))
            ):
                # A copy of a repository has the same commits, so the client is shown only this one.
                alone = replace(cache, repos=frozenset([repo]))
                alone.delete_revisions(*(each.commit_hash for each in repo.revisions)).execute()


def stored_models(notify: Notify) -> list[StoredModel]:
    models = []
    for repo in _model_repos(_scan(notify)):
        by_revision: dict[str | None, list[CachedRevisionInfo]] = {}
        for snapshot in repo.revisions:
            revisions = _revisions_of(repo, snapshot)
            shown = None if constants.DEFAULT_REVISION in revisions else min(revisions)
            by_revision.setdefault(shown, []).append(snapshot)
        for revision, snapshots in by_revision.items():
            copies = _copies(snapshots)
            listed = [name for _, names in Cache(repo.repo_id, revision).listed() for name in names]
            for selector, names in models_among(list(copies), listed).items():
                folder = copies[names[0]][0].file_path.parents[names[0].count("/")]
                files = [file.file_path for name in names for file in copies[name]]
                name = str(HubId(repo.repo_id, revision, selector))
                models.append(StoredModel.of(name, STORE, model_path(folder, names), files))
    return models


def plan_removal(names: Iterable[str], notify: Notify) -> Removal:
    """Their weights, and the small files and projectors of a repository that would have nothing else."""
    cache = _scan(notify)
    doomed: dict[CachedRepoInfo, set[CachedFileInfo]] = {}
    for name in names:
        if not (model := parse_hub_id(name)) or not (repo := _find_repo(cache, model.repo)):
            raise NotCachedError(name)
        weights = _weights(repo, model)
        # A repository that was refused, or whose download was cut short, has only small files.
        if not weights and (model.selector or model.revision or not _are_companions(_files(repo))):
            raise NotCachedError(name)
        doomed.setdefault(repo, set()).update(weights)
    for repo, files in doomed.items():
        if _are_companions(rest := _files(repo) - files):
            files |= rest
    chosen = [_own_part(repo, file) for repo, files in doomed.items() for file in files]
    strategy = cache.delete_files(*chosen)
    return Removal(
        dict(sorted((file.file_path, file.size_on_disk) for file in chosen)),
        frozenset(blob.resolve() for blob in strategy.blobs),
        strategy.expected_freed_size,
        strategy,
        frozenset(repo.repo_path for repo in doomed),
    )


def _find_repo(cache: HFCacheInfo, name: str) -> CachedRepoInfo | None:
    """The hub ignores letter case, but the cache has a folder for each spelling that was used."""
    alike = [repo for repo in _model_repos(cache) if repo.repo_id.lower() == name.lower()]
    found = [repo for repo in alike if repo.repo_id == name] or alike
    return found[0] if len(found) == 1 else None


def _files(repo: CachedRepoInfo) -> set[CachedFileInfo]:
    return {file for snapshot in repo.revisions for file in snapshot.files}


def _are_companions(files: Iterable[CachedFileInfo]) -> bool:
    return all(file.file_name.endswith(_SMALL_FILES) or is_projector(file.file_name) for file in files)


def _weights(repo: CachedRepoInfo, model: HubId) -> list[CachedFileInfo]:
    revision = model.revision or constants.DEFAULT_REVISION
    copies = _copies(
        each for each in repo.revisions if revision in {each.commit_hash, *_revisions_of(repo, each)}
    )
    models = models_among(list(copies))
    if model.selector not in (None, SINGLE_FILE):
        try:
            names = split_names(select_gguf(list(copies), model.selector))
        except ModelError:
            return []
    elif None in models or model.selector:
        names = models.get(None, [])
    elif len(models) > 1:
        choices = ", ".join(str(model._replace(selector=selector)) for selector in models)
        raise ModelError(f"the cache has several models of {model}; name one of {choices}")
    else:
        names = next(iter(models.values()), [])
    return [file for name in names for file in copies.get(name, ())]


def _own_part(repo: CachedRepoInfo, file: CachedFileInfo) -> CachedFileInfo:
    """The client would delete whatever a link points to, so one that is not to a blob goes alone."""
    if not file.file_path.parent.resolve().is_relative_to(repo.repo_path.resolve()):
        raise ModelError(f"{file.file_path}: a link leads out of the cache to it, so nothing is deleted")
    if file.blob_path == file.file_path or file.blob_path.parent == repo.repo_path / "blobs":
        return file
    return replace(file, blob_path=file.file_path, size_on_disk=0)


def _scan(notify: Notify) -> HFCacheInfo:
    try:
        cache = huggingface_hub.scan_cache_dir(constants.HF_HUB_CACHE)
    except errors.CacheNotFound:
        return HFCacheInfo(0, frozenset(), frozenset(), [])
    except ValueError as error:
        raise ModelError(str(error)) from error
    for warning in cache.warnings:
        notify(f"Skipping part of the Hugging Face cache: {warning}")
    for file in sorted(cache.incomplete_files, key=lambda file: file.file_path):  # none is ever resumed
        size = f"{file.size_on_disk / 1e6:,.1f} MB"
        notify(f"An unfinished download takes {size}; unless it is still running, delete {file.file_path}")
    return cache


def _model_repos(cache: HFCacheInfo) -> list[CachedRepoInfo]:
    return [repo for repo in cache.repos if repo.repo_type == "model"]


def _revisions_of(repo: CachedRepoInfo, snapshot: CachedRevisionInfo) -> set[str]:
    """A snapshot that nothing names was left behind by the main branch."""
    named = listed_revisions(repo.repo_path, snapshot.commit_hash) | snapshot.refs
    return named or {constants.DEFAULT_REVISION}


def _copies(snapshots: Iterable[CachedRevisionInfo]) -> _Copies:
    copies: _Copies = {}
    for snapshot in sorted(snapshots, key=lambda each: (not each.refs, -each.last_modified)):
        for file in sorted(snapshot.files, key=lambda file: file.file_path):
            copies.setdefault(file.file_path.relative_to(snapshot.snapshot_path).as_posix(), []).append(file)
    return copies
