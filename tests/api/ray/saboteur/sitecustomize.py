"""On PYTHONPATH, this breaks a process's back end once a file named after its id is in $SABOTAGE."""

import os
import sys
import threading
import time
from pathlib import Path


def break_when_told():
    while not Path(os.environ["SABOTAGE"], str(os.getpid())).exists():
        time.sleep(0.2)
    sys.modules["shohin.kernels.reference.executor"].ReferenceExecutor.run = fail


def fail(*_):
    raise RuntimeError("the device is gone")


threading.Thread(target=break_when_told, daemon=True).start()
