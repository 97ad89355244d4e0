"""What `shohin serve` tells a person at a terminal once it is ready."""

import re
import sys

from shohin.api.catalog.catalog import Catalog
from shohin.api.catalog.entry import Entry
from shohin.api.catalog.lineup import Lineup
from shohin.api.cli.terminal import say
from shohin.api.http.settings import ServerSettings
from shohin.api.ray.settings import ReplicaSettings

Rows = dict[str, str | None]

_EVERY_ADDRESS = re.compile(r"(?<=//)(0\.0\.0\.0|\[::\])(?=:)")  # which no browser opens


def greet(url: str, settings: ServerSettings, rows: Rows) -> None:
    if not (sys.stderr.isatty() and settings.log_format == "console"):
        return
    local = _EVERY_ADDRESS.sub("localhost", url)
    rows = rows | {
        "Page": f"{local}/ui",
        "API": f"{local}/v1 (with no /v1 for Anthropic and Ollama)",
        "Network": None if local == url else "every address of this machine answers too",
        "Key": "required" if settings.api_key else None,
    }
    lines = [f"  {name:9}{value}" for name, value in rows.items() if value]
    for line in ("", *lines, "", "Ctrl-C stops the server."):
        say(line)


def local_facts(catalog: Catalog) -> Rows:
    first, *others = catalog.entries
    return {
        "Model": _named(first),
        "Others": ", ".join(map(_named, others)),
        "Device": "; ".join(f"{each.name} ({each.description})" for each in catalog.backends_in_use),
        "Context": _tokens(first.context_length),
    }


def replica_facts(scale: ReplicaSettings, lineup: Lineup) -> Rows:
    return {
        "Model": lineup.engine.model or "the default model",
        "Replicas": f"{scale.replicas}, on {scale.ray_address or 'this machine'}",
        "Context": _tokens(lineup.engine.context_length),
    }


def _named(entry: Entry) -> str:
    return f"{entry.name} (failed to load)" if entry.loads["failed"] else entry.name


def _tokens(count: int | None) -> str | None:
    return f"{count:,} tokens" if count else None
