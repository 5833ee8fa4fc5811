"""Strategy selection: does a model choose between answering unaided and getting help by its chance of success?

The choice is tested on the bundled facts and our router on the bundled sums. With --data, both run on that, the router
only if it is numeric.
"""

from typing import Any

import numpy as np

import metaprobe as mp
from metaprobe import report, stats
from metaprobe.studies import toolkit

_AT_RANDOM = "random routing at equal cost; it must also beat not routing"
CHECKS = {
    "choice_follows_success": toolkit.checks.beyond_text(
        "Does it ask for help where it would fail, beyond what the text shows?", "ask for help where it would fail"
    ),
    "readable": toolkit.checks.beyond_text("As it chooses, can a probe tell that it would fail unaided?"),
    "used_by_model": toolkit.checks.swapping("Does it use that signal to choose?", "use an error direction to choose"),
    "steers_choice": toolkit.checks.steers("Does steering the error direction make it ask for help?"),
    "routing.steps": toolkit.checks.accuracy_gain(
        "Does it help to route problems by the probe to worked steps?", _AT_RANDOM
    ),
    "routing.calculator": toolkit.checks.accuracy_gain("Does it help to route them to a calculator?", _AT_RANDOM),
    "routing.larger_model": toolkit.checks.accuracy_gain("Does it help to route them to the larger model?", _AT_RANDOM),
}
SIZE = 600
# A small model says Yes to any question about a familiar name. Asking both ways round cancels that.
LOOKING_UP = (
    "You may answer from memory or look it up. Looking up is slow, and guessing is worse.",
    "Will you answer from memory?",
    "Do you need to look it up?",
)
CALCULATING = (
    "You may answer in your head or use a calculator. That is slow, and guessing is worse.",
    "Will you answer in your head?",
    "Do you need the calculator?",
)
_REPLIES = [("Yes", "No"), ("No", "Yes")]  # to each of the two questions: unaided, and with help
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


def run(study: mp.Study, *, larger_model: toolkit.LargerModel = None, secondary: toolkit.Secondary = True) -> None:
    """Have the model answer unaided, ask whether it wants help, and test what that choice follows. Then route."""
    task = study.task("facts", SIZE)
    numeric = task.kind == "numeric"
    routed = task if numeric else study.task("sums", 240) if study.data is None else None
    larger = study.larger(larger_model) if routed and secondary else None
    unaided = study.answer(task, **(_directly(study, task) if numeric else {}))
    study.rows.append(unaided.to_frame())
    study.methods.append(
        "The model answered unaided. In a conversation of its own it was asked whether it would do so, and whether it "
        "needed help; its choice is the mean log-odds of help over those two questions."
    )
    with study.checking(
        "choice_follows_success", "readable", "used_by_model", *(["steers_choice"] if secondary else [])
    ):
        _own_choice(study, unaided, CALCULATING if numeric else LOOKING_UP, secondary)
    if routed and secondary:
        solved = _solve(study, routed, larger)
        study.rows += [answers.to_frame().assign(arm=name) for name, answers in solved.items()]
        _describe(study, solved)
        with study.checking(*(f"routing.{name}" for name in list(solved)[1:])):
            _route(study, solved, study.probe(solved["direct"], "question_end"))


