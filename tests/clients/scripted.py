"""`shohin`, with a script in the place of the network: it reads a note with whatever tool it is offered.

The tokenizer and the template are the model file's, and the script obeys masks as a network does.
"""

import json
from dataclasses import replace
from types import SimpleNamespace
from unittest import mock

import numpy as np

from shohin.api.cli import main
from shohin.models import load_model
from tests.support import toy_model
from tests.support.toy_model import KV_SHAPE, ToyBackend

NOTE = "Water the juniper."
QUESTION, THANKS = "What is in note.txt?", "Thank you."
ANSWER, FAREWELL = "It asks you to water the juniper.", "You are welcome."
READERS = {
    "exec_command": {"cmd": "cat note.txt"},
    "read": {"filePath": "note.txt"},
    "read_note": {"lines": 1},
}


def reply_to(prompt):
    if THANKS in prompt:
        return FAREWELL if NOTE in prompt and ANSWER in prompt else "I have forgotten."
    if NOTE in prompt:
        return ANSWER
    if prompt.count("<|im_start|>assistant"):
        return "The tool gave me no note."
    for name, arguments in READERS.items():
        if f'"name": "{name}"' in prompt:
            return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"
    return "A title"


class Script:
    def load_model(self, *arguments, **options):
        model = load_model(*arguments, **options)
        self._pieces, self._end = model.tokenizer.token_bytes, min(model.stop_tokens)
        self._encode = model.tokenizer.encode
        mock.patch.object(toy_model, "VOCAB_SIZE", len(self._pieces)).start()
        return replace(model, network=SimpleNamespace(vocab_size=len(self._pieces), kv_shape=KV_SHAPE))

    def logits(self, context):
        text = b"".join(map(self._pieces.__getitem__, context)).decode(errors="replace")
        prompt, _, said = text.rpartition("<|im_start|>assistant\n")
        _, has_thought, answered = said.partition("</think>")
        rest = (
            reply_to(prompt)[len(answered.lstrip()) :] if has_thought else "<think>Hm.</think>"[len(said) :]
        )
        logits = np.zeros(len(self._pieces), np.float32)
        logits[self._encode(rest, parse_control=True)[0] if rest else self._end] = 100
        return logits


if __name__ == "__main__":
    script = Script()
    with (
        mock.patch("shohin.kernels.resources.open_backend", return_value=ToyBackend(script.logits)),
        mock.patch("shohin.actors.tenant.load_model", script.load_model),
    ):
        main()
