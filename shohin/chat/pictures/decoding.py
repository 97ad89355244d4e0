"""From a picture's file to upright, opaque pixels in 8-bit RGB."""

import io
import math
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from itertools import islice

import numpy as np
from PIL import ExifTags, GifImagePlugin, Image, JpegImagePlugin, PngImagePlugin, WebPImagePlugin

from shohin.chat.pictures.sources import UnusablePictureError

MOST_PIXELS = 1 << 26  # a phone's 48, 50 or 64 megapixels
MOST_ELONGATION = 200

# Pillow has dozens of other readers, and one of them starts Ghostscript.
_READERS: dict[bytes, Callable[[io.BytesIO], Image.Image]] = {
    b"\x89PNG": PngImagePlugin.PngImageFile,
    b"\xff\xd8\xff": JpegImagePlugin.JpegImageFile,
    b"RIFF": WebPImagePlugin.WebPImageFile,
    b"GIF8": GifImagePlugin.GifImageFile,
}
_MOST_SCANS = 500  # each is a pass over a whole progressive JPEG, however few bytes it has
_SCAN = re.compile(rb"\xff\xda\x00[\x08\x0a\x0c\x0e]")
_TURNS = {  # by EXIF's orientation; from 5 up, the sides change places
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


def upright_size(file: bytes | Image.Image) -> tuple[int, int]:
    """From the header alone."""
    with _blaming_the_file():
        image = _open(file)
        return (image.height, image.width) if _orientation(image) >= 5 else image.size


def decode(file: bytes | Image.Image, enough_pixels: int) -> Image.Image:
    """The first frame, reduced by whatever whole factor leaves enough. A caller's image is not changed."""
    with _blaming_the_file():
        image = _open(file)
        turn = _TURNS.get(_orientation(image))
        if image is not file and (factor := _spare(image, enough_pixels)) > 1:
            image.draft(None, (math.ceil(image.width / factor), math.ceil(image.height / factor)))
        image.load()
        image = _opaque(image)
        if (factor := _spare(image, enough_pixels)) > 1:
            image = image.reduce(factor)
        return image if turn is None else image.transpose(turn)


def _open(file: bytes | Image.Image) -> Image.Image:
    image = file if isinstance(file, Image.Image) else _read_header(file)
    shape = f"the picture is {image.width} by {image.height} pixels"
    if image.width * image.height > MOST_PIXELS:
        raise UnusablePictureError(f"{shape}, and the most is {MOST_PIXELS // 10**6} megapixels")
    if not 0 < max(image.size) <= MOST_ELONGATION * min(image.size):
        raise UnusablePictureError(f"{shape}, and no side may be over {MOST_ELONGATION} times the other")
    return image


def _read_header(file: bytes) -> Image.Image:
    reader = next((reader for magic, reader in _READERS.items() if file.startswith(magic)), None)
    if reader is None:
        raise UnusablePictureError("the picture is not a PNG, JPEG, WebP or GIF file")
    image = reader(io.BytesIO(file))
    if image.info.get("progressive") and any(islice(_SCAN.finditer(file), _MOST_SCANS, None)):
        raise UnusablePictureError(f"the picture is a JPEG of more than {_MOST_SCANS} scans")
    return image


@contextmanager
def _blaming_the_file() -> Iterator[None]:
    try:
        yield
    except (UnusablePictureError, MemoryError):
        raise
    except Image.DecompressionBombError:
        raise UnusablePictureError(f"the picture has more than {MOST_PIXELS // 10**6} megapixels") from None
    except Exception:  # Pillow raises a dozen kinds, and their words may quote the file
        raise UnusablePictureError("the picture is damaged or cut short") from None


def _orientation(image: Image.Image) -> int:
    """Damaged EXIF data spoils no pixel. A PNG's own `getexif` would decode them all to look past them."""
    with suppress(Exception):
        if (found := Image.Image.getexif(image)[ExifTags.Base.Orientation]) in _TURNS:
            return int(found)
    return 1


def _spare(image: Image.Image, enough_pixels: int) -> int:
    return math.isqrt(image.width * image.height // enough_pixels)


def _opaque(image: Image.Image) -> Image.Image:
    """On white, as on a page: dropping the transparency would leave most drawings black on black."""
    if image.mode.startswith("I;16"):
        image = _in_8_bits(image)
    if not image.has_transparency_data:
        return image if image.mode == "RGB" else image.convert("RGB")
    layer = image if image.mode == "RGBA" else image.convert("RGBA")
    page = Image.new("RGB", image.size, "white")
    page.paste(layer, mask=layer)
    return page


def _in_8_bits(grey: Image.Image) -> Image.Image:
    """Pillow would clip the levels, and not scale them."""
    levels = np.asarray(grey)
    scaled = (levels >> 8).astype(np.uint8)
    if (clear := grey.info.get("transparency")) is not None:
        scaled[levels == clear] = 255
    return Image.fromarray(scaled)
