"""A model with no weights, for testing what lies above the kernels.

Its executor stores token ids where keys and values would go, and derives the logits from what it reads back
through a span's pages. A page that is wrongly shared, freed or skipped therefore changes the answer.
A hybrid also keeps its tokens in a slot, as recurrent state would, and checks them against the pages.
Compressing loses nothing here, so an answer must be the same at every precision.
"""

import ast
import threading
import zlib
from contextlib import contextmanager
from types import MappingProxyType, SimpleNamespace

import anyio
import numpy as np

from shohin.kernels.backend import HostBackend
from shohin.kernels.batch import check_batch, check_copies, check_moves
from shohin.kernels.kv import (
    PAGE_TOKENS,
    PENDING_TOKENS,
    KvPrecision,
    KvShape,
    SlotShape,
    page_offset,
    page_precision,
    pages_for,
)
from shohin.kernels.reference.sampling import sample
from shohin.sampling import Profiles
from tests.support.clock import Clock

END, CONTROL, VOCAB_SIZE = 256, 257, 258
KV_SHAPE = KvShape(1, 1, 16)
HYBRID_SHAPE = KvShape(1, 1, 16, SlotShape(4, 1024, 512))  # two pages committed, and one pending
_PAGE_BYTES = [KV_SHAPE.bytes_at(precision) for precision in KvPrecision]


class ByteTokenizer:
    vocab_size = VOCAB_SIZE
    token_bytes = (*(bytes([byte]) for byte in range(256)), b"<end>", b"<control>")
    control_tokens = frozenset({END, CONTROL})
    added_tokens = MappingProxyType({})

    def encode(self, text, *, add_bos=False, parse_control=False):
        return list(text.encode())


def toy_model(context_length=1024, shape=KV_SHAPE):
    return SimpleNamespace(
        name="toy",
        checkpoint=SimpleNamespace(config=None, tensors={}),
        network=SimpleNamespace(vocab_size=VOCAB_SIZE, kv_shape=shape),
        context_length=context_length,
        tokenizer=ByteTokenizer(),
        template=None,
        profiles=Profiles(),
        stop_tokens=frozenset({END}),
        weight_bytes=1 << 20,
        vision=None,
        tensors=[],
        draft_head=None,
    )


def babble(context):
    """Logits that depend on every token of `context`, and never end the turn."""
    logits = np.random.default_rng(zlib.crc32(repr(context).encode())).normal(0, 2, VOCAB_SIZE)
    logits[END] = -50
    return logits.astype(np.float32)


def recite(prompt_length, tokens):
    """Logits that say `tokens` after the prompt, and then end the turn."""

    def logits(context):
        said = len(context) - prompt_length
        return np.eye(VOCAB_SIZE, dtype=np.float32)[tokens[said] if said < len(tokens) else END] * 100

    return logits


def overlap(*pages):
    ends = (page_offset(page) + _PAGE_BYTES[page_precision(page)] for page in pages)
    return max(map(page_offset, pages)) < min(ends)


async def until(condition):
    with anyio.fail_after(60):
        while not condition():  # noqa: ASYNC110 - it is another thread that makes it true
            await anyio.sleep(0.001)


