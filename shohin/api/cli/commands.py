"""The subcommands. Each has a file, and imports what is slow only when it runs."""

from collections.abc import Callable
from typing import Annotated

import typer

import shohin
from shohin.api.cli import (
    batch,
    bench,
    chat,
    convert,
    doctor,
    export,
    image,
    info,
    perplexity,
    pull,
    run,
    serve,
    stores,
    tune,
    validate,
)
from shohin.api.cli.counterparts import EPILOG, Commands, ModelCommand
from shohin.api.cli.flags import with_settings_flags
from shohin.api.cli.terminal import show

app = typer.Typer(
    cls=Commands,
    help="Run and serve language and image models.",
    no_args_is_help=True,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110},
)


def _show_version(is_asked: bool) -> None:
    if is_asked:
        show(f"shohin {shohin.__version__}\n")
        raise typer.Exit


@app.callback()
def _main(
    version: Annotated[
        bool, typer.Option("--version", "-V", callback=_show_version, is_eager=True, help="Show the version.")
    ] = False,
) -> None:
    pass


_model_command = app.command(cls=ModelCommand, epilog=EPILOG)
_model_command(with_settings_flags(run.run))
_MODEL_FIRST: list[Callable[..., None]] = [chat.chat, serve.serve, info.info, bench.bench]
for command in _MODEL_FIRST:
    _model_command(with_settings_flags(command, model_argument=True))
_model_command(with_settings_flags(batch.batch))
_OTHERS: list[Callable[..., None]] = [image.image, image.repl, convert.convert, validate.validate]
for command in _OTHERS:
    app.command()(with_settings_flags(command))
app.command()(with_settings_flags(export.export, model_argument=True))
_model_command(with_settings_flags(perplexity.perplexity))
app.command()(with_settings_flags(pull.pull))
app.command("list")(stores.list_models)
app.command("rm")(stores.remove)
app.command()(doctor.doctor)
app.command()(tune.tune)
