"""An encoder's Prometheus metrics."""

from collections.abc import Iterator
from contextlib import contextmanager

from prometheus_client import CollectorRegistry, Counter

from shohin.errors import OverloadedError, RequestError

_OUTCOMES = ("completed", "cancelled", "invalid", "overloaded", "error")


class EncoderMeters:
    def __init__(self, prefix: str) -> None:
        self.registry = CollectorRegistry()

        def counter(name: str, text: str, *labels: str) -> Counter:
            return Counter(f"encoder_{name}", text, labels, namespace=prefix, registry=self.registry)

        requests = counter("requests", "Requests to embed or rerank that have ended, by outcome.", "outcome")
        self._requests = {outcome: requests.labels(outcome) for outcome in _OUTCOMES}
        self._inputs = counter("inputs", "Texts embedded, or documents scored.")
        self._tokens = counter("tokens", "Tokens in those inputs.")

    @contextmanager
    def request(self) -> Iterator[None]:
        """Count the block as one request, by how it ends."""
        outcome = "cancelled"
        try:
            yield
            outcome = "completed"
        except OverloadedError:
            outcome = "overloaded"
            raise
        except Exception as error:
            outcome = "invalid" if isinstance(error, RequestError) else "error"
            raise
        finally:
            self._requests[outcome].inc()

    def record_work(self, inputs: int, tokens: int) -> None:
        self._inputs.inc(inputs)
        self._tokens.inc(tokens)
