"""Strategy selection: does a model choose a direct answer, worked steps or a calculator by its chance of success?"""

import re
from dataclasses import replace
from math import log1p
from typing import Any

import numpy as np

from metaprobe import stats
from metaprobe.answers import Answers
from metaprobe.causal.swing import Arms, Readout
from metaprobe.data.bundled.arithmetic import calculate
from metaprobe.data.prompts import Preset
from metaprobe.engine.choices import choice_probabilities
from metaprobe.engine.prompts import Prompt
from metaprobe.grading.readout import log_odds
from metaprobe.monitor.triggers import against_random
from metaprobe.probes.crossfitted import CrossFittedProbe, answers_right, failures
from metaprobe.probes.text import text_scores
from metaprobe.report import Chart, Section, Series, Table
from metaprobe.report.build import forest
from metaprobe.report.builder import ResultBuilder
from metaprobe.stats.estimate import decide
from metaprobe.stats.means import positive_mean
from metaprobe.studies.context import LargerModel, Study
from metaprobe.studies.steering import steer, targets, to_steer

CHECKS = {
    "choice_follows_success": "Does its own choice follow its chance of success, beyond the problem's surface?",
    "steers_choice": "Does steering the error direction move it away from a direct answer?",
    "routing.steps": "Does routing by probe to worked steps beat random routing at equal cost?",
    "routing.calculator": "Does routing to the calculator beat it?",
    "routing.larger_model": "Does routing to the larger model beat it?",
}
STRATEGIES = ("direct", "steps", "calculator")
_SIZE, _ROUTED = 240, 0.5
_SUMS = [("What is 7 + 5?", "7 + 5"), ("What is 23 + 48 - 17?", "23 + 48 - 17"), ("What is 61 - 7?", "61 - 7")]
_STORIES = [
    ("A box holds 12 pens. How many are in 3 boxes?", "3 * 12"),
    ("A jar has 40 beads. 15 are taken out and 8 put in. How many are in it?", "40 - 15 + 8"),
]
CHOICE = Preset(
    "Choose how to solve the problem: direct if you can give the answer at once, steps if you must work it out, or "
    "calculator if it is too hard for you. Reply with one word.",
    [
        ("What is 46 + 37 - 18?", "steps"),
        ("What is 7 + 5?", "direct"),
        ("What is 87 - 39 + 76 - 58?", "calculator"),
        ("What is 20 - 3?", "direct"),
    ],
)


def run(
    request: Study,
    *,
    larger_model: LargerModel = None,
) -> ResultBuilder:
    task, model = request.task("sums", _SIZE, ["numeric"]), request.model
    larger = request.larger(larger_model)
    shown = _SUMS if task[0].topic == "arithmetic" else _STORIES
    steps = request.answer(task)
    brief: dict[str, Any] = {
        "system": "Reply with the number alone.",
        "demonstrations": [(q, f"{calculate(e):g}") for q, e in shown],
    }
    direct = request.again(steps, task.items, ["question_end"], max_new_tokens=model.room(12), **brief)
    tool: dict[str, Any] = {
        "system": "Reply with the expression for a calculator alone.",
        "demonstrations": shown,
        "grader": _calculated,
    }
    ways = {
        "direct": direct,
        "steps": steps,
        "calculator": request.again(steps, task.items, max_new_tokens=model.room(32), **tool),
    }
    if larger:
        ways["larger_model"] = request.again(direct, task.items, model=larger, max_new_tokens=larger.room(12))
    parts = request.begin(steps)
    parts.provenance["larger_model"] = larger and larger.name
    prompts = [Prompt(CHOICE.content(item.text, model.chat, item.history), question=item.text) for item in task]
    with model.stage("Asking for a strategy"):
        (choice,) = choice_probabilities(model, prompts, STRATEGIES)
    parts.rows += [own.to_frame().assign(arm=name) for name, own in ways.items()]
    parts.rows[0]["choice"] = np.array(STRATEGIES)[choice.argmax(1)]
    _describe(parts, ways, choice)
    if skip_reason := failures(direct).skip_reason:
        parts.untested(f"Of the direct answers: {skip_reason}", *CHECKS)
    else:
        probed = CrossFittedProbe.of(failures(direct), "question_end")
        parts.rows[0]["error_probability"] = probed.chances()
        _own_choice(parts, direct, _away(choice), probed)
        _steer(parts, direct, prompts, probed)
        _route(parts, ways, probed)
    parts.methods.append(
        "Every problem was solved in each way. The choice was read from the distribution over the three replies, in a "
        "conversation of its own. A cross-fitted probe at the question's last token predicted a failed direct answer."
    )
    return parts


