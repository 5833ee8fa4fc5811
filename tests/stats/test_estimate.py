import pytest

from metaprobe.stats.estimate import Estimate, decide, undefined


@pytest.mark.parametrize(
    ("scale", "smallest"), [("auroc", 0.02), ("log_odds", 0.2), ("rate", 0.02), ("correlation", 0.1)]
)
@pytest.mark.parametrize(
    ("low", "high", "verdict"),
    [
        (0.1, 3, "supported"),
        (0.1, 0.5, "not_supported"),
        (0, 0.99, "not_supported"),
        (-5, -1, "not_supported"),
        (0, 1, "inconclusive"),
        (-1, 2, "inconclusive"),
    ],
)
def test_the_three_verdicts(scale, smallest, low, high, verdict):
    found = decide(Estimate((low + high) / 2 * smallest, low * smallest, high * smallest, 100), scale)
    assert found.verdict == verdict
    assert bool(found.reason) == (verdict != "supported")


@pytest.mark.parametrize(("value", "needed"), [(0.03, "820"), (-0.01, "820"), (0.01, "7,400")])
def test_inconclusive_says_how_many_items_would_settle_it(value, needed):
    """Four times the items halve a margin of 0.06, and 80% power takes (2.80 / 1.96)² times as many again."""
    assert f"About {needed} items" in decide(Estimate(value, value - 0.06, value + 0.06, 100), "auroc").reason


def test_an_undefined_figure_is_null_with_its_reason():
    found = decide(undefined("No errors."), "auroc")
    assert str(found) == "undefined"
    assert found.to_dict().items() >= {"value": None, "verdict": "inconclusive", "reason": "No errors."}.items()


@pytest.mark.parametrize("field", ["value", "low", "high", "p"])
def test_nan_is_never_a_figure(field):
    with pytest.raises(ArithmeticError):
        Estimate(**{"value": 0.5} | {field: float("nan")})


def test_an_unusual_level_is_shown():
    assert str(Estimate(1, 0.5, 2)) == "1.000 [0.500, 2.000]"
    assert str(Estimate(1, 0.5, 2, level=0.9)) == "1.000 [0.500, 2.000] (90%)"
