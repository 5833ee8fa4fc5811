"""Reading a signal from activations."""

from metaprobe.probes.calibrate import fit_calibrator
from metaprobe.probes.estimators import LogisticProbe, MassMeanProbe, MLPProbe, TTPDProbe

__all__ = ["LogisticProbe", "MLPProbe", "MassMeanProbe", "TTPDProbe", "fit_calibrator"]
