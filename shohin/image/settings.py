"""The one definition of an image pipeline's settings, and of a render's options."""

from typing import Annotated

import msgspec
from msgspec import Meta

from shohin.errors import RequestError
from shohin.settings import Threads

DEFAULT_IMAGE_MODEL = "prism-ml/bonsai-image-ternary-4B-mlx-2bit"
PATCH = 16  # pixels to a side of one token of the transformer
LONGEST_SIDE = 2048
LARGEST_SEED = 2**63 - 1


class ImageSettings(msgspec.Struct, frozen=True, kw_only=True):
    """What `ImageSession(...)` takes by name."""

    model: Annotated[str, Meta(description="A Bonsai Image MLX pack: a folder, or owner/repo.")] = (
        DEFAULT_IMAGE_MODEL
    )
    dit: Annotated[
        str | None, Meta(description="A diffusion transformer to use in place of the model's own.")
    ] = None
    text_encoder: Annotated[
        str | None, Meta(description="A Qwen3 text encoder to use in place of the model's own.")
    ] = None
    vae: Annotated[
        str | None,
        Meta(description="A VAE to use in place of the model's own; it may be a .safetensors file."),
    ] = None
    backend: Annotated[str, Meta(description="The back end of each stage that does not name one.")] = "auto"
    text_encoder_backend: Annotated[str | None, Meta(description="The back end of the text encoder.")] = None
    dit_backend: Annotated[str | None, Meta(description="The back end of the diffusion transformer.")] = None
    vae_backend: Annotated[str | None, Meta(description="The back end of the VAE.")] = None
    threads: Threads = None
    resident: Annotated[bool, Meta(description="Keep the text encoder loaded between prompts.")] = True


class RenderOptions(msgspec.Struct, frozen=True, kw_only=True):
    """What `ImageSession.render` takes by name."""

    seed: Annotated[
        Annotated[int, Meta(ge=0, le=LARGEST_SEED)] | None,
        Meta(description="Chooses the noise that a picture starts from. Default: a random one."),
    ] = None
    steps: Annotated[int, Meta(ge=1, le=100, description="Denoising steps; the model was made for 4.")] = 4
    width: Annotated[int, Meta(ge=PATCH, le=LONGEST_SIDE, description="In pixels, a multiple of 16.")] = 512
    height: Annotated[int, Meta(ge=PATCH, le=LONGEST_SIDE, description="In pixels, a multiple of 16.")] = 512

    def __post_init__(self) -> None:
        for name, side in ("width", self.width), ("height", self.height):
            nearest = min(max(PATCH, (side + PATCH // 2) // PATCH * PATCH), LONGEST_SIDE)
            if side != nearest:
                rule = f"a multiple of {PATCH} from {PATCH} to {LONGEST_SIDE}"
                raise RequestError(f"{name} {side} is not {rule}; the nearest is {nearest}", param=name)
