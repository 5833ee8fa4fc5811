"""`mp.compare`: finished runs side by side, and how each differs from the first. No model is loaded."""

import shlex
from collections.abc import Mapping, Sequence
from pathlib import Path
from string import ascii_uppercase
from typing import Any

import pandas as pd

from metaprobe import __version__, stats
from metaprobe.errors import InputError
from metaprobe.explore.differences import AUROCS, FEWEST_SHARED, MEASURES, RATES, difference, keyed, method_version
from metaprobe.report import Figure, Result, Section, Table, forest, load_result
from metaprobe.report.calls import python_call
from metaprobe.report.text import by_run, estimate_cells, listed, verdict_label
from metaprobe.stats.estimate import Estimate
from metaprobe.store.runs import claimed

_AXES = {
    "Difference in share of replies": RATES,
    "Difference in AUROC": AUROCS,
    "Difference in log-odds": ("swing", "swap.full", "swap.direction"),
    "Difference in mediated share": ("mediated_share",),
}
_SETTINGS = (
    *("model", "revision", "dtype", "quantization", "quantize", "data", "test_data", "items"),
    *("behavior", "system", "demonstrations", "grader", "seed", "method_version"),
)
_CAUSAL = ("used_by_model", "beats_random")
_METHODS = (
    f"Each difference is a later run − run A. Where both hold a measure's values for {FEWEST_SHARED} or more items of "
    "the same wording, it is recomputed on those alone and paired, with related items clustered: rates by Bonett and "
    "Price's interval, steering effects by a t interval, and AUROCs by a bootstrap in which each run keeps its labels, "
    "widened by √2 for fitted scores. Otherwise the runs are taken as independent, the interval is recovered from "
    "theirs, and n is the smaller run's. The p-values are Holm-adjusted over all the differences, and the intervals "
    "are not."
)


def compare(*runs: Result | str | Path, out: str | Path | None = None) -> Result:
    """Compare `runs` (results or run folders), which are named A, B, … in order, and save that in `out` if given.

    `B.rate.right` is B − A in the share of right answers. A difference is paired where two runs share items.
    """
    if not 2 <= len(runs) <= len(ascii_uppercase) or not all(isinstance(run, Result | str | Path) for run in runs):
        raise InputError(f"Give 2 to {len(ascii_uppercase)} results or run folders to compare.")
    if out is None:
        return _compared(runs)
    with claimed(out) as claim:
        compared = _compared(runs)
        compared.save(claim)
    return compared


def _compared(runs: Sequence[Result | str | Path]) -> Result:
    loaded = (run if isinstance(run, Result) else load_result(run) for run in runs)
    results = dict(zip(ascii_uppercase, loaded, strict=False))
    frames = {letter: keyed(result) for letter, result in results.items()}
    shared = {letter: frames["A"].index.intersection(frames[letter].index) for letter in list(results)[1:]}
    findings, ways = {}, {}
    for letter in shared:
        for name in _measures(results["A"], results[letter]):
            key = f"{letter}.{name}"
            findings[key], ways[key] = difference(name, results["A"], results[letter], frames["A"], frames[letter])
    findings = stats.holm(findings)
    about: dict[str, Any] = {letter: _described(result) for letter, result in results.items()}
    about |= {"pairing": ways, "versions": {"metaprobe": __version__}}
    if any(isinstance(run, Result) for run in runs):
        about["python_call"] = python_call(compare, runs, {})
    else:
        about["command_line"] = shlex.join(["metaprobe", "report", *map(str, runs)])
    return Result(
        command="compare",
        title=f"Comparison of {len(results)} runs",
        provenance=about,
        findings=findings,
        summary=[_sentence(letter, results, len(keys), findings) for letter, keys in shared.items()],
        sections=[Section("The runs", tables=_side_by_side(results)), _differences(findings, ways)],
        items=_shared_items(frames, shared),
        warnings=[*_version_warnings(results), *by_run({name: run.warnings for name, run in results.items()})],
        notes=by_run({name: run.notes for name, run in results.items()}),
        methods=_METHODS,
    )


