"""Kernels, their arguments and their launches, as the files in source/ define them."""

import ctypes
import re
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache
from importlib.resources import files
from typing import Any, NamedTuple

# For NVRTC. Left to itself, it could fuse a product and a sum in one kernel and not in another.
OPTIONS = ("--std=c++17", "--fmad=false")
CUPY_OPTIONS = ("-ftz=true", "--device-as-default-execution-space")  # which it adds to those
_INCLUDE = re.compile(r'^#include "(.+)"$', re.MULTILINE)
_FIELD = re.compile(r"^ +(?:const )?(\w+)(\*?) (\w+);", re.MULTILINE)
_SCALARS = {"int": ctypes.c_int32, "float": ctypes.c_float, "u64": ctypes.c_uint64}


@dataclass(frozen=True)
class Kernel:
    """The entry point of source/NAME.cu, with the constants that the file leaves to the host."""

    name: str
    threads: int
    constants: tuple[tuple[str, int | str], ...]
    shared_bytes: int = 0  # beside those that its source declares
    is_for_hopper: bool = False  # it has instructions that no earlier or later card has

    @classmethod
    def of(cls, name: str, threads: int, **constants: int | str) -> "Kernel":
        return cls(name, threads, tuple(constants.items()))

    def source(self, replacements: Mapping[str, str] | None = None) -> str:
        """One text with all its headers, so that a cache keyed by it notices a change in any of them."""
        seen = set()

        def expand(name: str) -> str:
            if name in seen:
                return ""
            seen.add(name)
            text = (replacements or {}).get(name) or _read(name)
            return _INCLUDE.sub(lambda match: expand(match[1]), text)

        constants = [("threads", self.threads), *self.constants]
        defines = "".join(f"#define {name.upper()} {value}\n" for name, value in constants)
        return defines + expand(f"{self.name}.cu")


class Launch(NamedTuple):
    kernel: Kernel
    grid: tuple[int, int, int]
    arguments: ctypes.Structure  # every kernel takes one struct


@cache
def record(name: str) -> type[ctypes.Structure]:
    """The ctypes twin of a struct in source/, which has one field to a line. Fields start as zero."""
    for path in (files(__package__) / "source").iterdir():
        if match := re.search(rf"^struct {name} {{$(.*?)^}};", _read(path.name), re.MULTILINE | re.DOTALL):
            fields: list[tuple[str, Any]] = [
                (field, ctypes.c_uint64 if pointer else _SCALARS.get(kind) or record(kind))
                for kind, pointer, field in _FIELD.findall(match[1])
            ]
            return type(name, (ctypes.Structure,), {"_fields_": fields, "__slots__": ()})
    raise LookupError(f"no kernel defines the struct {name}")


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def round_up(a: int, multiple: int) -> int:
    return ceil_div(a, multiple) * multiple


@cache
def _read(name: str) -> str:
    return (files(__package__) / "source" / name).read_text(encoding="utf-8")
