"""The commands that end by themselves, run in this process."""

import json
import os
import re
import sys

import pytest

from shohin.api.cli.progress import show_progress
from shohin.models import Model, load_model
from tests.support.encoders import write_encoder
from tests.support.hybrid_files import write_hybrid_folder
from tests.support.messages import PARTICULAR_TEMPLATE
from tests.support.model_files import CHATML, write_tiny_model


def test_run_reads_stdin_and_prints_only_the_answer(shohin, on_tiny_model, saying, conversations):
    flags = [*on_tiny_model, *saying("z"), "--system", "Be brief."]
    assert shohin("run", "-p", "-", *flags, stdin="héllo".encode("utf-8-sig"))[:2] == (0, "zz\n")
    assert conversations == [[("system", "Be brief."), ("user", "héllo")]]


@pytest.mark.parametrize(
    ("flags", "piped", "expected"),
    [
        (["-p", "Why?"], "\ufeff  one\ntwo\r\n", "  one\ntwo\n\nWhy?"),
        (["-p", "Why?"], "\n", "Why?"),
        ([], "Why?", "Why?"),
    ],
)
def test_piped_text_comes_before_the_prompt(
    shohin, on_tiny_model, saying, conversations, flags, piped, expected
):
    assert shohin("run", *flags, *on_tiny_model, *saying("z"), stdin=piped.encode())[0] == 0
    assert conversations == [[("user", expected)]]


@pytest.mark.parametrize(
    ("early", "notice", "expected"), [(b"", "Nothing has", "Q"), (b"a", "Waiting", "ab\n\nQ")]
)
def test_an_open_pipe_is_awaited_only_once_it_has_spoken(
    shohin, on_tiny_model, saying, conversations, monkeypatch, early, notice, expected
):
    reading, writing = os.pipe()
    os.write(writing, early)

    def finish(line):
        assert line.startswith(notice)
        os.write(writing, b"b")
        os.close(writing)

    monkeypatch.setattr("shohin.api.cli.piped.say", finish)
    assert shohin("run", "-p", "Q", *on_tiny_model, *saying("z"), stdin=reading)[0] == 0
    assert conversations == [[("user", expected)]]


@pytest.mark.parametrize(
    ("piped", "cause"), [(b"caf\xe9", "not UTF-8"), (b"a" * (9 << 20), "8 MiB")], ids=[1, 2]
)
def test_piped_text_that_cannot_be_used_is_never_dropped(shohin, on_tiny_model, piped, cause):
    status, out, err = shohin("run", "-p", "a", *on_tiny_model, stdin=piped)
    assert (status, out) == (1, "") and cause in err.splitlines()[-1]


@pytest.mark.parametrize("command", [["run"], ["run", "--raw"], ["chat"]], ids=" ".join)
@pytest.mark.parametrize(
    ("flags", "status", "cause"),
    [
        ([], 0, "--max-tokens"),
        (["--max-tokens", 99, "--context-length", 40], 0, "the end of the context, at 40 tokens"),
        (["--max-tokens", 8, "--regex", "z+!"], 1, "--max-tokens"),
        (["--max-tokens", 8, "--regex", "zy!", "--stop", "y"], 1, "the stop string 'y'"),
        (["--max-tokens", 8, "--regex", "zz!"], 0, None),
    ],
    ids=str,
)
def test_a_cut_answer_is_told_and_fails_if_constrained(
    shohin, on_tiny_model, saying, command, flags, status, cause
):
    ended, out, err = shohin(*command, *on_tiny_model, *saying("z"), *flags, stdin=b"a")
    assert (ended, re.findall(r"cut short by (.+?)\.?$", err, re.MULTILINE)) == (
        status,
        [cause] if cause else [],
    )
    assert out.startswith("z")


def test_run_raw_skips_the_template(shohin, on_tiny_model, saying, conversations):
    assert shohin("run", "--raw", "-p", "a", *on_tiny_model, *saying("z"))[:2] == (0, "zz\n")
    assert not conversations


def test_constraints_as_flags(shohin, on_tiny_model, tmp_path):
    def answer(*flags):
        status, out, _ = shohin("run", "-p", "a", *on_tiny_model, "--thinking-budget", 0, *flags)
        assert status == 0
        return out.removesuffix("\n")

    assert re.fullmatch("[A-Z]{3}-[0-9]{4}", answer("--regex", "[A-Z]{3}-[0-9]{4}"))
    assert answer("--choice", "yes, é", "--choice", "no") in ("yes, é", "no")
    grammar, schema = tmp_path / "pair.bnf", tmp_path / "schema.json"
    grammar.write_bytes('# two\r\n<pair> ::= <a> \\\r\n <a>\r\n<a> ::= "é"\r\n'.encode("utf-8-sig"))
    schema.write_bytes('{\r\n"const": {"a": "é"}\r\n}\r\n'.encode("utf-8-sig"))
    assert answer("--grammar", grammar) == "éé"
    assert json.loads(answer("--json-schema", schema)) == {"a": "é"}


def test_a_bad_constraint_file_is_one_line(shohin, on_tiny_model, tmp_path):
    (tmp_path / "bad").write_text('root ::= "a"\nb ::= )')
    for name, complaint in (("missing", "cannot read"), ("bad", "line 2")):
        status, out, err = shohin("run", "-p", "a", *on_tiny_model, "--grammar", tmp_path / name)
        assert (status, out) == (1, "") and complaint in err.splitlines()[-1]


