"""Soak a server on each event loop: python -m tests.soak"""

import argparse
import tempfile
from pathlib import Path

from tests.soak.soak import soak
from tests.support.server import LOOPS

parser = argparse.ArgumentParser(prog="python -m tests.soak", description=__doc__)
parser.add_argument("--seconds", type=float, default=600, help="for each loop (default: 600)")
parser.add_argument("--loop", choices=LOOPS, help="only this one")
parser.add_argument("--seed", type=int, default=0)
parser.add_argument("--keep", type=Path, metavar="FOLDER", help="where to leave the server's logs")
arguments = parser.parse_args()

with tempfile.TemporaryDirectory() as temporary:
    folder = (arguments.keep or Path(temporary)).resolve()
    folder.mkdir(parents=True, exist_ok=True)
    for loop in [arguments.loop] if arguments.loop else LOOPS:
        soak(folder, loop, seconds=arguments.seconds, seed=arguments.seed)
print("passed")
