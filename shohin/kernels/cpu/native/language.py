"""Extends Numba with tiles: small two-dimensional arrays that live in vector registers.

A tile has 32-bit integers, 32-bit floats or booleans, and broadcasts against tiles and numbers as a
NumPy array does. A primitive is a Python function that emits LLVM instructions. It gets a tile as a
list of rows, each an LLVM vector, and a constant as the constant itself.
"""

import os
from collections.abc import Callable
from functools import cache
from typing import Any, TypeAlias, TypeVar, cast

from llvmlite import ir
from numba import njit, types
from numba.core import cgutils
from numba.core.typing.templates import AbstractTemplate, infer_global
from numba.extending import lower_builtin, models, register_model

from shohin.kernels.cpu.isa import ISAS, VARIABLE

ISA = ISAS[os.environ[VARIABLE]]  # library.py sets it for the compiler process
BIT, INT8, INT16, INT32, INT64 = (ir.IntType(bits) for bits in (1, 8, 16, 32, 64))
FLOAT = ir.FloatType()

Tile: TypeAlias = Any
Value: TypeAlias = Any
Builder: TypeAlias = Any
Function: TypeAlias = Callable[..., Any]
F = TypeVar("F", bound=Function)

OPTIONS = {"error_model": "numpy", "_nrt": False}  # no exceptions and no heap, so no need of a run time
_SCALARS = {INT64: types.int64, FLOAT: types.float32, BIT: types.boolean}


class TileType(types.Type):  # type: ignore[misc]
    def __init__(self, rows: int, row: ir.VectorType) -> None:
        self.array = ir.ArrayType(row, rows)
        super().__init__(f"Tile{self.array}")


register_model(TileType)(lambda manager, tile: models.PrimitiveModel(manager, tile, tile.array))


def inline(function: F) -> F:
    """A function for kernels to call; compiler.py inlines it."""
    wrappers = {"no_cpython_wrapper": True, "no_cfunc_wrapper": True}
    return cast(F, njit(**wrappers, **OPTIONS)(function))


def primitive(emit: Function) -> Function:
    """Make `emit(builder, *arguments)` callable from kernels as `emit(*arguments)`."""

    def handle(*arguments: Any) -> Any:
        raise TypeError(f"{emit.__name__} works only inside a kernel")

    _define(handle, emit, lambda kinds: True, [(types.VarArg(types.Any),)])
    return handle


def tile_operator(function: Function, emit: Function) -> None:
    """Give a Python operator its meaning for tiles."""
    patterns = [(TileType, TileType), (TileType, types.Number), (types.Number, TileType)]
    _define(function, emit, lambda kinds: any(isinstance(kind, TileType) for kind in kinds), patterns)


