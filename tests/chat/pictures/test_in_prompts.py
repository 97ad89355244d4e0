"""From the pictures in messages to those of a prompt."""

import base64
import os
import random
from pathlib import Path
from types import SimpleNamespace

import pytest
from PIL import Image

from shohin import RequestError
from shohin.chat.dialect import Dialect
from shohin.chat.pictures.sources import may_have_pictures, sources_in
from shohin.chat.turn import Turn
from shohin.models import ChatTemplate
from shohin.models.tokenizer import PLAIN_MARK
from shohin.runtime.language import Language
from tests.support.messages import calls, result, said
from tests.support.photos import data_url, file_of, image_part, in_base64, png_of, swatch

TEMPLATE = """{% for m in messages %}{{ m.role }}:
{%- if m.content is string %}{{ m.content }}
{%- else %}{% for part in m.content %}{{ part.text if part.type == "text" else "#" }}{% endfor %}
{%- endif %};{% endfor %}"""
RED = swatch()
CUT_SHORT = RED[:-40]


@pytest.fixture
def write(tokenizer):
    def write(messages, pixels=1 << 20, **options):
        template = ChatTemplate({"default": TEMPLATE}, tokenizer, {})
        language = Language(
            "tiny", tokenizer, template, frozenset(), None, None, sight=SimpleNamespace(most_pixels=pixels)
        )
        prompt = Turn(Dialect(language), messages, options).write(4096)
        return prompt.text.replace(PLAIN_MARK, ""), prompt.pictures

    return write


def test_every_spelling_gives_the_same_pixels(write, tmp_path, monkeypatch):
    monkeypatch.setattr("shohin.chat.pictures.sources._SLICE", 101)
    image = Image.frombytes("RGB", (9, 9), random.Random(0).randbytes(243))
    path, file = tmp_path / "é.JPG", file_of(image)
    path.write_bytes(file)
    url, bare = data_url(file), in_base64(file)
    parts = [
        *(path, file, bytearray(file), image),
        image_part(url),
        image_part(f"DATA:image/jpeg;name=a.jpg;BASE64,{bare}"),
        image_part(base64.encodebytes(file).decode().replace("\n", "\r\n")),
        image_part(base64.urlsafe_b64encode(file).decode().rstrip("=")),
        {"type": "image_url", "image_url": url},
        {"type": "input_image", "image_url": url, "file_id": None},
        {"type": "image", "source": {"type": "base64", "media_type": "image/gif", "data": bare}},
        {"type": "image", "data": bare, "mimeType": "image/png"},
        {"type": "image", "image": image},
        {"type": "image", "path": path},
    ]
    for role in "user", "tool":
        _, pictures = write([said("user", "a", images=[bare]), said(role, parts)], images=[str(path), url])
        assert [each.rgb().tobytes() for each in pictures] == [image.tobytes()] * (len(parts) + 3)


def test_they_keep_their_places_when_results_are_put_in_order(write):
    a, b, c, d = (swatch(size=(side, side)) for side in (1, 2, 3, 4))
    messages = [said("user", ["x", "y", a, "z"]), calls("p", "q"), result("q", [c]), result("p", [b])]
    text, pictures = write([*messages, said("user", "w", images="")], images=d)
    assert text.startswith("user:x\ny#z;") and text.endswith("#</tool_response>;user:#w;")
    assert [each.size[0] for each in pictures] == [1, 2, 3, 4]


def test_low_detail_makes_it_small(write):
    url = data_url(swatch(size=(1024, 600)))
    parts = [image_part(url, detail="low"), {"type": "input_image", "image_url": url, "detail": "low"}]
    _, pictures = write([said("user", [*parts, image_part(url, detail="high")])])
    assert [each.size for each in pictures] == [(512, 300), (512, 300), (1024, 600)]


@pytest.mark.parametrize(
    ("part", "cause"),
    [
        (image_part("http://127.0.0.1:9/a.png"), "no URL is fetched"),
        (image_part("a.png"), "never opened as a file"),
        (image_part("data:image/png;base64,é"), "not valid base64"),
        (image_part("data:image/png;base64,AAAAA"), "not valid base64"),
        (image_part(data_url(b"text")), "not a PNG"),
        (CUT_SHORT, "cut short"),
        (png_of(9000, 9000), "megapixels"),
        (Path("missing.png"), "cannot read missing.png"),
        (Path(os.curdir), "not a file"),
    ],
    ids=lambda each: each if isinstance(each, str) else "",
)
def test_a_users_bad_picture_is_refused_and_a_tools_is_put_in_words(write, part, cause):
    with pytest.raises(RequestError, match=rf"^messages\[0\].content\[1\]: .*{cause}") as refusal:
        write([said("user", ["a", part])])[1][0].rgb()
    assert (refusal.value.param, refusal.value.code) == ("messages", "invalid_image")
    text, pictures = write([calls("p"), result("p", [part])])
    assert "(image left out: " in text and cause in text and not pictures


@pytest.mark.parametrize(
    ("messages", "options", "cause"),
    [
        ([said("user", [RED])], {"pixels": 0}, "tiny reads only text, not pictures"),
        ([said("assistant", [RED])], {}, "the assistant shows no pictures"),
        ([said("system", "a")], {"images": RED}, "need a message of the user's"),
        ([said("user", "a")], {"images": [7]}, "a path, bytes or a Pillow image"),
        ([said("user", [{"type": "input_image", "file_id": "a"}])], {}, "must be base64"),
        ([said("user", [{"type": "input_audio"}])], {}, "only text and pictures, not 'input_audio'"),
        ([said("user", [RED] * 501)], {}, "at most 500 pictures"),
        ([said("user", [png_of(8000, 8000)] * 9)], {}, r"content\[8\]: .* megapixels in all"),
    ],
)
def test_other_refusals(write, messages, options, cause):
    with pytest.raises(RequestError, match=cause):
        write(messages, **options)


def test_the_search_for_pictures_gives_up_on_very_long_messages():
    returned = {"type": "tool_result", "content": ["a", image_part("AAAA")]}
    assert may_have_pictures([said("user", ["a", returned])])
    assert not may_have_pictures([said("user", ["a", {"type": "text", "text": "b"}])] * 1000)
    for long in [said("user", ["a"] * 5000)], [{}] * 5000:
        assert may_have_pictures(long) and not any(sources_in(long))
