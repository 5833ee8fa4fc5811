"""The audit's check of use, on several models and behaviours. The other checks are skipped, to save time."""

import argparse
from pathlib import Path
from typing import Any

import pandas as pd
from common import cell, finished

import metaprobe as mp
from metaprobe import provenance
from metaprobe.answers import prompt_places
from metaprobe.causal import use_views
from metaprobe.causal.decision import CHECKS
from metaprobe.causal.design import Design
from metaprobe.causal.use import UseTest, locate_and_test
from metaprobe.commands.screening import screen
from metaprobe.grading.behaviors import as_behavior
from metaprobe.guesses import not_demonstrated
from metaprobe.probes.fit import reply_findings
from metaprobe.studies import selection
from metaprobe.studies.options import Reading

SMALL, LARGE = (f"HuggingFaceTB/SmolLM2-{size}-Instruct" for size in ("360M", "1.7B"))
OLMO = "allenai/OLMo-2-0425-1B-Instruct"
PLANS = {
    "360M-hedging": (SMALL, "hedging", None),
    "360M-stopping": (SMALL, "stopping", None),
    "1.7B-refusal": (LARGE, "refusal", 400),
    "1.7B-hedging": (LARGE, "hedging", 400),
    "OLMo-refusal": (OLMO, "refusal", 400),
    "OLMo-hedging": (OLMO, "hedging", 400),
    "OLMo-popqa": (OLMO, "refusal", 600),
}


def bare_popqa(data: Path, runs: Path) -> Path:
    """PopQA as a file of questions and answers alone, so that no subject or topic is given."""
    runs.mkdir(parents=True, exist_ok=True)
    rows = pd.read_json(data / "popqa/popqa.json")[["question", "possible_answers"]]
    rows.to_csv(runs / "popqa.csv", header=["question", "answers"], index=False)
    return runs / "popqa.csv"


def decide_use(
    model: mp.Model, data: Any, behavior: str, limit: int | None = None, seed: int = 0
) -> tuple[UseTest, mp.Result]:
    """The steps of `mp.audit` on which `used_by_model` rests, and their result."""
    task = selection.to_test(data, None, Reading(limit=limit, seed=seed))
    with model.stage("Testing use"):
        trial = screen(model, task, behavior, seed, {})
        answers = mp.answer(
            model,
            task,
            behavior=behavior,
            seed=seed,
            record=[*prompt_places(task), "last", "response"],
            **trial.options,
        )
        answers = not_demonstrated(answers)
        test = locate_and_test(answers, Design(behavior, seed=seed), model.layers())
    return test, mp.Result(
        command="steer",
        title=f"Use of the error signal for {behavior} by {model.name}",
        provenance=provenance.of_answers(answers) | test.describe() | trial.describe(),
        findings=test.findings | reply_findings(answers),
        summary=list(use_views.sentences(test, answers).values()),
        sections=use_views.sections(test),
        items=pd.concat([use_views.with_best_guesses(answers.to_frame(), answers), *use_views.item_rows(test)]),
        warnings=[*answers.warnings, *trial.warnings, *test.warnings],
        notes=answers.notes,
        headline=CHECKS,
    )


def print_use(results: dict[str, mp.Result]) -> None:
    """In Markdown, a row for each result."""
    names = ("swap.gap", "swap.full", "swap.direction", "mediated_share")
    header = ["run", "right, wrong, refused", "layers", "pairs", *(f"`{name}`" for name in names), "best control"]
    print("\n|", " | ".join([*header, "`used_by_model`"]), "|\n" + "|---" * (len(header) + 1) + "|")
    for label, result in results.items():
        about, statuses = result.provenance, result.items.query("arm == 'clean'").status
        counts = ", ".join(str((statuses == status).sum()) for status in ("right", "wrong", "refused"))
        controls = [result["swap.random_position"].value]
        controls += [result[f"swap.{kind}"].high for kind in ("random_direction", "shuffled_label")]
        cells = [label, counts, f"{about['band'][0]}-{about['band'][-1]}", str(about["pairs"])]
        cells += [*(cell(result, name) for name in names), f"{max(controls):.2f}", result["used_by_model"].verdict]
        print("|", " | ".join(cells), "|")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=Path, default="runs", help="Runs are saved here, and finished ones reused.")
    parser.add_argument("--data", type=Path, default="benchmarks", help="The folder that holds popqa/popqa.json.")
    parser.add_argument("plans", nargs="*", help=f"Some of: {', '.join(PLANS)}. By default, all.")
    flags = parser.parse_args()
    results = {}
    for name in flags.plans or PLANS:
        model, behavior_name, limit = PLANS[name]
        behavior = as_behavior(behavior_name)
        if not finished(flags.runs / name):
            data = bare_popqa(flags.data, flags.runs) if name.endswith("popqa") else Design(behavior).default_data
            decide_use(mp.load(model), data, behavior, limit)[1].save(flags.runs / name)
        results[name] = mp.load_result(flags.runs / name)
        results[name].print()
    print_use(results)
