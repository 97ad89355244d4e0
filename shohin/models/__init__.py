"""From files to networks, tokenizers and chat templates."""

from shohin.models.model import DEFAULT_MODEL, Model, load_model
from shohin.models.template import ChatTemplate
from shohin.models.tokenizer import Tokenizer

__all__ = ["DEFAULT_MODEL", "ChatTemplate", "Model", "Tokenizer", "load_model"]
