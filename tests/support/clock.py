"""Speculation drafts by what steps cost. On this clock that is the same in every run, and drafts pay."""

DEVICE_CLOCK = "shohin.actors.tenant.perf_counter"


class Clock:
    """Only work moves it."""

    def __init__(self):
        self.now = 0.0

    def __call__(self):
        return self.now

    def charge(self, spans, seconds=0.01):
        """A step costs `seconds`, and a tenth as much again for each token."""
        self.now += seconds * (1 + 0.1 * sum(len(span.tokens) for span in spans))
