"""`shohin export`."""

from pathlib import Path
from typing import Annotated

import typer

from shohin.api.cli.flags import Omit
from shohin.api.cli.interrupts import ended_in_order
from shohin.api.cli.terminal import say, show_table
from shohin.runtime.settings import EngineSettings

_USED = {"model", "tokenizer", "chat_template", "quantize", "context_length"}


def export(
    web: Annotated[str, typer.Option("--web", metavar="FOLDER", help="The new folder to write the site in.")],
    settings: Annotated[EngineSettings, Omit(set(EngineSettings.__struct_fields__) - _USED)],
) -> None:
    """Write a static site that runs a model in its visitor's browser.

    Its context is at most 4,096 tokens, unless --context-length says otherwise.
    """
    from shohin.api.cli.progress import show_progress
    from shohin.api.web.site import export_site

    folder = Path(web).expanduser()
    with ended_in_order(), show_progress(say) as progress:
        machine = export_site(settings, folder, progress, say)
    size = sum(path.stat().st_size for path in folder.rglob("*.*"))
    most, kv = machine.memory.size >> 20, machine.kv_bytes >> 20
    memory = f"{most:,} MiB, of which the KV cache takes {kv:,} as it fills"
    show_table(
        {"wrote": folder, "bytes": f"{size:,}", "context": f"{machine.map.context:,}", "memory": memory}
    )
