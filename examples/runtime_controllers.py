"""Drive the engine's three controllers by hand. No model is needed."""

from shohin import AdaptiveLookahead, KvCachePolicy, RequestRateAggregator, RequestRateTracker


def kv_cache() -> None:
    policy = KvCachePolicy()
    for pressure in (0.5, 0.9, 1.0, 0.92, 0.3):
        for _ in range(20):
            policy.observe(pressure)
        print(f"KV pressure {pressure:.2f}: {policy.level}")


def lookahead() -> None:
    controller = AdaptiveLookahead()
    for work, most_accepted in (("copying", 9), ("prose", 1)):
        for _ in range(60):
            controller.observe_step(proposed=controller.k, accepted=min(controller.k, most_accepted))
        print(f"Draft length for {work}: {controller.k}")


def rates() -> None:
    now = 0.0
    aggregator = RequestRateAggregator()
    for gap in (0.01, 0.02):
        tracker = RequestRateTracker(clock=lambda: now)  # noqa: B023 - the clock is meant to move
        for _ in range(50):
            now += gap
            tracker.record_tokens()
        aggregator.record(tracker.snapshot())
    total = aggregator.snapshot()
    print(f"{total.completed_requests} requests: {total.mean_tokens_per_second:.0f} tokens/s")


if __name__ == "__main__":
    kv_cache()
    lookahead()
    rates()
