"""Starting Shohin's and llama.cpp's servers on loopback, and timing streamed completions from them."""

import http.client
import json
import re
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

READY_TIMEOUT = 300


class Timing(NamedTuple):
    sent: float
    first: float  # when the first token arrived
    last: float


class Server(NamedTuple):
    port: int
    pid: int
    seconds_to_ready: float

    def complete(self, prompt: list[int], tokens: int) -> Timing:
        """Stream exactly `tokens` greedy tokens. The client does next to nothing: it shares the cores."""
        body = {"prompt": prompt, "max_tokens": tokens, "temperature": 0, "ignore_eos": True, "stream": True}
        body |= {"stream_options": {"include_usage": True}, "presence_penalty": 0}
        connection = http.client.HTTPConnection("127.0.0.1", self.port)
        sent = time.perf_counter()
        connection.request("POST", "/v1/completions", json.dumps(body), {"Content-Type": "application/json"})
        events = [
            (time.perf_counter(), line) for line in connection.getresponse() if line.startswith(b"data: {")
        ]
        connection.close()
        usage = json.loads(events[-1][1].removeprefix(b"data:"))["usage"]
        if (usage["prompt_tokens"], usage["completion_tokens"]) != (len(prompt), tokens):
            raise RuntimeError(f"asked for {len(prompt)} + {tokens} tokens, and got {usage}")
        return Timing(sent, events[0][0], events[-1][0])


def shohin_command(model: Path, threads: int) -> list[str]:
    """Speculation is off, since a random model repeats itself, and pages stay at the peer's precision."""
    options = f"--backend cpu --threads {threads} --speculation off --kv-precision f16"
    return [sys.executable, "-m", "shohin", "serve", "--model", str(model), *options.split()]


def llama_command(binaries: Path, model: Path, threads: int, streams: int, context: int) -> list[str]:
    options = f"--threads {threads} --parallel {streams} --ctx-size {context} --cache-ram 0"
    return [str(binaries / "llama-server"), "--model", str(model), *options.split()]


@contextmanager
def serving(command: list[str]) -> Iterator[Server]:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    started = time.perf_counter()
    with (
        tempfile.TemporaryFile("w+") as log,
        subprocess.Popen([*command, "--port", str(port)], stdout=log, stderr=log) as process,
    ):
        try:
            while not _ready(port):
                if process.poll() is not None or time.perf_counter() > started + READY_TIMEOUT:
                    log.seek(0)
                    raise RuntimeError(f"{command[0]} did not start:\n{log.read()}")
                time.sleep(0.1)
            yield Server(port, process.pid, time.perf_counter() - started)
        finally:
            process.terminate()


def peak_memory(pid: int) -> float:
    """Only Linux keeps the figure."""
    status = Path(f"/proc/{pid}/status")
    found = re.search(r"VmHWM:\s+(\d+) kB", status.read_text()) if status.exists() else None
    return int(found[1]) * 1024 if found else float("nan")


def _ready(port: int) -> bool:
    connection = http.client.HTTPConnection("127.0.0.1", port)
    try:
        connection.request("GET", "/health")
        return connection.getresponse().status == 200
    except OSError:
        return False
    finally:
        connection.close()