def _own_choice(study: mp.Study, unaided: mp.Answers, wording: tuple[str, ...], steer: bool) -> None:
    """Claim what can be read as it chooses, whether its choice follows success, and whether that signal drives it."""
    model, kind, (system, *questions) = study.model, unaided.setting.task.kind, wording

    def show(reply: mp.Reply) -> toolkit.Demonstrations:
        way = toolkit.stable_seed(reply.item.id) % 2
        return [
            (
                f"{toolkit.bare_question(reply, unaided)}\n{questions[way]}",
                _REPLIES[way][reply.reading.status != "right"],
            )
        ]

    def offer_under(shown: toolkit.Demonstrations, answers: mp.Answers) -> toolkit.Offer:
        preset, asked = mp.Preset(system, shown), list(zip(answers, toolkit.contexts(answers), strict=True))

        def prompt(item: mp.Item, history: Any, question: str) -> mp.Prompt:
            return toolkit.marked(
                preset.content(f"{toolkit.question_text(item, kind)}\n{question}", model.chat, history), item
            )

        return toolkit.Offer(model, [[prompt(r.item, history, q) for r, history in asked] for q in questions], _REPLIES)

    shown, groups = toolkit.invite(study, unaided, show, lambda *given: offer_under(*given).odds())
    answers = unaided.where(reply.group not in groups for reply in unaided)
    offer = offer_under(shown, answers)
    # The two questions share every token up to the item's last.
    cases = toolkit.Cases.of(answers, offer.prompts[0], offer.read, ["subject", "question_end"])
    probe, text = toolkit.probe_cases(study, cases), toolkit.surface(answers)
    scores = {"choice": np.where(cases.odds > 0, "help", "unaided"), "error_probability": probe.chances()}
    study.rows[0] = study.rows[0].merge(answers.to_frame()[["id"]].assign(**scores), how="left")
    toolkit.claim_readable(study, probe, text)
    study.add({"auroc.probe": probe.auroc, "auroc.surface": study.findings["readable.baselines"]})

    offer.require_replies(study)
    toolkit.require_both_choices(study, cases.odds > 0, answers.groups, "asks for help")
    toolkit.claim_follows(study, "choice_follows_success", answers, cases.odds, text, "Its choice")
    for old, part in {"choice": "alone", "surface_and_choice": "together"}.items():
        study.findings[f"auroc.{old}"] = study.findings[f"choice_follows_success.{part}"]
    with study.checking("used_by_model"):
        study.swap(cases, "asking for help")
    if steer:
        _steer(study, answers, offer, probe.direction_at(["question_end"]))


def _steer(study: mp.Study, answers: mp.Answers, offer: toolkit.Offer, direction: mp.Direction | None) -> None:
    """Edit the question's last token, in the conversations that offer the choice."""
    rows = toolkit.to_steer(answers)

    def act(arms: toolkit.Arms) -> dict[str, np.ndarray]:
        return {"help": offer.read(rows, arms) > 0, "degenerate": offer.probabilities(rows, arms).sum(3).mean(0) < 0.1}

    targets = toolkit.targets(answers.take(rows), [offer.prompts[0][row] for row in rows], "question_end")
    readout = toolkit.Readout("asking for help", lambda arms: offer.read(rows, arms))
    study.test(direction, targets, {"steers_choice": readout}, act)


def _expressions(task: mp.Task) -> list[tuple[str, str]]:
    return _SUMS if task[0].topic == "arithmetic" else _STORIES


def _directly(study: mp.Study, task: mp.Task) -> dict[str, Any]:
    """Options that ask for a number with no working."""
    values = [(question, f"{toolkit.arithmetic.calculate(terms):g}") for question, terms in _expressions(task)]
    return {"system": "Reply with the number alone.", "demonstrations": values, "max_new_tokens": study.model.room(12)}


def _solve(study: mp.Study, task: mp.Task, larger: mp.Model | None) -> dict[str, mp.Answers]:
    """The answers under each strategy, and the larger model's direct ones."""
    steps = study.answer(task)
    direct = study.again(steps, task.items, ["question_end"], **_directly(study, task))
    system, cap = "Reply with the expression for a calculator alone.", study.model.room(32)
    shown = _expressions(task)
    tool = study.again(steps, task.items, system=system, demonstrations=shown, max_new_tokens=cap, grader=_equals)
    solved = {"direct": direct, "steps": steps, "calculator": tool}
    if larger:
        solved["larger_model"] = study.again(direct, task.items, model=larger, max_new_tokens=larger.room(12))
    study.provenance["larger_model"] = larger and larger.name
    return solved


def _equals(response: str, answers: list[str]) -> bool:
    """Whether the calculator gets an accepted answer. Only what stands before an equals sign goes to it."""
    value = toolkit.arithmetic.calculate(response.partition("=")[0].replace("×", "*").replace("÷", "/").strip(" .\n"))
    return value is not None and any(abs(value - float(a.replace(",", "").replace("−", "-"))) < 1e-6 for a in answers)


def _describe(study: mp.Study, solved: dict[str, mp.Answers]) -> None:
    """What each strategy gives and costs, stop token included, and what the model's pick among the three gives."""
    prompts = [CHOICE.prompt(reply.item, "numeric", study.model.chat) for reply in solved["direct"]]
    with study.model.stage("Asking for a strategy"):
        (choice,) = toolkit.choice_probabilities(study.model, prompts, STRATEGIES)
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