def test_thinking_stays_out_of_the_answer(shohin, saying, tmp_path, monkeypatch):
    model = write_tiny_model(tmp_path / "thinker.gguf", template=CHATML + "<think>")
    flags = ["-m", model, "--backend", "reference", *saying("z"), "--max-tokens", 9, "--thinking-budget", 3]
    status, out, err = shohin("run", "-p", "a", *flags, "--choice", "yes")
    assert (status, out) == (0, "yes\n") and err.endswith("zzz\n\n")
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    assert "\x1b[2mz" in shohin("run", "-p", "a", *flags, "--choice", "yes")[2]  # dimmed


def test_a_template_of_ones_own_gets_the_effort(shohin, on_tiny_model, saying, tmp_path):
    forgetful = "messages | length > 1 and messages[1].reasoning_content != 'zz'"
    rule = "{% if " + forgetful + " %}{{ raise_exception('the thinking was lost') }}{% endif %}"
    (tmp_path / "own.jinja").write_text(rule + PARTICULAR_TEMPLATE)
    flags = [*on_tiny_model, *saying("z"), "--chat-template", tmp_path / "own.jinja", "--reasoning-effort"]
    assert shohin("run", "-p", "a", *flags, "None")[:2] == (0, "zz\n")
    assert shohin("run", "-p", "a", *flags, "high")[:2] == (0, "\n")
    assert shohin("run", "-p", "a", *flags, "great")[0] == 1
    assert shohin("chat", *flags, "high", stdin=b"a\nb\n")[0] == 0


@pytest.mark.parametrize(("terminal", "expected"), [(True, "\\x1b\\x1b\n"), (False, "\x1b\x1b\n")])
def test_escapes_are_spelt_out_only_on_a_terminal(
    shohin, on_tiny_model, saying, monkeypatch, terminal, expected
):
    monkeypatch.setattr(sys.stdout, "isatty", lambda: terminal)
    assert shohin("run", "-p", "a", *on_tiny_model, *saying("\x1b"))[1] == expected


def test_info_as_json(shohin, on_tiny_model, tiny_model):
    status, out, _ = shohin("info", "--json", *on_tiny_model)
    facts = json.loads(out)
    assert (status, facts["backend"], facts["context_length"]) == (0, "reference", 4096)


def test_info_describes_an_encoder(shohin, tmp_path):
    _, out, _ = shohin("info", "--json", "-m", write_encoder("bert", tmp_path), "--backend", "reference")
    assert {"task": "embed", "pooling": "mean", "dimensions": 64}.items() <= json.loads(out).items()


def test_info_keeps_metadata_as_text(shohin, on_tiny_model, monkeypatch):
    monkeypatch.setattr(Model, "describe", lambda _: {"name": "[bold]a\x1b[2J\nb\x9b", "layers": 1000})
    assert shohin("info", *on_tiny_model)[1].splitlines()[:2] == [
        r"name      [bold]a\x1b[2J\nb\x9b",
        "layers    1,000",
    ]


def test_bench_relates_decode_to_the_bandwidth(shohin, on_tiny_model, tiny_model, monkeypatch):
    monkeypatch.setattr("shohin.kernels.reference.ReferenceBackend.bandwidth", lambda _: 2e9)
    flags = ["bench", *on_tiny_model, "--prompt-tokens", 8, "--decode-tokens", 4, "--repeats", 1]
    speeds = json.loads(shohin(*flags, "--json")[1])
    assert 0 < speeds["bytes_per_token"] <= load_model(tiny_model).weight_bytes
    read = speeds["decode_tokens_per_second"] * speeds["bytes_per_token"]
    assert speeds["bandwidth_share"] == pytest.approx(read / 2e9)
    assert "% of 2.0 GB/s" in shohin(*flags)[1]


def test_bench_counts_a_hybrids_state_and_gives_each_notice_once(shohin, tmp_path, monkeypatch):
    monkeypatch.setattr("shohin.kernels.reference.ReferenceBackend.bandwidth", lambda _: 2e9)
    folder = write_hybrid_folder(tmp_path, multimodal=True, tied=True, kinds="DA")
    sizes = ["--prompt-tokens", 2, "--decode-tokens", 1, "--repeats", 1]
    _, out, err = shohin("bench", "-m", folder, "--backend", "reference", *sizes, "--json")
    state = (json.loads(out)["bytes_per_token"] - load_model(folder).weight_bytes) / 2
    matrices, window = 8 * 32 * 32, 3 * 384
    assert state == pytest.approx(4 * (matrices + window), rel=0.02)
    assert (err.count("Not using the draft head"), err.count("will read only text")) == (1, 1)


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
        for done in (1, 2, 4, 4, 1, 4):
            report("Compiling", done, 4)
    assert lines == ["Loading", *["Compiling: 25%", "Compiling: 100%"] * 2]


def test_progress_bars_keep_a_file_name_as_text(monkeypatch, capsys):
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    with show_progress(pytest.fail) as report:
        report("[/x]\x07.gguf", 1, 4)
    drawn = capsys.readouterr().err
    assert r"[/x]\x07.gguf" in drawn and "25%" in drawn


def test_info_shows_the_sampling_that_flags_and_model_come_to(shohin, tmp_path):
    path = write_tiny_model(tmp_path / "Bonsai-8B.gguf", layers=1, metadata={"general.sampling.top_k": 5})
    _, out, _ = shohin("info", "-m", path, "--backend", "reference", "--top-p", 0.5)
    assert re.search(r"sampling +temperature: 0.5, top_k: 5, top_p: 0.5, min_p: 0.0,", out)
