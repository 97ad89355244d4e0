import numpy as np
import pytest

from shohin import AggregateRates, RequestRateAggregator, RequestRates, RequestRateTracker


def track(gaps, **options):
    now = 100.0
    tracker = RequestRateTracker(clock=lambda: now, **options)
    for gap in gaps:
        now += gap
        tracker.record_tokens()
    return tracker.snapshot()


def test_there_is_no_pace_until_the_second_token():
    assert track([]) == RequestRates()
    assert track([2]) == RequestRates(tokens_emitted=1, queue_wait_seconds=2, elapsed_seconds=2)


def test_bursts_do_not_inflate_the_pace():
    assert track([9, *[0.997, 0.001, 0.002, 0] * 5]).tokens_per_second == pytest.approx(4)


def test_tokens_that_arrive_together_all_count():
    tracker = RequestRateTracker(clock=iter([0, 1, 1.5, 2]).__next__)
    assert [tracker.record_tokens(), tracker.record_tokens(4)] == [1, 0.5]
    assert tracker.snapshot() == RequestRates(5, 8, 0.5, 0.5, 1, 2)


def test_quantiles_are_of_the_latest_gaps():
    gaps = np.random.default_rng(0).exponential(0.1, 300)
    rates = track(gaps)
    assert [rates.tbt_p50_seconds, rates.tbt_p95_seconds] == pytest.approx(
        np.quantile(gaps[-128:], [0.5, 0.95])
    )


def test_the_aggregate_covers_a_window_but_counts_every_request():
    aggregator = RequestRateAggregator(window=4)
    assert aggregator.snapshot() == AggregateRates()
    for rates in (
        RequestRates(9, 1000, 9, 9, 9),
        RequestRates(9, 10, 1, 2, 1),
        RequestRates(9, 30, 3, 4, 2),
        RequestRates(1, queue_wait_seconds=6),
        RequestRates(),
    ):
        aggregator.record(rates)
    assert aggregator.snapshot() == AggregateRates(5, 20, 2, pytest.approx(3.9), 3)


def test_a_tracker_refuses_an_empty_window():
    with pytest.raises(ValueError, match="must be"):
        RequestRateTracker(window=0)
