"""`shohin validate`."""

from typing import Annotated

import typer

from shohin.api.cli.convert import TokenizerSetting
from shohin.api.cli.terminal import say, show
from shohin.api.escapes import one_line
from shohin.errors import ModelError


def validate(
    source: Annotated[
        str, typer.Argument(metavar="FILE", help="A GGUF file, or anything else that --model takes.")
    ],
    settings: TokenizerSetting,
) -> None:
    """Check a model's structure, and every scale and weight in it."""
    from shohin.api.cli.progress import show_progress
    from shohin.models import load_model
    from shohin.models.validation import find_damage

    with show_progress(say) as progress:
        model = load_model(source, tokenizer=settings.tokenizer, progress=progress, notify=say)
        problems = find_damage(model.tensors, progress)
    count, size = len(model.tensors), sum(tensor.nbytes for tensor in model.tensors)
    for line in problems or [f"{model.path}: valid, with {count} tensors in {size:,} bytes"]:
        show(one_line(line) + "\n")
    if problems:
        raise ModelError(f"{model.path}: damage in {len(problems)} of its {count} tensors")
