"""`shohin batch`: what its lines may be, and that its output is never lost, doubled or mixed."""

import json
import os
import shutil
import signal
import subprocess
import sys
from contextlib import suppress
from functools import partial
from pathlib import Path

import pytest
from openai.types import Completion, CreateEmbeddingResponse
from openai.types.chat import ChatCompletion
from typer.testing import CliRunner

from shohin import ShohinError, SyncEngine
from shohin.api.batch.output import open_output
from shohin.api.cli.commands import app
from shohin.kernels.reference.executor import ReferenceExecutor
from tests.support.encoders import write_encoder
from tests.support.processes import started, stop
from tests.support.server import PATIENCE, eventually

OPTIONS = {"seed": 1, "max_tokens": 4, "ignore_eos": True}
FLAGS = ["--seed", "1", "--max-tokens", "4", "--ignore-eos"]
HI = [{"role": "user", "content": "hi"}]


def jsonl(*values):
    return "".join(json.dumps(value) + "\n" for value in values).encode()


@pytest.fixture(autouse=True)
def _in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("shohin.api.cli.session.configure_logging", lambda: None)


@pytest.fixture
def batch(on_tiny_model):
    """Gives any error's message, and stderr."""

    def run(content, *flags, name="in.jsonl", model=on_tiny_model):
        Path(name).write_bytes(content)
        done = CliRunner().invoke(app, ["batch", name, "-o", "out.jsonl", *model, *FLAGS, *flags])
        assert done.exception is None or isinstance(done.exception, ShohinError), done.exception
        return str(done.exception or ""), done.stderr

    return run


@pytest.fixture(scope="module")
def library(tiny_model):
    with SyncEngine(tiny_model, backend="reference") as engine:
        return {
            "hi": engine.chat("hi", **OPTIONS).text,
            "été": engine.chat("été", **OPTIONS).text,
            "raw": engine.complete("hi", **OPTIONS).text,
            "seeded": engine.chat("hi", **OPTIONS | {"seed": 2}).text,
            "system": len(engine.tokenize_chat([{"role": "system", "content": "Be kind."}, *HI])),
        }


def written(field=None):
    lines = [json.loads(line) for line in Path("out.jsonl").read_bytes().splitlines()]
    return [line.get(field) for line in lines] if field else lines


def test_prompts_get_the_librarys_answers(batch, library):
    lines = "hi", {"id": 7, "prompt": "hi", "label": 1}, {"messages": HI}, {"prompt": "hi", "seed": 2}
    assert batch(jsonl(*lines))[0] == ""
    assert written("text") == [library["hi"]] * 3 + [library["seeded"]]
    assert written("custom_id") == [None, 7, None, None]
    assert sorted(path.name for path in Path().iterdir()) == ["in.jsonl", "out.jsonl"]


def test_raw_and_system_shape_a_prompt(batch, library):
    batch(jsonl("hi", {"messages": HI}), "--raw", "--system", "Be kind.")
    raw, chat = written()
    assert raw["text"] == library["raw"]
    assert chat["response"]["body"]["usage"]["prompt_tokens"] == library["system"]


def test_openai_requests_get_openai_replies(batch, library):
    bodies = {
        "/v1/chat/completions": {"model": "gpt-4o", "messages": HI, "stream": True, "stop": None},
        "/completions": {"prompt": "hi"},
        "/v1/responses": {"input": "hi"},
    }
    batch(jsonl(*({"custom_id": url, "method": "POST", "url": url, "body": bodies[url]} for url in bodies)))
    assert (written("custom_id"), written("error")) == (list(bodies), [None] * 3)
    chat, completion, response = (line["body"] for line in written("response"))
    assert ChatCompletion.model_validate(chat).choices[0].message.content == library["hi"]
    assert Completion.model_validate(completion).choices[0].text == library["raw"]
    assert response["output"][0]["content"][0]["text"] == library["hi"]


def test_an_encoder_answers_embeddings(batch, tmp_path):
    model = ["-m", str(write_encoder("bert", tmp_path)), "--backend", "reference"]
    assert batch(jsonl({"url": "/v1/embeddings", "body": {"input": ["a", "b"]}}), model=model)[0] == ""
    assert len(CreateEmbeddingResponse.model_validate(written("response")[0]["body"]).data) == 2


