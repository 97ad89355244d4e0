"""`shohin serve --replicas` in a process of its own, and streams that stay open until a test ends them."""

import json
import subprocess
import sys
import time
from contextlib import contextmanager, suppress

import httpx
import psutil
from prometheus_client.parser import text_string_to_metric_families

from tests.support.server import COMPLETIONS, PATIENCE

KEY = "open-sesame-4417"
STARTUP_PATIENCE = 200


def until(condition, patience=PATIENCE):
    """Like `eventually`, but it leaves the cores to Ray."""
    deadline = time.monotonic() + patience
    while not (outcome := condition()):
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.2)
    return outcome


class Client(httpx.Client):
    def __init__(self, url):
        headers = {"Authorization": f"Bearer {KEY}"}
        super().__init__(base_url=url, headers=headers, timeout=PATIENCE, trust_env=False)

    def complete(self, prompt="Hello", headers=None, **fields):
        return self.post(COMPLETIONS, json={"prompt": prompt, "max_tokens": 2, **fields}, headers=headers)

    def long_stream(self, path=COMPLETIONS, max_tokens=16000, **fields):
        body = {"stream": True, "ignore_eos": True, **fields}
        if path == COMPLETIONS:
            body = {"prompt": "Hello", "max_tokens": max_tokens, **body}
        return self.stream("POST", path, json=body)

    def metric(self, name, **labels):
        """By replica."""
        families = text_string_to_metric_families(self.get("/metrics").text)
        return {
            sample.labels["replica"]: sample.value
            for family in families
            for sample in family.samples
            if sample.name == f"shohin_{name}" and labels.items() <= sample.labels.items()
        }


class Command:
    def __init__(self, process, log):
        self.process = process
        self.log = log

    def lines(self, event):
        lines = self.log.read_text().split("\n")[:-1]
        parsed = [json.loads(line) for line in lines if line.startswith("{")]
        return [line for line in parsed if line["event"] == event]

    def client(self):
        """Waits until the server is ready."""
        until(lambda: self.lines("ready") or self.process.poll() is not None, STARTUP_PATIENCE)
        assert self.lines("ready"), self.log.read_text()
        return Client(self.lines("ready")[0]["url"])


@contextmanager
def owned(*command, **options):
    """A process that ends with the block, as does everything that it has started."""
    with subprocess.Popen(command, text=True, **options) as process:
        try:
            yield process
        finally:
            with suppress(psutil.NoSuchProcess):
                for each in family_of(process) if process.poll() is None else ():
                    with suppress(psutil.NoSuchProcess):
                        each.kill()


def family_of(process):
    parent = psutil.Process(process.pid)
    return [parent, *parent.children(recursive=True)]


def addresses_used(process):
    """Every host that the process and its descendants listen on or are connected to."""
    hosts = set()
    for each in family_of(process):
        with suppress(psutil.NoSuchProcess):
            ends = (end for one in each.net_connections("inet") for end in (one.laddr, one.raddr) if end)
            hosts |= {end.ip.removeprefix("::ffff:") for end in ends}
    return hosts


@contextmanager
def serving_replicas(model, log, *flags, env):
    fixed = f"--backend reference --threads 1 --port 0 --log-format json --api-key {KEY}"
    command = (sys.executable, "-m", "shohin", "serve", "--model", model, *fixed.split(), *flags)
    with log.open("w") as stderr, owned(*command, stderr=stderr, env=env) as process:
        yield Command(process, log)
