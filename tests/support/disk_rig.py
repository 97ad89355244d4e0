"""The rig with a disk, whose jobs are done by hand as its steps are."""

import sys
from collections import deque
from concurrent.futures import Future

import pytest

from shohin.kernels.kv import PAGE_TOKENS, page_precision, pages_for
from shohin.runtime.disk.cache import DiskCache
from shohin.runtime.disk.folder import Folder
from shohin.runtime.disk.store import Store
from shohin.runtime.planner import Planner
from tests.support.rig import Rig
from tests.support.toy_model import KV_SHAPE, ToyBackend

FILE_BYTES = 48 + KV_SHAPE.page_bytes

needs_kv_disk = pytest.mark.skipif(sys.platform == "win32", reason="kv_disk is not available on Windows")


class Helper:
    def __init__(self):
        self.jobs = deque()
        self.hangs = False

    def __call__(self, job):
        self.jobs.append((job, future := Future()))
        return future

    def work(self):
        """Whether it did a job."""
        if self.hangs or not self.jobs:
            return False
        job, future = self.jobs.popleft()
        future.set_result(job())
        return True


class WatchfulBackend(ToyBackend):
    """It follows loss from page to page, and lets no lossy one be read."""

    def __init__(self, logits):
        super().__init__(logits)
        self.lossy = {}
        self.copied_out, self.copied_in = [], []  # the count of pages in each call

    def compute(self, spans):
        super().compute(spans)
        for span in spans:
            first, end = span.start // PAGE_TOKENS, pages_for(span.start + len(span.tokens))
            state = span.slot.pages[:2] if span.slot else []
            read = [*span.pages[: pages_for(span.start)], *(state if state and span.slot.committed else [])]
            is_lossy = any(self.lossy[page] for page in read)
            self.lossy |= dict.fromkeys([*span.pages[first:end], *state], is_lossy)

    def move_pages(self, moves):
        super().move_pages(moves)
        for source, destination in moves:
            self.lossy[destination] = self.lossy.get(source) or page_precision(destination) > 0

    def read_pages(self, pages):
        assert not any(self.lossy[page] for page in pages), "a lossy page was saved"
        self.copied_out.append(len(pages))
        return super().read_pages(pages)

    def write_pages(self, pages, data):
        self.lossy |= dict.fromkeys(pages, False)
        self.copied_in.append(len(pages))
        super().write_pages(pages, data)


class DiskRig(Rig):
    backend_type = WatchfulBackend

    def __init__(self, path, pages=200, *, limit=1 << 30, identity=b"toy", **values):
        super().__init__(pages, **values)
        self.folder, self.reader, self.writer = Folder(path, limit), Helper(), Helper()
        store = Store(self.folder, self.capacity.kv_shape, identity, self.backend.arithmetic)
        self.disk = DiskCache(self.roster, store, self.reader, self.writer)
        self.planner = Planner(self.roster, self.capacity, self.disk)
        self.writer.work()

    def step(self):
        """Whether anything happened."""
        return bool(super().step()) | self.reader.work() | self.writer.work()

    def ask(self, tokens, max_tokens=8, **options):
        """The answer, and how many of the tokens were cached."""
        request = self.add(tokens, max_tokens, **options)
        self.run()
        return self.answer(request), request.usage.cached_tokens


def files_in(path):
    """The pages and blocks, most recently used first."""
    files = [file for file in path.glob("*/*.shohin-kv") if len(file.stem) == 64]
    return sorted(files, key=lambda file: -file.stat().st_mtime_ns)
