"""`shohin convert`."""

from pathlib import Path
from typing import Annotated

import typer

from shohin.api.cli.flags import Omit
from shohin.api.cli.interrupts import ended_in_order
from shohin.api.cli.terminal import say, show_table
from shohin.runtime.settings import EngineSettings

TokenizerSetting = Annotated[EngineSettings, Omit(set(EngineSettings.__struct_fields__) - {"tokenizer"})]

_SOURCE_HELP = "A GGUF file, a Hugging Face or MLX folder, or owner/repo[:file-or-quant]."
_QUANT_HELP = (
    "The matrices' format: f32, f16, bf16, q8_0, q4_0, f8_e4m3 or f8_e5m2; for a binary or ternary model, "
    "q1_0, q2_0, pq2_0, ptq1_0, tq1_0, tq2_0 or tq2_0_g128."
)
_FORCE_HELP = "Round to 1 or 2 bits even where that ruins the model."


def convert(
    source: Annotated[str, typer.Argument(metavar="SOURCE", help=_SOURCE_HELP)],
    output: Annotated[str, typer.Argument(metavar="OUT.gguf", help="The file to write.")],
    quant: Annotated[str, typer.Option("--quant", "-q", metavar="Q", help=_QUANT_HELP)],
    settings: TokenizerSetting,
    force: Annotated[bool, typer.Option("--force", help=_FORCE_HELP)] = False,
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace OUT.gguf if it exists.")] = False,
) -> None:
    """Write a model as one GGUF file, in another format."""
    from shohin.api.cli.progress import show_progress
    from shohin.models.export import convert_model

    path = Path(output)
    with ended_in_order(), show_progress(say) as progress:
        formats = convert_model(
            source,
            path,
            quant,
            tokenizer=settings.tokenizer,
            force=force,
            overwrite=overwrite,
            progress=progress,
            notify=say,
        )
    tensors = ", ".join(f"{name}: {count}" for name, count in formats.most_common())
    show_table({"wrote": path, "bytes": f"{path.stat().st_size:,}", "formats": tensors})
