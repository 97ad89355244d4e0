"""Symbolic links, which Windows lets a user make only in Developer Mode."""

import tempfile
from pathlib import Path

import pytest


def _can_link():
    with tempfile.TemporaryDirectory() as folder:
        try:
            Path(folder, "link").symlink_to(folder)
        except OSError:
            return False
        return True


CAN_LINK = _can_link()
needs_links = pytest.mark.skipif(not CAN_LINK, reason="this user cannot make symbolic links")
