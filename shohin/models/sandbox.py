"""Running a chat template as transformers does, but within limits: it is a program from a downloaded file.

Jinja's sandbox keeps a template away from Python. What is added here keeps it from running or growing
without end, by passing each loop, each computed value and each piece of output through a meter.
"""

import json
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextvars import ContextVar
from dataclasses import dataclass
from datetime import datetime
from functools import wraps
from types import GeneratorType
from typing import Any, NoReturn

import jinja2
from jinja2 import nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.runtime import Context
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.visitor import NodeTransformer

from shohin.models.growth import forecast, text_size

MAX_SECONDS = 5.0  # of processor time
MAX_CHARACTERS = 1 << 25  # of output, and of any one value
_MAX_INTEGER_BITS = 1024
_MAX_BUILT = 1 << 30  # characters and items in all values together, which a template might keep
# These pick from their input without turning it into text, so its size does not matter.
_PICKING_FILTERS = {
    "attr",
    "count",
    "d",
    "default",
    "first",
    "items",
    "last",
    "length",
    "list",
    "map",
    "reverse",
}
_PICKING_FILTERS |= {"reject", "rejectattr", "select", "selectattr"}


@dataclass
class _Budget:
    deadline: float
    written: int = 0
    built: int = 0


_budget: ContextVar[_Budget] = ContextVar("budget")


def compile_template(source: str) -> jinja2.Template:
    environment = _Environment()
    tree = _Metering().visit(environment.parse(source))
    return environment.from_string(tree.set_environment(environment))


def render(template: jinja2.Template, variables: Mapping[str, Any]) -> str:
    previous = _budget.set(_Budget(time.thread_time() + MAX_SECONDS))
    try:
        return template.render(variables)
    finally:
        _budget.reset(previous)


def _check(size: int = 0) -> None:
    if size > MAX_CHARACTERS:
        raise jinja2.TemplateError(f"it builds more than {MAX_CHARACTERS:,} characters")
    if time.thread_time() > _budget.get().deadline:
        raise jinja2.TemplateError(f"it runs for more than {MAX_SECONDS:g} s")


def _counted(value: Any) -> Any:
    size, budget = len(value) if isinstance(value, str | bytes | list | tuple) else 0, _budget.get()
    _check(size)
    budget.built += size * (1 if isinstance(value, str | bytes) else 8)  # an item costs a pointer
    if budget.built > _MAX_BUILT:
        raise jinja2.TemplateError(f"it builds more than {_MAX_BUILT:,} characters in all")
    return value


def _metered_filter(name: str, function: Callable[..., Any]) -> Callable[..., Any]:
    """Wrapping the function, not its place in the template, also meters what `map` calls by name."""
    first = int(hasattr(function, "jinja_pass_arg"))  # Jinja puts its context before such a filter's value

    @wraps(function)
    def metered(*args: Any, **kwargs: Any) -> Any:
        if name not in _PICKING_FILTERS:
            args = _listed(args)
            _check(forecast(name, args[first], args[first + 1 :], kwargs, MAX_CHARACTERS))
        return _counted(function(*args, **kwargs))

    return metered


def _listed(args: tuple[Any, ...]) -> tuple[Any, ...]:
    """What `map` and `select` give can be measured only once it is a list."""
    return tuple(list(each) if isinstance(each, GeneratorType) else each for each in args)


# Taking the context keeps Jinja from evaluating these filters while it compiles.
@jinja2.pass_context
def _meter_value(context: Context, value: Any) -> Any:
    return _counted(value)


@jinja2.pass_context
def _meter_contents(context: Context, value: Any) -> Any:
    _check(text_size(value, MAX_CHARACTERS))
    return value


@jinja2.pass_context
def _meter_loop(context: Context, items: Iterable[Any]) -> Iterator[Any]:
    for item in items:
        _check()
        yield item


@jinja2.pass_context
def _meter_output(context: Context, value: Any) -> str:
    text, budget = value if type(value) is str else str(_meter_contents(context, value)), _budget.get()
    budget.written += len(text)
    _check(budget.written)
    return text


class _Metering(NodeTransformer):
    def generic_visit(self, node: nodes.Node, *args: Any, **kwargs: Any) -> nodes.Node:
        node = super().generic_visit(node)
        if isinstance(node, nodes.For):
            node.iter = _through("meter_loop", node.iter)
        elif isinstance(node, nodes.Output):
            node.nodes = [_through("meter_output", child) for child in node.nodes]
        elif isinstance(node, nodes.Concat):
            return nodes.Filter(nodes.List(node.nodes), "join", [], [], None, None, lineno=node.lineno)
        elif isinstance(node, nodes.Add) or isinstance(getattr(node, "arg", None), nodes.Slice):
            return _through("meter_value", node)
        elif isinstance(node, nodes.List | nodes.Dict) or (
            isinstance(node, nodes.Tuple) and node.ctx == "load"
        ):
            return _through("meter_contents", node)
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
        del self.globals["lipsum"], self.filters["urlize"], self.filters["wordwrap"]
        self.globals.update(raise_exception=_raise_exception, strftime_now=_strftime_now)
        self.filters["tojson"] = _to_json
        self.filters = {name: _metered_filter(name, function) for name, function in self.filters.items()}
        for meter in (_meter_value, _meter_contents, _meter_loop, _meter_output):
            self.filters[meter.__name__.removeprefix("_")] = meter

    def call(self, context: Context, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        method = getattr(function, "__wrapped__", function)  # the sandbox wraps str.format
        if isinstance(owner := getattr(method, "__self__", None), str | bytes | int):
            args = _listed(args)
            own = {key: value for key, value in kwargs.items() if key not in ("_loop_vars", "_block_vars")}
            value, rest = (args[0], (owner,)) if method.__name__ == "join" and args else (owner, args)
            _check(forecast(method.__name__, value, rest, own, MAX_CHARACTERS))
        return _counted(super().call(context, function, *args, **kwargs))

    def call_binop(self, context: Context, operator: str, left: Any, right: Any) -> Any:
        """Refuse an enormous result before it is computed."""
        if isinstance(left, int) and isinstance(right, int):
            bits = left.bit_length() * right if operator == "**" else left.bit_length() + right.bit_length()
            if bits > _MAX_INTEGER_BITS:
                raise jinja2.TemplateError("it computes an enormous number")
        elif operator == "*":
            for repeated, times in ((left, right), (right, left)):
                if isinstance(repeated, str | bytes | list | tuple) and isinstance(times, int):
                    _check(text_size(repeated, MAX_CHARACTERS) * times)
        elif isinstance(left, str | bytes):
            _check(forecast("format", left, (right,), {}, MAX_CHARACTERS))
        return _counted(super().call_binop(context, operator, left, right))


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
    _check(text_size(message, MAX_CHARACTERS))
    raise jinja2.TemplateError(message)


def _strftime_now(pattern: str) -> str:
    _check(forecast("format", pattern, (), {}, MAX_CHARACTERS))
    return datetime.now().strftime(pattern)
