"""One model of a catalog, and its spells in memory."""

import math
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import anyio
import msgspec

from shohin.actors.worker import run_apart
from shohin.api.catalog.facts import Ability, Facts, abilities_of, encoder_facts, language_facts
from shohin.api.catalog.lineup import Offer
from shohin.api.encoder import Encoder
from shohin.api.engine import Device, Engine
from shohin.api.images import ImageSession
from shohin.image.settings import ImageSettings
from shohin.kernels.backend import Progress, no_progress
from shohin.models.encoders.detection import is_encoder
from shohin.models.hub.offline import cached_only
from shohin.models.model import find_default
from shohin.models.sources import any_model_check, find_mmproj, find_model, find_tokenizer, model_name
from shohin.retrieval.settings import EncoderSettings
from shohin.runtime.fields import parse_settings
from shohin.runtime.logs import get_log
from shohin.runtime.settings import EngineSettings
from shohin.sampling import Profiles

Loaded = Engine | Encoder | ImageSession

_SETTINGS: dict[type | None, type[msgspec.Struct]] = {
    Engine: EngineSettings,
    Encoder: EncoderSettings,
    ImageSession: ImageSettings,
}

log = get_log(__name__)


class Stay:
    """One spell in memory, from the first request that waits for the model to its unloading."""

    def __init__(self) -> None:
        self.model: Loaded | None = None
        self.failure: Exception | None = None
        self.arrived = anyio.Event()  # one of those two has been set, or it was called off
        self.gone = anyio.Event()
        self.claimed: Counter[bool] = Counter()  # bytes, by whether they are in main memory
        self.users = 0  # those that wait for it count too
        self.last_used = anyio.current_time()
        self.keep_alive = math.inf  # seconds for which it may be idle
        self.is_leaving = False
        self._changed = anyio.Event()
        self._wanted = anyio.CancelScope()

    @property
    def seconds_left(self) -> float:
        return self.keep_alive - (0 if self.users else anyio.current_time() - self.last_used)

    @contextmanager
    def joined(self, keep_alive: float | None) -> Iterator[None]:
        self.users += 1
        if keep_alive is not None:
            self.keep_alive = keep_alive
        try:
            yield
        finally:
            self.users -= 1
            self.last_used = anyio.current_time()
            if not self.users:
                self._wanted.cancel()
                self.wake()

    def while_wanted(self) -> anyio.CancelScope:
        """A scope that is cancelled once it has no users."""
        self._wanted = anyio.CancelScope()
        if not self.users:
            self._wanted.cancel()
        return self._wanted

    def wake(self) -> None:
        """Call it after a change that could end a `wait`."""
        self._changed.set()

    async def wait(self, seconds: float = math.inf) -> None:
        self._changed = anyio.Event()
        with anyio.move_on_after(seconds):
            await self._changed.wait()


class Entry:
    def __init__(self, offer: Offer) -> None:
        self.offer = offer
        self.settings = dict(offer.settings)
        self.name: str = offer.names[0] if offer.names else self.source
        self.kind: type[Loaded] | None = ImageSession if offer.is_image else None  # until its files are found
        self.path: Path | None = None
        self.modified = 0.0  # the time of its files' last change
        self.facts: Facts | None = None  # the image model has none
        # These three come from its facts or its loading, since a server's only model is not examined first.
        self.context_length: int | None = None
        self.abilities: frozenset[Ability] = frozenset()
        self.profiles = Profiles()
        self.last_claimed = 0
        self.loads: Counter[str] = Counter()  # by outcome
        self.stay = Stay()  # the one that a request joins
        self.present: Stay | None = None  # the one in memory, which differs while it is leaving

    @property
    def source(self) -> str:
        return self.settings["model"] or "the default model"

    @property
    def short_name(self) -> str:
        """A hub id, or else the name of its file or folder."""
        return model_name(self.source, self.path or Path(self.source))

    @property
    def own_settings(self) -> dict[str, Any]:
        """Those that its kind takes."""
        settings = {key: value for key, value in self.settings.items() if value is not None}
        return {key: settings[key] for key in _SETTINGS[self.kind].__struct_fields__ if key in settings}

    @property
    def least_bytes(self) -> int:
        return self.facts.least_bytes if self.facts else self.last_claimed

    @property
    def wanted_bytes(self) -> int:
        return self.facts.wanted_bytes if self.facts else self.last_claimed

    @property
    def has_default_pool(self) -> bool:
        return self.kind is Engine and self.settings["kv_memory"] is None

    async def fetch(self, progress: Progress) -> None:
        """Find its files, downloading any that are missing, and tell its kind from them."""
        if not self.offer.is_image:
            await run_apart("shohin-fetch", self._fetch, progress)

    async def examine(self, device: Device) -> None:
        """Read its facts afresh. This raises for most models that would not load."""
        with cached_only():
            await self.fetch(no_progress)
            if self.kind is Engine:
                self.facts = await language_facts(EngineSettings.parse(self.own_settings), device)
            elif self.kind is Encoder:
                self.facts = await encoder_facts(parse_settings(EncoderSettings, self.own_settings), device)
        if self.facts:
            self.context_length = self.context_length or self.facts.context_length
            self.abilities, self.profiles = self.facts.abilities, self.facts.profiles

    def learn_from_model(self) -> None:
        model = self.present.model if self.present else None
        self.context_length = getattr(model, "context_length", None)
        if isinstance(model, Engine):
            self.abilities, self.profiles = abilities_of(model.language), model.language.profiles
        elif isinstance(model, Encoder):
            self.abilities = frozenset([model.task])

    def turn_away(self, stay: Stay) -> None:
        """End that stay once it is idle. Later requests wait for the next."""
        if not stay.is_leaving:
            stay.is_leaving, self.stay = True, Stay()
            stay.wake()

    def recall(self, stay: Stay) -> None:
        """Undo `turn_away`, unless the model has begun to unload."""
        if stay.model:
            self.stay.arrived.set()
            stay.is_leaving, self.stay = False, stay

    def _fetch(self, progress: Progress) -> None:
        settings = self.settings
        tokenizer = find_tokenizer(settings["tokenizer"], progress, log.info)
        if settings["model"] is None:
            found = find_default(settings["quantize"], progress, log.info)
            settings["model"], settings["quantize"], path = found
        else:
            check = any_model_check(tokenizer, settings["pooling"])
            mmproj, sees = settings["mmproj"], settings["picture_tokens"] != 0
            path = find_model(settings["model"], progress, log.info, check, sees=sees and not mmproj)
            if mmproj:
                find_mmproj(mmproj, progress, log.info)
        if settings["draft"] is not None and settings["speculation"] != "off":
            find_model(settings["draft"], progress, log.info)
        self.path, self.modified = path, path.stat().st_mtime
        self.kind = Encoder if settings["pooling"] or is_encoder(path) else Engine
