"""Finding a model's store while the model loads."""

import hashlib
from collections.abc import Callable
from pathlib import Path

from shohin.errors import SettingsError
from shohin.kernels.backend import Progress
from shohin.models import Model
from shohin.runtime.disk.folder import Folder
from shohin.runtime.disk.identity import arithmetic_digest, model_digest
from shohin.runtime.disk.store import Store
from shohin.runtime.settings import EngineSettings


class Opening:
    """Make it before the back end reads the weights, and finish it after: they must be the same at both."""

    def __init__(
        self, settings: EngineSettings, model: Model, progress: Progress, notify: Callable[[str], None]
    ) -> None:
        self._model, self._progress, self._notify = model, progress, notify
        path = settings.kv_disk or ""
        try:
            self._folder = Folder(Path(path).expanduser().absolute(), settings.kv_disk_bytes)
            self._folder.prepare()
        except (FileExistsError, NotADirectoryError) as error:
            raise SettingsError(f"kv_disk: {error.filename} cannot be its folder: {error.strerror}") from None
        except (RuntimeError, ValueError) as error:  # an unknown ~user, or a null byte
            raise SettingsError(f"kv_disk: {path!r}: {error}") from None
        except OSError as error:
            notify(f"The KV cache cannot be written to {path} for now: {error.strerror}.")
        self._weights = model_digest(model, self._folder, progress)

    def finish(self, arithmetic: str, tower_backend: str = "") -> Store | None:
        if model_digest(self._model, self._folder, self._progress) != self._weights:
            self._notify("The KV cache is not kept on disk, because the model changed while it was loading.")
            return None
        identity = hashlib.sha256(self._weights + arithmetic_digest(arithmetic + tower_backend)).digest()
        return Store(self._folder, self._model.network.kv_shape, identity, arithmetic)
