"""`shohin convert`, `validate` and `perplexity`."""

import json
import os
import signal
import sys
from dataclasses import replace

import numpy as np
import pytest
from typer.testing import CliRunner

from shohin.api.cli.commands import app
from shohin.errors import ShohinError
from shohin.models.export.tensors import TARGETS
from tests.support.links import needs_links
from tests.support.model_cases import GOLDEN, PERPLEXITY_CASES, PERPLEXITY_CHUNK, PERPLEXITY_TEXT
from tests.support.model_files import write_tiny_model


def shohin(*arguments, stdin=None):
    return CliRunner().invoke(app, list(map(str, arguments)), input=stdin)


def refusal(result):
    assert isinstance(result.exception, ShohinError)
    return str(result.exception)


def damaging(change):
    """An edit that passes the output matrix's rows of bytes to `change`."""

    def edit(tensors):
        *others, head = tensors
        [rows] = head.pieces()
        change(rows.view(head.format.record))
        return [*others, replace(head, pieces=lambda: [rows])]

    return edit


def test_convert_writes_a_file_that_validates(tiny_model, tmp_path):
    output = tmp_path / "out.gguf"
    result = shohin("convert", tiny_model, output, "--quant", "Q4_0")
    assert "Q4_0: 16, F32: 9" in result.stdout and "Writing out.gguf" in result.stderr
    assert "valid, with 25 tensors" in shohin("validate", output).stdout


def test_convert_crushes_a_model_only_by_force(tiny_model, tmp_path):
    arguments = ["convert", tiny_model, tmp_path / "out.gguf", "-q", "q1_0"]
    assert "--force" in refusal(shohin(*arguments))
    assert "Q1_0: 16" in shohin(*arguments, "--force").stdout


def test_convert_replaces_a_file_only_when_asked(tiny_model, tmp_path, monkeypatch):
    (output := tmp_path / "out.gguf").write_bytes(b"old")
    assert "--overwrite replaces it" in refusal(shohin("convert", tiny_model, output, "-q", "f16", "--force"))
    arguments = ["convert", tiny_model, output, "-q", "f16", "--overwrite"]
    with monkeypatch.context() as read_only:  # permission bits would not bind root
        read_only.setattr(os, "access", lambda *_: False)
        assert "out.gguf: Permission denied" in refusal(shohin(*arguments))
    assert output.read_bytes() == b"old"
    assert shohin(*arguments).exit_code == 0 and output.read_bytes().startswith(b"GGUF")


@needs_links
def test_convert_spares_a_link_that_leads_nowhere(tiny_model, tmp_path):
    (link := tmp_path / "link.gguf").symlink_to("on an absent drive")
    assert "--overwrite replaces it" in refusal(shohin("convert", tiny_model, link, "-q", "f16", "--force"))


def test_convert_spares_a_file_that_appears_meanwhile(tiny_model, tmp_path, monkeypatch):
    output = tmp_path / "out.gguf"
    monkeypatch.setattr(os, "fsync", lambda _: output.write_bytes(b"theirs"))
    assert "meanwhile" in refusal(shohin("convert", tiny_model, output, "-q", "f16"))
    assert [each.read_bytes() for each in tmp_path.iterdir()] == [b"theirs"]


def test_converts_help_names_every_target():
    assert set(TARGETS) <= {word.strip(",.;") for word in shohin("convert", "--help").stdout.split()}


@pytest.mark.skipif(sys.platform == "win32", reason="Windows has no SIGTERM to catch")
@pytest.mark.parametrize("name", ["SIGINT", "SIGTERM", "SIGHUP"])
def test_a_terminated_conversion_leaves_nothing(tiny_model, tmp_path, monkeypatch, name):
    monkeypatch.setattr(os, "fsync", lambda _: signal.raise_signal(signal.Signals[name]))
    assert shohin("convert", tiny_model, tmp_path / "out.gguf", "-q", "f16").exit_code == 130
    assert not any(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("name", "field", "value"),
    [
        ("Q8_0", "d", np.inf),
        ("Q1_0", "d", np.nan),
        ("F8_E4M3", "qs", 0xFF),
        ("F8_E5M2", "qs", 0x7C),
        ("F16", ..., 0xFC00),
        ("BF16", ..., 0x7FC0),
        ("F32", ..., 0x7F800000),
    ],
)
def test_validate_names_the_tensor_and_the_row(tmp_path, name, field, value):
    def change(records):
        records[field][200, -1] = value

    result = shohin("validate", write_tiny_model(tmp_path / "a.gguf", format=name, edit=damaging(change)))
    assert result.stdout == (
        f"tensor 'output.weight' ({name}) has a scale or weight that is not finite, in row 200\n"
    )
    assert "damage in 1 of its 25 tensors" in refusal(result)


def test_validate_finds_blank_tensors_and_short_files(tmp_path):
    path = write_tiny_model(tmp_path / "a.gguf", format="Q4_0", edit=damaging(lambda rows: rows.fill(0)))
    assert "'output.weight' (Q4_0) is all zeros" in shohin("validate", path).stdout
    os.truncate(path, path.stat().st_size - 100)
    assert "truncated" in refusal(shohin("validate", path))


@pytest.mark.parametrize("case", PERPLEXITY_CASES)
def test_perplexity_agrees_with_llama_cpp(tmp_path, case):
    model = write_tiny_model(tmp_path / "a.gguf", **PERPLEXITY_CASES[case])
    flags = ["-m", model, "--backend", "reference", "--chunk-tokens", PERPLEXITY_CHUNK, "--json"]
    score = json.loads(shohin("perplexity", "-", *flags, stdin=PERPLEXITY_TEXT).stdout)
    expected = json.loads((GOLDEN / "perplexity.json").read_text())[case]
    assert [score["perplexity"], score["standard_error"]] == pytest.approx(expected, rel=1e-3)
    assert score["scored_tokens"] == score["chunks"] * (PERPLEXITY_CHUNK // 2 - 1)


def test_perplexity_is_the_same_however_the_text_was_saved(tmp_path, on_tiny_model):
    reports = set()
    for encoding, newline in [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-8", "\r")]:
        (tmp_path / "text").write_text("café\n盆栽\n" * 3, encoding=encoding, newline=newline)
        reports.add(shohin("perplexity", tmp_path / "text", *on_tiny_model).stdout)
    [report] = reports
    assert "19 tokens of 1 x 39" in report


def test_perplexity_can_stop_early(on_tiny_model):
    result = shohin("perplexity", "-", *on_tiny_model, "--chunk-tokens", 8, "--chunks", 2, stdin="x" * 99)
    assert "6 tokens of 2 x 8" in result.stdout


@pytest.mark.parametrize(
    ("arguments", "text", "cause"),
    [
        (["-"], b"", "the text has 0 tokens"),
        (["-"], b"caf\xe9", "not UTF-8"),
        (["absent.txt"], b"", "cannot read absent.txt"),
        (["-", "--chunk-tokens", 64], b"x" * 63, "fewer than one chunk of 64"),
        (["-", "--chunk-tokens", 5000], b"x", "context of 4096, not 5000"),
    ],
)
def test_perplexity_names_what_is_wrong(on_tiny_model, arguments, text, cause):
    assert cause in refusal(shohin("perplexity", *arguments, *on_tiny_model, stdin=text))
