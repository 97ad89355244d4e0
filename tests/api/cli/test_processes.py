"""The commands that signals end, each in a process of its own."""

import json
import os
import re
import signal
import socket
import subprocess
import sys
from pathlib import Path

import httpx
import pytest

from shohin.models import load_model
from tests.support.processes import exit_status, started, stop
from tests.support.server import CHAT, HELLO, LOOPS, PATIENCE, events_in

needs_a_pty = pytest.mark.skipif(sys.platform == "win32", reason="Windows has no pseudo-terminal device")

SHOHIN = (sys.executable, "-m", "shohin")
LOGGED = {"stderr": subprocess.PIPE, "text": True}
REQUEST_ID, TRACE_ID = "ab" * 16, "cd" * 16


def with_patch(patch):
    """The command, in a process whose reference back end has been changed."""
    imports = "from shohin.api.cli import main; from shohin.kernels.reference import ReferenceBackend"
    return sys.executable, "-c", f"{imports}; import time, types; {patch}; main()"


def wait_for_line(process, event):
    return next(line for line in map(json.loads, process.stderr) if line["event"] == event)


@pytest.fixture
def serving(on_tiny_model):
    return ["serve", *on_tiny_model, "--port", "0", "--log-format", "json"]


@pytest.mark.parametrize("loop", LOOPS)
def test_sigterm_drains_and_the_log_follows_the_request(serving, loop):
    headers = {"X-Request-ID": REQUEST_ID, "traceparent": f"00-{TRACE_ID}-{'e' * 16}-01"}
    body = {"messages": HELLO, "stream": True, "max_tokens": 100}
    with started(*SHOHIN, *serving, "--loop", loop, "--ignore-eos", **LOGGED) as process:
        url = wait_for_line(process, "ready")["url"]
        with httpx.stream("POST", url + CHAT, json=body, headers=headers, trust_env=False) as response:
            stop(process)
            *_, last, done = events_in(response.read().decode())
        log = process.stderr.read()
        assert process.wait(PATIENCE) == 0
    assert (last["choices"][0]["finish_reason"], done) == ("length", "[DONE]")
    lines = [json.loads(line) for line in log.splitlines()]
    traced = {line["event"]: line for line in lines if line.get("request_id") == REQUEST_ID}
    assert {"request admitted", "replied"} <= set(traced)
    assert {line["trace_id"] for line in traced.values()} == {TRACE_ID}
    assert lines[-1]["event"] == "stopped" and "Hello" not in log


def test_a_dead_engine_ends_the_process_with_a_failure(serving):
    patch = (
        "ReferenceBackend.load = lambda *_: types.SimpleNamespace(run=lambda _: 1 / 0, close=lambda: None)"
    )
    with started(*with_patch(patch), *serving, **LOGGED) as process:
        url = wait_for_line(process, "ready")["url"]
        assert httpx.post(url + CHAT, json={"messages": HELLO}, trust_env=False).status_code == 500
        assert "the engine has failed" in process.stderr.readlines()[-1]
        assert process.wait(PATIENCE) == 1


def test_a_signal_does_not_wait_for_loading(serving):
    patch = "ReferenceBackend.load = lambda *given: (given[-1]('Compiling', 0, 1), time.sleep(3600))"
    with started(*with_patch(patch), *serving, **LOGGED) as process:
        wait_for_line(process, "Compiling")
        stop(process, signal.SIGINT)
        assert process.wait(PATIENCE) == 130


def test_a_log_that_nobody_reads_is_dropped_and_counted(serving):
    patch = "import shohin.api.cli.stderr as stderr; stderr._BACKLOG_BYTES = 4096"
    with started(*with_patch(patch), *serving, **LOGGED) as process:
        url = wait_for_line(process, "ready")["url"]
        with httpx.Client(base_url=url, trust_env=False, timeout=PATIENCE) as http:
            for _ in range(300):
                assert http.get("/" + "a" * 200).status_code == 404
            [counted] = re.findall(
                r"^shohin_dropped_log_lines_total (.+)", http.get("/metrics").text, re.MULTILINE
            )
        stop(process)
        lines = [json.loads(line) for line in process.stderr]
    told = sum(line.get("lines", 0) for line in lines)
    assert 0 < float(counted) == 300 - sum(line["event"] == "replied" for line in lines) <= told


