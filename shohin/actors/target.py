"""The actor that owns the weights, the KV bytes and each sequence's sampling, on the device thread."""

from collections.abc import Collection, Mapping, Sequence
from concurrent.futures import wait

from msgspec.structs import replace

from shohin.actors.messages import Drafted, Drawn, Send
from shohin.grammar.vocabulary import Mask
from shohin.kernels.backend import Executor
from shohin.kernels.batch import Span
from shohin.kernels.weights import Floats
from shohin.runtime.drawing import Drawer
from shohin.runtime.plan import Fill, Gain, Plan, Save


class Target:
    def __init__(
        self, send: Send, executor: Executor, token_bytes: Sequence[bytes], *, gives_hidden: bool
    ) -> None:
        self._send, self._executor, self._token_bytes = send, executor, token_bytes
        self._gives_hidden = gives_hidden
        self._drawers: dict[int, Drawer] = {}

    def receive(self, step: Drafted) -> None:
        plan = step.plan
        for sequence in plan.leavers:
            del self._drawers[sequence]
        for newcomer in plan.newcomers:
            self._drawers[newcomer.sequence] = Drawer(newcomer, self._token_bytes)
        if plan.moves:
            self._executor.move_pages(plan.moves)
        for copy in plan.copies:
            self._copy(copy)
        self._send(Drawn(plan, step.proposals, self._compute(step) if plan.shares else ()))

    def _copy(self, copy: Fill | Save) -> None:
        if isinstance(copy, Fill):
            self._executor.write_pages(copy.pages, copy.rows)
        elif copy.arithmetic != self._executor.arithmetic:
            copy.rows.cancel()
        else:
            rows = self._executor.read_pages(copy.pages)
            if copy.rows.set_running_or_notify_cancel():
                copy.rows.set_result(rows)

    def _compute(self, step: Drafted) -> list[Gain]:
        masks = step.masks
        spans = self._spans(step, masks.ready)
        if not masks.awaited:
            return self._gains(step, spans, self._executor.run(spans), ())
        self._executor.compute(spans)
        wait(masks.awaited.values(), masks.patience)
        rulings = {sequence: each.result() for sequence, each in masks.awaited.items() if each.done()}
        made = {sequence: ruling.mask for sequence, ruling in rulings.items() if ruling.goes_on}
        spans = self._spans(step, {**masks.ready, **made})
        return self._gains(step, spans, self._executor.draw(spans), masks.awaited.keys() - made)

    def _spans(self, step: Drafted, masks: Mapping[int, Mask | None]) -> list[Span]:
        drawers, proposals = self._drawers, step.proposals
        return [
            drawers[share.sequence].span(share, masks.get(share.sequence), proposals.get(share.sequence))
            for share in step.plan.shares
        ]

    def _gains(
        self, step: Drafted, spans: list[Span], drawn: list[int], unmasked: Collection[int]
    ) -> list[Gain]:
        """A token drawn without its mask is dropped. Noise goes by position, so that changes no answer."""
        gains, end = [], 0
        for share, span in zip(step.plan.shares, spans, strict=True):
            row, end = end, end + len(span.draws)
            drawer, proposal = self._drawers[share.sequence], step.proposals.get(share.sequence)
            is_dropped = share.sequence in unmasked
            gains.append(
                Gain()
                if is_dropped
                else drawer.take(share, proposal, drawn[row:end], self._executor.logits, row)
            )
        return _with_hidden(gains, spans, step.plan, self._executor.hidden()) if self._gives_hidden else gains


def _with_hidden(gains: list[Gain], spans: list[Span], plan: Plan, hidden: Floats) -> list[Gain]:
    """A share whose draw was dropped is computed again, so none of its tokens stands."""
    first, whole = 0, []
    for gain, span, share in zip(gains, spans, plan.shares, strict=True):
        standing = len(share.tokens) + len(gain.tokens[1:]) if gain.tokens or not share.draws else 0
        whole.append(replace(gain, hidden=hidden[first : first + standing]) if standing else gain)
        first += len(span.tokens)
    return whole
