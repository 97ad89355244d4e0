"""The threads that replay programs. The caller leads; helpers spin between steps and sleep when idle."""

import ctypes
import sys
import threading
from array import array
from typing import Any, NamedTuple

from shohin.kernels.cpu import abi
from shohin.kernels.cpu.abi import Address, Kernel
from shohin.kernels.cpu.memory import address_of, reserve

LEAD, HELP = Kernel("team.make_lead"), Kernel("team.make_help")
_Entry = ctypes.CFUNCTYPE(None, ctypes.c_int64, ctypes.c_int64, ctypes.c_int64)  # calling it frees the GIL


class Program(NamedTuple):
    operations: Address
    length: int

    def part(self, start: int, stop: int) -> "Program":
        return Program(self.operations + start * abi.packer(abi.Operation).size, stop - start)


class Team:
    def __init__(self, threads: int, code: dict[Kernel, Address]) -> None:
        self._memory = reserve(abi.TEAM_SLOTS + threads * abi.TEAM_SLOT_BYTES, huge_pages=False)
        header = abi.pack(abi.Team(threads, _yield_function(), 0))
        self._memory.data[: len(header)] = header
        self._address = address_of(self._memory)
        self._lead, self._help = _Entry(code[LEAD]), _Entry(code[HELP])
        self._closed = False
        self._alarms = [threading.Lock() for _ in range(1, threads)]  # released to wake a helper
        self._helpers = [
            threading.Thread(target=self._serve, args=(index, alarm), name=f"shohin-cpu-{index}", daemon=True)
            for index, alarm in enumerate(self._alarms, start=1)
        ]
        for helper in self._helpers:
            helper.start()

    def run(self, program: Program) -> None:
        self._wake()
        self._lead(self._address, *program)

    def call(self, kernel: Address, arguments: tuple[Any, ...], items: int) -> None:
        """Run one kernel's items, outside any program."""
        packed, count = array("q", abi.pack(arguments)), array("q", [items])
        operation = abi.Operation(kernel, packed.buffer_info()[0], count.buffer_info()[0], 1, 1)
        program = array("q", abi.pack(operation))
        self.run(Program(program.buffer_info()[0], 1))

    def close(self) -> None:
        self._closed = True
        self._wake()
        for helper in self._helpers:
            helper.join()

    def _wake(self) -> None:
        for alarm in self._alarms:
            if alarm.locked():
                alarm.release()

    def _serve(self, index: int, alarm: threading.Lock) -> None:
        while alarm.acquire() and not self._closed:
            self._help(self._address, index, 0)


def _yield_function() -> Address:
    """The system call that offers this core to another thread."""
    if sys.platform == "win32":
        function = ctypes.windll.kernel32.SwitchToThread
    else:
        function = ctypes.CDLL(None).sched_yield
    return ctypes.cast(function, ctypes.c_void_p).value or 0
