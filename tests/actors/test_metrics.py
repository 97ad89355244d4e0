"""What an engine reports of itself: metrics, statistics and logs."""

import logging
import subprocess
import sys

import pytest
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
from prometheus_client import generate_latest
from prometheus_client.parser import text_string_to_metric_families
from structlog.contextvars import bound_contextvars

from shohin import Engine, EngineError, RequestError, RequestId
from tests.support.model_files import write_tiny_model
from tests.support.toy_model import KV_SHAPE

TRACE, PARENT = "1f" * 16, "2e" * 8


def scrape(engine):
    families = text_string_to_metric_families(generate_latest(engine.metrics_registry).decode())
    return {" ".join([s.name, *s.labels.values()]): s.value for family in families for s in family.samples}


@pytest.mark.anyio
async def test_a_scrape_is_up_to_date(toy):
    async with Engine(metrics_prefix="app") as engine:
        results = [await engine.complete("x" * 40, max_tokens=5) for _ in range(2)]
        with pytest.raises(RequestError):
            await engine.complete("")
        samples, stats = scrape(engine), engine.workload_stats()
    mean_pace = sum(result.rates.tokens_per_second for result in results) / 2
    expected = {
        "requests_total length": 2,
        "requests_total invalid": 1,
        "requests_total error": 0,
        "prompt_tokens_total": 80,
        "cached_prompt_tokens_total": 32,
        "generated_tokens_total": 10,
        "step_duration_seconds_count": 10,
        "time_between_tokens_seconds_count": 8,
        "time_in_queue_seconds_count": 2,
        "time_to_first_token_seconds_count": 2,
        "request_duration_seconds_count": 2,
        "running_sequences": 0,
        "kv_cache_used_bytes": 0,
        "kv_cache_cached_bytes": KV_SHAPE.page_bytes,
        "mailbox_depth intake": 0,
        "request_tokens_per_second": pytest.approx(mean_pace),
        "inter_token_latency_p95_seconds": stats.request_rate.tbt_p95_seconds,
    }
    assert {name: samples[f"app_{name}"] for name in expected} == expected
    assert all(name.startswith("app_") for name in samples)
    assert (stats.request_rate.completed_requests, results[0].rates.tokens_emitted) == (2, 5)


@pytest.mark.anyio
async def test_a_full_mailbox_loses_no_count(toy, monkeypatch):
    monkeypatch.setattr("shohin.actors.metrics._CAPACITY", 2)
    async with Engine() as engine:
        await engine.complete("a", max_tokens=30)
        assert scrape(engine)["shohin_generated_tokens_total"] == 30


@pytest.mark.anyio
async def test_a_request_can_be_followed_through_the_logs_without_its_text(toy, caplog):
    request_id = RequestId.new()
    caplog.set_level(logging.DEBUG, "shohin")
    async with Engine(threads=3, kv_memory="1MiB") as engine:
        result = await engine.complete(
            "a secret", max_tokens=3, request_id=request_id, traceparent=f"00-{TRACE}-{PARENT}-01"
        )
    ready, *events = caplog.records
    assert (ready.message, ready.threads, ready.kv_bytes) == ("engine ready", 3, 1 << 20)
    assert [getattr(each, "actor", each.message) for each in events] == [
        *("intake", "request admitted", "prefill started"),
        *("masker", "drafter", "target", "masker", "drafter", "scheduler", "first token"),
        *("masker", "drafter", "target", "scheduler", "request ended"),
    ]
    visits = [each for each in events if each.message == "actor visited"]
    assert all(each.wait_seconds >= 0 and each.seconds >= 0 for each in visits)
    assert sum(each.visits for each in visits if each.actor == "target") == len(toy.steps) == 3
    assert {(each.request_id, each.trace_id) for each in events} == {(str(request_id), TRACE)}
    assert (events[-1].outcome, events[-1].completion_tokens, result.request_id) == ("length", 3, request_id)
    assert "secret" not in repr([vars(each) for each in events])


@pytest.mark.anyio
async def test_the_same_visits_are_spans_under_the_callers_trace(toy, monkeypatch):
    provider, exporter = TracerProvider(), InMemorySpanExporter()
    provider.add_span_processor(SimpleSpanProcessor(exporter))
    monkeypatch.setattr("opentelemetry.trace.get_tracer_provider", lambda: provider)
    async with Engine() as engine:
        await engine.complete("a", max_tokens=3, traceparent=f"00-{TRACE}-{PARENT}-00")
        assert not exporter.get_finished_spans()  # the caller is not sampling
        await engine.complete("a", max_tokens=3, traceparent=f"00-{TRACE}-{PARENT}-01")
    *visits, request = exporter.get_finished_spans()
    assert (request.name, request.attributes["shohin.outcome"]) == ("shohin.request", "length")
    assert (request.context.trace_id, request.parent.span_id) == (int(TRACE, 16), int(PARENT, 16))
    actors = {each.name.removeprefix("shohin.") for each in visits}
    assert actors == {"intake", "masker", "drafter", "target", "scheduler"}
    assert {each.parent.span_id for each in visits} == {request.context.span_id}


@pytest.mark.anyio
async def test_a_refusal_is_logged_with_its_code_and_param(toy, caplog):
    caplog.set_level(logging.INFO, "shohin.request")
    async with Engine() as engine:
        with pytest.raises(RequestError):
            await engine.complete("x" * 2000)
    (line,) = caplog.records
    assert (line.outcome, line.code, line.param) == ("invalid", "context_length_exceeded", "prompt")


@pytest.mark.anyio
async def test_a_trace_bound_by_the_caller_is_inherited(toy, caplog):
    caplog.set_level(logging.INFO, "shohin.request")
    async with Engine() as engine:
        with bound_contextvars(trace_id=TRACE, name="clashes with a field of every log record"):
            await engine.complete("a", max_tokens=1)
    assert [each.trace_id for each in caplog.records] == [TRACE] * 2


@pytest.mark.anyio
async def test_a_notice_reaches_stderr_only_if_no_log_would(tmp_path, monkeypatch, capsys, caplog):
    path = write_tiny_model(tmp_path / "m.gguf", layers=1, metadata={"qwen3.attention.sliding_window": 64})
    for handlers in ([], logging.getLogger().handlers):
        monkeypatch.setattr(logging.getLogger(), "handlers", handlers)
        async with Engine(path, backend="reference", kv_memory="1MiB"):
            pass
    assert capsys.readouterr().err.count("sliding attention") == caplog.text.count("sliding attention") == 1


def test_the_library_is_silent_and_configures_nothing():
    script = """
import logging, structlog
from shohin import Engine
from shohin.runtime.logs import get_log
get_log("shohin.engine").error("unheard")
assert not logging.getLogger().handlers and not structlog.is_configured()
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True)
    assert done.stdout + done.stderr == ""


@pytest.mark.anyio
async def test_a_request_to_a_failed_engine_ends_its_span(toy, monkeypatch):
    provider, exporter = TracerProvider(), InMemorySpanExporter()
    provider.add_span_processor(SimpleSpanProcessor(exporter))
    monkeypatch.setattr("opentelemetry.trace.get_tracer_provider", lambda: provider)
    toy.model_logits = None
    async with Engine() as engine:
        for _ in range(2):
            with pytest.raises(EngineError, match="the engine failed"):
                await engine.complete("a")
    requests = [each for each in exporter.get_finished_spans() if each.name == "shohin.request"]
    assert [each.attributes["shohin.outcome"] for each in requests] == ["error", "error"]
