"""The pictures that `run --image` and `/image` name."""

import os

from shohin.api.cli.config import read_bytes
from shohin.chat.pictures.decoding import decode
from shohin.chat.pictures.sources import MOST_BYTES, UnusablePictureError
from shohin.errors import SettingsError
from shohin.runtime.language import Language


def read_picture(name: str) -> bytes:
    """The whole file, which is tried at once so that a bad one never enters a conversation."""
    if "://" in name and not os.path.lexists(name):
        raise SettingsError(f"{name}: no URL is fetched; download the picture first")
    file = read_bytes(name, MOST_BYTES)
    try:
        decode(file, enough_pixels=1)
    except UnusablePictureError as problem:
        raise SettingsError(f"{name}: {problem}") from None
    return file


def check_sees(language: Language) -> None:
    if not language.picture_pixels:
        raise SettingsError(f"{language.model_name} reads only text, not pictures")
