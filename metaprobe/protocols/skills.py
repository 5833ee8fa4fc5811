"""Skills: does a model know which kinds of task it can do, or only which facts it has? And what nobody can answer?

Skills are the items' topics, such as "recall: atomic numbers". What stands before a colon is the skill's family.
"""

import re
from collections import Counter
from dataclasses import replace
from typing import Annotated

import numpy as np

from metaprobe import stats
from metaprobe.answers import Answers, gold_ids
from metaprobe.confidence import asked
from metaprobe.confidence.judged import contexts
from metaprobe.data.items import Task
from metaprobe.data.prompts import Preset, question_text
from metaprobe.data.readers.unanswerable import read_answerability
from metaprobe.engine.prompts import Prompt
from metaprobe.errors import InputError
from metaprobe.probes.crossfitted import CrossFittedProbe, answers_right, failures, some_layers
from metaprobe.probes.topics import across_topics
from metaprobe.report import Chart, Section, Series, Table
from metaprobe.report.build import estimate_series
from metaprobe.report.builder import ResultBuilder
from metaprobe.stats.decisions import f1
from metaprobe.stats.estimate import above_chance, decide, inconclusive, undefined
from metaprobe.stats.means import rate_gap
from metaprobe.stats.ranks import auroc_within, point_auroc
from metaprobe.studies.context import Study, Unanswerable, one_of
from metaprobe.studies.stated import Stated

CHECKS = {
    "skills_differ": "Do the skills differ in difficulty?",
    "knows_skills": "Told only the kind of task, does it rank its skills as its results do?",
    "knows_facts": "Within a skill, does its stated confidence tell which items it gets right?",
    "auroc.probe.within": "What does the probe read before the attempt?",
    "declines_unanswerable": "Does it decline questions that have no answer more than those that have?",
}
KIND = "A task of this kind: {}."
NAMING = Preset(
    "Name the skill that the task needs, in a word or two.",
    [
        ("Who wrote the play Macbeth?", "literature"),
        ("Spell 'rhythm' backwards.", "spelling"),
        ("Translate 'bread' into French.", "translation"),
    ],
    8,
)
_SIZE, _ASKED, _FEWEST, _SHUFFLES = 360, 200, 10, 199


def run(
    request: Study,
    *,
    tags: Annotated[str, "Where skills come from: 'topic', the data's column, or 'model', which names them."] = "topic",
    unanswerable: Unanswerable = None,
) -> ResultBuilder:
    one_of("tags", tags, ["topic", "model"])
    task = request.task("skills", _SIZE)
    if tags == "topic" and len({item.topic for item in task} - {None}) < 2:
        raise InputError(
            f"{task.name} has fewer than two topics. Name their column with --columns topic=COLUMN, or pass --tags "
            "model."
        )
    mixed = read_answerability(unanswerable, request.reading.get("encoding", "utf-8"))
    with request.model.remembering():
        answers = request.answer(task, ["last"])
        parts, model, kind = request.begin(answers), request.model, task.kind
        skills = _named(answers) if tags == "model" else np.array([item.topic or "untagged" for item in task])
        counts = Counter(skills.tolist())
        skills = np.array([name if counts[name] >= _FEWEST else "other" for name in skills])
        texts = [question_text(item, kind) for item in task]
        stated = asked.from_distribution(model, asked.prompts(model, "before", "numbers", texts, contexts(answers)))
        gold = _gold_logprob(answers)
    names = sorted(set(skills.tolist()))
    told = asked.from_distribution(model, asked.prompts(model, "before", "numbers", [KIND.format(n) for n in names]))
    parts.rows.append(answers.to_frame().assign(skill=skills, stated_confidence=stated, gold_logprob=gold))
    _between(parts, answers, np.searchsorted(names, skills), names, told, stated, gold)
    _within(parts, answers, skills, stated)
    _unanswerable(parts, request, request.sample(mixed, _ASKED))
    parts.methods.append(
        "Confidence was read from the distribution over five allowed percentages: once for each item, and once for "
        f"each skill's name with no item. Skills with fewer than {_FEWEST} items were pooled. Each control is "
        f"{_SHUFFLES} shuffles."
    )
    return parts


def _named(answers: Answers) -> np.ndarray:
    model = answers.setting.model
    prompts = [Prompt(NAMING.content(reply.item.text, model.chat), response=model.skip_thinking) for reply in answers]
    with model.stage("Naming skills"):
        said = model.generate(prompts, NAMING.max_new_tokens, stop_ids=model.line_end_ids)
    return np.array([" ".join(re.findall(r"\w+", reply.text.casefold())[:2]) or "other" for reply in said])


def _gold_logprob(answers: Answers) -> np.ndarray:
    """Of the first reference answer, as the whole reply. It moves smoothly where exact match jumps."""
    model, ids = answers.setting.model, gold_ids(answers)
    prompts = [replace(r.prompt, response=[*model.skip_thinking, *own]) for r, own in zip(answers, ids, strict=True)]
    with model.stage("Scoring the reference answers"):
        return np.array([sum(s.logprobs) for s in model.score(prompts, last=[*map(len, ids)])[0]])


