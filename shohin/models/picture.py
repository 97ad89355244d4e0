"""A picture as a model is shown it."""

from collections.abc import Callable, Hashable
from typing import NamedTuple

from PIL import Image


class Picture(NamedTuple):
    """Its size comes before its pixels, so that a prompt that cannot fit is refused with nothing decoded."""

    size: tuple[int, int]  # the width and the height, once it is upright
    # Decodes it, or raises RequestError. What has far more pixels than the model takes in comes reduced.
    rgb: Callable[[], Image.Image]
    key: Hashable = None  # if it came as a file. Pictures with the same key are the same.
