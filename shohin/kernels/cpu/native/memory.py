"""Loads and stores by raw address. A load widens what it reads to 32 bits, and a store narrows it."""

import math
from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import intrinsic as numba_intrinsic

from shohin.kernels.cpu.abi import Address, Rows, packer
from shohin.kernels.cpu.native.language import (
    FLOAT,
    INT8,
    INT16,
    INT32,
    INT64,
    ISA,
    Builder,
    Function,
    Tile,
    Value,
    inline,
    intrinsic,
    like,
    number,
    pointer,
    primitive,
)
from shohin.kernels.cpu.tiling import CACHE_LINE

I8, U8, I16, U16, I32, I64, F16, F32 = "i8", "u8", "i16", "u16", "i32", "i64", "f16", "f32"
_STORED = {I8: INT8, U8: INT8, I16: INT16, U16: INT16, I32: INT32, I64: INT64, F16: INT16, F32: FLOAT}
_STORED |= {"bf16": INT16, "e4m3": INT8, "e5m2": INT8}  # the remaining values of Coding


def _splat(row: Value, value: float) -> Value:
    return row.type([value] * row.type.count)


def _from_half(builder: Builder, bits: Value) -> Value:
    floats = like(bits, FLOAT)
    if not ISA.is_minimal:
        return builder.fpext(builder.bitcast(bits, like(bits, ir.HalfType())), floats)
    # LLVM would call a library function that the process may lack. Scaling moves the exponent's bias.
    wide = builder.sext(bits, like(bits, INT32))
    moved = builder.bitcast(
        builder.and_(builder.shl(wide, _splat(wide, 13)), _splat(wide, 0x8FFFE000)), floats
    )
    exponent = builder.and_(wide, _splat(wide, 0x7C00))
    is_finite = builder.icmp_unsigned("!=", exponent, _splat(wide, 0x7C00))
    return builder.select(is_finite, builder.fmul(moved, _splat(moved, 2.0**112)), _splat(moved, math.nan))


def _to_half(builder: Builder, row: Value) -> Value:
    """Round floats within the range of a half, to nearest even."""
    if not ISA.is_minimal:
        return builder.bitcast(builder.fptrunc(row, like(row, ir.HalfType())), like(row, INT16))
    bits = builder.bitcast(builder.fmul(row, _splat(row, 2.0**-112)), like(row, INT32))
    odd = builder.and_(builder.lshr(bits, _splat(bits, 13)), _splat(bits, 1))
    rounded = builder.lshr(builder.add(bits, builder.add(odd, _splat(bits, 0xFFF))), _splat(bits, 13))
    sign = builder.and_(builder.lshr(bits, _splat(bits, 16)), _splat(bits, 0x8000))
    return builder.trunc(builder.or_(rounded, sign), like(row, INT16))


def _widen(builder: Builder, kind: str, row: Value) -> Value:
    if kind in (I8, U8, U16):
        return (builder.sext if kind == I8 else builder.zext)(row, like(row, INT32))
    if kind == F16:
        return _from_half(builder, row)
    if kind == "bf16":
        wide = builder.zext(row, like(row, INT32))
        return builder.bitcast(builder.shl(wide, _splat(wide, 16)), like(row, FLOAT))
    if kind == "e5m2":
        wide = builder.zext(row, like(row, INT16))
        return _from_half(builder, builder.shl(wide, _splat(wide, 8)))
    if kind == "e4m3":  # as a half with the exponent's top bit clear, it is 256 times too small
        wide = builder.sext(row, like(row, INT16))
        small = _from_half(builder, builder.and_(builder.shl(wide, _splat(wide, 7)), _splat(wide, 0xBFFF)))
        return builder.fmul(small, _splat(small, 256.0))
    return row


def _narrow(builder: Builder, kind: str, row: Value) -> Value:
    if kind == F16:
        return _to_half(builder, row)
    return builder.trunc(row, like(row, _STORED[kind])) if kind in (I8, U8, I16) else row


def _load(builder: Builder, kind: str, address: Value, lanes: int) -> Value:
    return _widen(
        builder, kind, builder.load(pointer(builder, address, ir.VectorType(_STORED[kind], lanes)), align=1)
    )


def _store(builder: Builder, address: Value, value: Value) -> None:
    builder.store(value, pointer(builder, address, value.type), align=1)


def places(builder: Builder, address: Value, stride: Value, count: int) -> list[Value]:
    return [builder.add(address, builder.mul(number(builder, stride, INT64), INT64(i))) for i in range(count)]


@primitive
def load(builder: Builder, kind: str, address: Value, lanes: int) -> Tile:
    return [_load(builder, kind, address, lanes)]


@primitive
def load_rows(builder: Builder, kind: str, address: Value, stride: Value, rows: int, lanes: int) -> Tile:
    return [_load(builder, kind, place, lanes) for place in places(builder, address, stride, rows)]


