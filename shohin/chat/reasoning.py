"""How hard a model is asked to think. `runtime/thinking.py` tells what it thought from what it answers."""

from collections.abc import Sequence
from typing import Any, Literal, get_args

Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]

THINKING_BUDGETS: dict[Effort | None, int] = {"none": 0, "minimal": 256, "low": 1024, "medium": 4096}

_RANKS = {effort: rank for rank, effort in enumerate(get_args(Effort))}


def effort_variables(
    effort: Effort | None, given: dict[str, Any], accepted: Sequence[Effort]
) -> dict[str, Any]:
    """A template's variables: those `given`, and an effort in the nearest of the names that it accepts."""
    variables = given if effort is None else {"enable_thinking": effort != "none"} | given
    wanted = given.get("reasoning_effort", effort)
    if not accepted or not isinstance(wanted, str) or wanted not in _RANKS:
        return variables
    distances = {each: abs(_RANKS[each] - _RANKS[wanted]) for each in accepted if each != "none"}
    if wanted in accepted or not distances:
        return variables | {"reasoning_effort": wanted}
    return variables | {"reasoning_effort": min(reversed(distances), key=distances.__getitem__)}
