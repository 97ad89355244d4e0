import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from shohin.kernels.kv import PAGE_TOKENS, KvPrecision, page_precision
from shohin.runtime.allocator import PageAllocator
from shohin.runtime.compression import Compressor, Room
from shohin.runtime.pages import PagePool, PageTable
from tests.support.toy_model import KV_SHAPE, overlap

F16, Q8, Q4 = KvPrecision


def make_pool(pages, **options):
    return PagePool(PageAllocator(pages * KV_SHAPE.page_bytes, KV_SHAPE), **options)


def pages_of(*tokens):
    return [token for token in tokens for _ in range(PAGE_TOKENS)]


def cache(pool, tokens, salt=""):
    table = PageTable(salt)
    pool.reuse(table, tokens, len(tokens))
    assert pool.grow(table, len(tokens))
    pool.seal(table, tokens, len(tokens))
    pool.release(table)
    pool.audit([])


def cached_pages(pool, tokens, salt=""):
    table = PageTable(salt)
    length = pool.reuse(table, tokens, len(tokens))
    pool.release(table)
    return length // PAGE_TOKENS


def test_a_hit_needs_the_same_salt_and_the_whole_prefix():
    pool = make_pool(8)
    cache(pool, pages_of(1, 2, 3), "tenant")
    assert cached_pages(pool, pages_of(1, 2, 9), "tenant") == 2
    assert cached_pages(pool, pages_of(2, 3), "tenant") == 0
    assert cached_pages(pool, pages_of(1, 2, 3), "other") == 0


def test_tokens_with_equal_hashes_do_not_hit():
    pool, twin = make_pool(2), 1 + (2**61 - 1)
    assert hash(tuple(pages_of(1))) == hash(tuple(pages_of(twin)))
    cache(pool, pages_of(1))
    assert cached_pages(pool, pages_of(twin)) == 0


def test_eviction_takes_the_end_of_the_least_recently_used_prefix():
    pool = make_pool(4)
    cache(pool, pages_of(1, 2))
    cache(pool, pages_of(3, 4))
    cache(pool, pages_of(1, 2))
    cache(pool, pages_of(5))
    assert [cached_pages(pool, pages_of(*tokens)) for tokens in ([1, 2], [3, 4], [5])] == [2, 1, 1]


def test_an_exact_page_takes_the_place_of_its_lossy_twin_and_outlives_it():
    pool, tokens, lossy = make_pool(8, keep_released=False), pages_of(1, 2, 3), PageTable("")
    exact = PageTable("")
    pool.grow(lossy, len(tokens))
    pool.seal(lossy, tokens, len(tokens))
    pool.allocator.compress(lossy.pages[1], Q8)
    assert pool.reuse(exact, tokens, len(tokens)) == PAGE_TOKENS
    pool.grow(exact, len(tokens))
    pool.seal(exact, tokens, len(tokens))
    assert set(exact.pages) & set(lossy.pages) == {exact.pages[0]}  # the third was computed from the second
    pool.release(lossy)
    pool.audit([exact])
    assert cached_pages(pool, tokens) == 3


def test_the_audit_notices_a_lost_page():
    pool = make_pool(4)
    pool.grow(PageTable(""), 1)
    with pytest.raises(AssertionError, match="lost"):
        pool.audit([])


class Holder:
    def __init__(self, salt, pinned, tokens):
        self.table, self.tokens, self.computed = PageTable(salt, pinned), tokens, 0

    def content(self, position):
        """Like real keys and values, this depends on everything before it."""
        return self.table.salt, *self.tokens[: position + 1]


