"""The former way to put baselines beside a probe. Use `CrossFittedProbe.beside`."""

from types import SimpleNamespace
from typing import Any

from metaprobe.probes.crossfitted import CrossFittedProbe


class Signal:
    @staticmethod
    def of(swept: Any, groups: Any, baselines: Any) -> CrossFittedProbe:
        examples: Any = SimpleNamespace(folds=swept.folds, groups=groups, estimator=None)
        return CrossFittedProbe(examples, swept, baselines)
