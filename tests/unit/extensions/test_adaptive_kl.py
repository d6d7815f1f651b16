import pytest

from lit_ppo import BadInput
from lit_ppo.features.adaptive_kl import AdaptiveKL


@pytest.mark.parametrize(
    ("kls", "expected"),
    [
        ([0.03, 0.01, 0.001, 0.001], 1.5e-3),
        ([0.02, 0.005], 1e-3),
        ([1.0] * 50, 1e-5),
        ([0.0] * 50, 1e-2),
        ([0.0] * 50 + [0.03], 1e-2 / 1.5),  # the time at a bound is not remembered
    ],
)
def test_the_rate_follows_the_kl_within_its_bounds(kls, expected):
    schedule = AdaptiveKL()
    for kl in kls:
        schedule(1e-3, 0.5)
        schedule.observe({"ppo/approx_kl": kl})
    assert schedule(1e-3, 0.5) == pytest.approx(expected)


@pytest.mark.parametrize("settings", [{"target": 0}, {"factor": 0.5}, {"low": 1}, {"target": "small"}])
def test_bad_settings_are_refused(settings):
    with pytest.raises(BadInput, match="adaptive_kl"):
        AdaptiveKL(**settings)
