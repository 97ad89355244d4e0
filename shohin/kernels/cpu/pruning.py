"""Removing the compiled kernels of versions that nobody runs any more."""

import re
import shutil
import time
from contextlib import suppress
from pathlib import Path

UNUSED_DAYS = 90


def prune_beside(current: Path) -> None:
    """Every version writes in its own folder as it starts, so a folder's date is that of its last use."""
    cutoff = time.time() - UNUSED_DAYS * 86400
    with suppress(OSError):
        for folder in current.parent.iterdir():
            with suppress(OSError):  # it is another user's, or another process has just pruned it
                if _made_by_us(folder) and folder.stat().st_mtime < cutoff:
                    shutil.rmtree(folder)


def _made_by_us(folder: Path) -> bool:
    """SHOHIN_CACHE_DIR may be a folder that holds other things too."""
    return bool(re.fullmatch(r"[0-9a-f]{20}", folder.name)) and all(
        re.fullmatch(r"(k[0-9a-f]{20}|probe)\.(o|\d+)", file.name) for file in folder.iterdir()
    )
