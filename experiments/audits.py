"""The default audit's five checks, at three seeds."""

from common import finished, folders, print_table
from use import print_use

import metaprobe as mp

_, runs = folders(__doc__)
results = {f"seed {n}": finished(runs / f"seed-{n}") or mp.audit(seed=n, out=runs / f"seed-{n}") for n in range(3)}
names = ["auroc.probe", "auroc.sequence_probability", "auroc.baselines", "auroc.combined", *results["seed 0"].headline]
print_table(results, {f"`{name}`": name for name in names})
print_use(results)
