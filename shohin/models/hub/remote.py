"""Asking the hub, with retries. Whatever goes wrong becomes a HubError that names the cause."""

import io
import math
import time
from collections.abc import Callable
from contextlib import suppress
from email.utils import parsedate_to_datetime
from http import HTTPStatus
from pathlib import Path
from time import sleep
from typing import Any, NamedTuple, TypeVar

import huggingface_hub
from huggingface_hub import constants, errors
from huggingface_hub.utils import build_hf_headers  # type: ignore[attr-defined]
from huggingface_hub.utils.tqdm import tqdm

from shohin.errors import ModelError
from shohin.kernels.backend import Progress
from shohin.models.checkpoint import Notify

T = TypeVar("T")

_LISTING_SECONDS = 15
_BACK_OFF_SECONDS = (1, 2, 4, 8)
_PATIENCE_SECONDS = 120  # in all, between the tries of one request
_REFUSALS = (401, 403, 404, 410, 451)
_TOKEN_ADVICE = "; a private model needs an HF_TOKEN that may read it"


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

    def __init__(self, repo: str, progress: Progress, notify: Notify, *, is_patient: bool) -> None:
        self.repo = repo
        self._progress = progress
        self._notify = notify
        self._is_patient = is_patient
        self._interruption: Exception | None = None

    def listing(self, revision: str | None) -> Listing:
        api = huggingface_hub.HfApi()
        info = self._persist(lambda: api.model_info(self.repo, revision=revision, timeout=_LISTING_SECONDS))
        if not (info.sha and info.sha.isalnum()):
            raise HubError(f"{self.repo}: the hub's listing names no commit")
        names = [sibling.rfilename for sibling in info.siblings or ()]
        return Listing(info.sha, [name for name in names if not {"", ".."} & set(name.split("/"))])

    def download(self, name: str, revision: str | None) -> Path:
        """Fetch a file unless the cache has it, and return the folder of its snapshot."""
        options: dict[str, Any] = {"revision": revision, "tqdm_class": _reporter(name, self._report)}
        path = self._persist(lambda: huggingface_hub.hf_hub_download(self.repo, name, **options))
        return Path(path).parents[name.count("/")]

    def read(self, name: str, commit: str, start: int, stop: int) -> tuple[bytes, int]:
        """Some bytes of a file, and its whole size. Nothing goes into the cache."""
        url = huggingface_hub.hf_hub_url(self.repo, name, revision=commit)
        self._progress(f"Checking {name}", 0, 0)
        return self._persist(lambda: _read_range(url, start, stop))

    def _persist(self, request: Callable[[], T]) -> T:
        waited, back_off = 0, list(_BACK_OFF_SECONDS)
        while True:
            try:
                return request()
            except Exception as error:  # the client lets through those of whichever HTTP library it uses
                fault = self._diagnose(error)
                if fault.wait is None or not back_off or waited + fault.wait > _PATIENCE_SECONDS:
                    advice = f"; try again in {fault.wait} s" if fault.wait else ""
                    raise fault.kind(f"{self.repo}: {fault.text}{advice}") from error
                wait = max(fault.wait, back_off.pop(0))
            finally:
                if self._interruption:
                    raise self._interruption from None
            self._notify(f"{self.repo}: {fault.text}; trying again in {wait} s")
            for _ in range(wait):
                self._progress("Waiting for the hub", 0, 0)  # the chance to cancel
                sleep(1)
            waited += wait

    def _diagnose(self, error: BaseException) -> _Fault:
        if isinstance(error, errors.LocalEntryNotFoundError):
            error = error.__cause__ or error
        match error:
            case errors.GatedRepoError():
                return _Fault("it is gated; accept its terms on the hub and set HF_TOKEN", HubRefusalError)
            case errors.RepositoryNotFoundError():
                return _Fault(
                    f"there is no such file, folder or public model on the hub{_TOKEN_ADVICE}",
                    HubRefusalError,
                )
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


def _read_range(url: str, start: int, stop: int) -> tuple[bytes, int]:
    headers = build_hf_headers() | {"Range": f"bytes={start}-{stop - 1}", "Accept-Encoding": "identity"}
    options: dict[str, Any] = {"headers": headers, "timeout": constants.HF_HUB_DOWNLOAD_TIMEOUT}
    with huggingface_hub.get_session().stream("GET", url, follow_redirects=True, **options) as response:
        huggingface_hub.hf_raise_for_status(response)
        if response.status_code == HTTPStatus.PARTIAL_CONTENT:
            return response.read(), int(response.headers["Content-Range"].rpartition("/")[2])
        data = bytearray()  # a mirror may send the whole file
        for chunk in response.iter_bytes():
            data += chunk
            if len(data) >= stop:
                break
        return bytes(data[start:stop]), int(response.headers["Content-Length"])


def _diagnose_status(status: int, retry_after: str) -> _Fault:
    if status < 500 and status not in (408, 429):
        kind = HubRefusalError if status in _REFUSALS else HubError
        return _Fault(
            f"the hub refused it (HTTP {status}){_TOKEN_ADVICE if status in (401, 403) else ''}", kind
        )
    return _Fault(f"the hub is busy or down (HTTP {status})", wait=_seconds_in(retry_after))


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

        def refresh(self, *args: Any, **options: Any) -> None:
            self.display()  # tqdm's own would keep its lock for ever when `progress` raises

        def display(self, *args: Any, **options: Any) -> None:
            if self.total:
                progress(f"Downloading {name}", int(self.n), int(self.total))

    return Reporter
