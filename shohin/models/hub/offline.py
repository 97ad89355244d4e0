"""Keeping off the network, for work that a request has started."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

is_cached_only = ContextVar("is_cached_only", default=False)


@contextmanager
def cached_only() -> Iterator[None]:
    """Within the block, a hub id means what the cache has of it, or else is an error."""
    token = is_cached_only.set(True)
    try:
        yield
    finally:
        is_cached_only.reset(token)
