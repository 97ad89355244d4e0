"""`shohin image` and `shohin repl`."""

import sys
from typing import Annotated

import msgspec
import typer

from shohin.api.catalog.lineup import ModelSettings
from shohin.api.cli.config import decode_text
from shohin.api.cli.display import DisplaySettings
from shohin.api.cli.flags import Omit
from shohin.errors import SettingsError
from shohin.image.settings import DEFAULT_IMAGE_MODEL, ImageSettings, RenderOptions

_MODEL_HELP = f"Short for --image-model. Default: {DEFAULT_IMAGE_MODEL}."
_OUT_HELP = "A .png file, or a folder in which pictures are named for their prompt and seed. Default: here."

# SHOHIN_MODEL and `model` in a config file name the language model, so these take the server's setting.
SavedModel = Annotated[ModelSettings, Omit(set(ModelSettings.__struct_fields__) - {"image_model"})]
Model = Annotated[str | None, typer.Option("--model", "-m", metavar="TEXT", help=_MODEL_HELP)]
Out = Annotated[str, typer.Option("--out", "-o", metavar="PATH", help=_OUT_HELP, show_default=False)]
Overwrite = Annotated[bool, typer.Option("--overwrite", "--force", help="Replace the file that --out names.")]


def image(
    prompt: Annotated[
        str, typer.Option("--prompt", "-p", metavar="TEXT", help="What the picture shows; - reads stdin.")
    ],
    saved: SavedModel,
    options: RenderOptions,
    settings: Annotated[ImageSettings, Omit({"model", "resident"})],
    display: DisplaySettings,
    model: Model = None,
    out: Out = ".",
    overwrite: Overwrite = False,
) -> None:
    """Render one picture from a prompt, and save it as a PNG."""
    from shohin.api.cli.destination import Destination

    destination = Destination(out, overwrite=overwrite)
    if destination.is_taken:
        raise SettingsError(f"{out} exists already; --overwrite replaces it")

    from shohin.api.cli.studio import open_studio
    from shohin.api.images import check_prompt

    if prompt == "-":
        prompt = decode_text(sys.stdin.buffer.read(), "stdin").strip() if sys.stdin else ""
    check_prompt(prompt)
    settings = msgspec.structs.replace(settings, resident=False)
    with open_studio(model or saved.image_model, settings, display.inline) as studio:
        studio.make(prompt, options, destination, view=display.open)


def repl(
    saved: SavedModel,
    options: RenderOptions,
    settings: Annotated[ImageSettings, Omit({"model"})],
    display: DisplaySettings,
    model: Model = None,
    out: Out = ".",
    overwrite: Overwrite = False,
    history: Annotated[
        bool, typer.Option("--history/--no-history", help="Keep typed lines for later sessions.")
    ] = True,
) -> None:
    """Render a picture for each line, with the model kept loaded.

    :help lists the commands, Ctrl-C cancels a render, and Ctrl-D or :quit leaves.
    """
    from shohin.api.cli.destination import Destination

    destination = Destination(out, overwrite=overwrite)

    from shohin.api.cli.repl import Repl
    from shohin.api.cli.repl_input import open_lines
    from shohin.api.cli.studio import open_studio

    with (
        open_studio(model or saved.image_model, settings, display.inline) as studio,
        open_lines(history=history) as lines,
    ):
        Repl(studio, options, destination, view=display.open).run(lines)
