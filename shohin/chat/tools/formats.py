"""The ways in which models write a call, and which of them a chat template speaks."""

from dataclasses import dataclass, replace
from typing import Any

from shohin.errors import RequestError
from shohin.runtime.language import Language

_BEFORE_NAME = '{"name": '


@dataclass(frozen=True)
class CallFormat:
    """A call is an object with a name and arguments, between two tags or as the whole answer."""

    tag: str | None
    arguments_key: str
    in_template: bool = True  # if not, tools and earlier calls reach the model as plain messages

    @property
    def trigger(self) -> str:
        """What a call begins with."""
        return f"<{self.tag}>" if self.tag else "{"

    @property
    def before_name(self) -> str:
        return f"{self.trigger}\n{_BEFORE_NAME}" if self.tag else _BEFORE_NAME

    @property
    def before_arguments(self) -> str:
        return f', "{self.arguments_key}": '

    @property
    def after_arguments(self) -> str:
        return f"}}\n</{self.tag}>" if self.tag else "}"

    def write(self, name: str, arguments: str) -> str:
        return f'{self.before_name}"{name}"{self.before_arguments}{arguments}{self.after_arguments}'


HERMES = CallFormat("tool_call", "arguments")  # Qwen's too
LLAMA = CallFormat(None, "parameters")
GENERIC = replace(HERMES, in_template=False)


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
    return next((each for each in (HERMES, LLAMA) if each.write("probe", '{"key": 1}') in text), GENERIC)
