"""Write mlx_lm_logits.npz: mlx-lm's logits on SmolLM2's 4-bit pack. Needs `mlx-lm`.

python -m tests.golden.make_mlx_lm_logits
"""

import tempfile
from pathlib import Path

import mlx.core as mx
import mlx_lm
import numpy as np

from tests.support.mlx_pack import LOGIT_STRIDE, PROMPT, write_smollm2_pack


def main():
    with tempfile.TemporaryDirectory() as folder:
        model, _ = mlx_lm.load(str(write_smollm2_pack(Path(folder))))
    rounded = np.array(model(mx.array([PROMPT]))[0].astype(mx.float32))
    model.set_dtype(mx.float32)  # which is exact; in bfloat16 its own rounding would hide a small fault
    logits = np.array(model(mx.array([PROMPT]))[0])
    np.savez_compressed(
        Path(__file__).with_name("mlx_lm_logits.npz"),
        float32=logits[:, ::LOGIT_STRIDE],
        bfloat16=rounded[:, ::LOGIT_STRIDE],
        best=logits.argmax(axis=1),
    )


if __name__ == "__main__":
    main()
