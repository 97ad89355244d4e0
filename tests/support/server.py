"""A real server on a loopback port, in a thread, over a back end that a test can pace and script."""

import json
import re
import socket
import threading
import time
import warnings
from collections import deque
from concurrent.futures import Future
from contextlib import contextmanager
from itertools import islice, zip_longest
from unittest import mock

import anyio.from_thread
import httpx
import openai
from prometheus_client.parser import text_string_to_metric_families

from shohin.api.catalog.lineup import Lineup
from shohin.api.http.connections import loop_options
from shohin.api.http.server import Server
from shohin.api.http.settings import ServerSettings
from shohin.kernels.reference import ReferenceBackend
from shohin.models import load_model
from tests.support.clock import DEVICE_CLOCK, Clock
from tests.support.model_files import TAGS

LOOPS = ("asyncio", "trio")
PATIENCE = 60  # seconds after which a test is taken to hang

CHAT = "/v1/chat/completions"
COMPLETIONS = "/v1/completions"
RESPONSES = "/v1/responses"
HELLO = [{"role": "user", "content": "Hello"}]


def eventually(condition):
    deadline = time.monotonic() + PATIENCE
    while not (outcome := condition()):
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.005)
    return outcome


def events_in(text):
    """The data of each server-sent event."""
    lines = [line.removeprefix("data: ") for line in text.split("\n") if line.startswith("data: ")]
    return [line if line == "[DONE]" else json.loads(line) for line in lines]


class ScriptedDevice:
    """Stands between the engine and the reference executor."""

    def __init__(self):
        self.script = deque()  # tokens to draw, or errors to raise, before the model has its own say
        self.steps = []  # the spans of each step that has begun
        self.waiting = False
        self.clock = Clock()
        self._allowed = float("inf")
        self._turn = threading.Condition()

    def allow(self, steps=float("inf")):
        """Let this many more steps run, and hold the next. Loading counts as a step."""
        with self._turn:
            self._allowed = steps
            self.waiting = self.waiting and not steps
            self._turn.notify_all()

    def wait_until_held(self):
        eventually(lambda: self.waiting)

    def load(self, *arguments):
        self._take_turn()
        self._executor = _real_load(ReferenceBackend(), *arguments)
        return self

    def run(self, spans):
        self.compute(spans)
        return self.draw(spans, needs_mask=False)

    def compute(self, spans):
        self.steps.append(list(spans))
        self._take_turn()
        if self.script and isinstance(self.script[0], Exception):
            raise self.script.popleft()
        self.clock.charge(spans)
        self._executor.compute(spans)

    def draw(self, spans, needs_mask=True):
        """A draw whose mask was late is thrown away, so the script is not spent on it."""
        own, tokens = iter(self._executor.draw(spans)), []
        for span in spans:
            drawn = list(islice(own, len(span.draws)))
            is_late = needs_mask and drawn and span.draws[-1].mask is None
            tokens += drawn if is_late else self._say(span, drawn)
        return tokens

    def _say(self, span, drawn):
        """What is drawn after a wrong guess is thrown away, so the script is not spent on it."""
        guesses = span.tokens[len(span.tokens) - len(drawn) + 1 :]
        for index in range(len(drawn)):
            if self.script:
                drawn[index] = self.script.popleft()
            if index < len(guesses) and drawn[index] != guesses[index]:
                break
        return drawn

    def __getattr__(self, name):
        return getattr(self.__dict__["_executor"], name)

    def _take_turn(self):
        with self._turn:
            while not self._allowed:
                self.waiting = True
                self._turn.wait()
            self._allowed -= 1


_real_load = ReferenceBackend.load


class LiveServer:
    def __init__(self, url, model_path, device, outcome, stop):
        self.url = url
        self.device = device
        self.outcome: Future = outcome  # of `Server.run`
        self.stop = stop
        self.model = load_model(model_path)
        self.http = httpx.Client(base_url=url, timeout=PATIENCE, trust_env=False, verify=False)
        self.client = openai.OpenAI(
            base_url=f"{url}/v1",
            api_key="unused",
            max_retries=0,
            timeout=PATIENCE,
            http_client=openai.DefaultHttpxClient(trust_env=False, verify=False),
        )

    def chat(self, messages=HELLO, **fields):
        return self.client.chat.completions.create(model="any", messages=messages, **fields)

    def complete(self, prompt="Hello", **fields):
        with warnings.catch_warnings(action="ignore", category=DeprecationWarning):  # OpenAI's, of the route
            return self.client.completions.create(model="any", prompt=prompt, **fields)

    def will_say(self, text, *, then_stop=True):
        """Script the next answer, one byte or tag to a token."""
        tokens = list(self.model.tokenizer.token_bytes)
        raw = text.encode() if isinstance(text, str) else text
        self.device.script.clear()
        self.device.script.extend(map(tokens.index, re.findall("|".join([*TAGS, "."]).encode(), raw, re.S)))
        self.device.script.extend([min(self.model.stop_tokens)] if then_stop else [])

    def seen(self):
        """The text that has reached the model, which leaves out whatever the prefix cache had."""
        spans, tokens = [step[0] for step in self.device.steps], []
        for span, after in zip_longest(spans, spans[1:]):
            backs_into_draft = after and after.start > span.start and len(span.draws) > 1
            tokens += span.tokens[: after.start - span.start] if backs_into_draft else span.tokens
        return b"".join(self.model.tokenizer.token_bytes[token] for token in tokens).decode(errors="replace")

    def metric(self, name, **labels):
        families = text_string_to_metric_families(self.http.get("/metrics").text)
        samples = (sample for family in families for sample in family.samples)
        return next(each.value for each in samples if (each.name, each.labels) == (f"shohin_{name}", labels))

    def send_raw(self, path, fields):
        """Post on a bare socket with a small buffer, which the test reads or closes as it likes."""
        connection = socket.socket()
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
        connection.settimeout(PATIENCE)
        connection.connect(("127.0.0.1", httpx.URL(self.url).port))
        body = json.dumps(fields).encode()
        head = f"POST {path} HTTP/1.0\r\nHost: localhost\r\nContent-Length: {len(body)}\r\n\r\n"
        connection.sendall(head.encode() + body)
        return connection


@contextmanager
def live_server(model_path, loop="asyncio", *, loaded=True, defaults=None, **settings):
    """`settings` are the server's and the models'. Unless `loaded`, loading waits for `device.allow()`."""
    own = {name: settings.pop(name) for name in ServerSettings.__struct_fields__ if name in settings}
    asked = {"model": str(model_path), "backend": "reference", "kv_memory": "16MiB"}
    lineup = Lineup.parse(asked | (defaults or {}) | settings)
    own = ServerSettings(port=0, loop=loop, **own)
    device = ScriptedDevice()
    device.allow(0)
    with anyio.from_thread.start_blocking_portal(loop, loop_options(loop)) as portal:
        server = portal.call(Server, own, lineup)
        with mock.patch.object(ReferenceBackend, "load", device.load), mock.patch(DEVICE_CLOCK, device.clock):
            outcome = portal.start_task_soon(server.run)
            if loaded or "image_model" not in settings:  # which loads first
                eventually(lambda: device.waiting or (outcome.done() and outcome.result()))
        live = LiveServer(server.url, model_path, device, outcome, lambda: portal.call(server.stop))
        try:
            if loaded:
                device.allow()
                eventually(lambda: live.http.get("/health").is_success)
            yield live
        finally:
            device.allow()
            live.http.close()
            live.client.close()
            if not outcome.done():
                live.stop()
                live.stop()
                outcome.result(PATIENCE)
