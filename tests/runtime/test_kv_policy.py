import pytest

from shohin import KvCacheLevel, KvCachePolicy, SettingsError

FP16, Q8, Q4 = KvCacheLevel


def test_levels_have_tags_ordinals_and_factors():
    described = [(str(level), level.ordinal, level.memory_factor) for level in KvCacheLevel]
    assert described == [("fp16", 0, 1.0), ("q8", 1, 0.5), ("q4", 2, 0.25)]


@pytest.mark.parametrize(
    ("pressure", "level", "average"),
    [(-1, FP16, 0), (0.79, FP16, 0.79), (0.8, Q8, 0.8), (0.95, Q4, 0.95), (7, Q4, 1)],
)
def test_the_first_sample_is_clamped_and_sets_the_average(pressure, level, average):
    policy = KvCachePolicy()
    assert (policy.observe(pressure), policy.pressure_ewma) == (level, average)


def test_a_spike_is_smoothed_and_a_steady_load_gets_through():
    policy = KvCachePolicy()
    policy.observe(0)
    assert [policy.observe(1) for _ in range(14)] == [FP16] * 7 + [Q8] * 6 + [Q4]
    assert policy.pressure_ewma == pytest.approx(1 - 0.8**14)


def test_a_level_is_left_only_well_below_its_threshold():
    policy = KvCachePolicy(alpha=1)
    story = [(0.81, Q8), (0.76, Q8), (0.74, FP16), (0.79, FP16), (1, Q4), (0.91, Q4), (0.89, Q8), (0.94, Q8)]
    story += [(1, Q4), (0.78, FP16)]
    assert [(pressure, policy.observe(pressure)) for pressure, _ in story] == story
    assert (policy.samples, policy.upgrades, policy.downgrades) == (10, 3, 3)


def test_profiles_bound_the_level():
    aggressive, exact = KvCachePolicy.aggressive(), KvCachePolicy.fixed(FP16)
    assert [aggressive.level, aggressive.observe(0.8), aggressive.observe(0)] == [Q8, Q4, Q8]
    assert (exact.observe(1), exact.pressure_ewma, exact.upgrades) == (FP16, 1, 0)


def test_a_reset_forgets_everything():
    policy = KvCachePolicy()
    policy.observe(1)
    policy.reset()
    assert vars(policy) == vars(KvCachePolicy())


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"alpha": 1.5}, "alpha: 1.5 is not between"),
        ({"hysteresis": float("nan")}, "hysteresis"),
        ({"q4_threshold": 0.5}, "below q8_threshold"),
        ({"min_level": Q4, "max_level": Q8}, "more compressed"),
    ],
)
def test_bad_settings_are_refused(values, message):
    with pytest.raises(SettingsError, match=message):
        KvCachePolicy(**values)


def test_a_sample_that_is_no_number_leaves_no_trace():
    policy = KvCachePolicy()
    with pytest.raises(ValueError, match="not a number"):
        policy.observe(float("nan"))
    assert policy.observe(1) is Q4
