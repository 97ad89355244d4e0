"""Asking the hub, with retries. Whatever goes wrong becomes a HubError that names the cause."""

import io
import math
import time
from collections.abc import Callable
from contextlib import suppress
from email.utils import parsedate_to_datetime
from pathlib import Path
from time import sleep
from typing import Any, NamedTuple, TypeVar

import huggingface_hub
from huggingface_hub import constants, errors
from huggingface_hub.utils.tqdm import tqdm

from shohin.errors import ModelError
from shohin.kernels.backend import Progress

T = TypeVar("T")

_LISTING_SECONDS = 15
_BACK_OFF_SECONDS = (1, 2, 4, 8)
_PATIENCE_SECONDS = 120  # in all, between the tries of one request
_REFUSALS = (401, 403, 404, 410, 451)


class HubError(ModelError):
    """The files could not be fetched."""


class HubRefusalError(HubError):
    """The hub answered that it will not give them."""


class Listing(NamedTuple):
    commit: str
    names: list[str]


class _Fault(NamedTuple):
    text: str
    kind: type[HubError] = HubError
    wait: int | None = None  # the least seconds before another try; None if that would not help


class Remote:
    """One repository. Unless `is_patient`, a hub that cannot be reached is not tried again."""

    def __init__(self, repo: str, progress: Progress, *, is_patient: bool) -> None:
        self._repo = repo
        self._progress = progress
        self._is_patient = is_patient
        self._interruption: Exception | None = None

    def listing(self, revision: str | None) -> Listing:
        api = huggingface_hub.HfApi()
        info = self._persist(lambda: api.model_info(self._repo, revision=revision, timeout=_LISTING_SECONDS))
        if not (info.sha and info.sha.isalnum()):
            raise HubError(f"{self._repo}: the hub's listing names no commit")
        return Listing(info.sha, [sibling.rfilename for sibling in info.siblings or ()])

    def download(self, name: str, revision: str | None) -> Path:
        """Fetch a file unless the cache has it, and return the folder of its snapshot."""
        options: dict[str, Any] = {"revision": revision, "tqdm_class": _reporter(name, self._report)}
        path = self._persist(lambda: huggingface_hub.hf_hub_download(self._repo, name, **options))
        return Path(path).parents[name.count("/")]

    def _persist(self, request: Callable[[], T]) -> T:
        waited, back_off = 0, list(_BACK_OFF_SECONDS)
        while True:
            try:
                return request()
            except Exception as error:  # the client lets through those of whichever HTTP library it uses
                fault = self._diagnose(error)
                if fault.wait is None or not back_off or waited + fault.wait > _PATIENCE_SECONDS:
                    raise fault.kind(f"{self._repo}: {fault.text}") from error
                wait = max(fault.wait, back_off.pop(0))
            finally:
                if self._interruption:
                    raise self._interruption from None
            for second in range(wait):  # reporting is also the chance to cancel
                self._progress("Waiting to ask the hub again", second, wait)
                sleep(1)
            waited += wait

    def _diagnose(self, error: BaseException) -> _Fault:
        if isinstance(error, errors.LocalEntryNotFoundError):
            error = error.__cause__ or error
        match error:
            case errors.GatedRepoError():
                return _Fault("it is gated; accept its terms on the hub and set HF_TOKEN", HubRefusalError)
            case errors.RepositoryNotFoundError():
                return _Fault("there is no such file, folder or public model on the hub", HubRefusalError)
            case errors.RevisionNotFoundError():
                return _Fault("it has no such branch, tag or commit", HubRefusalError)
            case errors.HfHubHTTPError(response=response):
                return _diagnose_status(response.status_code, response.headers.get("Retry-After", ""))
            case errors.OfflineModeIsEnabled():
                return _Fault("HF_HUB_OFFLINE is set, and the cache is not known to have all of it")
            case OSError(errno=int()):
                cache = constants.HF_HUB_CACHE
                return _Fault(f"the cache {cache} is unusable ({error.strerror}); HF_HOME names another")
        cause = " ".join(str(error).split())[:200] or type(error).__name__
        may_pass = self._is_patient and not isinstance(error, ValueError)
        return _Fault(f"it could not be downloaded ({cause})", wait=0 if may_pass else None)

    def _report(self, task: str, done: int, total: int) -> None:
        """What `progress` raises, as it does to cancel, must come out even if the client hides it."""
        try:
            self._progress(task, done, total)
        except Exception as error:
            self._interruption = self._interruption or error
            raise


def _diagnose_status(status: int, retry_after: str) -> _Fault:
    if status < 500 and status not in (408, 429):
        kind = HubRefusalError if status in _REFUSALS else HubError
        return _Fault(f"the hub refused it (HTTP {status})", kind)
    wait = _seconds_in(retry_after)
    advice = f"in {wait} s" if wait else "later"
    return _Fault(f"the hub is busy or down (HTTP {status}); try again {advice}", wait=wait)


def _seconds_in(retry_after: str) -> int:
    """The header holds either seconds or a date."""
    with suppress(ValueError):
        if retry_after.isdecimal():
            return int(retry_after)
        return max(math.ceil(parsedate_to_datetime(retry_after).timestamp() - time.time()), 0)
    return 0


def _reporter(name: str, progress: Progress) -> Any:
    """The client reports only to a tqdm class; this one draws nothing and passes the counts on."""

    class Reporter(tqdm):
        monitor_interval = 0  # no background thread

        def __init__(self, *args: Any, **options: Any) -> None:
            super().__init__(*args, **options | {"file": io.StringIO(), "disable": False})  # type: ignore[no-untyped-call]

        def display(self, *args: Any, **options: Any) -> None:
            if self.total:
                progress(f"Downloading {name}", int(self.n), int(self.total))

    return Reporter
