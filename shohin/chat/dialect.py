"""What a model's chat template can render, learnt by trying it."""

from functools import cached_property
from typing import Any, get_args

from shohin.chat.reasoning import Effort
from shohin.chat.tools.formats import format_of
from shohin.errors import RequestError
from shohin.models import ChatTemplate
from shohin.runtime.language import Language

_PROBE = "probe-text"
_USUAL_EFFORTS = ("low", "medium", "high")


class Dialect:
    """A template refuses what it does not expect, or drops it without a word. Either counts as "cannot"."""

    def __init__(self, language: Language) -> None:
        self.language = language
        self.call_format = format_of(language)

    @property
    def template(self) -> ChatTemplate:
        if self.language.template is None:
            raise RequestError(f"{self.language.model_name} has no chat template", param="messages")
        return self.language.template

    @cached_property
    def has_system(self) -> bool:
        return self._keeps("system", "user")

    @cached_property
    def has_later_system(self) -> bool:
        return self._keeps("system", "system", "user", "assistant", "system", "user")

    @cached_property
    def has_developer(self) -> bool:
        """A template that prints any role at all has not taught the model this one."""
        roles = "developer", "developer", "user", "assistant", "developer", "user"
        return self._names("developer") and self._keeps(*roles)

    @cached_property
    def alternates(self) -> bool:
        """Whether the user must speak first, and then the assistant and the user in turn."""
        return not self._keeps("assistant", "user", "user", "assistant", "assistant", "user")

    @cached_property
    def needs_user(self) -> bool:
        return not self._keeps("system")

    @cached_property
    def reads_reasoning(self) -> bool:
        """Whether past thinking belongs in a field of its own."""
        return "reasoning_content" in self.template.source

    @cached_property
    def efforts(self) -> list[Effort]:
        """The values that its `reasoning_effort` may have."""
        if "reasoning_effort" not in self.template.source:
            return []
        if self._keeps("user", reasoning_effort=_PROBE):  # it refuses none, which says nothing
            return [effort for effort in get_args(Effort) if effort in _USUAL_EFFORTS or self._names(effort)]
        return [effort for effort in get_args(Effort) if self._keeps("user", reasoning_effort=effort)]

    def renders(self, role: str) -> bool:
        return self._keeps("user", "assistant", role, "user")

    def _names(self, word: str) -> bool:
        return f'"{word}"' in self.template.source or f"'{word}'" in self.template.source

    def _keeps(self, *roles: str, **variables: Any) -> bool:
        texts = [f"{_PROBE}-{index}" for index in range(len(roles))]
        messages = [{"role": role, "content": text} for role, text in zip(roles, texts, strict=True)]
        try:
            prompt = self.template.render(messages, None, variables)
        except RequestError:
            return False
        return all(text in prompt for text in texts)
