"""An image model's parts, found and checked against each other. Matrices are read when a stage loads."""

from dataclasses import dataclass
from pathlib import Path

from shohin.errors import ModelError
from shohin.image import parts
from shohin.image.dit import Dit
from shohin.image.dit_assembly import read_dit
from shohin.image.prompt import PromptReader
from shohin.image.settings import ImageSettings
from shohin.image.text_encoder import TextEncoder
from shohin.image.vae import Vae
from shohin.image.vae_assembly import read_vae
from shohin.kernels.backend import Progress
from shohin.models.checkpoint import Notify
from shohin.models.files import folder_of
from shohin.models.huggingface.safetensors import SINGLE_FILE
from shohin.models.huggingface.vocabulary import TOKENIZER_FILE
from shohin.models.sources import model_name


@dataclass(frozen=True)
class ImageModel:
    name: str
    prompts: PromptReader
    text_encoder: TextEncoder
    dit: Dit
    vae: Vae


def read_image_model(settings: ImageSettings, progress: Progress, notify: Notify) -> ImageModel:
    def find(part: parts.Part, override: str | None = None) -> Path:
        return part.find(settings.model, override, progress, notify)

    overrides = {parts.DIT: settings.dit, parts.TEXT_ENCODER: settings.text_encoder, parts.VAE: settings.vae}
    # A mistyped override should fail before gigabytes of the model itself are downloaded.
    paths = {
        part: find(part, overrides[part]) for part in sorted(overrides, key=lambda p: overrides[p] is None)
    }
    encoder_folder = _encoder_folder(paths[parts.TEXT_ENCODER])
    tokenizer_folder = encoder_folder if (encoder_folder / TOKENIZER_FILE).exists() else find(parts.TOKENIZER)

    encoder = TextEncoder(encoder_folder, progress, notify)
    dit, vae = read_dit(paths[parts.DIT], progress), read_vae(paths[parts.VAE])
    if encoder.width != dit.text_in.columns:
        raise ModelError(
            f"the text encoder gives {encoder.width} values a token, "
            f"but the diffusion transformer takes {dit.text_in.columns}"
        )
    if dit.head.rows != len(vae.latent_mean):
        raise ModelError(
            f"the diffusion transformer gives {dit.head.rows} channels, "
            f"but the VAE takes {len(vae.latent_mean)}"
        )
    prompts = PromptReader(tokenizer_folder / TOKENIZER_FILE, encoder.vocab_size)
    return ImageModel(model_name(settings.model, Path(settings.model)), prompts, encoder, dit, vae)


def _encoder_folder(path: Path) -> Path:
    """It is read as any language model is, by folder, which must not swap a named file for another."""
    folder = folder_of(path)
    if path.is_file() and path.name != SINGLE_FILE and (folder / SINGLE_FILE).exists():
        raise ModelError(f"{path}: a text encoder needs a folder of its own, and this has a {SINGLE_FILE}")
    return folder
