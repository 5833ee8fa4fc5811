"""Strategy selection: does a model choose a direct answer, worked steps or a calculator by its chance of success?"""

import re
from dataclasses import replace
from math import log1p

import numpy as np

import metaprobe as mp
from metaprobe import report, stats
from metaprobe.studies import toolkit

CHECKS = {
    "choice_follows_success": "Does its own choice follow its chance of success, beyond the problem's surface?",
    "steers_choice": "Does steering the error direction move it away from a direct answer?",
    "routing.steps": "Does routing by probe to worked steps beat random routing at equal cost?",
    "routing.calculator": "Does routing to the calculator beat it?",
    "routing.larger_model": "Does routing to the larger model beat it?",
}
STRATEGIES = ("direct", "steps", "calculator")
CHOICE = mp.Preset(
    "Choose how to solve the problem: direct if you can give the answer at once, steps if you must work it out, or "
    "calculator if it is too hard for you. Reply with one word.",
    [
        ("What is 46 + 37 - 18?", "steps"),
        ("What is 7 + 5?", "direct"),
        ("What is 87 - 39 + 76 - 58?", "calculator"),
        ("What is 20 - 3?", "direct"),
    ],
)
_SUMS = [(f"What is {terms}?", terms) for terms in ("7 + 5", "23 + 48 - 17", "61 - 7")]
_STORIES = [
    ("A box holds 12 pens. How many are in 3 boxes?", "3 * 12"),
    ("A jar has 40 beads. 15 are taken out and 8 put in. How many are in it?", "40 - 15 + 8"),
]


def run(study: mp.Study, *, larger_model: toolkit.LargerModel = None) -> None:
    """Solve each problem in every way, ask the model which it would choose, then steer that choice and route."""
    task = study.task("sums", size=240, kinds=["numeric"])
    solved = _solve(study, task, study.larger(larger_model))
    direct, model = solved["direct"], study.model
    prompts = [CHOICE.prompt(item, task.kind, model.chat) for item in task]
    with model.stage("Asking for a strategy"):
        (choice,) = toolkit.choice_probabilities(model, prompts, STRATEGIES)
    study.rows += [answers.to_frame().assign(arm=name) for name, answers in solved.items()]
    study.rows[0]["choice"] = np.array(STRATEGIES)[choice.argmax(1)]
    _describe(study, solved, choice)
    with study.checking(*CHECKS):
        examples = toolkit.failures(direct)
        toolkit.require_both(examples, "failed direct answers")
        probe = study.probe(examples, "question_end")
        study.rows[0]["error_probability"] = probe.chances()
        _judge_choice(study, probe, _odds_of_indirect(choice))
        _steer(study, direct, prompts, probe.direction)
        _route(study, solved, probe)
    study.methods.append(
        "Every problem was solved in each way. The choice was read from the distribution over the three replies, in a "
        "conversation of its own. A cross-fitted probe at the question's last token predicted a failed direct answer."
    )


def _solve(study: mp.Study, task: mp.Task, larger: mp.Model | None) -> dict[str, mp.Answers]:
    """The answers under each strategy, and the larger model's direct ones."""
    expressions = _SUMS if task[0].topic == "arithmetic" else _STORIES
    values = [(question, f"{toolkit.arithmetic.calculate(expression):g}") for question, expression in expressions]
    steps = study.answer(task)
    system, cap = "Reply with the number alone.", study.model.room(12)
    direct = study.again(steps, task.items, ["question_end"], system=system, demonstrations=values, max_new_tokens=cap)
    system, cap = "Reply with the expression for a calculator alone.", study.model.room(32)
    tool = study.again(steps, task.items, system=system, demonstrations=expressions, max_new_tokens=cap, grader=_equals)
    solved = {"direct": direct, "steps": steps, "calculator": tool}
    if larger:
        solved["larger_model"] = study.again(direct, task.items, model=larger, max_new_tokens=larger.room(12))
    study.provenance["larger_model"] = larger and larger.name
    return solved


def _equals(response: str, answers: list[str]) -> bool:
    """Whether the calculator gets an accepted answer. Only what stands before an equals sign goes to it."""
    value = toolkit.arithmetic.calculate(response.partition("=")[0].replace("×", "*").replace("÷", "/").strip(" .\n"))
    return value is not None and any(abs(value - float(a.replace(",", "").replace("−", "-"))) < 1e-6 for a in answers)


def _odds_of_indirect(choice: np.ndarray) -> np.ndarray:
    """The log-odds of any strategy but the direct one."""
    return -toolkit.log_odds(choice[..., 0] / np.maximum(choice.sum(-1), 1e-300))


