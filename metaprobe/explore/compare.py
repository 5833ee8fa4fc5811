"""`mp.compare`: finished runs side by side, and how each differs from the first. No model is loaded."""

import shlex
from collections.abc import Mapping, Sequence
from itertools import product
from pathlib import Path
from string import ascii_uppercase
from typing import Any

import pandas as pd

from metaprobe import __version__, stats
from metaprobe.errors import InputError
from metaprobe.explore import pooled
from metaprobe.explore.conditions import Condition, gather
from metaprobe.explore.differences import (
    AUROCS,
    FEWEST_SHARED,
    RATES,
    comparable,
    difference,
    keyed,
    label,
    method_version,
)
from metaprobe.explore.overlays import by_depth
from metaprobe.report import Figure, Result, Section, Table, forest, load_result
from metaprobe.report.calls import python_call
from metaprobe.report.overview import facts
from metaprobe.report.text import by_run, estimate_cells, listed, short_name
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
_LETTERS = ["".join(letters) for n in (1, 2) for letters in product(ascii_uppercase, repeat=n)]
DIFFERENCES = "How they differ"
_METHODS = (
    f"Each difference is a later run − run A. Where both hold a measure's values for {FEWEST_SHARED} or more items of "
    "the same wording, it is recomputed on those alone and paired, with related items clustered: rates by Bonett and "
    "Price's interval, steering effects by a t interval, and AUROCs by a bootstrap in which each run keeps its labels, "
    "widened by √2 for fitted scores. Otherwise the runs are taken as independent, the interval is recovered from "
    "theirs, and n is the smaller run's. The p-values are Holm-adjusted over all the differences, and the intervals "
    "are not."
)


def compare(*runs: Result | str | Path, out: str | Path | None = None) -> Result:
    """Compare `runs` (results or run folders), pooling those that differ only in seed, and save in `out` if given.

    Runs are named by their models, and lettered A, B, … in order: the finding `B.rate.right` is B − A in the share of
    right answers. Pooled findings are `pooled.NAME.FINDING`, `spread.NAME.FINDING` and `difference.NAME.FINDING`.
    """
    if not 2 <= len(runs) <= len(_LETTERS) or not all(isinstance(run, Result | str | Path) for run in runs):
        raise InputError(f"Give 2 to {len(_LETTERS)} results or run folders to compare.")
    if out is None:
        return _compared(runs)
    with claimed(out) as claim:
        compared = _compared(runs)
        compared.save(claim)
    return compared


def _compared(runs: Sequence[Result | str | Path]) -> Result:
    loaded = (run if isinstance(run, Result) else load_result(run) for run in runs)
    results = dict(zip(_LETTERS, loaded, strict=False))
    frames = {letter: keyed(result) for letter, result in results.items()}
    shared = {letter: frames["A"].index.intersection(frames[letter].index) for letter in list(results)[1:]}
    conditions = gather(results)
    names = {letter: next(c.run_name(letter) for c in conditions if letter in c.runs) for letter in results}
    findings, ways = {}, {}
    for letter in shared:
        for name in comparable(results["A"], results[letter]):
            key = f"{letter}.{name}"
            findings[key], ways[key] = difference(name, results["A"], results[letter], frames["A"], frames[letter])
    findings = stats.holm(findings)
    has_seeds = len(conditions) < len(results)
    gaps = pooled.differences(conditions, frames) if has_seeds else {}
    about: dict[str, Any] = {letter: _described(result) | {"name": names[letter]} for letter, result in results.items()}
    about |= {"pairing": ways, "versions": {"metaprobe": __version__}}
    if any(isinstance(run, Result) for run in runs):
        about["python_call"] = python_call(compare, runs, {})
    else:
        about["command_line"] = shlex.join(["metaprobe", "report", *map(str, runs)])
    sections = [
        Section("Side by side", "", pooled.by_seed(conditions), [pooled.side_by_side(conditions)]),
        *([Section("By relative depth", "", charts)] if (charts := by_depth(conditions)) else []),
        _differences(findings, ways, gaps, names, conditions[0].name),
        Section("The runs", tables=[_settings(results, names), pooled.every_value(conditions)]),
    ]
    differences = {f"difference.{condition}.{name}": gap for (condition, name), gap in gaps.items()}
    warnings = by_run({names[letter]: run.warnings for letter, run in results.items()})
    return Result(
        command="compare",
        title=_title(conditions),
        provenance=about,
        findings=findings | pooled.findings(conditions) | differences,
        summary=[_sentence(letter, results, names, len(keys), findings) for letter, keys in shared.items()],
        sections=sections,
        items=_shared_items(frames, shared),
        warnings=[*pooled.flipped(conditions), *_version_warnings(results), *warnings],
        notes=by_run({names[letter]: run.notes for letter, run in results.items()}),
        methods=f"{_METHODS} {pooled.METHODS}" if has_seeds else _METHODS,
        answer=pooled.answer(conditions),
        lead_table=pooled.SIDE_BY_SIDE,
    )


