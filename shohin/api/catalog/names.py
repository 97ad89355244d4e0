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

_NOUNS: dict[type | Ability | None, str] = {
    Engine: "language model",
    Encoder: "encoder",
    ImageSession: "image model",
    "embed": "embedding model",
    "rerank": "reranker",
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
        """With no name, the first that fits, and if possible one whose files could be read."""
        fitting = self._fitting(kind, ability)
        named = self._known.get(plain_name(name))
        if named in fitting:
            return named
        if name and self._is_strict:
            if named and kind:
                raise self.wrong_kind(named, kind, ability)
            listed = ", ".join(entry.name for entry in self._entries)
            raise _not_found(f"model {name[:200]!r} not found; this server has {listed}")
        if found := [entry for entry in fitting if entry.kind]:
            return next((each for each in found if each.facts), found[0])
        flag = "--image-model" if kind is ImageSession else "--extra-model"
        raise _not_found(f"this server has no {_NOUNS[ability or kind]}; start it with {flag}")

    def wrong_kind(self, entry: Entry, kind: type, ability: Ability | None = None) -> RequestError:
        others = ", ".join(each.name for each in self._fitting(kind, ability) if each.kind) or "none"
        problem = f"{entry.name} is not this route's kind of model; {_NOUNS[ability or kind]}s here: {others}"
        return RequestError(f"model: {problem}", param="model")

    def _fitting(self, kind: type | None, ability: Ability | None) -> list[Entry]:
        """A model fits until its files say otherwise. A server's only one says itself what it cannot do."""
        entries = [each for each in self._entries if kind is None or each.kind in (kind, None)]
        if ability and self._is_strict:
            return [each for each in entries if each.facts is None or ability in each.facts.abilities]
        return entries


def _not_found(message: str) -> RequestError:
    return RequestError(message, param="model", code="model_not_found")