class ToyBackend(HostBackend):
    """A back end and its executor in one."""

    name = "cpu"
    description = arithmetic = "toy"

    def __init__(self, logits=babble, free=1 << 30):
        self.model_logits = logits
        self.free = free
        self.clock = Clock()
        self.steps = []  # for each step, the (start, length) of its spans
        self.moves = []  # for each step that had any
        self.threads = set()
        self.closed = False
        self.draft = None  # the executor of the second network that is loaded
        self.limits = None
        self._pages = {}
        self._permits = None

    @contextmanager
    def held(self):
        """Each step waits until it is allowed, or the block ends."""
        self._permits = permits = threading.Semaphore(0)
        try:
            yield permits.release
        finally:
            self._permits = None
            permits.release()

    @property
    def computed_tokens(self):
        return sum(length for step in self.steps for _, length in step)

    def free_memory(self):
        return self.free

    def load(self, network, limits, progress=None):
        self.threads.add(threading.current_thread())
        if self.limits and self.draft:
            return self.draft.load(network, limits)
        self.limits, self._shape = limits, network.kv_shape
        return self

    def run(self, spans):
        self.compute(spans)
        return self.draw(spans)

    def draw(self, spans):
        check_batch(spans, self.limits, self._shape, VOCAB_SIZE)
        draws = [draw for span in spans for draw in span.draws]
        return [sample(*each) for each in zip(self._logits, draws, self._positions, strict=True)]

    def compute(self, spans):
        self.threads.add(threading.current_thread())
        permits = self._permits
        self.steps.append([(span.start, len(span.tokens)) for span in spans])
        if permits:
            assert permits.acquire(timeout=60), "a held step was never allowed"
        check_batch(spans, self.limits, self._shape, VOCAB_SIZE)
        self.clock.charge(spans)
        self._positions, self._logits = [], []
        for span in spans:
            end = span.start + len(span.tokens)
            pages = [self._pages.get(page) or self._overwrite(page) for page in span.pages[: pages_for(end)]]
            for position, token in enumerate(span.tokens, span.start):
                page = span.pages[position // PAGE_TOKENS]
                assert sum(page in other.pages for other in spans) == 1, "a shared page was written"
                pages[position // PAGE_TOKENS][position % PAGE_TOKENS] = token
            context = [token for page in pages for token in page]
            if span.slot:
                assert not any({*span.slot.pages} & {*o.slot.pages, *o.pages} for o in spans if o is not span)
                assert self._recur(span) == context[:end], "the slot and the pages disagree"
            for position in range(end - len(span.draws) + 1, end + 1):
                self._logits.append(self.model_logits(context[:position]))
                self._positions.append(position)

    def _recur(self, span):
        """Each committed page has the whole committed history in its first place."""
        slot = span.slot
        *states, pending = (self._pages.get(page) or self._overwrite(page) for page in slot.pages)
        history = list(states[0][0]) if slot.committed else []
        assert len(history) == slot.committed and (not history or states[0][0] == states[1][0])
        history += [pending[position % PENDING_TOKENS] for position in range(slot.committed, span.start)]
        history += span.tokens
        for state in states:
            state[0] = tuple(history[: slot.commits])
        for position in range(slot.commits, len(history)):
            pending[position % PENDING_TOKENS] = history[position]
        return history

    def move_pages(self, moves):
        self.threads.add(threading.current_thread())
        check_moves(moves, self.limits, KV_SHAPE)
        self.moves.append(moves)
        for source, destination in moves:
            tokens = self._pages.get(source, [None] * PAGE_TOKENS)
            assert page_precision(source) is page_precision(destination) or None not in tokens
            self._overwrite(destination)[:] = tokens

    def read_pages(self, pages):
        self.threads.add(threading.current_thread())
        check_copies(pages, self.limits, self._shape)
        rows = [zlib.compress(repr(self._pages[page]).encode()).ljust(_PAGE_BYTES[0]) for page in pages]
        return np.array([np.frombuffer(row, np.uint8) for row in rows])

    def write_pages(self, pages, data):
        self.threads.add(threading.current_thread())
        check_copies(pages, self.limits, self._shape, data)
        for page, row in zip(pages, data, strict=True):
            self._overwrite(page)[:] = ast.literal_eval(zlib.decompress(row).decode())

    def _overwrite(self, page):
        if self.moves:  # until then, all pages have one size and none can overlap another
            self._pages = {other: held for other, held in self._pages.items() if not overlap(page, other)}
        return self._pages.setdefault(page, [None] * PAGE_TOKENS)

    def logits(self, draw):
        self.threads.add(threading.current_thread())
        return self._logits[draw]

    def close(self):
        self.threads.add(threading.current_thread())
        self.closed = True
