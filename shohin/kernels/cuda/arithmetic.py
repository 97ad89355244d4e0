"""The choices that decide the bits of a card's results."""

import os
import re
from enum import StrEnum
from typing import NamedTuple, TypeVar

from shohin.errors import BackendError
from shohin.kernels.cuda.device import CudaDevice

PRODUCTS_VARIABLE, ORDER_VARIABLE = "SHOHIN_CUDA_PRODUCTS", "SHOHIN_CUDA_ORDER"

_FIRST_WITH_DP4A, _FIRST_WITH_MMA, _HOPPER = (6, 1), (7, 5), (9, 0)
# Turing's TU116 and TU117 take the tensor cores' instructions, but have none, and are slow at them.
_WITHOUT_TENSOR_CORES = re.compile(r"\b(GTX 16\d0|MX[45]50|T(400|5[05]0|600|1[02]00|2000))\b")

Choice = TypeVar("Choice", bound=StrEnum)


class Products(StrEnum):
    """How activations meet weights. A layout that the bytes cannot serve takes F16."""

    F16 = "f16"  # half precision, on the tensor cores
    WGMMA = "wgmma"  # the same, by Hopper's own instructions where a step is long
    INT8 = "int8"  # bytes, on the tensor cores
    DP4A = "dp4a"  # bytes, without them


class Order(StrEnum):
    FIXED = "fixed"  # each sum has one order, whatever else is in the step
    FREE = "free"


class Arithmetic(NamedTuple):
    products: Products = Products.F16
    order: Order = Order.FIXED


def possible_products(device: CudaDevice) -> list[Products]:
    """The default comes first."""
    if device.capability < _FIRST_WITH_DP4A:
        raise BackendError(f"{device.name} is too old: compute capability 6.1 or later is needed")
    if device.capability < _FIRST_WITH_MMA:
        return [Products.DP4A, Products.F16]
    if device.capability == _FIRST_WITH_MMA and _WITHOUT_TENSOR_CORES.search(device.name):
        return [Products.DP4A, Products.F16, Products.INT8]
    return [each for each in Products if each is not Products.WGMMA or device.capability == _HOPPER]


def choose_arithmetic(device: CudaDevice) -> Arithmetic:
    """What the variables name, or else the card's defaults."""

    def chosen(variable: str, choices: list[Choice]) -> Choice:
        name = os.environ.get(variable, "").strip().lower() or choices[0]
        for choice in choices:
            if choice == name:
                return choice
        raise BackendError(f"{variable} is {name!r}, but {device.name} offers {', '.join(choices)}")

    return Arithmetic(
        chosen(PRODUCTS_VARIABLE, possible_products(device)), chosen(ORDER_VARIABLE, list(Order))
    )
