"""`shohin pull`."""

from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

import typer

from shohin.api.cli.convert import TokenizerSetting
from shohin.api.cli.terminal import say, show_columns

_MODEL_HELP = "A hub id, such as owner/repo, owner/repo:Q8_0 or bonsai:8b."


def pull(
    models: Annotated[list[str], typer.Argument(metavar="MODEL", help=_MODEL_HELP)],
    settings: TokenizerSetting,
) -> None:
    """Download models to the Hugging Face cache, or bring them up to date."""
    from rich.filesize import decimal

    from shohin.api.cli.progress import show_progress
    from shohin.image.model import read_image_model
    from shohin.image.parts import is_pack, pack_files
    from shohin.image.settings import ImageSettings
    from shohin.kernels.backend import Progress
    from shohin.models.checkpoint import Notify
    from shohin.models.files import names_under
    from shohin.models.selection import Get, is_weights, model_files, model_path
    from shohin.models.sources import any_model_check, find_tokenizer, pull_files

    with show_progress(say) as progress:
        tokenizer = find_tokenizer(settings.tokenizer, progress, say)

    def choose(names: Sequence[str], get: Get, selector: str | None) -> list[str]:
        return pack_files(names, selector) if is_pack(names) else model_files(names, get, selector, sees=True)

    def check(path: Path, progress: Progress, notify: Notify) -> None:
        if is_pack(names_under(path)):
            read_image_model(ImageSettings(model=str(path)), progress, notify)
        else:
            any_model_check(tokenizer)(path, progress, notify)

    for model in models:
        with show_progress(say) as progress:
            folder, names = pull_files(model, choose, check, progress, say)
        size = sum((folder / name).stat().st_size for name in filter(is_weights, names))
        show_columns([(model, decimal(size), str(model_path(folder, names)))])
