"""Whether one model can draft for another."""

from itertools import zip_longest

from shohin.errors import ModelError
from shohin.models import Model


def check_vocabulary(draft: Model, target: Model) -> None:
    """Raise ModelError at the first token that differs. Padding, which has no bytes, may be of any length."""
    pairs = zip_longest(draft.tokenizer.token_bytes, target.tokenizer.token_bytes, fillvalue=b"")
    for token, (drafts, targets) in enumerate(pairs):
        if drafts != targets:
            raise ModelError(
                f"{draft.name} cannot draft for {target.name}: token {token} is {_show(drafts)} in the draft "
                f"but {_show(targets)} in the target"
            )


def _show(text: bytes) -> str:
    return repr(text[:40])[1:] if text else "unused"
