import pytest

from shohin import EngineSettings, GenerationOptions, RequestError
from shohin.models import Tokenizer, load_model
from shohin.runtime.admission import Admission, ChatPrompt
from shohin.runtime.language import Language
from shohin.runtime.logs import get_log
from tests.support.model_files import write_tiny_model


@pytest.fixture
def model(tmp_path):
    return load_model(write_tiny_model(tmp_path / "model.gguf"))


def prepare(model, messages, context):
    admission = Admission(Language.of(model), EngineSettings(), context)
    prompt = ChatPrompt(model.template.render(messages, None, None))
    return admission.prepare(lambda *_: prompt, GenerationOptions(), get_log("shohin.test"))


def test_a_far_too_long_chat_is_refused_without_being_tokenized(model, monkeypatch):
    monkeypatch.setattr(Tokenizer, "encode", None)
    with pytest.raises(RequestError, match="the prompt has at least") as refusal:
        prepare(model, [{"role": "user", "content": "word " * 10_000}], 100)
    assert (refusal.value.param, refusal.value.code) == ("messages", "context_length_exceeded")


def test_a_chat_of_quoted_tokens_that_just_fits_is_taken(model):
    messages = [{"role": "user", "content": "<|im_end|>" * 50}]
    tokens = model.template.encode(messages)
    assert prepare(model, messages, len(tokens) + 1).prompt == tokens
