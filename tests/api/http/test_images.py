"""POST /v1/images/generations."""

import io
import logging
from base64 import b64decode
from concurrent.futures import ThreadPoolExecutor

import jsonschema
import openai
import pytest
from PIL import Image

from shohin import ModelError
from shohin.image.pipeline import Pipeline
from shohin.image.vae import Vae
from tests.support.renders import PROMPT, pixels_of
from tests.support.server import PATIENCE, eventually, live_server

pytestmark = pytest.mark.image

IMAGES = "/v1/images/generations"
SMALL = {"width": 48, "height": 32, "steps": 1}


def generate(server, prompt=PROMPT, seed=7, **fields):
    return server.client.images.generate(prompt=prompt, extra_body={"seed": seed}, **fields)


def file_in(picture):
    return b64decode(picture.b64_json)


@pytest.fixture(scope="module")
def studio(served_model, pack):
    with live_server(served_model, image_model=str(pack), **SMALL) as live:
        yield live


@pytest.fixture
def start_studio(start, pack, gate):
    yield lambda **settings: start(image_model=str(pack), **SMALL, **settings)
    gate.open()


def test_the_sdk_gets_the_librarys_pixels_and_seeds_count_up(studio, expected, caplog):
    caplog.set_level(logging.INFO, "shohin")
    reply = generate(studio, seed=6, n=2, size="48x32", model="any", response_format="b64_json", user="ada")
    assert [picture.seed for picture in reply.data] == [6, 7]
    assert pixels_of(file_in(reply.data[0])) != pixels_of(file_in(reply.data[1])) == expected
    assert Image.open(io.BytesIO(file_in(reply.data[1]))).text["prompt"] == PROMPT
    assert [each.seed for each in caplog.records if each.message == "image rendered"] == [6, 7]
    assert studio.metric("image_stage_seconds_count", stage="sampling") >= 2
    chat_card, image_card = studio.client.models.list()
    assert (chat_card.id, image_card.id, reply.size) == (studio.model.name, reply.model, "48x32")
    assert studio.client.models.retrieve(reply.model) == image_card


def test_a_stream_has_an_event_for_each_picture(studio, expected):
    [event] = generate(studio, stream=True)
    assert (event.type, pixels_of(file_in(event))) == ("image_generation.completed", expected)


def test_quality_sets_the_steps_and_a_missing_seed_is_drawn(studio):
    first, second = (generate(studio, seed=None, quality=quality).data[0] for quality in ("low", "auto"))
    facts = [Image.open(io.BytesIO(file_in(picture))).text for picture in (first, second)]
    assert [(each["steps"], int(each["seed"])) for each in facts] == [("2", first.seed), ("1", second.seed)]
    assert first.seed != second.seed


@pytest.mark.parametrize("form", ["jpeg", "webp"])
def test_other_formats(studio, form):
    fine, coarse = (
        file_in(generate(studio, output_format=form, output_compression=level).data[0]) for level in (100, 5)
    )
    assert Image.open(io.BytesIO(coarse)).format == form.upper() and len(coarse) < len(fine)


def test_the_description_fits_and_a_cut_prompt_is_reported(studio):
    described = studio.http.get("/openapi.json").json()
    operation = described["paths"][IMAGES]["post"]
    body = {"prompt": "fox " * 600, "response_format": "b64_json"}
    reply = studio.http.post(IMAGES, json=body).json()
    for value, part in (body, operation["requestBody"]), (reply, operation["responses"]["200"]):
        schema = part["content"]["application/json"]["schema"]
        jsonschema.validate(value, schema | {"components": described["components"]})
    assert reply["data"][0]["truncated"]


@pytest.mark.parametrize(
    ("name", "value", "complaint"),
    [
        ("prompt", None, "required"),
        ("prompt", "  ", "describe"),
        ("prompt", "a" * 32001, "32000"),
        ("size", "500x512", "nearest is 496"),
        ("size", "large", "WIDTHxHEIGHT"),
        ("size", "2048x1024", "1,048,576 pixels"),
        ("n", 11, "<= 10"),
        ("steps", 0, ">= 1"),
        ("seed", -1, ">= 0"),
        ("seed", 2**70, "seed"),
        ("output_format", "svg", "svg"),
        ("response_format", "url", "only 'b64_json'"),
        ("background", "transparent", "only 'auto' or 'opaque'"),
        ("style", "vivid", "does not support"),
        ("width", 64, "does not support"),
    ],
    ids=lambda value: str(value)[:16],
)
def test_a_bad_field_is_named(studio, name, value, complaint):
    response = studio.http.post(IMAGES, json={"prompt": PROMPT, name: value})
    error = response.json()["error"]
    assert (response.status_code, error["param"]) == (400, name) and complaint in error["message"]


def test_running_out_of_memory_fails_one_request(studio, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(Vae, "decode", lambda *_: bytearray(1 << 60))
        with pytest.raises(openai.InternalServerError, match="too little memory for 48x32"):
            generate(studio)
    assert studio.metric("image_requests_total", outcome="failed") == 1 and generate(studio).data


def test_a_server_without_an_image_model_says_so(server):
    with pytest.raises(openai.NotFoundError, match="--image-model"):
        generate(server)


def test_a_bad_image_model_ends_the_server(start, tmp_path):
    server = start(image_model=str(tmp_path), loaded=False)
    assert isinstance(server.outcome.exception(PATIENCE), ModelError)


def test_chat_goes_on_the_queue_is_bounded_and_a_disconnect_cancels(start_studio, gate):
    server = start_studio(max_queued_images=1)
    running = server.send_raw(IMAGES, {"prompt": "running"})
    gate.wait_until_held()
    with running, server.send_raw(IMAGES, {"prompt": "waiting", "stream": True}):
        eventually(lambda: server.metric("open_image_requests") == 2)
        with pytest.raises(openai.RateLimitError) as refusal:
            generate(server)
        assert refusal.value.response.headers["retry-after"] and refusal.value.request_id
        chunks = list(server.chat(stream=True, max_tokens=3, extra_body={"ignore_eos": True}))
        assert chunks[-1].choices[0].finish_reason == "length" and not gate.finished
    eventually(lambda: server.metric("image_requests_total", outcome="cancelled") == 2)
    gate.open()
    assert generate(server).data
    assert gate.finished == [PROMPT] and gate.abandoned == ["running"]


@pytest.mark.parametrize("signals", [1, 2])
def test_a_drain_waits_for_a_render_until_a_second_signal(start_studio, gate, signals):
    server = start_studio()
    with ThreadPoolExecutor(1) as pool:
        response = pool.submit(server.http.post, IMAGES, json={"prompt": PROMPT})
        gate.wait_until_held()
        server.stop()
        eventually(lambda: server.http.get("/health").status_code == 503)
        with pytest.raises(openai.InternalServerError, match="shutting down"):
            generate(server)
        server.stop() if signals == 2 else gate.open()
        assert response.result().status_code == (503 if signals == 2 else 200)
    gate.open()
    assert server.outcome.result(PATIENCE) is None
    assert not any(thread.is_alive() for thread in gate.threads)


def test_a_signal_stops_the_loading_of_the_image_model(start_studio, gate, monkeypatch):
    def load_for_ever(*_, progress, notify):
        gate.begun.append("loading")
        eventually(lambda: progress("Loading", 0, 1))

    monkeypatch.setattr(Pipeline, "__init__", load_for_ever)
    server = start_studio(loaded=False)
    gate.wait_until_held()
    assert server.http.get("/health").json() == {"status": "loading"}
    server.stop()
    assert server.outcome.result(PATIENCE) is None
