"""Writing a step of one sequence, as ../step.py does for many, where there is no Python to do it."""

from shohin.kernels.cpu.abi import FIELD_BYTES, Address, QueryRun, SlotRun, Solo, Token
from shohin.kernels.cpu.native.language import Function
from shohin.kernels.cpu.native.memory import I32, I64, peek, poke, put_record, record
from shohin.kernels.kv import PAGE_TOKENS


def make_plan() -> Function:
    def plan(address: Address, start: int, end: int) -> None:
        """For the positions from `start` to `end`, which are all committed."""
        solo, count, runs = record(Solo, address, 0), end - start, 0
        for row in range(count):
            position = start + row
            page = peek(I64, solo.pages + position // PAGE_TOKENS * FIELD_BYTES)
            put_record(solo.tokens, row, Token(peek(I32, solo.ids + 4 * position), position, page, position))
            if row % solo.run_tokens == 0:
                run = QueryRun(row, min(solo.run_tokens, count - row), position, solo.pages)
                put_record(solo.runs, runs, run)
                runs += 1
        put_record(solo.slots, 0, SlotRun(0, count, start, start, end, solo.slot_pages))
        poke(I64, solo.token_count, count)
        poke(I64, solo.run_count, runs)
        poke(I64, solo.piece_count, runs)
        poke(I64, solo.slot_count, 1)

    return plan
