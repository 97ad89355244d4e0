"""What a model with tools may write."""

import re

from shohin.chat.tools.arguments import arguments_of
from shohin.chat.tools.formats import CallFormat
from shohin.chat.tools.toolbox import Toolbox
from shohin.grammar.expressions import (
    ANYTHING,
    EMPTY,
    Expr,
    Rule,
    both,
    byte_range,
    complement,
    concat,
    either,
    literal,
    one_of,
    repeat,
)
from shohin.grammar.language import COMPILE_STEPS, Source
from shohin.grammar.lexemes import Delimited

_STEPS_PER_TOOL = 40_000
_BYTE = one_of(byte_range(0, 0xFE))  # llguidance reserves the last


def tool_language(toolbox: Toolbox, form: CallFormat, answer: Source | None = None) -> Source:
    """Calls, or under "auto" prose that may end in calls. An `answer` in JSON takes the place of the prose.

    A call is never steered to an end: half of a file, closed in time, would pass for all of it.
    """

    def build() -> Expr:
        if toolbox.mode == "none":
            return _prose(form)
        trigger, calls = literal(form.trigger), _after_trigger(toolbox, form)
        if answer:
            return either(answer.build(), concat(trigger, calls))
        if toolbox.mode == "required":
            return concat(Rule(concat(repeat(literal("\n"), 0, 2), trigger)).call, calls)
        return either(_prose(form), concat(_up_to_trigger(form), calls))

    key = form, toolbox.mode, toolbox.parallel, tuple(toolbox.parameters.items()), answer and answer.key
    never_closed = form.trigger[0].encode() if answer else b""
    return Source(
        "tools", key, build, never_closed, COMPILE_STEPS + _STEPS_PER_TOOL * len(toolbox.parameters)
    )


def _prose(form: CallFormat) -> Expr:
    return both(repeat(_BYTE), complement(concat(_reaching_trigger(form), ANYTHING)))


def _up_to_trigger(form: CallFormat) -> Expr:
    """The trigger belongs to this lexeme, which ends there. Prose could otherwise overrun its first bytes."""
    reaching = _reaching_trigger(form)
    return both(reaching, complement(concat(reaching, _BYTE, ANYTHING)))


def _reaching_trigger(form: CallFormat) -> Expr:
    return concat(repeat(_BYTE if form.tag else literal("\n")), literal(form.trigger))


def _after_trigger(toolbox: Toolbox, form: CallFormat) -> Expr:
    named = (
        concat(_markup(form.before_name + name + form.before_arguments), arguments_of(name, parameters, form))
        for name, parameters in toolbox.parameters.items()
    )
    call = Rule(concat(either(*named), _markup(form.after_arguments))).call
    return concat(
        call, repeat(concat(_markup("\n" + form.trigger), call)) if form.tag and toolbox.parallel else EMPTY
    )


def _markup(text: str) -> Expr:
    """Cut where JSON's own lexemes end. One that overran them would be broken into bytes, which is slow."""
    pieces = filter(None, re.split(r'("[^"]*"|[,:] |[{}])', text))
    return concat(*((Delimited if piece[0] == '"' else Rule)(literal(piece)).call for piece in pieces))