@pytest.mark.slow
def test_a_stalled_log_does_not_delay_the_exit(serving):
    with started(*SHOHIN, *serving, **LOGGED) as process:
        url = wait_for_line(process, "ready")["url"]
        with httpx.Client(base_url=url, trust_env=False, timeout=PATIENCE) as http:
            for _ in range(300):
                http.get("/" + "a" * 200)
        stop(process)
        assert process.wait(PATIENCE) == 0


@pytest.mark.parametrize("module", ["msgspec", "typer", "numpy"])
def test_ctrl_c_during_an_import_is_one_line(on_tiny_model, module):
    hook = f"lambda event, given: event == 'import' and given[0] == {module!r} and signal.raise_signal(2)"
    program = f"import signal, sys; sys.addaudithook({hook}); from shohin.api.cli import main; main()"
    done = subprocess.run(
        [sys.executable, "-c", program, "info", *on_tiny_model], capture_output=True, check=False
    )
    assert (done.returncode, done.stderr.splitlines()) == (130, [b"shohin: interrupted"])


@pytest.mark.skipif(sys.platform != "linux", reason="needs /dev/full")
def test_output_to_a_full_disk_is_one_line(on_tiny_model):
    with Path("/dev/full").open("w") as full:
        done = subprocess.run(
            [*SHOHIN, "info", *on_tiny_model], stdout=full, stderr=subprocess.PIPE, check=False
        )
    assert (done.returncode, done.stderr) == (1, b"shohin: error: No space left on device\n")


def test_a_taken_port_is_reported_before_the_model_is_looked_for(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        command = [*SHOHIN, "serve", "--port", str(port), "--model", tmp_path / "missing.gguf"]
        done = subprocess.run(command, capture_output=True, text=True, check=False)
    [line] = done.stderr.splitlines()
    assert done.returncode == 1 and line.startswith(
        f"shohin: error: cannot listen on 127.0.0.1 port {port}: "
    )


@needs_a_pty
def test_ctrl_c_stops_a_reply_and_the_chat_goes_on(on_tiny_model, tiny_model, monkeypatch):
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setenv("PROMPT_TOOLKIT_NO_CPR", "1")
    [letter] = load_model(tiny_model).tokenizer.encode("z")
    keyboard, terminal = os.openpty()

    def read_until(text):
        screen = b""
        while text not in screen:
            screen += os.read(keyboard, 4096)
        return screen

    command = [*SHOHIN, "chat", *on_tiny_model, "--logit-bias", json.dumps({letter: 100})]
    with started(*command, stdin=terminal, stdout=terminal, stderr=terminal) as process:
        os.close(terminal)
        read_until(b">")
        for _ in range(2):
            os.write(keyboard, b"go\r")
            read_until(b"zzz")
            stop(process, signal.SIGINT)
            assert read_until(b">").count(b"z") < 4000
        os.write(keyboard, b"\x04")
        assert exit_status(process, keyboard) == 0
    os.close(keyboard)


@needs_a_pty
def test_a_server_greets_a_terminal(tiny_model):
    keyboard, terminal = os.openpty()
    command = [*SHOHIN, "serve", tiny_model, "--backend", "reference", "--port", "0", "-c", "2048"]
    with started(*command, stderr=terminal):
        os.close(terminal)
        screen = b""
        while b"Ctrl-C" not in screen:
            screen += os.read(keyboard, 4096)
        rows = dict(re.findall(r"^  (\w+) +(.+?)\r$", screen.decode(), re.MULTILINE))
        assert (rows["Model"], rows["Context"]) == ("tiny", "2,048 tokens") and rows["Device"]
        for url in rows["Page"], rows["API"].split()[0] + "/models":
            assert httpx.get(url, trust_env=False).status_code == 200
    os.close(keyboard)