def _define(handle: Function, emit: Function, accepts: Function, patterns: list[tuple[Any, ...]]) -> None:
    class Template(AbstractTemplate):  # type: ignore[misc]
        key = handle
        prefer_literal = True

        def generic(self, kinds: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
            return _result_type(emit, kinds)(*kinds) if accepts(kinds) else None

    def lower(context: Any, builder: Builder, signature: Any, values: list[Value]) -> Value:
        result = emit(builder, *map(_unwrap, [builder] * len(values), signature.args, values))
        if isinstance(result, list):
            return cgutils.pack_array(builder, result)
        return context.get_dummy_value() if result is None else result

    infer_global(handle, types.Function(Template))
    for pattern in patterns:
        lower_builtin(handle, *pattern)(lower)


def _result_type(emit: Function, kinds: tuple[Any, ...]) -> Any:
    """Find what a primitive returns by emitting it into a function that is thrown away."""
    scratch = ir.Function(ir.Module(), ir.FunctionType(ir.VoidType(), []), "scratch")
    builder = ir.IRBuilder(scratch.append_basic_block())
    result = emit(builder, *(_unwrap(builder, kind, _placeholder(kind)) for kind in kinds))
    if isinstance(result, list):
        return TileType(len(result), result[0].type)
    return types.none if result is None else _SCALARS[result.type]


def _placeholder(kind: Any) -> Value:
    if isinstance(kind, TileType):
        return kind.array(None)
    if isinstance(kind, types.Float):
        return (FLOAT if kind.bitwidth == 32 else ir.DoubleType())(0)
    return BIT(0) if isinstance(kind, types.Boolean) else INT64(0)


def _unwrap(builder: Builder, kind: Any, value: Value) -> Value:
    if isinstance(kind, types.Literal):
        return kind.literal_value
    if isinstance(kind, TileType):
        return [builder.extract_value(value, row) for row in range(kind.array.count)]
    return value


def number(builder: Builder, value: Value, kind: ir.Type) -> Value:
    """A constant or a scalar, converted to `kind`."""
    if not isinstance(value, ir.Value):
        return kind(value)
    if value.type == kind:
        return value
    if kind == FLOAT:
        return (builder.sitofp if isinstance(value.type, ir.IntType) else builder.fptrunc)(value, kind)
    return (builder.trunc if value.type.width > kind.width else builder.sext)(value, kind)


def shuffle(builder: Builder, row: Value, lanes: Any, second: Value = None) -> Value:
    order = list(lanes)
    return builder.shuffle_vector(
        row, row if second is None else second, ir.VectorType(INT32, len(order))(order)
    )


def broadcast(builder: Builder, *operands: Value) -> list[tuple[Value, ...]]:
    """The operands of an elementwise operation, row by row. Numbers take the last tile's element type."""
    tiles = [operand for operand in operands if isinstance(operand, list)]
    rows, lanes = max(map(len, tiles)), max(tile[0].type.count for tile in tiles)
    single = ir.VectorType(tiles[-1][0].type.element, 1)

    def stretch(operand: Value) -> list[Value]:
        if not isinstance(operand, list):
            operand = [
                builder.insert_element(single(None), number(builder, operand, single.element), INT32(0))
            ]
        wide = [row if row.type.count > 1 else shuffle(builder, row, [0] * lanes) for row in operand]
        return wide * (rows // len(wide))

    return list(zip(*map(stretch, operands), strict=True))


def like(row: Value, element: ir.Type) -> ir.VectorType:
    return ir.VectorType(element, row.type.count)


def pointer(builder: Builder, address: Value, kind: ir.Type) -> Value:
    return builder.inttoptr(number(builder, address, INT64), kind.as_pointer())


def intrinsic(builder: Builder, name: str, result: ir.Type, *arguments: Value) -> Value:
    """Call an LLVM intrinsic; "{}" in its name stands for the type of its first argument."""
    if "{}" in name:
        row = arguments[0].type
        name = name.format(f"v{row.count}{row.element.intrinsic_name}")
    signature = ir.FunctionType(result, [argument.type for argument in arguments])
    return builder.call(cgutils.get_or_insert_function(builder.module, signature, name), arguments)


@primitive
def opaque(builder: Builder, value: Value) -> Value:
    """The same integer, with its origin hidden from LLVM."""
    arguments = [number(builder, value, INT64)]
    return builder.asm(ir.FunctionType(INT64, [INT64]), "", "=r,0", arguments, side_effect=False)


not_unrolled = opaque  # for a loop's constant bound, where unrolling would only cost compile time


def by_height(heights: tuple[int, ...], make: Callable[[int], Function]) -> Function:
    """`run(count, arguments)`, which calls `make(height)(arguments)` for the first height >= `count`."""
    if len(heights) > 4:
        raise ValueError("at most four heights get their own code")
    padded = (*heights, *[heights[-1]] * 3)[:4]
    first, second, third, _ = padded
    run_first, run_second, run_third, run_tallest = map(cache(make), padded)

    @inline
    def run(count: int, arguments: Any) -> None:
        if count <= first:
            run_first(arguments)
        elif count <= second:
            run_second(arguments)
        elif count <= third:
            run_third(arguments)
        else:
            run_tallest(arguments)

    return run
