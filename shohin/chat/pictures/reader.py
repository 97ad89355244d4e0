"""The pictures of one request, within its limits."""

import hashlib
from collections.abc import Iterator
from contextlib import contextmanager

from PIL import Image

from shohin.chat.pictures.decoding import decode, upright_size
from shohin.chat.pictures.sources import Source, UnusablePictureError, file_of
from shohin.errors import RequestError
from shohin.models.picture import Picture
from shohin.runtime.admission import WasDecoded
from shohin.runtime.language import Language

MOST_PICTURES = 500
MOST_PIXELS_IN_ALL = 1 << 29  # other requests' pictures wait while these are decoded

_LOW_DETAIL_SIDE = 512  # as OpenAI has it


class PictureReader:
    def __init__(self, language: Language, was_decoded: WasDecoded) -> None:
        self._language, self._was_decoded = language, was_decoded
        self._pictures = self._pixels = 0

    @property
    def limitation(self) -> str:
        """What the model is told of anything that it cannot be shown."""
        return f"this model reads only {'text and pictures' if self._language.picture_pixels else 'text'}"

    def asked_about(self, source: Source, place: str, detail: object = None) -> Picture:
        """One that is unusable is refused, now or when it is decoded."""
        with _refusing(place):
            if not self._language.picture_pixels:
                raise UnusablePictureError(f"{self._language.model_name} reads only text, not pictures")
            picture = self._read(source, detail)
        return picture._replace(rgb=_refusing(place)(picture.rgb))

    def returned(self, source: Source, detail: object = None) -> Picture | str:
        """A tool's new picture is decoded at once, so that words can take its place if it is unusable."""
        try:
            if not self._language.picture_pixels:
                raise UnusablePictureError(self.limitation)
            picture = self._read(source, detail)
            if self._was_decoded(picture):
                return picture
            image = picture.rgb()
            return picture._replace(rgb=lambda: image)
        except UnusablePictureError as problem:
            return f"(image left out: {problem})"

    def _read(self, source: Source, detail: object) -> Picture:
        self._pictures += 1
        if self._pictures > MOST_PICTURES:
            raise UnusablePictureError(f"a request may have at most {MOST_PICTURES} pictures")
        file = file_of(source)
        width, height = upright_size(file)
        self._pixels += width * height
        if self._pixels > MOST_PIXELS_IN_ALL:
            most = MOST_PIXELS_IN_ALL // 10**6
            raise UnusablePictureError(f"a request's pictures may have at most {most} megapixels in all")
        if detail == "low" and (scale := _LOW_DETAIL_SIDE / max(width, height)) < 1:
            width, height = round(width * scale), round(height * scale)
        enough = min(width * height, self._language.picture_pixels)

        def rgb() -> Image.Image:
            return decode(file, enough)

        key = (hashlib.sha256(file).digest(), width, height) if isinstance(file, bytes) else None
        return Picture((width, height), rgb, key)


@contextmanager
def _refusing(place: str) -> Iterator[None]:
    try:
        yield
    except UnusablePictureError as problem:
        raise RequestError(f"{place}: {problem}", param="messages", code="invalid_image") from None
