"""The public surface, as text. `python -m tests.shipping.surface` rewrites surface.txt."""

import dataclasses
import enum
import functools
import inspect
import os
import re
import tempfile
from pathlib import Path
from unittest import mock

import msgspec
import typer
from quart import Quart

import shohin
import shohin.grammar
from shohin.api.cli import app
from shohin.api.cli.flags import with_settings_flags
from tests.support.model_files import write_tiny_model
from tests.support.server import live_server

PINNED = Path(__file__).with_suffix(".txt")
_PREAMBLE = (
    "# What users may rely on. Add with `python -m tests.shipping.surface`; never remove or change a line.\n"
)
_PROTOCOLS = {"__aenter__", "__aiter__", "__enter__"}
_UNSTABLE = {"Engine.language", "Stream.__init__", "RenderOutcome.__init__"}


def describe():
    """Each heading with its lines."""
    sections = {_heading(name): _members(getattr(shohin, name)) for name in shohin.__all__}
    sections["shohin.grammar"] = [n for n in shohin.grammar.__all__ if n.isupper() or n == "Recognizer"]
    for name, command in sorted(typer.main.get_command(app).commands.items()):
        sections[f"shohin {name}"] = _flags(command)
    sources = "".join(path.read_text("utf-8") for path in Path(shohin.__file__).parent.rglob("*.py"))
    flagged = set(re.findall(r"\$(\w+)", render(sections)))
    sections["variables with no flag"] = sorted(set(re.findall(r'"(SHOHIN_[A-Z_]+)"', sources)) - flagged)
    return sections | _http()


def render(sections):
    return _PREAMBLE + "".join("\n    ".join([f"\n{key}", *lines]) + "\n" for key, lines in sections.items())


def parse(text):
    blocks = (block.strip().split("\n    ") for block in text.split("\n\n")[1:])
    return {heading: lines for heading, *lines in blocks}


def _heading(name):
    kind = getattr(shohin, name)
    bases = [base.__name__ for base in kind.__bases__ if issubclass(base, Exception | str)]
    return f"shohin.{name}" + (f"({', '.join(bases)})" if bases else "")


def _members(kind):
    if issubclass(kind, enum.Enum):
        lines = [f"{member.name} = {member.value!r}" for member in kind]
    elif issubclass(kind, msgspec.Struct) or dataclasses.is_dataclass(kind):
        lines = [_field(*each) for each in enumerate(inspect.signature(kind).parameters.values())]
    else:
        lines = []
    ours = [base for base in reversed(kind.__mro__) if base.__module__.startswith("shohin")]
    members = {name: member for base in ours for name, member in vars(base).items()}
    for name, member in members.items():
        if f"{kind.__name__}.{name}" in _UNSTABLE:
            continue
        if name in _PROTOCOLS:
            lines.append(name)
        elif name == "__init__" and member.__module__.startswith("shohin"):
            lines.append(_signature(name, member))
        elif name.startswith("_"):
            continue
        elif isinstance(member, property | functools.cached_property):
            lines.append(name)
        elif inspect.isroutine(member):
            lines.append(_signature(name, inspect.unwrap(member)))
    source = "".join(map(inspect.getsource, ours))
    return lines + sorted(set(re.findall(r"self\.([a-z]\w*)(?:: [^=\n]+)? = ", source)))


def _field(position, parameter):
    place = "" if parameter.kind is parameter.KEYWORD_ONLY else f"{position}: "
    return f"{place}{_bare(parameter)}"


def _signature(name, function):
    parameters = [_bare(each) for each in inspect.signature(function).parameters.values()]
    return f"{'async ' * inspect.iscoroutinefunction(function)}{name}{inspect.Signature(parameters)}"


def _bare(parameter):
    """Without what prints differently from one Python, or one run, to the next."""
    opaque = inspect.isroutine(parameter.default)
    return parameter.replace(annotation=parameter.empty, default=... if opaque else parameter.default)


def _flags(command):
    variables = _variables_read(command)
    lines = []
    for position, parameter in enumerate(command.params):
        words = [*parameter.opts, *parameter.secondary_opts]
        if parameter.param_type_name == "argument":
            words = [f"argument {position}:", parameter.name]
        if parameter.metavar and "|" in parameter.metavar:
            lines += [f"{words[0]} {choice}" for choice in parameter.metavar.split("|")]
        words += ["repeatable"] * parameter.multiple + ["required"] * parameter.required
        stated = re.search(r"Default: (\S+)\.$", parameter.help or "")
        if (default := stated[1] if stated else parameter.default) not in (None, False):
            words.append(f"default={default}")
        words += [f"${name}" for name in variables if name == f"SHOHIN_{parameter.name.upper()}"]
        lines.append(" ".join(words))
    return sorted(lines)


def _variables_read(command):
    """Found by resolving the command's settings, with its own work left out."""
    if "config" not in {parameter.name for parameter in command.params}:
        return set()
    idle = functools.wraps(inspect.unwrap(command.callback))(lambda **_: None)
    with mock.patch.object(os.environ, "get", return_value=None) as get:
        with_settings_flags(idle)(**{parameter.name: None for parameter in command.params})
    return {call.args[0] for call in get.call_args_list}


def _http():
    with (
        tempfile.TemporaryDirectory() as folder,
        mock.patch.object(Quart, "add_url_rule", autospec=True, side_effect=Quart.add_url_rule) as add,
        live_server(write_tiny_model(Path(folder, "tiny.gguf"))) as server,
    ):
        description = server.http.get("/openapi.json").json()
    rules = [rule for rule in add.call_args.args[0].url_map.iter_rules() if not re.match("/ui/.", rule.rule)]
    routes = [f"{method} {rule}" for rule in rules for method in rule.methods - {"HEAD", "OPTIONS"}]
    sections = {"routes": sorted(routes)}
    schemas = description["components"]["schemas"]
    for path, operations in sorted(description["paths"].items()):
        for method, operation in operations.items():
            for side, body in (
                ("takes", operation.get("requestBody")),
                ("gives", operation["responses"]["200"]),
            ):
                if fields := sorted(set(_json_fields(body, schemas))):
                    sections[f"{method.upper()} {path} {side}"] = fields
    return sections


def _json_fields(node, schemas, prefix=""):
    """The dotted name of every field anywhere in a part of the OpenAPI description."""
    if isinstance(node, list):
        for each in node:
            yield from _json_fields(each, schemas, prefix)
    elif isinstance(node, dict):
        if name := node.get("$ref", "").rpartition("/")[2]:
            yield from _json_fields(schemas.get(name), {**schemas, name: None}, prefix)  # once, if recursive
        for name, field in node.get("properties", {}).items():
            yield prefix + name
            yield from _json_fields(field, schemas, f"{prefix}{name}.")
        yield from _json_fields(
            [value for key, value in node.items() if key != "properties"], schemas, prefix
        )


if __name__ == "__main__":
    PINNED.write_text(render(describe()), encoding="utf-8")
