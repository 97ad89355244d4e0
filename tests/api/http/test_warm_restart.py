"""The client in benchmarks/warm_restart.py, against a model with a small vocabulary."""

from importlib import import_module
from pathlib import Path

import httpx
import pytest

from tests.support.server import live_server


def test_the_prompt_suits_the_model_and_a_refusal_is_explained(served_model, monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[3] / "benchmarks")
    benchmark = import_module("warm_restart")
    with live_server(served_model, context_length=64) as live:
        server = benchmark.Server(httpx.URL(live.url).port, pid=0, seconds_to_ready=0)
        prompt = benchmark.random_prompt(server, 40)
        assert max(prompt) < live.model.tokenizer.vocab_size < 1000
        assert benchmark.ask(server, prompt, tokens=1).cached == 0
        with pytest.raises(SystemExit, match=r"refused the prompt.*64"):
            benchmark.ask(server, prompt * 2)
