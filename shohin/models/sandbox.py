"""Running a chat template as transformers does, but within limits: it is a program from a downloaded file.

Jinja's sandbox keeps a template away from Python. What is added here keeps it from running or growing
without end, by passing each loop, each computed value and each piece of output through a meter.
"""

import json
import re
import time
from collections.abc import Iterable, Iterator, Mapping
from contextvars import ContextVar
from dataclasses import dataclass
from datetime import datetime
from typing import Any, NoReturn

import jinja2
from jinja2 import nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.runtime import Context
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.visitor import NodeTransformer

MAX_SECONDS = 5.0  # of processor time
MAX_CHARACTERS = 1 << 25  # of output, and of any one value
_MAX_INTEGER_BITS = 1024
_PADDING_METHODS = {"center", "ljust", "rjust", "zfill", "expandtabs"}
_FORMAT_WIDTH = re.compile(r"[%:][^%{}\s]{0,4}(\d{7}|\*)")


@dataclass
class _Budget:
    deadline: float
    characters: int


_budget: ContextVar[_Budget] = ContextVar("budget")


def compile_template(source: str) -> jinja2.Template:
    environment = _Environment()
    tree = _Metering().visit(environment.parse(source))
    return environment.from_string(tree.set_environment(environment))


def render(template: jinja2.Template, variables: Mapping[str, Any]) -> str:
    previous = _budget.set(_Budget(time.thread_time() + MAX_SECONDS, MAX_CHARACTERS))
    try:
        return template.render(variables)
    finally:
        _budget.reset(previous)


def _check(size: int = 0) -> None:
    if size > MAX_CHARACTERS:
        raise jinja2.TemplateError(f"it builds more than {MAX_CHARACTERS:,} characters")
    if time.thread_time() > _budget.get().deadline:
        raise jinja2.TemplateError(f"it runs for more than {MAX_SECONDS:g} s")


# Taking the context keeps Jinja from evaluating these filters while it compiles.
@jinja2.pass_context
def _meter_value(context: Context, value: Any) -> Any:
    _check(len(value) if isinstance(value, str | list | tuple) else 0)
    return value


@jinja2.pass_context
def _meter_loop(context: Context, items: Iterable[Any]) -> Iterator[Any]:
    for item in items:
        _check()
        yield item


@jinja2.pass_context
def _meter_output(context: Context, value: Any) -> str:
    text, budget = str(value), _budget.get()
    budget.characters -= len(text)
    _check(MAX_CHARACTERS - budget.characters)
    return text


class _Metering(NodeTransformer):
    def generic_visit(self, node: nodes.Node, *args: Any, **kwargs: Any) -> nodes.Node:
        node = super().generic_visit(node)
        if isinstance(node, nodes.For):
            node.iter = _through("meter_loop", node.iter)
        elif isinstance(node, nodes.Output):
            node.nodes = [_through("meter_output", child) for child in node.nodes]
        elif isinstance(node, nodes.Concat | nodes.Add) or (isinstance(node, nodes.Filter) and node.node):
            return _through("meter_value", node)
        return node


def _through(meter: str, node: nodes.Node) -> nodes.Filter:
    return nodes.Filter(node, meter, [], [], None, None, lineno=node.lineno)


class _Generation(Extension):
    """`{% generation %}` marks the assistant's text for training, and changes nothing in a prompt."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> nodes.Node:
        line = next(parser.stream).lineno
        return nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True), lineno=line)


class _Environment(ImmutableSandboxedEnvironment):
    intercepted_binops = frozenset({"*", "**", "%"})

    def __init__(self) -> None:
        extensions = [loopcontrols, _Generation]
        super().__init__(trim_blocks=True, lstrip_blocks=True, optimized=False, extensions=extensions)
        self.filters.update(
            tojson=_to_json, meter_value=_meter_value, meter_loop=_meter_loop, meter_output=_meter_output
        )
        self.globals.update(raise_exception=_raise_exception, strftime_now=_strftime_now)
        del self.globals["lipsum"], self.filters["center"]

    def call(self, context: Context, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        if getattr(function, "__name__", None) in _PADDING_METHODS and args:
            _check(args[0])
        return _meter_value(context, super().call(context, function, *args, **kwargs))

    def call_binop(self, context: Context, operator: str, left: Any, right: Any) -> Any:
        """Refuse an enormous result before it is computed."""
        if isinstance(left, int) and isinstance(right, int):
            bits = left.bit_length() * right if operator == "**" else left.bit_length() + right.bit_length()
            if bits > _MAX_INTEGER_BITS:
                raise jinja2.TemplateError("it computes an enormous number")
        elif operator == "*":
            for repeated, times in ((left, right), (right, left)):
                if isinstance(repeated, str | list | tuple) and isinstance(times, int):
                    _check(len(repeated) * times)
        elif isinstance(left, str) and _FORMAT_WIDTH.search(left):
            raise jinja2.TemplateError("it formats to an enormous width")
        return _meter_value(context, super().call_binop(context, operator, left, right))


def _to_json(
    value: Any,
    ensure_ascii: bool = False,
    indent: int | None = None,
    separators: tuple[str, str] | None = None,
    sort_keys: bool = False,
) -> str:
    """Jinja's own filter sorts keys and escapes HTML, and no model was trained on that."""
    return json.dumps(
        value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys
    )


def _raise_exception(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _strftime_now(pattern: str) -> str:
    return datetime.now().strftime(pattern)
