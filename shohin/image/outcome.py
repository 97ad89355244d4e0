"""What a render gives back."""

import io
from dataclasses import dataclass
from typing import TYPE_CHECKING

import msgspec

from shohin.image.settings import RenderOptions

if TYPE_CHECKING:
    from PIL.Image import Image


class StageTimings(msgspec.Struct, frozen=True):
    """Seconds in each stage of one render. Loading weights is no part of them."""

    text_encoding: float
    sampling: float
    decoding: float

    @property
    def total(self) -> float:
        return self.text_encoding + self.sampling + self.decoding


@dataclass(frozen=True)
class RenderOutcome:
    image: "Image"
    prompt: str
    options: RenderOptions  # with the seed that was used, even if none was asked for
    timings: StageTimings
    truncated: bool = False  # the prompt was too long, and only its beginning was used
    model: str = ""

    def png(self) -> bytes:
        """The image as a PNG file, whose text chunks hold the prompt, the model and the options."""
        from PIL.PngImagePlugin import PngInfo  # Pillow is slow to import

        metadata = PngInfo()
        facts = {"prompt": self.prompt, "model": self.model, **msgspec.structs.asdict(self.options)}
        for key, value in facts.items():
            metadata.add_itxt(key, str(value).encode(errors="replace").decode())  # a path may not be Unicode
        file = io.BytesIO()
        self.image.save(file, "PNG", pnginfo=metadata)
        return file.getvalue()
