"""File formats: how the bytes of a tensor decode into `Blocks`, and how floats encode into them."""

from shohin.kernels.formats.affine import affine_weight
from shohin.kernels.formats.base import Format
from shohin.kernels.formats.floats import BF16, F8_E4M3, F8_E5M2, F16, F32
from shohin.kernels.formats.iquants import IQ1_M, IQ1_S, IQ2_S, IQ2_XS, IQ2_XXS, IQ3_S, IQ3_XXS, IQ4_XS
from shohin.kernels.formats.kquants import Q2_K, Q3_K, Q4_K, Q5_K, Q6_K, Q8_K
from shohin.kernels.formats.lowbit import PTQ1_0, Q1_0, Q2_0, Q2_0_G128, TQ1_0, TQ2_0, TQ2_0_G128
from shohin.kernels.formats.standard import IQ4_NL, Q4_0, Q4_1, Q5_0, Q5_1, Q8_0

FORMATS = {
    each.name: each
    for family in (
        (F32, F16, BF16, F8_E4M3, F8_E5M2),
        (Q4_0, Q4_1, Q5_0, Q5_1, Q8_0, IQ4_NL),
        (Q2_K, Q3_K, Q4_K, Q5_K, Q6_K, Q8_K),
        (IQ1_S, IQ1_M, IQ2_XXS, IQ2_XS, IQ2_S, IQ3_XXS, IQ3_S, IQ4_XS),
        (Q1_0, Q2_0, Q2_0_G128, TQ2_0_G128, TQ1_0, TQ2_0, PTQ1_0),
    )
    for each in family
}

__all__ = ["FORMATS", "Format", "affine_weight"]
