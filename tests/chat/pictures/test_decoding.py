import io
import random
import struct

import numpy as np
import pytest
from PIL import ExifTags, Image, ImageFile, ImageOps

from shohin.chat.pictures.decoding import decode, upright_size
from shohin.chat.pictures.sources import UnusablePictureError
from tests.support.photos import file_of, png_of

ALL = 1 << 30
RED, WHITE = (255, 0, 0), (255, 255, 255)
NOISE = Image.frombytes("RGB", (24, 16), random.Random(0).randbytes(24 * 16 * 3))


def flat(mode, colour):
    return Image.new(mode, (8, 8), colour)


def turned(orientation):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    return exif


COLOURS = {
    "JPEG": (file_of(flat("RGB", RED), "jpeg"), RED),
    "progressive": (file_of(flat("RGB", RED), "jpeg", progressive=True), RED),
    "with a depth map": (file_of(flat("RGB", RED), "mpo", save_all=True, append_images=[NOISE]), RED),
    "CMYK": (file_of(flat("CMYK", (0, 255, 255, 0)), "jpeg"), RED),
    "grey": (file_of(flat("L", 90), "jpeg"), (90, 90, 90)),
    "one bit": (file_of(flat("1", 1)), WHITE),
    "palette": (file_of(flat("RGB", RED).quantize()), RED),
    "clear palette": (file_of(flat("RGB", RED).quantize(), transparency=0), WHITE),
    "clear colour": (file_of(flat("RGB", RED), transparency=RED), WHITE),
    "half clear": (file_of(flat("RGBA", (*RED, 128))), (255, 127, 127)),
    "clear grey": (file_of(flat("LA", (0, 0))), WHITE),
    "clear WebP": (file_of(flat("RGBA", (0, 0, 0, 0)), "webp"), WHITE),
    "clear GIF": (file_of(flat("P", 0), "gif", transparency=0), WHITE),
    "16-bit grey": (png_of(1, 1, b"\0\x40\xff", depth=16), (64, 64, 64)),
    "clear 16-bit grey": (png_of(1, 1, b"\0\x40\xff", depth=16, tRNS=b"\x40\xff"), WHITE),
    "16-bit colour": (png_of(1, 1, b"\0\xff\xff\x80\0\0\xff", depth=16, colour_type=2), (255, 128, 0)),
    "damaged EXIF": (file_of(flat("RGB", RED), exif=b"Exif\0\0junk"), RED),
    **{
        f"moving {kind}": (
            file_of(flat("RGB", RED), kind, save_all=True, append_images=[flat("RGB", 0)]),
            RED,
        )
        for kind in ("png", "gif")
    },
}


@pytest.mark.parametrize(("file", "colour"), COLOURS.values(), ids=COLOURS)
def test_every_kind_of_pixel_comes_out_as_it_looks(file, colour):
    image = decode(file, ALL)
    assert image.mode == "RGB" and image.getpixel((0, 0)) == pytest.approx(colour, abs=2)


@pytest.mark.parametrize("kind", ["jpeg", "png", "webp"])
def test_exif_turns_it_upright(kind):
    for orientation in range(10):
        file = file_of(NOISE, kind, exif=turned(orientation))
        expected, own = ImageOps.exif_transpose(Image.open(io.BytesIO(file))), Image.open(io.BytesIO(file))
        for source in file, own:
            assert upright_size(source) == expected.size
            assert decode(source, ALL).tobytes() == expected.tobytes()
        assert own.size == NOISE.size


@pytest.mark.parametrize("kind", ["jpeg", "png"])
def test_a_large_one_is_reduced_but_keeps_enough(kind):
    large = Image.linear_gradient("L").resize((801, 603))
    file = file_of(large, kind, exif=turned(6))
    for enough in 1_000, 30_000, 50_000, 200_000:
        image = decode(file, enough)
        assert enough <= image.width * image.height < 4 * enough
        expected = large.transpose(Image.Transpose.ROTATE_270).resize(image.size)
        assert np.abs(np.asarray(image, int)[..., 0] - np.asarray(expected)).max() < 8


def test_a_phones_photograph_is_within_the_limit():
    assert upright_size(png_of(8064, 6048)) == (8064, 6048)


FRAME = {"acTL": struct.pack(">2I", 2, 0), "fcTL": struct.pack(">5I2H2B", 0, 9000, 9000, 0, 0, 1, 1, 1, 0)}
PROGRESSIVE = COLOURS["progressive"][0]
REFUSED = {
    "over the limit": (png_of(10_000, 10_000), "10000 by 10000 pixels, and the most is 67 megapixels"),
    "vast": (png_of(2**31 - 1, 2**31 - 1), "megapixels"),
    "animated": (png_of(9000, 9000, **FRAME), "megapixels"),
    "vast GIF": (b"GIF89a" + struct.pack("<HH3x", 65535, 65535) + b",\0\0\0\0\1\0\1\0\0\2", "megapixels"),
    "a thread": (png_of(1, 60_000_000), "200 times"),
    "endless scans": (PROGRESSIVE[:-2] + PROGRESSIVE[PROGRESSIVE.rindex(b"\xff\xda") : -2] * 600, "scans"),
    "empty": (b"", "not a PNG, JPEG, WebP or GIF"),
    "SVG": (b"<svg/>", "not a PNG"),
    "PostScript": (file_of(NOISE, "eps"), "not a PNG"),
    "sound": (b"RIFF\0\0\0\0WAVEfmt ", "damaged"),
}


@pytest.mark.parametrize(("file", "cause"), REFUSED.values(), ids=REFUSED)
def test_these_are_refused_before_any_pixel_is_read(file, cause, monkeypatch):
    monkeypatch.setattr(ImageFile.ImageFile, "load", lambda _: pytest.fail("it was decoded"))
    monkeypatch.setattr(Image.core, "fill", lambda *_: pytest.fail("it took memory"))
    with pytest.raises(UnusablePictureError, match=cause):
        decode(file, ALL)


@pytest.mark.parametrize("kind", ["jpeg", "png", "webp", "gif"])
def test_damage_is_refused_or_harmless(kind):
    file, chance = file_of(NOISE, kind), random.Random(0)
    with pytest.raises(UnusablePictureError, match="cut short"):
        decode(file[:-60], ALL)
    for _ in range(50):
        damaged = bytearray(file)
        damaged[chance.randrange(len(file))] = chance.randrange(256)
        try:
            assert decode(bytes(damaged), ALL).mode == "RGB"
        except UnusablePictureError as problem:
            assert str(problem).startswith("the picture ")
