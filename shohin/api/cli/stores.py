"""`shohin list` and `rm`."""

import json
from typing import TYPE_CHECKING, Annotated

import typer

from shohin.api.cli.info import AsJson
from shohin.api.cli.terminal import say, show, show_columns
from shohin.errors import ModelError

if TYPE_CHECKING:
    from shohin.models.stores.stored import StoredModel

_REMOVED_HELP = "A model in the Hugging Face cache, as `shohin list` names it."


def list_models(as_json: AsJson = False) -> None:
    """List the models in the Hugging Face cache, in Ollama and in LM Studio."""
    from rich.filesize import decimal

    from shohin.models.stores import hub_cache

    models = _by_name(hub_cache.stored_models(say)) + _of_other_programs()
    if as_json:
        facts = [
            {
                "name": model.name,
                "store": model.store,
                "bytes": model.size,
                "modified": model.modified.isoformat(timespec="seconds"),
                "path": str(model.path),
            }
            for model in models
        ]
        show(json.dumps(facts, indent=2) + "\n")
    elif models:
        rows = [(each.name, decimal(each.size), f"{each.modified:%Y-%m-%d}", each.store) for each in models]
        show_columns([("NAME", "SIZE", "MODIFIED", "STORE"), *rows])
    else:
        say("There is no model here yet; `shohin pull` downloads one")


def remove(
    names: Annotated[list[str], typer.Argument(metavar="MODEL", help=_REMOVED_HELP)],
    yes: Annotated[bool, typer.Option("--yes", "-y", help="Delete without asking.")] = False,
) -> None:
    """Delete models from the Hugging Face cache, after showing which files would go."""
    from rich.filesize import decimal

    from shohin.models.stores import hub_cache

    others = _of_other_programs()
    try:
        removal = hub_cache.plan_removal(names, say)
    except hub_cache.NotCachedError as error:
        if other := next((each for each in others if error.name.lower() in _spellings(each)), None):
            raise ModelError(f"{other.name} belongs to {other.store}; remove it there") from error
        raise
    show_columns([(decimal(size), str(path)) for path, size in removal.files.items()])
    for other in others:
        if other.files & removal.blobs:
            say(f"{other.store}'s {other.name} is a link to these files, and would stop working")
    if not yes and not typer.confirm(f"Delete these, and free {decimal(removal.freed)}?", err=True):
        raise ModelError("nothing was deleted")
    removal.execute()
    say(f"Freed {decimal(removal.freed)}")


def _of_other_programs() -> "list[StoredModel]":
    from shohin.models.stores import lm_studio, ollama

    return _by_name(ollama.stored_models(say)) + _by_name(lm_studio.stored_models(say))


def _by_name(models: "list[StoredModel]") -> "list[StoredModel]":
    return sorted(models, key=lambda model: model.name.lower())


def _spellings(model: "StoredModel") -> tuple[str, str]:
    """With its tag or selector, and without."""
    return model.name.lower(), model.name.lower().partition(":")[0]
