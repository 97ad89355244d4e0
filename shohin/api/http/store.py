"""The latest responses, kept in memory so that a later request can refer to them."""

import secrets
from collections import OrderedDict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import msgspec

from shohin.api.http.body import Fields
from shohin.api.http.errors import HttpError
from shohin.chat.tools.toolbox import Json
from shohin.errors import RequestError

_OVERHEAD_BYTES = 512  # of a record's own objects
_encode, _decode = msgspec.json.encode, msgspec.json.decode


@dataclass(frozen=True, slots=True)
class _Record:
    """As JSON, whose size is known."""

    previous: str | None
    input: bytes
    output: list[bytes]
    response: bytes

    @property
    def size(self) -> int:
        return _OVERHEAD_BYTES + len(self.input) + sum(map(len, self.output)) + len(self.response)


class Store:
    """A response's id is `resp_HOME_KEY`, and those of its items are like `msg_HOME_KEY_INDEX`.

    `home` names this store among those of other replicas. The least recently used is evicted first.
    """

    def __init__(self, home: str, capacity: int) -> None:
        self.capacity = capacity
        self._home = home
        self._records: OrderedDict[str, _Record] = OrderedDict()
        self._size = 0

    def new_id(self) -> str:
        return f"resp_{self._home}_{secrets.token_hex(16)}"

    def save(
        self, name: str, previous: str | None, given: list[Json], output: Sequence[Any], whole: Any
    ) -> None:
        record = _Record(previous, _encode(given), list(map(_encode, output)), _encode(whole))
        if record.size > self.capacity:
            return  # rather than evict everything else for it
        self._records[name] = record
        self._size += record.size
        while self._size > self.capacity:
            self._size -= self._records.popitem(last=False)[1].size

    def response(self, name: str) -> msgspec.Raw:
        return msgspec.Raw(self._find(name, 404, "response_not_found").response)

    def delete(self, name: str) -> None:
        self._size -= self._find(name, 404, "response_not_found").size
        del self._records[name]

    def history(self, name: str | None) -> list[Json]:
        """The items of the conversation that ends with the response `name`."""
        records = []
        while name is not None:
            records.append(self._find(name, 400, "previous_response_not_found", "previous_response_id"))
            name = records[-1].previous
        return [
            item for each in reversed(records) for item in (*_decode(each.input), *map(_decode, each.output))
        ]

    def resolve(self, items: list[Json]) -> Iterator[Json]:
        """`items`, with the item itself in the place of each reference."""
        size = 0
        for item in items:
            if (name := _referent(item)) is None:
                yield item
                continue
            owner, _, index = name.partition("_")[2].rpartition("_")
            output = self._find(f"resp_{owner}", 404, "item_not_found", "input", shown=name).output
            if (found := dict(zip(map(str, range(len(output))), output, strict=True)).get(index)) is None:
                raise HttpError(
                    404, f"no item has the id {name[:100]!r}", code="item_not_found", param="input"
                )
            if (size := size + len(found)) > self.capacity:
                raise RequestError("input: it refers to the same items too many times", param="input")
            yield _decode(found)

    def _find(self, name: str, status: int, code: str, param: str | None = None, shown: str = "") -> _Record:
        if name in self._records:
            self._records.move_to_end(name)
            return self._records[name]
        cause = (
            f"it was evicted from the store of {self.capacity:,} bytes, deleted, or made with store false"
            if _home_in(name) == self._home
            else "it was not made here, or was lost in a restart, since responses are stored only in memory"
        )
        message = f"{(shown or name)[:100]!r} was not found: {cause}; send the whole conversation as input"
        raise HttpError(status, message, code=code, param=param)


def home_of(fields: Fields) -> str | None:
    """The store that holds what a request refers to. The fields have yet to be checked."""
    items = fields["input"] if isinstance(fields.get("input"), list) else []
    names = fields.get("response_id"), fields.get("previous_response_id"), *map(_referent, items)
    return next((_home_in(name) for name in names if isinstance(name, str)), None)


def _home_in(name: str) -> str:
    return name.partition("_")[2].partition("_")[0]


def _referent(item: object) -> str | None:
    match item:
        case {"type": "item_reference", "id": str(name)}:
            return name
        case {"id": str(name), **rest} if not any(rest.values()):  # the type is optional
            return name
    return None