def test_a_bad_line_is_reported_by_its_number_and_harms_no_other(batch, library, monkeypatch):
    monkeypatch.setattr("shohin.api.batch.lines.MAX_LINE_CHARACTERS", 200)
    bad = {
        b'{"prompt": ': "not valid JSON",
        b"hi": ".txt",
        b'"caf\xe9"': "UTF-8",
        b'{"question": "hi"}': "prompt, messages",
        b'{"prompt": "hi", "temperature": -1}': "temperature",
        b'{"url": "/v1/models", "body": {}}': "url",
        b'{"messages": 3}': "messages",
        b'"' + b"a" * 999 + b'"': "longer than",
    }
    content = b"\n".join([b"", *bad, b'"hi"'])
    for _ in range(2):  # a run that has nothing left to do still tells of them
        error, said = batch(content)
        assert error.startswith("8 of 9 lines failed")
        for number, cause in enumerate(bad.values(), 2):
            assert cause in next(line for line in said.splitlines() if line.startswith(f"line {number}: "))
    assert (written("line"), written("text")[-1]) == (list(range(2, 11)), library["hi"])


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("in.jsonl", '\ufeff"hi"\r\n  \r\n\ufeff {"prompt": "été"}'),
        ("in.jsonl", '"hi"\r"\\u00e9t\\u00e9"\r'),
        ("IN.TXT", "\ufeffhi\r\n\r\nété\r\n"),
    ],
)
def test_files_as_people_save_them(batch, library, name, text):
    batch(text.encode(), name=name)
    assert written("text") == [library["hi"], library["été"]]


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ('"hi"'.encode("utf-16"), "UTF-8"),
        (b'[\n "hi"\n]', "each line"),
        (b'{\n "prompt":\n "hi"\n}', "each line"),
    ],
)
def test_a_file_of_another_form_is_refused_whole(batch, content, cause):
    assert cause in batch(content)[0]
    assert not Path("out.jsonl").exists()


@pytest.mark.parametrize("kept", [0, 5, 200])
def test_it_goes_on_from_a_line_that_was_cut_and_takes_lines_that_were_added(batch, library, kept):
    batch(jsonl("hi", "été"))
    first, second = Path("out.jsonl").read_bytes().splitlines(keepends=True)
    Path("out.jsonl").write_bytes(first + second[:kept])
    assert batch(jsonl("hi", "été", "hi"))[0] == ""
    assert Path("out.jsonl").read_bytes().startswith(first)
    assert written("text") == [library["hi"], library["été"], library["hi"]]


def test_a_file_that_is_not_this_batchs_is_left_as_it_is(batch, tiny_model):
    lines = jsonl("hi", "été")
    batch(lines)
    own = Path("out.jsonl").read_bytes()
    Path("other.gguf").write_bytes(tiny_model.read_bytes()[:-1] + b"?")
    cases = [
        (own, jsonl("hi", "else"), {}),
        (own[:-9], jsonl("hi", "else"), {}),
        (own, jsonl("hi"), {}),
        (own, lines, {"model": ["-m", "other.gguf"]}),
        (own.replace(b'"error"', b"error"), lines, {}),
        (own + b"notes", lines + lines, {}),
        (b"my notes", lines, {}),
        (lines, lines, {}),
    ]
    for before, content, changes in cases:
        Path("out.jsonl").write_bytes(before)
        assert "not this batch's" in batch(content, **changes)[0]
        assert Path("out.jsonl").read_bytes() == before
    Path("out.jsonl").write_bytes(own)
    for flags in (["--temperature", "0"], ["--system", "Be kind."], ["--raw"]):
        assert "not this batch's" in batch(lines, *flags)[0]
    moved = ["-m", shutil.copy(tiny_model, "moved.gguf"), "--threads", "1"]
    assert (batch(lines, model=moved)[0], Path("out.jsonl").read_bytes()) == ("", own)


def test_a_models_notices_are_said(batch):
    said = batch(jsonl("hi"), "--kv-memory", "256KiB")[1]
    assert "context" in said and "model loaded" not in said


def test_two_batches_never_write_one_file(batch):
    with open_output(Path("out.jsonl"), b""):
        assert "another batch" in batch(jsonl("hi"))[0]
    assert written() == []


def test_an_engine_that_fails_leaves_its_lines_for_the_next_run(batch, library, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(ReferenceExecutor, "compute", lambda *_: 1 / 0)
        assert "engine has failed" in batch(jsonl("hi", "hi"))[0]
    batch(jsonl("hi", "hi"))
    assert written("text") == [library["hi"]] * 2


def test_after_ctrl_c_and_a_kill_no_line_is_lost_or_doubled(batch, on_tiny_model, library):
    content, output = jsonl(*({"id": number, "prompt": "hi"} for number in range(60))), Path("out.jsonl")
    command = [sys.executable, "-m", "shohin", "batch", "-", "-o", output, *on_tiny_model, *FLAGS]
    output.touch()
    for end in partial(stop, number=signal.SIGINT), subprocess.Popen.kill:
        size = output.stat().st_size
        with started(*command, "--max-sequences", "1", stdin=subprocess.PIPE) as process:
            # The pipe stays open, so the batch cannot end first.
            process.stdin.write(b"".join(content.splitlines(keepends=True)[: len(written()) + 20]))
            process.stdin.flush()
            eventually(lambda: output.stat().st_size > size)  # noqa: B023
            end(process)
            while sys.platform == "win32" and process.poll() is None:  # Ctrl-C does not end a read there
                with suppress(OSError):
                    os.write(process.stdin.fileno(), b"\n")
            assert (process.wait(PATIENCE) == 130) == (end is not subprocess.Popen.kill)
    assert "Going on after" in batch(content)[1]
    assert (written("custom_id"), set(written("text"))) == (list(range(60)), {library["hi"]})
