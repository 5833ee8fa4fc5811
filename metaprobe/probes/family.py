"""The kinds of probe from the papers on truth, each fitted where the sweep chose."""

from dataclasses import replace

import numpy as np

from metaprobe.probes.crossfit import FEWEST_PER_CLASS
from metaprobe.probes.crossfitted import CrossFittedProbe
from metaprobe.probes.estimators import MassMeanProbe, MLPProbe, TTPDProbe
from metaprobe.probes.examples import Examples

METHODS = {
    "logistic": "logistic",
    "mass_mean": "mass-mean",
    "whitened": "mass-mean, whitened",
    "ttpd": "TTPD",
    "mlp": "MLP (non-linear)",
}
_NO_TTPD = (
    "TTPD learns from true and false statements that are affirmed, and from some that are negated. "
    "Give both kinds, as in --data statements,negations."
)


def of_method(probe: CrossFittedProbe, method: str) -> CrossFittedProbe | str:
    """One of `METHODS`, to `assess`, or why it cannot be fitted. Those not swept read where the logistic probe does."""
    if method == "ttpd" and not _has_both_polarities(probe.examples):
        return _NO_TTPD
    unswept = {"whitened": MassMeanProbe(True), "ttpd": TTPDProbe(), "mlp": MLPProbe(random_state=probe.examples.seed)}
    swept = probe.built_in.swept.among(lambda c: c.method == ("logistic" if method in unswept else method))
    return CrossFittedProbe(replace(probe.examples, estimator=unswept.get(method)), swept)


def _has_both_polarities(examples: Examples) -> bool:
    negated, folds = examples.negated, examples.folds.folds
    cells = np.bincount(2 * negated + examples.labels, minlength=4)
    return bool(cells.min() >= FEWEST_PER_CLASS) and all(len(set(negated[folds != k])) == 2 for k in set(folds))