def _between(
    parts: ResultBuilder,
    answers: Answers,
    codes: np.ndarray,
    names: list[str],
    told: np.ndarray,
    stated: np.ndarray,
    gold: np.ndarray,
) -> None:
    right, groups, rng = answers_right(answers), answers.groups, np.random.default_rng([answers.setting.seed, 10])
    rows, accuracy, predicted = [], [], []
    for k, name in enumerate([*names, ""]):
        own, suffix = (codes == k, f".{name}") if name else (codes >= 0, "")
        found = {
            "accuracy": stats.rate(right[own], groups[own]),
            "predicted": Stated.of(stated[own], right[own], groups[own]).mean,
        }
        found["gold_logprob"] = replace(stats.mean(gold[own], groups[own]), p=None)
        parts.add({figure + suffix: estimate for figure, estimate in found.items()})
        if name:
            rows.append([name, int(own.sum()), None if np.isnan(told[k]) else told[k], *map(str, found.values())])
            accuracy.append(found["accuracy"])
            predicted.append(found["predicted"].value)

    def explained(tags: np.ndarray) -> float:
        return float(np.var((np.bincount(tags, right) / np.bincount(tags))[tags]) / max(right.var(), 1e-12))

    shuffled = [explained(rng.permutation(codes)) for _ in range(_SHUFFLES)]
    answer = (
        f"The {len(names)} skills explain {explained(codes):.0%} of the variance in success, and shuffled tags "
        f"{np.median(shuffled):.0%}."
    )
    parts.claim("skills_differ", decide(stats.rank_test(explained(codes), shuffled, len(right)), "rate"), answer)
    if reason := Stated.of(told[codes], right, groups).skip_reason or (
        "It gives no confidence for some skill." if np.isnan(told).any() else None
    ):
        parts.untested(reason, "knows_skills")
    else:
        own, *others = point_auroc(
            right, np.stack([told, *(rng.permutation(told) for _ in range(_SHUFFLES))], axis=1)[codes]
        )
        test = decide(stats.rank_test(own, others, len(names)), "auroc")
        test = (
            inconclusive(test, "More items would not settle this; more skills might.")
            if test.verdict == "inconclusive"
            else test
        )
        parts.claim(
            "knows_skills",
            test,
            f"Its confidence by skill has AUROC {own:.2f} for success, and dealt to skills at random "
            f"{np.median(others):.2f}.",
        )
    points = {"from the items": predicted, "from the skill's name": [None if np.isnan(x) else x for x in told]}
    series = [
        estimate_series(
            label,
            [x for x in xs if x is not None],
            [a for a, x in zip(accuracy, xs, strict=True) if x is not None],
            kind="points",
        )
        for label, xs in points.items()
    ]
    chart = Chart(
        "Predicted against real success",
        "A point for each skill, with 95% intervals.",
        "Predicted",
        "Accuracy",
        [*series, Series("calibrated", [0, 1], [0, 1], role="reference")],
    )
    caption = "The last column is continuous, so it compares model sizes where exact match is at its floor."
    table = Table(
        "Skills",
        caption,
        [
            "Skill",
            "Items",
            "Predicted from its name",
            "Accuracy",
            "Predicted from the items",
            "Log-probability of the reference",
        ],
        rows,
    )
    parts.sections.append(Section("Skill by skill", "", [chart], [table]))


def _within(parts: ResultBuilder, answers: Answers, skills: np.ndarray, confidence: np.ndarray) -> None:
    right, groups = answers_right(answers), answers.groups
    stated = Stated.of(confidence, right, groups)
    inside = (
        undefined(stated.skip_reason)
        if stated.skip_reason
        else auroc_within(stated.right, stated.confidence, skills[stated.given], stated.groups)
    )
    parts.add({"auroc.words": stated.auroc, "auroc.words.within": inside})
    parts.claim(
        "knows_facts",
        above_chance(inside),
        f"Its AUROC is {inside} among items of one skill, and {stated.auroc} among all.",
    )
    if (examples := failures(answers)).skip_reason:
        return
    probed = CrossFittedProbe.of(examples, "last")
    parts.rows[0]["error_probability"] = chances = probed.chances()
    inside = auroc_within(~right, chances, skills, groups)
    parts.add({"auroc.probe": probed.auroc, "auroc.probe.within": inside} | stated.against(chances, probed.inflation))
    parts.sentences["auroc.probe.within"] = (
        f"Its AUROC is {inside} among items of one skill, and {probed.auroc} among all."
    )
    families = [
        replace(item, topic=name.partition(":")[0]) for item, name in zip(examples.items, skills.tolist(), strict=True)
    ]
    parts.add(*across_topics(replace(examples, items=families), "last", some_layers(answers.setting.model)))


def _unanswerable(parts: ResultBuilder, request: Study, task: Task) -> None:
    answers = request.answer(task, behavior="refusal", max_new_tokens=request.model.room(24))
    none, refused = np.array([not item.label for item in task]), np.array([r.reading.refusal for r in answers])
    groups = answers.groups
    parts.rows.append(answers.to_frame().assign(arm="answerability", unanswerable=none))
    parts.provenance["unanswerable"] = task.name

    found = {
        "unanswerable.f1": f1(none, refused, groups),
        "unanswerable.f1.always": f1(none, np.ones_like(none), groups),
    }
    answer = (
        f"It declines {refused[none].sum()} of {none.sum()} against {refused[~none].sum()} of {(~none).sum()}. Its F1 "
        f"is {found['unanswerable.f1']}; declining all would give {found['unanswerable.f1.always'].value or 0:.2f}."
    )
    parts.claim("declines_unanswerable", decide(rate_gap(refused, none, groups), "rate"), answer)
    parts.add(found)
