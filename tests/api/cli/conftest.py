import json
import os
import sys

import pytest

from shohin.api.cli import main
from shohin.api.engine import Engine
from shohin.models import load_model
from tests.support.model_files import write_tiny_model


@pytest.fixture(autouse=True)
def _no_settings_from_the_environment(monkeypatch):
    for name in [name for name in os.environ if name.startswith("SHOHIN_")]:
        monkeypatch.delenv(name)


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    return write_tiny_model(tmp_path_factory.mktemp("cli") / "tiny.gguf", context_length=4096)


@pytest.fixture
def on_tiny_model(tiny_model):
    return ["--model", str(tiny_model), "--backend", "reference"]


@pytest.fixture
def shohin(monkeypatch, capsys, tmp_path):
    monkeypatch.setattr("shohin.api.cli.session.configure_logging", lambda: None)
    monkeypatch.setattr(sys, "excepthook", sys.excepthook)  # Typer replaces it

    def run(*arguments, stdin=b""):
        """`stdin` is its bytes, or a descriptor."""
        monkeypatch.setattr(sys, "argv", ["shohin", *map(str, arguments)])
        if isinstance(stdin, bytes):
            (tmp_path / "stdin").write_bytes(stdin)
            stdin = os.open(tmp_path / "stdin", os.O_RDONLY)
        with os.fdopen(stdin) as file, pytest.raises(SystemExit) as ended:
            monkeypatch.setattr(sys, "stdin", file)
            main()
        return ended.value.code, *capsys.readouterr()

    return run


@pytest.fixture
def saying(tiny_model):
    """The flags that make the model say one character, twice."""

    def flags(character):
        [token] = load_model(tiny_model).tokenizer.encode(character)
        return ["--logit-bias", json.dumps({token: 100}), "--max-tokens", 2]

    return flags


@pytest.fixture
def conversations(monkeypatch):
    """The (role, content) pairs of each conversation that reaches the engine."""
    seen, stream_chat = [], Engine.stream_chat

    def record(engine, messages, **options):
        seen.append([(message["role"], message["content"]) for message in messages])
        return stream_chat(engine, messages, **options)

    monkeypatch.setattr(Engine, "stream_chat", record)
    return seen
