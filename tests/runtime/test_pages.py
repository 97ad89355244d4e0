import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from shohin.kernels.kv import PAGE_TOKENS
from shohin.runtime.pages import PageAllocator, PagePool, PageTable

PAGE_BYTES = 100


def make_pool(pages, **options):
    return PagePool(PageAllocator(pages * PAGE_BYTES, PAGE_BYTES), **options)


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


def test_returned_pages_are_used_before_untouched_ones():
    allocator = PageAllocator(1000, 100)
    assert [allocator.allocate() for _ in range(3)] == [0, 100, 200]
    allocator.free(100)
    assert (allocator.available, allocator.allocate(), allocator.allocate()) == (8, 100, 300)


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


def test_the_audit_notices_a_lost_page():
    pool = make_pool(4)
    pool.grow(PageTable(""), 1)
    with pytest.raises(AssertionError, match="lost"):
        pool.audit([])


class Holder:
    def __init__(self, salt, tokens):
        self.table, self.tokens, self.computed = PageTable(salt), tokens, 0

    def content(self, position):
        """Like real keys and values, this depends on everything before it."""
        return self.table.salt, *self.tokens[: position + 1]

    def slot(self, position):
        return self.table.offsets[position // PAGE_TOKENS], position % PAGE_TOKENS


class PoolMachine(RuleBasedStateMachine):
    """Sequences come, grow, share, roll back and go in a pool small enough to be evicting all the time."""

    runs = st.lists(st.tuples(st.integers(0, 1), st.sampled_from([5, 32, 32, 59])), min_size=1, max_size=3)
    some_holder = precondition(lambda self: self.holders)

    @initialize(keep_released=st.booleans())
    def start(self, keep_released):
        self.pool, self.holders, self.memory = make_pool(9, keep_released=keep_released), [], {}

    def pick(self, index):
        return self.holders[index % len(self.holders)]

    @rule(salt=st.sampled_from("aab"), runs=runs)
    def admit(self, salt, runs):
        holder = Holder(salt, [token for token, count in runs for _ in range(count)])
        holder.computed = self.pool.reuse(holder.table, holder.tokens, len(holder.tokens))
        if self.pool.grow(holder.table, len(holder.tokens)):
            self.holders.append(holder)
        else:
            self.pool.release(holder.table)

    @some_holder
    @rule(index=st.integers(0), count=st.sampled_from([1, 40, 200]))
    def compute(self, index, count):
        holder = self.pick(index)
        end = min(holder.computed + count, len(holder.tokens))
        for position in range(holder.computed, end):
            page = holder.table.pages[position // PAGE_TOKENS]
            assert (page.holders, page.key) == (1, None)
            self.memory[holder.slot(position)] = holder.content(position)
        holder.computed = end
        self.pool.seal(holder.table, holder.tokens, end)

    @some_holder
    @rule(index=st.integers(0))
    def share(self, index):
        holder = self.pick(index)
        holder.computed = max(
            holder.computed, self.pool.reuse(holder.table, holder.tokens, len(holder.tokens))
        )

    @some_holder
    @rule(index=st.integers(0), token=st.integers(0, 1), count=st.integers(1, 40))
    def grow(self, index, token, count):
        holder = self.pick(index)
        if self.pool.grow(holder.table, len(holder.tokens) + count):
            holder.tokens += [token] * count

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

    @invariant()
    def every_byte_is_accounted_for(self):
        self.pool.audit(holder.table for holder in self.holders)
        held = {offset for holder in self.holders for offset in holder.table.offsets}
        assert self.pool.statistics().used_bytes == len(held) * PAGE_BYTES

    @invariant()
    def every_sequence_reads_what_it_would_have_written(self):
        for holder in self.holders:
            for position in range(holder.computed):
                assert self.memory[holder.slot(position)] == holder.content(position)


TestPool = PoolMachine.TestCase
TestPool.settings = settings(max_examples=80, stateful_step_count=40)
