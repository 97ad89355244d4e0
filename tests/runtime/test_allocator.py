import random

import numpy as np
import pytest

from shohin.kernels.batch import Limits, check_moves
from shohin.kernels.kv import PAGE_ALIGNMENT, KvPrecision, KvShape, page_offset
from shohin.runtime.allocator import Block, PageAllocator, with_working_room

F16, Q8, Q4 = KvPrecision
SHAPE = KvShape(2, 1, 64)
PAGE = SHAPE.page_bytes


def allocate(allocator, count):
    blocks = [Block() for _ in range(count)]
    for block in blocks:
        allocator.allocate(block)
    return blocks


def test_the_lowest_offsets_go_first_and_f16_alone_never_moves():
    allocator = PageAllocator(10 * PAGE, SHAPE)
    first, _, third = allocate(allocator, 3)
    allocator.free(first)
    allocator.free(third)
    assert [block.reference // PAGE for block in allocate(allocator, 9)] == [0, *range(2, 10)]
    assert (allocator.available, allocator.moves) == (0, [])


@pytest.mark.parametrize("precision", [Q8, Q4])
def test_a_full_pool_compresses_and_every_freed_byte_is_used_again(precision):
    allocator, blocks = PageAllocator(100 * PAGE, SHAPE), []
    while fresh := allocate(allocator, allocator.available // PAGE):
        blocks += fresh
        for block in fresh:
            allocator.compress(block, precision)
    allocator.audit(blocks)
    assert 99 * PAGE < len(blocks) * SHAPE.bytes_at(precision) <= 100 * PAGE


@pytest.mark.parametrize("shape", [KvShape(1, 1, 16), SHAPE, KvShape(3, 1, 128)])
@pytest.mark.parametrize("pages", [1, 2, 7, 40])
def test_no_move_harms_a_page(shape, pages):
    """The moves are made late and in batches, on memory in which each page is filled with its own mark."""
    chance, allocator = random.Random(pages), PageAllocator(pages * shape.page_bytes, shape)
    limits = Limits(1, 1, 1, 1, with_working_room(allocator.capacity, shape))
    memory, marks, unwritten = np.zeros(limits.kv_bytes // PAGE_ALIGNMENT, int), {}, []

    def bytes_of(reference):
        size = shape.bytes_at(KvPrecision(reference - page_offset(reference)))
        return memory[reference // PAGE_ALIGNMENT :][: size // PAGE_ALIGNMENT]

    for turn in range(1, 1500):
        block, roll = chance.choice([*marks] or [None]), chance.random()
        if roll < 0.4 and allocator.available >= shape.page_bytes:
            unwritten += allocate(allocator, 1)
        elif block and roll < 0.85 - 0.5 * (turn // 300 % 2) and block.precision < Q4:
            allocator.compress(block, KvPrecision(chance.randint(block.precision + 1, Q4)))
        elif block and roll > 0.8:
            allocator.free(block)
            del marks[block]
        allocator.audit([*marks, *unwritten])
        if turn % 5:
            continue
        check_moves(allocator.moves, limits, shape)
        for source, destination in allocator.moves:
            bytes_of(destination)[:] = bytes_of(source)[0] if np.ptp(bytes_of(source)) == 0 else -1
        allocator.moves.clear()
        while unwritten:
            block = unwritten.pop()
            bytes_of(block.reference)[:] = marks[block] = 10 * turn + len(unwritten)
        assert all((bytes_of(block.reference) == mark).all() for block, mark in marks.items())
