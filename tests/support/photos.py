"""Pictures to show a model, and their files."""

import base64
import io
import struct
import zlib

from PIL import Image


def file_of(image, kind="png", **options):
    image.save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


def swatch(colour="red", size=(64, 64)):
    return file_of(Image.new("RGB", size, colour))


def in_base64(file):
    return base64.b64encode(file).decode()


def data_url(file):
    return f"data:image/png;base64,{in_base64(file)}"


def image_part(url, **more):
    return {"type": "image_url", "image_url": {"url": url, **more}}


def png_of(width, height, rows=b"", depth=8, colour_type=0, **chunks):
    """Written by hand, so that it may claim any size. Each of the `rows` begins with a zero."""
    header = struct.pack(">IIBBBBB", width, height, depth, colour_type, 0, 0, 0)
    chunks = {"IHDR": header, **chunks, "IDAT": zlib.compress(rows), "IEND": b""}
    named = (name.encode() + content for name, content in chunks.items())
    framed = (struct.pack(">I", len(each) - 4) + each + struct.pack(">I", zlib.crc32(each)) for each in named)
    return b"\x89PNG\r\n\x1a\n" + b"".join(framed)