class Memory:
    """What a device would hold: for each page, each token's content and the worst precision behind it."""

    def __init__(self):
        self.pages = {}

    def overwrite(self, reference, slots):
        self.pages = {other: held for other, held in self.pages.items() if not overlap(reference, other)}
        self.pages[reference] = slots

    def move(self, source, destination):
        assert not overlap(source, destination)
        slots, precision = self.pages.get(source, {}), page_precision(destination)
        assert precision is page_precision(source) or len(slots) == PAGE_TOKENS
        moved = {slot: (content, max(loss, precision)) for slot, (content, loss) in slots.items()}
        self.overwrite(destination, moved)

    def read(self, holder):
        references = holder.table.references
        return [self.pages[references[at // PAGE_TOKENS]][at % PAGE_TOKENS] for at in range(holder.computed)]

    def write(self, holder, end):
        loss = max((loss for _, loss in self.read(holder)), default=F16)
        for position in range(holder.computed, end):
            reference = holder.table.references[position // PAGE_TOKENS]
            if reference not in self.pages:
                self.overwrite(reference, {})
            self.pages[reference][position % PAGE_TOKENS] = holder.content(position), loss


class PoolMachine(RuleBasedStateMachine):
    """Sequences come, grow, share, shrink, roll back and go, in a pool so small that it is always full."""

    runs = st.lists(st.tuples(st.integers(0, 1), st.sampled_from([5, 32, 64, 91])), min_size=1, max_size=3)
    some_holder = precondition(lambda self: self.holders)

    @initialize(keep_released=st.booleans(), level=st.sampled_from([Q4, Q8, F16]))
    def start(self, keep_released, level):
        self.pool, self.holders, self.memory = make_pool(14, keep_released=keep_released), [], Memory()
        self.pool.level = level
        for token in 0, 1:  # nearly full from the start, of prefixes that later sequences will ask for
            self.admit("a", False, [(token, 200)], True)

    @property
    def tables(self):
        return [holder.table for holder in self.holders]

    def pick(self, index):
        return self.holders[index % len(self.holders)]

    def make_room(self, table, length):
        needed = self.pool.shortfall(table, length)
        if Compressor(self.pool).make_room(needed, self.tables) is Room.MADE:
            assert self.pool.shortfall(table, length) <= 0
        return self.pool.grow(table, length)

    @rule(level=st.sampled_from(KvPrecision))
    def change_level(self, level):
        self.pool.level = level

    @rule(
        salt=st.sampled_from("aab"),
        pinned=st.sampled_from([False, False, True]),
        runs=runs,
        at_once=st.booleans(),
    )
    def admit(self, salt, pinned, runs, at_once):
        holder = Holder(salt, pinned, [token for token, count in runs for _ in range(count)])
        self.holders.append(holder)
        self.share(-1)
        if not self.make_room(holder.table, len(holder.tokens)):
            self.cancel(-1)
        elif at_once:
            self.compute(-1, len(holder.tokens))

    @some_holder
    @rule(index=st.integers(0), count=st.sampled_from([200, 40, 1]))
    def compute(self, index, count):
        self.catch_up()
        holder = self.pick(index)
        end = min(holder.computed + count, len(holder.tokens))
        for position in range(holder.computed, end):
            page = holder.table.pages[position // PAGE_TOKENS]
            assert (page.holders, page.key, page.precision) == (1, None, F16)
        self.memory.write(holder, end)
        holder.computed = end
        self.pool.seal(holder.table, holder.tokens, end)

    @some_holder
    @rule(index=st.integers(0))
    def share(self, index):
        holder = self.pick(index)
        before = holder.table.loss
        reused = self.pool.reuse(holder.table, holder.tokens, len(holder.tokens))
        holder.computed = max(holder.computed, reused)
        assert holder.table.loss <= max(before, self.pool.level)

    @some_holder
    @rule(index=st.integers(0), token=st.integers(0, 1), count=st.integers(1, 70))
    def grow(self, index, token, count):
        holder = self.pick(index)
        if self.make_room(holder.table, len(holder.tokens) + count):
            holder.tokens += [token] * count

    @precondition(lambda self: self.holders and self.pool.level)
    @rule(pages=st.sampled_from([0.1, 1, 2]))
    def compress(self, pages):
        before, needed = self.pool.used_bytes, int(pages * KV_SHAPE.page_bytes)
        room = Compressor(self.pool).make_room(needed, self.tables)
        freed = before - self.pool.used_bytes
        assert needed <= freed < needed + KV_SHAPE.page_bytes / 2 if room is Room.MADE else freed == 0

    @some_holder
    @rule(index=st.integers(0), count=st.integers(1, 40))
    def roll_back(self, index, count):
        holder = self.pick(index)
        del holder.tokens[max(holder.table.sealed * PAGE_TOKENS, len(holder.tokens) - count) :]
        holder.computed = min(holder.computed, len(holder.tokens))

    @some_holder
    @rule(index=st.integers(0))
    def cancel(self, index):
        self.pool.release(self.holders.pop(index % len(self.holders)).table)

    @rule()
    def catch_up(self):
        """Every sequence then reads what it would have written, and knows how lossy that is."""
        for move in self.pool.take_moves(self.tables):
            self.memory.move(*move)
        for holder in self.holders:
            for position, (content, loss) in enumerate(self.memory.read(holder)):
                assert content == holder.content(position)
                assert loss <= (F16 if holder.table.pinned else holder.table.loss)

    def teardown(self):
        self.catch_up()

    @invariant()
    def every_byte_is_accounted_for(self):
        self.pool.audit(self.tables)
        held = {page for table in self.tables for page in table.pages}
        assert self.pool.used_bytes == sum(KV_SHAPE.bytes_at(page.precision) for page in held)

    @invariant()
    def first_pages_stay_at_f16(self):
        assert all(page.precision is F16 for table in self.tables for page in table.pages[:1])


TestPool = PoolMachine.TestCase
TestPool.settings = settings(max_examples=80, stateful_step_count=40)
