"""File formats: how the bytes of a tensor decode into `Blocks`, and how floats encode into them."""

from shohin.kernels.formats.base import Format
from shohin.kernels.formats.floats import BF16, F16, F32
from shohin.kernels.formats.lowbit import Q1_0, Q2_0, Q2_0_G128, TQ2_0_G128
from shohin.kernels.formats.standard import Q8_0

FORMATS = {each.name: each for each in (F32, F16, BF16, Q8_0, Q1_0, Q2_0, Q2_0_G128, TQ2_0_G128)}

__all__ = ["FORMATS", "Format"]