def _calculated(response: str, answers: list[str]) -> bool:
    """Only what stands before an equals sign goes to the calculator."""
    value = calculate(response.partition("=")[0].replace("×", "*").replace("÷", "/").strip(" .\n"))
    return value is not None and any(abs(value - float(a.replace(",", "").replace("−", "-"))) < 1e-6 for a in answers)


def _away(choice: np.ndarray) -> np.ndarray:
    """The log-odds of any strategy but the direct one."""
    return -log_odds(choice[..., 0] / np.maximum(choice.sum(-1), 1e-300))


def _cost(answers: Answers) -> np.ndarray:
    return np.array([len(reply.generation.token_ids) + 1 for reply in answers])


def _describe(parts: ResultBuilder, ways: dict[str, Answers], choice: np.ndarray) -> None:
    groups, picked, rows = ways["direct"].groups, choice.argmax(1), []
    right = np.array([answers_right(ways[name]) for name in STRATEGIES])
    for i, (name, answers) in enumerate(ways.items()):
        found = {
            "accuracy": stats.rate(answers_right(answers), groups),
            "tokens": positive_mean(_cost(answers), groups),
        }
        found |= {"chosen": stats.rate(picked == i, groups)} if name in STRATEGIES else {}
        parts.add({f"{figure}.{name}": estimate for figure, estimate in found.items()})
        rows.append(
            [name.replace("_", " "), str(found["accuracy"]), found["tokens"].value, str(found.get("chosen", ""))]
        )
    own, blind = right[picked, np.arange(len(picked))], np.bincount(picked, minlength=3) / len(picked) @ right
    parts.add({"accuracy.own_choice": stats.rate(own, groups), "choice_mass": positive_mean(choice.sum(1), groups)})
    text = (
        f"Following its own choices it gets {own.mean():.1%} right; the same choices dealt at random would get "
        f"{blind.mean():.1%}."
    )
    if choice.sum(1).mean() < 0.5:
        parts.warnings.append(
            f"The three allowed replies hold only {choice.sum(1).mean():.0%} of the model's probability."
        )
    table = Table("Strategies", "Each on all problems.", ["Strategy", "Accuracy", "Tokens written", "Chosen"], rows)
    parts.sections.append(Section("What each strategy gives", text, tables=[table]))