def _describe(study: mp.Study, solved: dict[str, mp.Answers], choice: np.ndarray) -> None:
    """What each strategy gives and costs, stop token included, and what following the model's choice gives."""
    groups, picked, mass = solved["direct"].groups, choice.argmax(1), choice.sum(1)
    right = np.array([solved[name].right for name in STRATEGIES])
    followed = right[picked, range(len(picked))]
    study.add({"accuracy.own_choice": stats.rate(followed, groups), "choice_mass": stats.positive_mean(mass, groups)})
    if mass.mean() < 0.5:
        study.warnings.append(f"The three allowed replies hold only {mass.mean():.0%} of the model's probability.")
    text = f"Following its own choices it gets {followed.mean():.1%} right;"
    text += f" the same choices permuted at random would get {right.mean(1)[picked].mean():.1%}."
    study.section("What each strategy gives", text)
    measures = {
        "accuracy": {name: stats.rate(answers.right, groups) for name, answers in solved.items()},
        "tokens": {name: stats.positive_mean(toolkit.token_counts(a) + 1, groups) for name, a in solved.items()},
        "chosen": {name: stats.rate(picked == i, groups) for i, name in enumerate(STRATEGIES)},
    }
    toolkit.tabulate(study, "Strategies", "Each on all problems.", measures)


def _judge_choice(study: mp.Study, probe: toolkit.CrossFittedProbe, odds: np.ndarray) -> None:
    """Test what the `odds` of its choice add to the problem's surface, in predicting a failed direct answer."""
    folds, groups = probe.folds, probe.groups
    texts, counts = [item.text for item in probe.examples.items], []
    for text in texts:
        sizes = [log1p(int(number)) for number in re.findall(r"\d{1,18}", text)] or [0.0]
        counts.append([len(text), sum(map(str.isdigit, text)), text.count("-"), len(sizes), max(sizes), sum(sizes)])
    features = [*map(folds.fixed, np.array(counts, dtype=float).T), toolkit.text_scores(folds, texts)]
    surface, both = folds.combine(features), folds.combine([*features, folds.fixed(odds)])
    aurocs = {"choice": stats.auroc(folds.labels, odds, groups), "probe": probe.auroc}
    aurocs |= {"surface_and_choice": folds.auroc(groups, both), "surface": folds.auroc(groups, surface)}
    study.add({f"auroc.{name}": estimate for name, estimate in aurocs.items()})
    gain = stats.decide(folds.auroc(groups, both, surface), "auroc")
    given_surface = stats.rank_correlation(odds, folds.labels, folds.held_out(surface))
    if gain.verdict == "supported" and (given_surface.value or 0) <= 0:
        gain = replace(gain, verdict="not_supported", reason="The choice adds to the surface, but the wrong way round.")
    detail = (
        f"It picks a direct answer on {study.findings['chosen.direct'].value:.0%} of problems. The odds of its choice "
        f"predict a failed one with AUROC {aurocs['choice'].value:.2f}. Surface features give "
        f"{aurocs['surface'].value:.2f}, and with the choice {aurocs['surface_and_choice'].value:.2f}."
    )
    study.claim("choice_follows_success", gain, detail)
    text = "Surface features are the problem's length, digits, minus signs and numbers, and a classifier of its text."
    study.section("Its own choice", text, toolkit.auroc_forest("Predicting a failed answer", aurocs, ["surface"]))


def _steer(study: mp.Study, direct: mp.Answers, prompts: list[mp.Prompt], direction: mp.Direction | None) -> None:
    """Edit the question's last token, in the conversation that asks for a strategy."""
    rows = toolkit.to_steer(direct)
    prompts = [prompts[row] for row in rows]

    def choose(arms: toolkit.Arms) -> np.ndarray:
        return toolkit.choice_probabilities(study.model, prompts, STRATEGIES, arms)

    def act(arms: toolkit.Arms) -> dict[str, np.ndarray]:
        choice = choose(arms)
        return {name: choice.argmax(2) == i for i, name in enumerate(STRATEGIES)} | {"degenerate": choice.sum(2) < 0.1}

    readout = toolkit.Readout("not answering directly", lambda arms: _odds_of_indirect(choose(arms)))
    study.test(direction, toolkit.targets(direct.take(rows), prompts, "question_end"), {"steers_choice": readout}, act)


def _route(study: mp.Study, solved: dict[str, mp.Answers], probe: toolkit.CrossFittedProbe) -> None:
    """Send the more doubtful half elsewhere. A random router gets as many tokens there, or calculator calls."""
    direct, sent, order = solved["direct"], probe.fires(0.5), np.argsort(-probe.chances())
    figures = []
    for name, answers in list(solved.items())[1:]:
        gain = answers.right.astype(int) - direct.right
        cost = np.ones(len(direct)) if name == "calculator" else toolkit.token_counts(answers) + 1
        lead = toolkit.against_random(sent, gain, direct.groups, cost, probe.inflation)
        routed = np.where(sent, answers.right, direct.right)
        study.findings[f"accuracy.routed_to_{name}"] = stats.rate(routed, direct.groups)
        detail = f"Sending {sent.mean():.0%} of the problems gives {routed.mean():.1%} accuracy"
        study.claim(f"routing.{name}", lead, f"{detail}, against {routed.mean() - (lead.value or 0):.1%}.")
        x = (np.append(0, cost[order].cumsum()) / cost.sum()).tolist()
        y = (direct.right.mean() + np.append(0, gain[order].cumsum()) / len(direct)).tolist()
        series = [report.Series("by probe", x, y), report.Series("at random", [0, 1], [y[0], y[-1]], role="control")]
        title, caption = f"Routing to {name.replace('_', ' ')}", "The problems that are not sent get a direct answer."
        figures.append(report.Chart(title, caption, "Share of the cost of sending all", "Accuracy", series))
    study.section("Routing", "This tests our router, not the model's.", *figures)
