import pytest

from shohin import AdaptiveLookahead, AdaptiveLookaheadConfig, SettingsError


def test_the_length_is_reviewed_on_every_fifth_step():
    lookahead = AdaptiveLookahead()
    assert [lookahead.observe_step(9, 9) for _ in range(5)] == [5, 5, 5, 5, 10]
    assert [lookahead.observe_step(9, 0) for _ in range(10)] == [10, 10, 10, 10, 4, 4, 4, 4, 4, 2]
    assert (lookahead.observations, lookahead.updates) == (15, 3)
    assert lookahead.mean_accepted == pytest.approx(9 * 0.8**10)
    lookahead.reset()
    assert (lookahead.k, lookahead.mean_accepted, lookahead.observations, lookahead.updates) == (5, 0, 0, 0)


@pytest.mark.parametrize(
    ("steps", "k", "updates"),
    [([(9, 3), (9, 4)], 5, 2), ([(3, 100)], 4, 1), ([(50, 50)], 12, 1), ([(5, 0)], 2, 1), ([(5, 4)], 5, 0)],
    ids=["a half rounds up", "no more than proposed", "the maximum", "the minimum", "no change"],
)
def test_the_length_is_one_more_than_the_mean(steps, k, updates):
    lookahead = AdaptiveLookahead(AdaptiveLookaheadConfig(alpha=0.5, cooldown=0))
    for step in steps:
        lookahead.observe_step(*step)
    assert (lookahead.k, lookahead.updates) == (k, updates)


@pytest.mark.parametrize(
    "bad", [{"min": 0}, {"initial": 1}, {"max": 4}, {"alpha": 1.1}, {"alpha": float("nan")}, {"cooldown": -1}]
)
def test_a_bad_config_is_refused(bad):
    with pytest.raises(SettingsError, match=next(iter(bad))):
        AdaptiveLookaheadConfig(**bad)
