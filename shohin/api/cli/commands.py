"""The subcommands. Each has a file, and imports what is slow only when it runs."""

from collections.abc import Callable

import typer

from shohin.api.cli import (
    bench,
    chat,
    convert,
    doctor,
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
from shohin.api.cli.flags import with_settings_flags

app = typer.Typer(
    help="Run and serve language and image models.",
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110},
)
_COMMANDS: list[Callable[..., None]] = [serve.serve, run.run, chat.chat, info.info, bench.bench]
_COMMANDS += [image.image, image.repl, convert.convert, validate.validate, perplexity.perplexity, pull.pull]
for command in _COMMANDS:
    app.command()(with_settings_flags(command))
app.command("list")(stores.list_models)
app.command("rm")(stores.remove)
app.command()(doctor.doctor)
app.command()(tune.tune)
