"""`shohin info`."""

import json
from typing import Annotated

import msgspec
import typer

from shohin.api.cli.flags import Omit
from shohin.api.cli.terminal import say, show, show_table
from shohin.runtime.settings import EngineSettings
from shohin.sampling import Profiles, SamplingOptions

AsJson = Annotated[bool, typer.Option("--json", help="Print JSON.")]

_USED = {"model", "tokenizer", "mmproj", "quantize", "backend", "threads"}
_UNUSED = set(EngineSettings.__struct_fields__) - _USED


def info(
    settings: Annotated[EngineSettings, Omit(_UNUSED)], asked: SamplingOptions, as_json: AsJson = False
) -> None:
    """Describe a model, how it would be sampled, and the back end that would run it."""
    from shohin.api.cli.progress import show_progress
    from shohin.kernels.resources import Resources
    from shohin.models import load_model
    from shohin.models.encoder import load_encoder
    from shohin.models.encoders.detection import is_encoder
    from shohin.models.sources import any_model_check, find_model, find_tokenizer
    from shohin.runtime.sizing import choose_backend

    source, resources = settings.model, Resources(settings.threads)
    with show_progress(say) as progress:
        check = any_model_check(find_tokenizer(settings.tokenizer, progress, lambda line: None))
        if source and is_encoder(find_model(source, progress, lambda line: None, check)):
            facts = load_encoder(source, quantize=bool(settings.quantize), notify=say).describe()
            backend = resources.backend(settings.backend, say)
        else:
            model = load_model(
                source,
                **settings.model_parts,
                quantize=settings.quantize,
                progress=progress,
                notify=say,
            )
            facts = model.describe() | _sampling(model.profiles, asked)
            backend = choose_backend(resources, settings, say, model)
    facts |= {"backend": backend.name, "device": backend.description}
    if as_json:
        show(json.dumps(facts, indent=2) + "\n")  # in ASCII, so that no control character gets through
    else:
        show_table({name.replace("_", " "): _readable(value) for name, value in facts.items()})


def _sampling(profiles: Profiles, asked: SamplingOptions) -> dict[str, object]:
    usual, thinking = (
        msgspec.to_builtins(profiles.settle(asked, is_thinking=each)) for each in (False, True)
    )
    return {"sampling": usual} | ({} if thinking == usual else {"sampling_when_thinking": thinking})


def _readable(value: object) -> str:
    match value:
        case None | [] | "":
            return "none"
        case bool():
            return "yes" if value else "no"
        case int():
            return f"{value:,}"
        case dict():
            return ", ".join(f"{key}: {_readable(each)}" for key, each in value.items())
        case list() | tuple():
            return ", ".join(map(str, value))
    return str(value)
