"""Which model a request means."""

from collections import Counter
from collections.abc import Sequence

from shohin.api.catalog.entry import Entry, Loaded
from shohin.api.catalog.facts import Ability
from shohin.api.catalog.lineup import plain_name
from shohin.api.encoder import Encoder
from shohin.api.engine import Engine
from shohin.api.images import ImageSession
from shohin.errors import RequestError

_KINDS: dict[type | None, tuple[str, str]] = {
    Engine: ("language model", "--extra-model"),
    Encoder: ("encoder", "--extra-model"),
    ImageSession: ("image model", "--image-model"),
}


class Names:
    """A name is only ever looked up here, so no request can choose a path or a download."""

    def __init__(self, entries: Sequence[Entry], *, is_strict: bool) -> None:
        """Unless `is_strict`, any name will do. This settles the name by which each entry is listed."""
        self._entries, self._is_strict = entries, is_strict
        self._known = {plain_name(name): entry for entry in entries for name in entry.offer.names}
        for entry in sorted(entries, key=lambda each: bool(each.offer.names)):
            self._known.setdefault(plain_name(entry.source), entry)
        short = {entry: entry.short_name for entry in entries}
        counts = Counter(map(plain_name, short.values()))
        for entry, name in short.items():
            plain = plain_name(name)
            is_its_own = counts[plain] == 1 and self._known.setdefault(plain, entry) is entry
            if not entry.offer.names:
                entry.name = name if is_its_own else entry.source

    def find(self, kind: type[Loaded] | None, name: str, ability: Ability | None = None) -> Entry:
        """With no name, the first of the kind, if possible with that ability. With no kind, any fits."""
        fitting = [entry for entry in self._entries if kind is None or entry.kind in (kind, None)]
        named = self._known.get(plain_name(name))
        if named in fitting:
            return named
        if name and self._is_strict:
            if named and kind:
                raise self.wrong_kind(named, kind)
            listed = ", ".join(entry.name for entry in self._entries)
            raise _not_found(f"model {name[:200]!r} not found; this server has {listed}")
        if found := [entry for entry in fitting if entry.kind]:
            return next((each for each in found if each.facts and ability in each.facts.abilities), found[0])
        noun, flag = _KINDS[kind]
        raise _not_found(f"this server has no {noun}; start it with {flag}")

    def wrong_kind(self, entry: Entry, kind: type) -> RequestError:
        others = ", ".join(each.name for each in self._entries if each.kind is kind)
        problem = (
            f"{entry.name} is not this route's kind of model; {_KINDS[kind][0]}s here: {others or 'none'}"
        )
        return RequestError(f"model: {problem}", param="model")


def _not_found(message: str) -> RequestError:
    return RequestError(message, param="model", code="model_not_found")
