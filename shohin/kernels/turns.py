"""How long work, such as a render, shares its thread with the steps of other models."""

from collections.abc import Callable
from typing import TypeVar

Value = TypeVar("Value")


class Turns:
    """These are the turns of work that has its thread to itself. A device's owner overrides them."""

    @property
    def is_shared(self) -> bool:
        """Whether the device holds another model too."""
        return False

    def give_way(self) -> None:
        """Let waiting steps run, if their turn has come. No kernel may be under way."""

    def aside(self, work: Callable[[], Value]) -> Value:
        """Do something that needs no device and cannot give way, such as a download."""
        return work()
