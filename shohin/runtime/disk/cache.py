"""The disk's part in a roster's steps."""

from shohin.runtime.disk.restorer import Restorer
from shohin.runtime.disk.saver import Saver
from shohin.runtime.disk.store import Helper, Store
from shohin.runtime.plan import Fill, Save
from shohin.runtime.roster import Roster


class DiskCache:
    """Reads have a helper of their own, so that no prompt waits behind writes."""

    def __init__(self, roster: Roster, store: Store, reader: Helper, writer: Helper) -> None:
        self.restorer, self.saver = Restorer(roster, store, reader), Saver(roster.pool, store, writer)
        self._followers = roster.followers
        self._followers += self.restorer, self.saver
        writer(store.folder.trim)

    def take_copies(self) -> tuple[Fill | Save, ...]:
        return *self.restorer.take_fills(), *self.saver.take_saves()

    def close(self) -> None:
        self.saver.close()
        self._followers.clear()  # they and the roster hold each other
