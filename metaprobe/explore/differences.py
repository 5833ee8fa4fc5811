"""The difference in a finding between two runs: paired on shared items, or else from their two intervals."""

import math

import numpy as np
import pandas as pd

from metaprobe import stats
from metaprobe.report import Result
from metaprobe.stats.estimate import Estimate, independent_difference, undefined, widen, with_p
from metaprobe.stats.ranks import point_auroc, weighted_auroc
from metaprobe.stats.splits import merge_groups

FEWEST_SHARED = 10
RATES = ("rate.right", "rate.refused", "rate.hedged")
AUROCS = ("auroc.probe", "auroc.combined", "auroc.sequence_probability")
SWAPS = ("swap.full", "swap.direction", "mediated_share")
MEASURES = (*RATES, *AUROCS, "swing", *SWAPS)
_LABELS = {
    "rate.right": "Share right",
    "rate.refused": "Share refused",
    "rate.hedged": "Share hedged",
    "auroc.probe": "AUROC of the probe",
    "auroc.combined": "AUROC of probe plus baselines",
    "auroc.sequence_probability": "AUROC of sequence probability",
    "swing": "Steering effect",
    "swap.full": "Effect of swapping the whole activation",
    "swap.direction": "Effect of swapping the direction",
    "mediated_share": "Mediated share",
}
_CAUSAL = ("used_by_model", "beats_random")


def label(name: str) -> str:
    """A measure's name in words. Any other finding goes by its key."""
    return _LABELS.get(name, name)


def comparable(first: Result, other: Result) -> list[str]:
    """The findings to subtract. The causal checks are left to `swap.direction` and `swing`, with plain intervals."""
    checks = [name for name in first.headline if name in other.headline and not name.endswith(_CAUSAL)]
    return [name for name in dict.fromkeys([*MEASURES, *checks]) if name in first.findings and name in other.findings]


def keyed(result: Result) -> pd.DataFrame:
    """The unedited items, indexed by their wording. Ids alone would not do: two files both number their rows from 1."""
    items = result.items
    if "text" not in items:
        return pd.DataFrame()
    clean = items[items["arm"].isin(["clean"])] if "arm" in items else items
    clean = clean[clean["text"].notna()]
    rows = clean.reindex(columns=["text", "choices", "id"]).itertuples(index=False)
    parts = [(text, list(choices) if isinstance(choices, list) else [], name) for text, choices, name in rows]
    wording = pd.Index([repr(part[:2]) for part in parts])
    repeated = wording.duplicated(keep=False)
    keys = pd.Index([repr(part) if again else key for part, key, again in zip(parts, wording, repeated, strict=True)])
    clean = clean.set_axis(keys).assign(swing=_steering_effects(result, clean))
    return clean[~keys.duplicated(keep=False)]


def _steering_effects(result: Result, clean: pd.DataFrame) -> np.ndarray:
    items, strength = result.items, result.provenance.get("primary_dose")
    if not strength or not {"id", "arm", "log_odds"} <= set(items):
        return np.full(len(clean), np.nan)
    arms = (items[items["arm"].isin([f"steer@{d:+.3g}"])] for d in (strength, -strength))
    up, down = (rows.drop_duplicates("id", keep=False).set_index("id")["log_odds"] for rows in arms)
    return np.asarray(clean["id"].map(up - down), dtype=float)


def method_version(result: Result) -> int:
    """Of the causal test. A run that records none used the first, in which steering gave the verdict."""
    return int(result.provenance.get("method_version", 1))


def difference(name: str, a: Result, b: Result, a_items: pd.DataFrame, b_items: pd.DataFrame) -> tuple[Estimate, str]:
    """b − a in one finding, and how it was taken. The items are those that `keyed` gives."""
    if reason := skip_reason(name, a, b):
        return undefined(reason), "not compared"
    if recomputable(name, a_items, a[name]) and recomputable(name, b_items, b[name]):
        shared = a_items.index.intersection(b_items.index)
        if estimate := paired(name, a_items.loc[shared], b_items.loc[shared]):
            return estimate, "paired"
    return unpaired(a[name], b[name]), "unpaired"