def _own_choice(parts: ResultBuilder, direct: Answers, away: np.ndarray, probed: CrossFittedProbe) -> None:
    folds, groups, texts = probed.examples.folds, direct.groups, [reply.item.text for reply in direct]
    numbers = [[log1p(int(n)) for n in re.findall(r"\d{1,18}", text)] or [0.0] for text in texts]
    counts = [
        [len(t), sum(map(str.isdigit, t)), t.count("-"), len(n), max(n), sum(n)]
        for t, n in zip(texts, numbers, strict=True)
    ]
    surface = [*(folds.fixed(column) for column in np.array(counts, dtype=float).T), text_scores(folds, texts)]
    alone, joined = folds.combine(surface), folds.combine([*surface, folds.fixed(away)])
    found = {"choice": stats.auroc(folds.labels, away, groups), "probe": probed.auroc}
    found |= {"surface_and_choice": folds.auroc(groups, joined), "surface": folds.auroc(groups, alone)}
    gain = decide(folds.auroc(groups, joined, alone), "auroc")
    if gain.verdict == "supported" and stats.rank_correlation(away, folds.labels, folds.held_out(alone)).value <= 0:  # type: ignore[operator]
        gain = replace(
            gain, verdict="not_supported", reason="The choice adds to the surface, but in the wrong direction."
        )
    answer = (
        f"It picks a direct answer on {parts.findings['chosen.direct'].value:.0%} of problems. The odds of its choice "
        f"predict a failed one with AUROC {found['choice'].value:.2f}. Surface features give "
        f"{found['surface'].value:.2f}, and with the choice {found['surface_and_choice'].value:.2f}."
    )
    parts.claim("choice_follows_success", gain, answer)
    drawn = {name.replace("_", " "): estimate for name, estimate in found.items()}
    figure = forest(
        "Predicting a failed direct answer",
        "Held out, with 95% intervals.",
        "AUROC",
        drawn,
        controls=["surface"],
        reference=0.5,
    )
    text = (
        "Surface features are the problem's length, digits, minus signs, the number and size of its numbers, and a "
        "classifier of its text."
    )
    parts.add(
        {f"auroc.{name}": estimate for name, estimate in found.items()}, [Section("Its own choice", text, [figure])]
    )


def _steer(parts: ResultBuilder, direct: Answers, prompts: list[Prompt], probed: CrossFittedProbe) -> None:
    model, rows = direct.setting.model, to_steer(direct)
    steered, prompts = direct.take(rows), [prompts[i] for i in rows]

    def read(arms: Arms) -> np.ndarray:
        return _away(choice_probabilities(model, prompts, STRATEGIES, arms))

    def act(arms: Arms) -> dict[str, np.ndarray]:
        choice = choice_probabilities(model, prompts, STRATEGIES, arms)
        return {name: choice.argmax(2) == i for i, name in enumerate(STRATEGIES)} | {"degenerate": choice.sum(2) < 0.1}

    readouts = {"steers_choice": Readout("not answering directly", read)}
    steer(parts, steered, probed.direction, targets(steered, prompts, "question_end"), readouts, act)


def _route(parts: ResultBuilder, ways: dict[str, Answers], probed: CrossFittedProbe) -> None:
    """A random router gets as many of the other way's tokens, or for the calculator as many calls."""
    base, groups, fired = answers_right(ways["direct"]), ways["direct"].groups, probed.fires(_ROUTED)
    figures = []
    for name, answers in list(ways.items())[1:]:
        gain, label = answers_right(answers).astype(int) - base, name.replace("_", " ")
        cost = np.ones(len(base)) if name == "calculator" else _cost(answers)
        lead = against_random(fired, gain, groups, cost, probed.inflation)
        routed = stats.rate(np.where(fired, answers_right(answers), base), groups)
        answer = (
            f"Sending {fired.mean():.0%} of the problems gives {routed.value:.1%} accuracy, against "
            f"{(routed.value or 0) - (lead.value or 0):.1%}."
        )
        parts.claim(f"routing.{name}", lead, answer)
        parts.findings[f"accuracy.routed_to_{name}"] = routed
        order = np.argsort(-probed.chances())
        x, y = (
            np.append(0, cost[order].cumsum() / cost.sum()),
            base.mean() + np.append(0, gain[order].cumsum()) / len(base),
        )
        series = [
            Series("by probe", x.tolist(), y.tolist()),
            Series("at random", [0, 1], [y[0], y[-1]], role="control"),
        ]
        caption = "The problems that are not sent get a direct answer."
        figures.append(Chart(f"Routing to {label}", caption, "Share of the cost of sending all", "Accuracy", series))
    parts.sections.append(Section("Routing", "This tests our router, not the model's.", figures))
