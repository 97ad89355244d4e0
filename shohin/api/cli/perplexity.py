"""`shohin perplexity`."""

import json
import sys
from pathlib import Path
from typing import Annotated

import msgspec
import typer

from shohin.api.cli.config import decode_text
from shohin.api.cli.flags import Omit
from shohin.api.cli.info import AsJson
from shohin.api.cli.terminal import say, show, show_table
from shohin.errors import SettingsError
from shohin.runtime.settings import EngineSettings

_USED = {"model", "tokenizer", "quantize", "backend", "threads"}
_CHUNK_HELP = (
    "Tokens in a chunk, as llama-perplexity's -c. Default: 512, or all of a shorter text or context."
)


def perplexity(
    file: Annotated[str, typer.Argument(metavar="FILE", help="The text to score; - reads stdin.")],
    settings: Annotated[EngineSettings, Omit(set(EngineSettings.__struct_fields__) - _USED)],
    chunk_tokens: Annotated[int | None, typer.Option(min=1, metavar="N", help=_CHUNK_HELP)] = None,
    chunks: Annotated[int | None, typer.Option(min=1, metavar="N", help="Score only the first N.")] = None,
    as_json: AsJson = False,
) -> None:
    """Score a text file, by the method of llama.cpp's llama-perplexity."""
    from shohin.api.cli.progress import show_progress
    from shohin.kernels.resources import Resources
    from shohin.models import load_model
    from shohin.models.perplexity import cut_into_chunks, predict, summarise
    from shohin.runtime.sizing import choose_backend

    text = _read(file)
    resources = Resources(settings.threads)
    resources.backend(settings.backend, say)  # one that is missing is refused before any download
    with show_progress(say) as progress:
        model = load_model(
            settings.model,
            tokenizer=settings.tokenizer,
            quantize=settings.quantize,
            picture_tokens=0,
            progress=progress,
            notify=say,
        )
        backend = choose_backend(resources, settings, say, model)
        scored = cut_into_chunks(model, text, chunk_tokens)[:chunks]
        score = summarise(predict(model, backend, scored, progress))
    if as_json:
        sizes = {"chunks": len(scored), "chunk_tokens": len(scored[0])}
        show(json.dumps({"model": model.name, **msgspec.structs.asdict(score), **sizes}, indent=2) + "\n")
    else:
        show_table(
            {
                "model": model.name,
                "perplexity": f"{score.perplexity:.4f} +/- {score.standard_error:.4f}",
                "scored": f"{score.scored_tokens:,} tokens of {len(scored):,} x {len(scored[0]):,}",
            }
        )


def _read(file: str) -> str:
    """Line ends become LF, so that a text scores the same wherever it was saved."""
    try:
        raw = sys.stdin.buffer.read() if file == "-" else Path(file).read_bytes()
    except OSError as error:
        raise SettingsError(f"cannot read {file}: {error.strerror}") from None
    return decode_text(raw, file).replace("\r\n", "\n").replace("\r", "\n")
