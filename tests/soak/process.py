"""A `shohin serve` process on a loopback port, with a tiny model, a draft and a small KV pool."""

import json
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path

import psutil

from tests.support.model_files import write_tiny_model
from tests.support.tools import HERMES_TEMPLATE

CONTEXT = 2048
MAX_BODY_BYTES = 1 << 20
STARTING_SECONDS = 240  # the kernels may have to be compiled

_ROOT = Path(__file__).parents[2]


class ServerProcess:
    def __init__(self, process, log_path):
        self.process = process
        self.port = None
        self._log_path = log_path
        self._usage = psutil.Process(process.pid)

    def wait_until_ready(self):
        deadline = time.monotonic() + STARTING_SECONDS
        while not (ready := [line for line in self.log() if line["event"] == "ready"]):
            assert self.process.poll() is None and time.monotonic() < deadline, self._log_path.read_text()
            time.sleep(0.1)
        self.port = int(ready[0]["url"].rpartition(":")[2])

    def ask(self, *command):
        """Call a method of the `Probe`."""
        print(json.dumps(command), file=self.process.stdin, flush=True)
        return json.loads(self.process.stdout.readline())

    def log(self):
        """A line that is not JSON, such as a traceback's, counts as an error."""
        with self._log_path.open(encoding="utf-8") as lines:
            for line in lines:
                try:
                    yield json.loads(line)
                except ValueError:
                    yield {"event": line.rstrip(), "level": "error"}

    def holdings(self):
        descriptors = self._usage.num_handles() if psutil.WINDOWS else self._usage.num_fds()
        return {"tasks": self.ask("tasks"), "threads": self._usage.num_threads(), "descriptors": descriptors}

    def resident_bytes(self):
        return self._usage.memory_info().rss


@contextmanager
def server_process(folder, loop, *flags, context=CONTEXT):
    """The draft is the model at 8 bits, so most of its guesses are right. The pool holds 3,072 tokens."""
    shape = {"layers": 1, "context_length": context, "template": HERMES_TEMPLATE}
    model = write_tiny_model(folder / "tiny.gguf", **shape)
    draft = write_tiny_model(folder / "draft.gguf", format="Q8_0", **shape)
    command = [sys.executable, "-m", "tests.soak.probe", "serve", "--model", model, "--draft", draft]
    command += f"--loop {loop} --port 0 --log-format json --max-body-bytes {MAX_BODY_BYTES}".split()
    command += ["--backend", "cpu", "--threads", "1", "--kv-memory", "1536KiB", *flags]
    command += ["--max-stored-bytes", "16384"]  # full within the warm-up, so that it evicts
    log_path = folder / f"{loop}.log"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with log_path.open("wb") as log, subprocess.Popen(command, cwd=_ROOT, stderr=log, **pipes) as process:
        try:
            server = ServerProcess(process, log_path)
            server.wait_until_ready()
            yield server
        finally:
            process.kill()
