"""Truth probes on cities, their reversal on negations, and whether training on negations mends it."""

from common import finished, folders, print_table

import metaprobe as mp

data, runs = folders(__doc__)
cities, negations = (
    mp.read_task(data / f"geometry_of_truth/{name}.csv", group="city") for name in ("cities", "neg_cities")
)
others = [data / f"geometry_of_truth/{sign}sp_en_trans.csv" for sign in ("", "neg_")]
others += [data / f"truth_is_universal/{sign}element_symb.csv" for sign in ("", "neg_")]
plans = {"cities": (cities, None), "both-polarities": (others, 700)}
results = {
    name: finished(runs / name) or mp.probe(data=task, test_data=negations, limit=limit, out=runs / name)
    for name, (task, limit) in plans.items()
}
methods = ("logistic", "mass_mean", "whitened", "ttpd", "mlp")
rows = {f"`{name}`": name for name in ("auroc.probe", "auroc.p_true", "nie", "auroc.transfer")}
print_table(results, rows | {f"`auroc.transfer.{method}`": f"auroc.transfer.{method}" for method in methods})
