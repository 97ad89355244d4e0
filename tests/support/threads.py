"""The threads that a test has started. An earlier test's may outlive it, such as one that it made hang."""

import threading

_earlier = set()


def forget_threads():
    _earlier.clear()
    _earlier.update(threading.enumerate())


def engine_threads(prefix="shohin"):
    return [each for each in threading.enumerate() if each.name.startswith(prefix) and each not in _earlier]
