"""The ways in which models write a call, and which of them a chat template speaks."""

from dataclasses import dataclass, replace
from typing import Any

from shohin.errors import RequestError
from shohin.runtime.language import Language


@dataclass(frozen=True)
class CallFormat:
    """A call is a name and arguments, between two tags or as the whole answer."""

    tag: str | None
    before_name: str
    before_arguments: str
    after_arguments: str
    is_xml: bool = False  # each argument stands between tags of its own; if not, they are a JSON object
    in_template: bool = True  # if not, tools and earlier calls reach the model as plain messages

    @property
    def trigger(self) -> str:
        """What a call begins with."""
        return f"<{self.tag}>" if self.tag else "{"

    def write(self, name: str, arguments: str) -> str:
        """`arguments` are in this format's own notation."""
        return (
            f"{self.trigger}{self.before_name}{name}{self.before_arguments}{arguments}{self.after_arguments}"
        )


HERMES = CallFormat("tool_call", '\n{"name": "', '", "arguments": ', "}\n</tool_call>")  # Qwen 3's too
LLAMA = CallFormat(None, '"name": "', '", "parameters": ', "}")
XML = CallFormat(
    "tool_call", "\n<function=", ">\n", "\n</tool_call>", is_xml=True
)  # Bonsai 2's and Qwen3.5's
GENERIC = replace(HERMES, in_template=False)

_SAMPLES = {HERMES: '{"key": 1}', LLAMA: '{"key": 1}', XML: "<parameter=key>\n1\n</parameter>\n</function>"}


def format_of(language: Language) -> CallFormat:
    """Judged by what the template makes of a sample, since many that mention these tags differ in detail."""
    if language.template is None:
        return GENERIC
    parameters = {"type": "object", "properties": {"key": {"type": "integer", "description": "A key."}}}
    tool = {"name": "probe", "description": "probe-description", "parameters": parameters}
    call = {"id": "call_1234", "type": "function", "function": {"name": "probe", "arguments": {"key": 1}}}
    messages: list[dict[str, Any]] = [
        {"role": "user", "content": "Question"},
        {"role": "assistant", "content": "", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "call_1234", "content": "probe-result"},
    ]
    try:
        tokens = language.template.encode(messages, tools=[{"type": "function", "function": tool}])
    except RequestError:
        return GENERIC
    text = language.spell(tokens)
    if "probe-description" not in text or "probe-result" not in text:
        return GENERIC
    return next((form for form, sample in _SAMPLES.items() if form.write("probe", sample) in text), GENERIC)
