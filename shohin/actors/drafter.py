"""The actor that owns the draft model or head, the lookups and the cost gate, on the device thread."""

from shohin.actors.messages import Drafted, Masked, Send, Stepped
from shohin.runtime.speculation.speculator import Speculator


class Drafter:
    def __init__(self, send: Send, speculator: Speculator | None) -> None:
        """Without a speculator, it passes each step on as it is."""
        self._send = send
        self.speculator = speculator

    def receive(self, message: Masked | Stepped) -> None:
        speculator = self.speculator
        if isinstance(message, Masked):
            proposals = speculator.draft(message.plan, message.guides) if speculator else {}
            self._send(Drafted(message.plan, message.masks, proposals))
        elif speculator:
            speculator.learn(message.plan, message.gains, message.seconds)