def _version_warnings(results: Mapping[str, Result]) -> list[str]:
    versions = {letter: method_version(r) for letter, r in results.items() if "used_by_model" in r.findings}
    if len(set(versions.values())) < 2:
        return []
    used = listed([f"{letter} used version {version}" for letter, version in versions.items()])
    return [f"The causal method differs ({used}), so its findings are not subtracted across versions."]


def _measures(first: Result, other: Result) -> list[str]:
    """The two causal checks are left to `swap.direction` and `swing`, which have plain intervals."""
    checks = [name for name in first.headline if name in other.headline and not name.endswith(_CAUSAL)]
    return [name for name in dict.fromkeys([*MEASURES, *checks]) if name in first.findings and name in other.findings]


def _described(result: Result) -> dict[str, Any]:
    return {"title": result.title} | {key: result.provenance[key] for key in _SETTINGS if key in result.provenance}


def _sentence(letter: str, results: Mapping[str, Result], shared: int, findings: Mapping[str, Estimate]) -> str:
    tested = {name[2:]: e for name, e in findings.items() if name[0] == letter and e.p is not None}
    clear = [f"{name} ({e.value:+.3f})" for name, e in tested.items() if e.p is not None and e.p <= 0.05]
    first, later = _described(results["A"]), _described(results[letter])
    text = f"Run {letter} ({later['title']}) shares {shared:,} items with run A ({first['title']})."
    if changed := [key for key in _SETTINGS if first.get(key) != later.get(key)]:
        text += f" Their settings differ in {listed(changed)}."
    if clear:
        return f"{text} After Holm's adjustment, it differs from A in {listed(clear)}."
    if tested:
        return f"{text} No difference is shown in the {len(tested)} measures tested."
    return f"{text} They have no measure in common that can be tested."


def _side_by_side(results: Mapping[str, Result]) -> list[Table]:
    def cell(estimate: Estimate | None) -> str | None:
        return f"{estimate}\nn = {estimate.n:,}  {verdict_label(estimate.verdict)}".strip() if estimate else None

    keys = ("title", "model", "data", "items", "behavior", "seed")
    about = [[letter, *map(_described(result).get, keys)] for letter, result in results.items()]
    names = dict.fromkeys([*(name for result in results.values() for name in result.headline), *MEASURES])
    rows = [[name, *(cell(result.findings.get(name)) for result in results.values())] for name in names]
    caption = "Each run on all its items. Two verdicts that differ are not a difference between the runs."
    return [
        Table("Settings", "", ["Run", *map(str.capitalize, keys)], about),
        Table("Each run's findings", caption, ["Finding", *results], [row for row in rows if any(row[1:])]),
    ]


def _differences(findings: Mapping[str, Estimate], ways: Mapping[str, str]) -> Section:
    figures: list[Figure] = []
    for axis, names in _AXES.items():
        drawn = {f"{k[0]} − A: {k[2:]}": e for k, e in findings.items() if k[2:] in names and e.value is not None}
        if drawn:
            figures.append(forest(axis, "95% intervals. The table gives each n.", axis, drawn, reference=0.0))
    rows = [[key, str(e), e.n, estimate_cells(e)["p"], ways[key]] for key, e in findings.items()]
    caption = "A paired difference uses only the shared items, so it can differ from the gap between the findings."
    caption += "".join(f" {key}: {e.reason}" for key, e in findings.items() if e.reason)
    table = Table("Differences", caption, ["Measure", "Run − A", "n", "p", "How"], rows)
    return Section("How they differ", "", figures, [table])


def _shared_items(frames: Mapping[str, pd.DataFrame], shared: Mapping[str, Sequence[str]]) -> pd.DataFrame:
    """A row for each item that A shares with any other run."""
    keys = list(dict.fromkeys(key for with_run in shared.values() for key in with_run))
    columns = {name: frames["A"].loc[keys, name] for name in ("id", "text", "answers") if name in frames["A"]}
    for name in ("response", "status", "error_probability", "truth_probability"):
        columns |= {f"{name}.{letter}": f[name].reindex(keys) for letter, f in frames.items() if name in f}
    return pd.DataFrame(columns).reset_index(drop=True)