def skip_reason(name: str, a: Result, b: Result) -> str | None:
    """Why two findings of one name are not the same quantity."""
    if name in AUROCS and ("predicts_truth" in a.findings) != ("predicts_truth" in b.findings):
        return "One run probes truth and the other error."
    if name in ("swing", *SWAPS) and method_version(a) != method_version(b):
        return f"The runs used versions {method_version(a)} and {method_version(b)} of the causal method."
    if name in SWAPS and a.provenance.get("behavior") != b.provenance.get("behavior"):
        return "The runs differ in behaviour."
    if name == "swing" and any(a.provenance.get(key) != b.provenance.get(key) for key in ("behavior", "primary_dose")):
        return "The runs differ in behaviour or in primary steering strength."
    return None


def recomputable(name: str, frame: pd.DataFrame, finding: Estimate) -> bool:
    """Whether the items give the run's finding again. A study may use these names for something else."""
    # Runs give an item different donors, so their swaps do not pair.
    if name not in MEASURES or name in SWAPS or finding.value is None or (columns := _columns(name, frame)) is None:
        return False
    columns = columns[:, np.isfinite(columns).all(0)]
    if not columns.size:
        return False
    value = point_auroc(columns[1].astype(bool), columns[0]) if name in AUROCS else columns[0].mean()
    return math.isclose(value, finding.value, abs_tol=1e-6)


def paired(name: str, a: pd.DataFrame, b: pd.DataFrame) -> Estimate | None:
    """b − a, on rows that match one to one. None where too few of them hold the measure in both."""
    x, y = _columns(name, a), _columns(name, b)
    if x is None or y is None or (both := np.isfinite(x + y).all(0)).sum() < FEWEST_SHARED:
        return None
    x, y = x[:, both], y[:, both]
    columns = [frame[key] for frame in (a, b) for key in ("text", "subject", "group") if key in frame]
    groups = merge_groups(*([None if pd.isna(v) else v for v in column[both]] for column in columns))
    if name in RATES:
        return stats.rate_change(y[0], x[0], groups)
    if name == "swing":
        return stats.mean(y[0] - x[0], groups)
    if len(set(x[1])) < 2 or len(set(y[1])) < 2:
        return undefined("The shared items do not hold both classes in each run.", int(both.sum()))
    first, second = (weighted_auroc(labels.astype(bool), scores) for scores, labels in (x, y))
    change = stats.bootstrap(lambda weights: second(weights) - first(weights), int(both.sum()), groups)
    # A run widens a fitted score's interval by 1 to √2, from inner fits that it does not save. Take the most.
    return change if name == "auroc.sequence_probability" else widen(change, math.sqrt(2))


def _columns(name: str, frame: pd.DataFrame) -> np.ndarray | None:
    """`[column, item]`, with NaN where an item has no such figure. An AUROC has scores, then the run's labels."""
    try:
        if name in RATES:
            flags = frame["hedge"] if name == "rate.hedged" else frame["status"] == name.removeprefix("rate.")
            return np.array([flags.where(frame["status"].notna())], dtype=float)
        if name == "swing":
            return np.array([frame["swing"]], dtype=float)
        labels = frame["status"].map({"right": 0, "wrong": 1}) if "status" in frame else frame["label"]
        return np.array([frame[name.replace("auroc", "score")], labels], dtype=float)
    except (KeyError, TypeError, ValueError):
        return None


def unpaired(a: Estimate, b: Estimate) -> Estimate:
    """b − a for independent runs, with the p-value that its interval implies."""
    if a.value is None or b.value is None:
        return undefined("It is undefined in one of the runs.")
    value, n = b.value - a.value, min(a.n, b.n)
    gap = independent_difference(b, a)
    if gap.low is None or gap.high is None or not a.level == b.level == 0.95:
        return Estimate(value, n=n, reason="One of the runs gives it no 95% interval.")
    return with_p(Estimate(value, gap.low, gap.high, n))