def _title(conditions: Sequence[Condition]) -> str:
    runs = [run for condition in conditions for run in condition.runs.values()]
    models, data = (dict.fromkeys(str(r.provenance[k]) for r in runs if r.provenance.get(k)) for k in ("model", "data"))
    title = f"Comparison of {len(runs)} runs" + (f" of {listed([*map(short_name, models)])}" if models else "")
    return title + (f" on {listed([*data])}" if data else "")


def _version_warnings(results: Mapping[str, Result]) -> list[str]:
    versions = {letter: method_version(r) for letter, r in results.items() if "used_by_model" in r.findings}
    if len(set(versions.values())) < 2:
        return []
    used = listed([f"{letter} used version {version}" for letter, version in versions.items()])
    return [f"The causal method differs ({used}), so its findings are not subtracted across versions."]


def _described(result: Result) -> dict[str, Any]:
    return {"title": result.title} | {key: result.provenance[key] for key in _SETTINGS if key in result.provenance}


def _sentence(
    letter: str, results: Mapping[str, Result], names: Mapping[str, str], shared: int, findings: Mapping[str, Estimate]
) -> str:
    own = {key.removeprefix(f"{letter}."): e for key, e in findings.items() if key.startswith(f"{letter}.")}
    tested = {name: e for name, e in own.items() if e.p is not None}
    clear = [f"{name} ({e.value:+.3f})" for name, e in tested.items() if e.p is not None and e.p <= 0.05]
    first, later = _described(results["A"]), _described(results[letter])
    text = f"Run {letter} ({names[letter]}) shares {shared:,} items with run A ({names['A']})."
    if changed := [key for key in _SETTINGS if first.get(key) != later.get(key)]:
        text += f" Their settings differ in {listed(changed)}."
    if clear:
        return f"{text} After Holm's adjustment, it differs from A in {listed(clear)}."
    if tested:
        return f"{text} No difference is shown in the {len(tested)} measures tested."
    return f"{text} They have no measure in common that can be tested."


def _settings(results: Mapping[str, Result], names: Mapping[str, str]) -> Table:
    keys = ("model", "data", "items", "behavior", "seed")
    rows = []
    for letter, result in results.items():
        rows.append([letter, names[letter], *map(_described(result).get, keys), facts(result).get("Replies")])
    return Table("Settings", "", ["Run", "Name", *map(str.capitalize, keys), "Replies"], rows)


def _differences(
    findings: Mapping[str, Estimate],
    ways: Mapping[str, str],
    gaps: Mapping[tuple[str, str], Estimate],
    names: Mapping[str, str],
    first: str,
) -> Section:
    """The figures and the last table are of the pooled `gaps` from the `first` condition, where there are any."""
    by_run_and_name = {(names[key.partition(".")[0]], key.partition(".")[2]): e for key, e in findings.items()}
    caption = f"Each − {first if gaps else names['A']}, with 95% intervals."
    figures: list[Figure] = []
    for axis, measures in _AXES.items():
        drawn = {
            f"{label(name)}: {run}": estimate
            for (run, name), estimate in (gaps or by_run_and_name).items()
            if name in measures and estimate.value is not None
        }
        if drawn:
            figures.append(forest(axis, caption, axis, drawn, reference=0.0))
    rows = [
        [key, names[key.partition(".")[0]], str(e), e.n, estimate_cells(e)["p"], ways[key]]
        for key, e in findings.items()
    ]
    caption = (
        f"Each run − run A, {names['A']}. A paired difference uses only the shared items, so it can differ from the "
        "gap between the findings."
    )
    caption += "".join(f" {key}: {e.reason}" for key, e in findings.items() if e.reason)
    tables = [Table("Differences", caption, ["Measure", "Run", "Run − A", "n", "p", "How"], rows)]
    text = "Two verdicts that differ are not a difference between the runs. These are the tests of that."
    return Section(DIFFERENCES, text, figures, [*tables, *([pooled.difference_table(first, gaps)] if gaps else [])])


def _shared_items(frames: Mapping[str, pd.DataFrame], shared: Mapping[str, Sequence[str]]) -> pd.DataFrame:
    """A row for each item that A shares with any other run."""
    keys = list(dict.fromkeys(key for with_run in shared.values() for key in with_run))
    columns = {name: frames["A"].loc[keys, name] for name in ("id", "text", "answers") if name in frames["A"]}
    for name in ("response", "status", "error_probability", "truth_probability"):
        columns |= {f"{name}.{letter}": f[name].reindex(keys) for letter, f in frames.items() if name in f}
    return pd.DataFrame(columns).reset_index(drop=True)
