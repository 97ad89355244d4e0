"""Showing a model pictures with `run`, `chat` and `batch`, which agree with the library."""

import json
from pathlib import Path

import pytest
from PIL import Image

from shohin import Engine, SyncEngine
from tests.support.photos import in_base64, swatch
from tests.support.vision_files import write_seeing_model

RED, BLUE = swatch("red"), swatch("blue")
OPTIONS = {"seed": 1, "max_tokens": 2}


@pytest.fixture(scope="module")
def seeing_model(tmp_path_factory):
    return write_seeing_model(tmp_path_factory.mktemp("seeing"))


@pytest.fixture
def flags(seeing_model, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, content in {"red.png": RED, "Ann's blue.PNG": BLUE, "cut.png": RED[:-40]}.items():
        Path(name).write_bytes(content)
    return "-m", seeing_model, "--backend", "reference", "--picture-tokens", 4, "--max-tokens", 2, "--seed", 1


@pytest.fixture
def shown(monkeypatch):
    """The pictures in each conversation that reaches the engine."""
    seen, stream_chat = [], Engine.stream_chat

    def record(engine, messages, **options):
        seen.append([each for message in messages for each in message.get("images", ())])
        return stream_chat(engine, messages, **options)

    monkeypatch.setattr(Engine, "stream_chat", record)
    return seen


def test_run_takes_several_and_needs_no_words(shohin, flags, shown):
    assert shohin("run", *flags, "--image", "red.png", "--image", "Ann's blue.PNG", "What?")[0] == 0
    assert shohin("run", *flags, "--image", "red.png")[0] == 0
    assert shown == [[RED, BLUE], [RED]]


@pytest.mark.parametrize(
    ("more", "cause"),
    [
        (["cut.png"], "cut.png: the picture is damaged"),
        (["none.png"], "cannot read none.png"),
        (["http://127.0.0.1:9/a.png"], "no URL is fetched"),
        (["red.png", "--raw"], "--image needs the chat template"),
        (["red.png", "--picture-tokens", 0], "reads only text"),
    ],
)
def test_run_says_what_is_wrong(shohin, flags, more, cause):
    status, out, err = shohin("run", *flags, "-p", "What?", "--image", *more)
    assert status and not out and cause in err


def test_a_chat_keeps_its_pictures_through_saving(shohin, flags, shown):
    lines = ["/image red.png", '/image ""', "/image Ann's blue.PNG", "/image cut.png", "one", "/save a"]
    lines += ["/clear", "/load a", '/image "Ann\'s blue.PNG" red.png', "two", "/retry"]
    _, _, err = shohin("chat", *flags, stdin="\n".join(lines).encode())
    assert shown == [[BLUE], [BLUE, BLUE, RED], [BLUE, BLUE, RED]]
    assert "user: (picture) one" in err and "has 2 pictures" in err and "1 of the lines failed" in err
    assert json.loads(Path("a.json").read_bytes())["messages"][0]["images"] == [in_base64(BLUE)]
    _, _, err = shohin("chat", *flags, "--picture-tokens", 0, stdin=b"/load a\n/image red.png\nthree")
    assert err.count("reads only text") == 2 and shown[-1] == []


def test_a_batch_names_files_as_the_library_does(shohin, flags, seeing_model):
    lines = [{"prompt": "Hi", "logprobs": True, "images": [name]} for name in ("red.png", "none.png")]
    lines.append({"messages": [{"role": "user", "content": "Hi", "images": ["red.png"]}]})
    shohin("batch", "-", "-o", "out.jsonl", *flags, stdin="\n".join(map(json.dumps, lines)).encode())
    first, *failed = map(json.loads, Path("out.jsonl").read_bytes().splitlines())
    assert [each["error"]["code"] for each in failed] == ["invalid_image"] * 2

    sources = "red.png", RED, Image.new("RGB", (64, 64), "red"), BLUE
    with SyncEngine(seeing_model, backend="reference", picture_tokens=4) as engine:
        inputs = [{"messages": "Hi", "images": [each]} for each in sources]
        answers = engine.map(inputs, progress_bar=False, top_logprobs=1, **OPTIONS)
        *red, blue = (each.choices[0].logprobs[0].logprob for each in answers)
    in_batch = first["response"]["body"]["choices"][0]["logprobs"]["content"][0]["logprob"]
    assert red == pytest.approx([in_batch] * 3) and blue != pytest.approx(in_batch)
