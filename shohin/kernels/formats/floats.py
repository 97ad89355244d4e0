"""Plain floating-point tensors."""

import numpy as np

from shohin.kernels.formats.base import Format, Records
from shohin.kernels.weights import FLOAT_TYPES, Blocks, Coding, Floats, Layout


def _plain(coding: Coding) -> Format:
    dtype = FLOAT_TYPES[coding]

    def decode(records: Records) -> Blocks:
        return Blocks((records.view(np.uint8),))

    def encode(blocks: Floats, records: Records) -> None:
        records[:] = blocks[..., 0].astype(dtype)

    return Format(coding.name, Layout(coding, 8 * dtype.itemsize), dtype, decode, encode)


F32, F16, BF16 = _plain(Coding.F32), _plain(Coding.F16), _plain(Coding.BF16)
