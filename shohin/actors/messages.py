"""Everything that the actors say to one another.

1. The supervisor sends an intake a `Submit`, which it answers with the admitted request or an error.
2. The intake sends the scheduler an `Admit`.
3. A `Step` goes round the ring, of scheduler, drafter, target and masker, until the request is done.
4. The scheduler puts deltas in the request's outbox, and sends the metrics `Stepped` and at last `Ended`.

Beside these, the scheduler wakes the pressure actor on each arrival, and is advised of each new KV level.
"""

from collections.abc import Callable, Sequence
from typing import Literal

import msgspec

from shohin.actors.mailbox import Reply
from shohin.actors.outbox import Outbox
from shohin.grammar import Constraint
from shohin.runtime.admission import Prompt
from shohin.runtime.logs import Log
from shohin.runtime.options import GenerationOptions
from shohin.runtime.plan import Plan
from shohin.runtime.rates import RequestRates
from shohin.runtime.sequence import Request
from shohin.runtime.tally import Tally

Outcome = Literal["stop", "length", "cancelled", "stalled", "invalid", "overloaded", "error"]


class Submit(msgspec.Struct, frozen=True, eq=False):
    prompt: Prompt
    options: GenerationOptions
    constraints: Sequence[Constraint]
    log: Log
    outbox: Outbox
    admitted: Reply[Request]


class Admit(msgspec.Struct, frozen=True):
    request: Request
    outbox: Outbox


class Step(msgspec.Struct):
    """Only one circulates at a time. Whichever stage holds it may fill it in."""

    plan: Plan
    seconds: float = 0.0
    error: BaseException | None = None


Stage = Callable[[Step], object]  # takes a step without waiting, and later hands it to the next stage


class Stepped(msgspec.Struct, frozen=True):
    seconds: float
    tally: Tally


class Ended(msgspec.Struct, frozen=True):
    outcome: Outcome
    rates: RequestRates | None = None  # None if it was never admitted
