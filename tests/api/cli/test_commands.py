"""The commands that end by themselves, run in this process."""

import io
import json
import sys

import pytest

from shohin.api.cli import main
from shohin.api.cli.progress import show_progress
from shohin.api.engine import Engine
from shohin.models import Model, load_model


@pytest.fixture
def shohin(monkeypatch, capsys):
    monkeypatch.setattr("shohin.api.cli.session.configure_logging", lambda: None)
    monkeypatch.setattr(sys, "excepthook", sys.excepthook)  # Typer replaces it

    def run(*arguments, stdin=b""):
        monkeypatch.setattr(sys, "argv", ["shohin", *map(str, arguments)])
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(stdin)))
        with pytest.raises(SystemExit) as ended:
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


def test_run_reads_stdin_and_prints_only_the_answer(shohin, on_tiny_model, saying, conversations):
    flags = [*on_tiny_model, *saying("z"), "--system", "Be brief."]
    assert shohin("run", "-p", "-", *flags, stdin="héllo".encode("utf-8-sig"))[:2] == (0, "zz\n")
    assert conversations == [[("system", "Be brief."), ("user", "héllo")]]


def test_run_raw_skips_the_template(shohin, on_tiny_model, saying, conversations):
    assert shohin("run", "--raw", "-p", "a", *on_tiny_model, *saying("z"))[:2] == (0, "zz\n")
    assert not conversations


@pytest.mark.parametrize(("terminal", "expected"), [(True, "\\x1b\\x1b\n"), (False, "\x1b\x1b\n")])
def test_escapes_are_spelt_out_only_on_a_terminal(
    shohin, on_tiny_model, saying, monkeypatch, terminal, expected
):
    monkeypatch.setattr(sys.stdout, "isatty", lambda: terminal)
    assert shohin("run", "-p", "a", *on_tiny_model, *saying("\x1b"))[1] == expected


def test_chat_remembers_clears_and_outlives_a_refusal(shohin, on_tiny_model, saying, conversations):
    typed = b"one\r\n\r\n" + b"long " * 200 + b"\ntwo\n/CLEAR\nthree\n/exit\nfour\n"
    status, out, err = shohin("chat", *on_tiny_model, *saying("z"), "--context-length", 200, stdin=typed)
    assert (status, out) == (0, "zz\n\n" * 3)
    assert "maximum context length" in err
    assert conversations[2:] == [[("user", "one"), ("assistant", "zz"), ("user", "two")], [("user", "three")]]


def test_info_as_json(shohin, on_tiny_model, tiny_model):
    status, out, _ = shohin("info", "--json", *on_tiny_model)
    facts = json.loads(out)
    assert (status, facts["backend"], facts["context_length"]) == (0, "reference", 4096)


def test_info_keeps_metadata_as_text(shohin, on_tiny_model, monkeypatch):
    monkeypatch.setattr(Model, "describe", lambda _: {"name": "[bold]a\x1b[2J\nb\x9b", "layers": 1000})
    assert shohin("info", *on_tiny_model)[1].splitlines()[:2] == [
        r"name     [bold]a\x1b[2J\nb\x9b",
        "layers   1,000",
    ]


def test_bench_relates_decode_to_the_bandwidth(shohin, on_tiny_model, tiny_model, monkeypatch):
    monkeypatch.setattr("shohin.kernels.reference.ReferenceBackend.bandwidth", lambda _: 2e9)
    flags = ["bench", *on_tiny_model, "--prompt-tokens", 8, "--decode-tokens", 4, "--repeats", 1]
    speeds = json.loads(shohin(*flags, "--json")[1])
    assert 0 < speeds["bytes_per_token"] <= load_model(tiny_model).weight_bytes
    read = speeds["decode_tokens_per_second"] * speeds["bytes_per_token"]
    assert speeds["bandwidth_share"] == pytest.approx(read / 2e9)
    assert "% of 2.0 GB/s" in shohin(*flags)[1]


@pytest.mark.parametrize("command", [["info"], ["run", "-p", "a"], ["chat"], ["bench"]])
def test_a_bad_model_is_one_line(shohin, tmp_path, command):
    foreign = tmp_path / "foreign.gguf"
    foreign.write_text("not a model at all, but long enough to have a header")
    status, out, err = shohin(*command, "--model", foreign, "--backend", "reference")
    [line] = err.splitlines()
    assert (status, out) == (1, "")
    assert line.startswith("shohin: error: ") and "foreign.gguf" in line


def test_progress_is_a_few_plain_lines_off_a_terminal():
    lines = []
    with show_progress(lines.append) as report:
        report("Loading", 0, 100)
        report("Compiling", 1, 4)
    assert lines == ["Loading", "Compiling: 25%"]


def test_progress_bars_keep_a_file_name_as_text(monkeypatch, capsys):
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    with show_progress(pytest.fail) as report:
        report("[/x]\x07.gguf", 1, 4)
    drawn = capsys.readouterr().err
    assert r"[/x]\x07.gguf" in drawn and "25%" in drawn
