"""Runs that differ only in their seed, gathered under a name that says how they differ from the rest."""

import json
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from metaprobe.explore.differences import skip_reason
from metaprobe.report import Result
from metaprobe.report.codec import plain
from metaprobe.report.text import answer_word, listed, short_name, shortened
from metaprobe.stats.estimate import Estimate, inconclusive, undefined
from metaprobe.stats.seeds import pool

_RECORDED = (
    *("model", "revision", "data", "test_data", "behavior", "dtype", "quantize", "quantization"),
    *("system", "grader", "method_version", "fingerprint"),
)
_CHANGE_NOTHING = ("seed", "model", "data", "cache", "device", "device_map", "distributed", "trust_remote_code")


@dataclass(frozen=True)
class Condition:
    """`runs` are by their letters in the comparison. No two have the same seed."""

    name: str
    runs: Mapping[str, Result]

    @property
    def first(self) -> Result:
        return next(iter(self.runs.values()))

    @property
    def letters(self) -> dict[Any, str]:
        """By seed."""
        return {run.provenance.get("seed"): letter for letter, run in self.runs.items()}

    def run_name(self, letter: str) -> str:
        seed = self.runs[letter].provenance.get("seed")
        return self.name if len(self.runs) == 1 else f"{self.name}, seed {seed}"

    def estimates(self, finding: str) -> list[Estimate]:
        """At each seed, or none unless every run has this finding."""
        having = [run[finding] for run in self.runs.values() if finding in run.findings]
        return having if len(having) == len(self.runs) else []

    def flips(self, finding: str) -> str | None:
        """The answer at each seed, if the seeds give different verdicts."""
        if len({estimate.verdict for estimate in self.estimates(finding)}) < 2:
            return None
        answers = {seed: answer_word(self.runs[letter][finding]).lower() for seed, letter in self.letters.items()}
        return listed([f"“{answer}” at seed {seed}" for seed, answer in answers.items()])

    def pooled(self, finding: str) -> Estimate | None:
        """The mean over seeds, which has a verdict only if every seed gave it: each had its own controls to pass."""
        if len(estimates := self.estimates(finding)) < 2:
            return estimates[0] if estimates else None
        for run in self.runs.values():  # each seed chooses its own steering strength, for one
            if reason := skip_reason(finding, self.first, run):
                return undefined(reason)
        if flips := self.flips(finding):
            return inconclusive(pool(estimates), f"The verdict flips between seeds: {flips}.")
        qualifiers = {estimate.qualifier for estimate in estimates}
        qualifier = qualifiers.pop() if len(qualifiers) == 1 else None
        return replace(pool(estimates), verdict=estimates[0].verdict, qualifier=qualifier)


def gather(results: Mapping[str, Result]) -> list[Condition]:
    """In the order of each one's first run. A repeat at the same seed is a condition of its own."""
    gathered: dict[tuple[str, int], dict[str, Result]] = {}
    repeats: Counter[tuple[str, str]] = Counter()
    for letter, result in results.items():
        key, seed = json.dumps(_settings(result), sort_keys=True), str(result.provenance.get("seed"))
        gathered.setdefault((key, repeats[key, seed]), {})[letter] = result
        repeats[key, seed] += 1
    groups = list(gathered.values())
    names = _names([_settings(next(iter(runs.values()))) for runs in groups])
    conditions = []
    for name, runs in zip(names, groups, strict=True):
        letter = next(iter(runs))
        conditions.append(
            Condition(f"{name} (run {letter})" if name and names.count(name) > 1 else name or letter, runs)
        )
    return conditions


def _settings(result: Result) -> dict[str, Any]:
    """All that decides a run's findings, but for its seed."""
    about = plain(result.provenance)
    options = about["options"] if isinstance(about.get("options"), dict) else {}
    settings = {key: about.get(key) for key in _RECORDED} | {"command": result.command}
    if not options:  # the size of the sample then stands in for its options
        return settings | {"items": about.get("items")}
    settings["source"] = options.get("data", about.get("data"))  # files in two folders can share a name
    return settings | {key: value for key, value in options.items() if key not in _CHANGE_NOTHING}


def _names(settings: Sequence[Mapping[str, Any]]) -> list[str]:
    """Each one's model, and then whichever settings are needed to tell them apart."""
    models = [str(each["model"] or "") for each in settings]
    short = len(set(map(short_name, models))) == len(set(models))
    names = [short_name(model) if short else model for model in models]
    for key in dict.fromkeys(key for each in settings for key in each if key not in ("model", "fingerprint")):
        values = [shortened(str("default" if each.get(key) is None else each[key]), 40) for each in settings]
        if len(set(zip(names, values, strict=True))) > len(set(names)):
            label = "" if key in ("data", "command", "behavior") else f"{key} "
            names = [f"{name}, {label}{value}".removeprefix(", ") for name, value in zip(names, values, strict=True)]
    return names
