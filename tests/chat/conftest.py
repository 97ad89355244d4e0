import pytest

from shohin.chat.dialect import Dialect
from shohin.chat.turn import Turn
from shohin.models import ChatTemplate, load_model
from shohin.models.tokenizer import PLAIN_MARK
from shohin.runtime.language import Language
from tests.support.model_files import write_tiny_model
from tests.support.tools import SMALL


@pytest.fixture(scope="session")
def tokenizer(tmp_path_factory):
    return load_model(write_tiny_model(tmp_path_factory.mktemp("chat") / "tiny.gguf", **SMALL)).tokenizer


@pytest.fixture
def prompt(tokenizer):
    """Gives the text that a model with this template is shown."""

    def write(source, messages, context=4096, **options):
        template = ChatTemplate({"default": source}, tokenizer, {})
        dialect = Dialect(Language("tiny", tokenizer, template, frozenset(), None, None))
        return Turn(dialect, messages, options).write(context).text.replace(PLAIN_MARK, "")

    return write
