"""The `shohin` command, with a thread that looks inside it and breaks it when its standard input says so.

Each line of input is a JSON list of a method of `Probe` and its arguments, and gets one line of JSON back.
"""

import gc
import json
import threading
import time
from unittest import mock

import anyio
import anyio.from_thread

from shohin.actors.supervisor import Supervisor
from shohin.actors.target import Target
from shohin.api.cli import main
from shohin.kernels.cpu.team import Team

_start, _compute, _run = Supervisor.start, Target._compute, Team.run


class Probe:
    def __init__(self, supervisor):
        self._roster = supervisor.scheduler.roster
        self._loop = anyio.lowlevel.current_token()
        self._kernel_seconds = 0.0

    def serve(self):
        # A daemon thread that was blocked on sys.stdin would abort the interpreter as it exits.
        for line in open(0, "rb", buffering=0, closefd=False):  # noqa: SIM115
            name, *arguments = json.loads(line)
            answer = anyio.from_thread.run_sync(getattr(self, name), *arguments, token=self._loop)
            print(json.dumps(answer), flush=True)

    def tasks(self):
        return len(anyio.get_running_tasks())

    def audit(self):
        """What is wrong with the accounts of the KV pool, if anything."""
        try:
            return self._roster.audit()
        except AssertionError as error:
            return repr(error)

    def live_objects(self):
        """A leak shows here long before it does in the resident memory."""
        gc.unfreeze()
        gc.collect()
        return gc.get_freeze_count() + len(gc.get_objects())

    def processor_seconds(self):
        """Outside the kernels and inside them, as a split that holds from the first call on."""

        def run(*arguments):
            started = time.thread_time()
            _run(*arguments)
            self._kernel_seconds += time.thread_time() - started

        Team.run = run
        return time.process_time() - self._kernel_seconds, self._kernel_seconds

    def pace(self, seconds):
        def compute(*arguments):
            time.sleep(seconds)
            return _compute(*arguments)

        Target._compute = compute

    def crash(self, place):
        """Make the next call of the function with this dotted name raise."""

        def fail(*_, **__):
            patch.stop()
            raise RuntimeError("an injected crash")

        patch = mock.patch(place, fail)
        patch.start()


def start(supervisor, *arguments):
    _start(supervisor, *arguments)
    threading.Thread(target=Probe(supervisor).serve, daemon=True).start()


if __name__ == "__main__":
    Supervisor.start = start
    main()