@primitive
def load_apart(builder: Builder, kind: str, address: Value, stride: Value, lanes: int) -> Tile:
    """One row, whose lanes lie `stride` bytes apart."""
    row = ir.VectorType(_STORED[kind], lanes)(None)
    for index, place in enumerate(places(builder, address, stride, lanes)):
        value = builder.load(pointer(builder, place, _STORED[kind]), align=1)
        row = builder.insert_element(row, value, INT32(index))
    return [_widen(builder, kind, row)]


@primitive
def store(builder: Builder, kind: str, address: Value, x: Tile) -> None:
    (row,) = x
    _store(builder, address, _narrow(builder, kind, row))


@primitive
def store_rows(builder: Builder, kind: str, address: Value, stride: Value, x: Tile) -> None:
    for place, row in zip(places(builder, address, stride, len(x)), x, strict=True):
        _store(builder, place, _narrow(builder, kind, row))


@primitive
def store_apart(builder: Builder, kind: str, address: Value, stride: Value, x: Tile) -> None:
    """Store the lanes of one row `stride` bytes apart."""
    row = _narrow(builder, kind, x[0])
    for index, place in enumerate(places(builder, address, stride, row.type.count)):
        _store(builder, place, builder.extract_element(row, INT32(index)))


@primitive
def peek(builder: Builder, kind: str, address: Value) -> Value:
    """One number, of kind I32, I64 or F32."""
    value = builder.load(pointer(builder, address, _STORED[kind]), align=1)
    return value if kind == F32 else number(builder, value, INT64)


@primitive
def poke(builder: Builder, kind: str, address: Value, value: Value) -> None:
    _store(builder, address, number(builder, value, _STORED[kind]))


def _room(builder: Builder, count: int) -> Value:
    with builder.goto_entry_block():
        room = builder.alloca(ir.ArrayType(INT8, count))
    room.align = CACHE_LINE
    return builder.ptrtoint(room, INT64)


@primitive
def stack_bytes(builder: Builder, count: int) -> Value:
    """The address of some scratch memory that lasts as long as the calling function."""
    return _room(builder, count)


@primitive
def _align_stack(builder: Builder) -> None:
    if ISA.is_x86:
        builder.asm(ir.FunctionType(ir.VoidType(), [INT64]), "", "r", [_room(builder, 1)], side_effect=True)


def on_aligned_stack(kernel: Function) -> Function:
    """Or LLVM spills registers across cache lines, in a kernel that has no `stack_bytes`."""
    run = inline(kernel)

    def aligned(address: Address, item: int, thread: int) -> None:
        _align_stack()
        run(address, item, thread)

    return aligned


def _prefetch(builder: Builder, address: Value, *, to_write: bool) -> None:
    every_level, data = INT32(3), INT32(1)
    place = pointer(builder, address, INT8)
    intrinsic(builder, "llvm.prefetch.p0", ir.VoidType(), place, INT32(int(to_write)), every_level, data)


@primitive
def prefetch(builder: Builder, address: Value, lines: int = 1) -> None:
    for line in places(builder, address, CACHE_LINE, lines):
        _prefetch(builder, line, to_write=False)


@primitive
def prefetch_to_write(builder: Builder, address: Value) -> None:
    """It takes the line from any other core that has read it, which a store would wait for."""
    _prefetch(builder, address, to_write=True)


def _numba_type(kind: type) -> Any:
    if kind in (int, float):
        return types.int64 if kind is int else types.float64
    return types.BaseTuple.from_types([_numba_type(field) for field in kind.__annotations__.values()], kind)


@numba_intrinsic  # type: ignore[untyped-decorator]
def record(typing_context: Any, kind: Any, table: Any, index: Any) -> Any:
    """`record(Kind, table, index)` reads an entry from a table of records from abi.py."""
    result, size = _numba_type(kind.instance_class), packer(kind.instance_class).size

    def emit(context: Any, builder: Builder, signature: Any, values: list[Value]) -> Value:
        address = builder.add(values[1], builder.mul(values[2], INT64(size)))
        return builder.load(pointer(builder, address, context.get_value_type(result)))

    return result(kind, types.int64, types.int64), emit


@numba_intrinsic  # type: ignore[untyped-decorator]
def put_record(typing_context: Any, table: Any, index: Any, entry: Any) -> Any:
    """`put_record(table, index, entry)` writes what `record` reads."""
    kind = entry.instance_class

    def emit(context: Any, builder: Builder, signature: Any, values: list[Value]) -> Value:
        address = builder.add(values[0], builder.mul(values[1], INT64(packer(kind).size)))
        _store(builder, address, values[2])
        return context.get_dummy_value()

    return types.none(types.int64, types.int64, _numba_type(kind)), emit


@inline
def row_at(rows: Rows, index: int) -> Address:
    return rows.start + index * rows.stride
