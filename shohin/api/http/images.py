"""POST /v1/images/generations."""

import io
import re
import secrets
import time
from collections.abc import Mapping
from functools import partial
from typing import Annotated, ClassVar, Literal

import anyio
import msgspec
from msgspec import Meta

from shohin.api.http.body import Fields, parse
from shohin.api.http.events import named_event, open_event_stream
from shohin.api.http.renderer import Renderer
from shohin.api.http.service import ModelName, Service
from shohin.api.images import ImageSession, RenderOutcome, StageTimings, check_prompt, parse_render_options
from shohin.errors import RequestError
from shohin.image.settings import LARGEST_SEED, RenderOptions

Format = Literal["png", "jpeg", "webp"]

_STEPS_FOR_QUALITY = {"low": 2, "medium": 4, "high": 8, "hd": 8}
_SIDES = ("width", "height")
_SIZE = re.compile(r"(\d{1,9})[xX](\d{1,9})")
_UNUSED = Meta(description="Accepted and not used.")


class ImageRequest(msgspec.Struct, kw_only=True):
    # Fields for features that the route lacks, each with the values that ask for nothing.
    unsupported: ClassVar[Mapping[str, tuple[object, ...]]] = {
        "response_format": ("b64_json",),
        "background": ("auto", "opaque"),
        "moderation": ("auto", "low"),
        "partial_images": (0,),
        **dict.fromkeys(("style", "complexity", "frame_count", "frame_duration_ms", "svg"), ()),
        **dict.fromkeys((*_SIDES, "guidance_scale", "num_inference_steps"), ()),  # other servers'
        "negative_prompt": ("",),
    }

    prompt: Annotated[str, Meta(min_length=1, max_length=32000, description="What the picture shows.")]
    model: ModelName = ""
    n: Annotated[int, Meta(ge=1, le=10, description="How many pictures; their seeds count up.")] = 1
    size: Annotated[str, Meta(description="WIDTHxHEIGHT in multiples of 16, or auto for the server's.")] = (
        "auto"
    )
    quality: Annotated[
        Literal["auto", "standard", "low", "medium", "high", "hd"],
        Meta(description="Steps: low is 2, medium 4, high and hd 8, and the others the server's default."),
    ] = "auto"
    steps: Annotated[int | None, Meta(description="Denoising steps; it outranks quality.")] = None
    seed: Annotated[int | None, Meta(description="The first picture's seed. Default: a random one.")] = None
    output_format: Format = "png"
    output_compression: Annotated[int, Meta(ge=0, le=100, description="The quality of a JPEG or WebP.")] = 100
    stream: Annotated[bool, Meta(description="Send each picture as an event, with keep-alives between.")] = (
        False
    )
    user: Annotated[str, _UNUSED] = ""
    safety_identifier: Annotated[str, _UNUSED] = ""


class Picture(msgspec.Struct):
    b64_json: bytes  # which JSON holds as base64
    seed: int
    truncated: bool
    timings: StageTimings


class ImageReply(msgspec.Struct):
    created: int
    data: list[Picture]
    model: str
    size: str
    output_format: Format
    background: str = "opaque"


async def generate(service: Service, fields: Fields) -> ImageReply | bytes:
    """The whole reply, or the end of a stream that has been written."""
    known = ImageRequest.__struct_fields__
    request = parse(ImageRequest, service.sieve.keep(fields, known, ImageRequest.unsupported))
    entry = service.find(ImageSession, request.model)
    check_prompt(request.prompt)
    options = _options_of(request, entry.offer.defaults, service.settings.max_image_pixels)
    facts = {"model": entry.name, "size": f"{options.width}x{options.height}"}
    with service.renderer.admit():
        async with service.borrow(ImageSession, entry) as session:
            make = partial(_make, service.renderer, session, request, options)
            if not request.stream:
                pictures = [await make(index) for index in range(request.n)]
                return ImageReply(int(time.time()), pictures, output_format=request.output_format, **facts)
            async with open_event_stream(service.settings.keep_alive) as write:
                for index in range(request.n):
                    await write(_completed(await make(index), request, facts))
            return b""


async def _make(
    renderer: Renderer, session: ImageSession, request: ImageRequest, options: RenderOptions, index: int
) -> Picture:
    assert options.seed is not None
    seed = (options.seed + index) % (LARGEST_SEED + 1)
    outcome = await renderer.render(session, request.prompt, msgspec.structs.replace(options, seed=seed))
    content = await anyio.to_thread.run_sync(_encode, outcome, request)
    return Picture(content, seed, outcome.truncated, outcome.timings)


def _encode(outcome: RenderOutcome, request: ImageRequest) -> bytes:
    if request.output_format == "png":
        return outcome.png()
    file = io.BytesIO()
    outcome.image.save(file, request.output_format, quality=request.output_compression)
    return file.getvalue()


def _completed(picture: Picture, request: ImageRequest, facts: Mapping[str, str]) -> bytes:
    about = {"created_at": int(time.time()), "background": "opaque", **facts}
    about |= {"output_format": request.output_format, "quality": "auto"}
    return named_event("image_generation.completed", **about, **msgspec.structs.asdict(picture))


def _options_of(request: ImageRequest, defaults: Mapping[str, int], most_pixels: int) -> RenderOptions:
    width, height = defaults["width"], defaults["height"]
    if request.size != "auto":
        if not (size := _SIZE.fullmatch(request.size)):
            raise RequestError("size: write it as WIDTHxHEIGHT, such as 512x512, or auto", param="size")
        width, height = map(int, size.groups())
    steps = (
        _STEPS_FOR_QUALITY.get(request.quality, defaults["steps"]) if request.steps is None else request.steps
    )
    seed = secrets.randbits(32) if request.seed is None else request.seed
    try:
        options = parse_render_options({"seed": seed, "steps": steps, "width": width, "height": height})
    except RequestError as error:
        error.param = "size" if error.param in _SIDES else error.param
        raise
    if width * height > most_pixels:
        raise RequestError(
            f"size: {width}x{height} is more than this server's {most_pixels:,} pixels", param="size"
        )
    return options
