"""A picture as a model is shown it."""

import hashlib
from dataclasses import dataclass, field
from typing import Self

from PIL import Image


@dataclass(frozen=True)
class Picture:
    """Upright, opaque and in 8-bit RGB. Two are equal if their pixels are, whatever files they came from."""

    image: Image.Image = field(compare=False, repr=False)  # shared between threads, so never changed
    digest: bytes  # of its size and its pixels

    @classmethod
    def of(cls, image: Image.Image) -> Self:
        digest = hashlib.sha256(f"{image.width}x{image.height}:".encode())
        digest.update(image.tobytes())
        return cls(image, digest.digest())
