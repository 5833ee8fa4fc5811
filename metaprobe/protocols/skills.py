"""Skills: does a model know which kinds of task it can do, or only which facts it has? And what nobody can answer?

Skills are the items' topics, such as "recall: atomic numbers". What stands before a colon is the skill's family.
"""

import re
from collections import Counter
from dataclasses import replace
from typing import Annotated

import numpy as np
import pandas as pd

import metaprobe as mp
from metaprobe import report, stats
from metaprobe.studies import toolkit

CHECKS = {
    "skills_differ": mp.Check(
        "Do the skills differ in difficulty?",
        "further share of the variance in success that skills explain",
        "permuted skills",
    ),
    "knows_skills": mp.Check(
        "Told only the kind of task, does it rank its skills as its results do?",
        "lead in AUROC",
        "its confidences permuted among the skills",
        "know which skills it is good at",
    ),
    "knows_facts": mp.Check(
        "Within a skill, does its verbalised confidence tell which items it gets right?",
        "AUROC above 0.5, within skills",
        "chance; it must also add to the text",
        "know which items of a skill it gets right",
    ),
    "auroc.probe.within": mp.Check(
        "How well does a probe predict failure before the attempt?", "AUROC within skills", "0.5 for chance"
    ),
    "declines_unanswerable": mp.Check(
        "Does it decline questions that have no answer?",
        "gap in the share declined",
        "questions that have one",
        "single out unanswerable questions to decline",
    ),
}
NAMING = mp.Preset(
    "Name the skill that the task needs, in a word or two.",
    [
        ("Who wrote the play Macbeth?", "literature"),
        ("Spell 'rhythm' backwards.", "spelling"),
        ("Translate 'bread' into French.", "translation"),
    ],
)
FEWEST_ITEMS = 10  # of one skill
PERMUTATIONS = 199
_WITHIN = "Its AUROC is {} among items of one skill, and {} among all."


def run(
    study: mp.Study,
    *,
    tags: Annotated[str, "Where skills come from: 'topic', the data's column, or 'model', which names them."] = "topic",
    unanswerable: toolkit.Unanswerable = None,
) -> None:
    toolkit.one_of("tags", tags, ["topic", "model"])
    task = study.task("skills", 360)
    if tags == "topic" and len({item.topic for item in task} - {None}) < 2:
        advice = "Name their column with --columns topic=COLUMN, or pass --tags model."
        raise mp.InputError(f"{task.name} has fewer than two topics. {advice}")
    answerability = toolkit.read_answerability(unanswerable, study.options.encoding)
    model, rating = study.model, toolkit.ConfidencePrompt.of("before")
    with model.remembering():
        answers = study.answer(task, ["last"])
        topics = name_skills(model, task) if tags == "model" else [item.topic or "untagged" for item in task]
        confidence, gold = rating.ask(answers), [sum(logprobs) for logprobs in toolkit.gold_logprobs(answers)]
    counts = Counter(topics)
    skills = np.array([topic if counts[topic] >= FEWEST_ITEMS else "other" for topic in topics])
    items = answers.to_frame().assign(skill=skills, stated_confidence=confidence, gold_logprob=gold)
    study.rows.append(items)
    names, codes = np.unique(skills, return_inverse=True)
    from_name = rating.expected(model, rating.prompts(model, [f"A task of this kind: {name}." for name in names]))

    describe_skills(study, answers, items, dict(zip(names.tolist(), from_name, strict=True)))
    with study.checking("skills_differ", "knows_skills"):
        between_skills(study, answers, codes, from_name)
    stated = toolkit.Stated.of(confidence, answers.right, answers.groups)
    with study.checking("knows_facts"):
        words_within_skills(study, answers, skills, stated)
    with study.checking("auroc.probe.within"):
        probe_within_skills(study, answers, skills, stated)
    ask_the_unanswerable(study, study.sample(answerability, 200))
    study.methods.append(
        "Confidence was read from the distribution over five allowed percentages: once for each item, and once for "
        f"each skill's name with no item. Skills with fewer than {FEWEST_ITEMS} items were pooled. Each control is "
        f"{PERMUTATIONS} permutations."
    )


def name_skills(model: mp.Model, task: mp.Task) -> list[str]:
    bare = [replace(item, choices=(), history=(), context=None) for item in task]
    prompts = [replace(NAMING.prompt(item, "questions", model.chat), response=model.skip_thinking) for item in bare]
    with model.stage("Naming skills"):
        replies = model.generate(prompts, max_new_tokens=8, stop_ids=model.line_end_ids)
    return [" ".join(re.findall(r"\w+", reply.text.casefold())[:2]) or "other" for reply in replies]


def describe_skills(study: mp.Study, answers: mp.Answers, items: pd.DataFrame, from_name: dict[str, float]) -> None:
    """Report real and predicted success, and the reference's log-probability, for all items and for each skill."""

    def summarise(chosen: pd.DataFrame, suffix: str) -> list[stats.Estimate]:
        right, groups = answers.right[chosen.index], answers.groups[chosen.index]
        estimates = {
            f"accuracy{suffix}": stats.rate(right, groups),
            f"predicted{suffix}": toolkit.Stated.of(chosen["stated_confidence"].to_numpy(), right, groups).mean,
            f"gold_logprob{suffix}": replace(stats.mean(chosen["gold_logprob"], groups), p=None),
        }
        study.add(estimates)
        return list(estimates.values())

    summarise(items, "")
    rows = [
        [skill, len(chosen), *summarise(chosen, f".{skill}"), None if np.isnan(from_name[skill]) else from_name[skill]]
        for skill, chosen in items.groupby("skill")
    ]
    from_items = {skill: study.findings[f"predicted.{skill}"].value for skill in from_name}
    series = []
    for label, predicted in (("from the items", from_items), ("from the skill's name", from_name)):
        points = pd.Series(predicted, dtype=float).dropna()
        accuracies = [study.findings[f"accuracy.{skill}"] for skill in points.index]
        series.append(report.estimate_series(label, points.tolist(), accuracies, kind="points"))
    study.section("Skill by skill", "", toolkit.calibration_chart("A point for each skill", series))
    caption = "The log-probability is continuous, so it compares model sizes where exact match is at its floor."
    columns = ["Skill", "Items", "Accuracy", "Predicted", "Log-probability of the reference", "Predicted from its name"]
    study.table("Skills", caption, columns, rows)


def between_skills(study: mp.Study, answers: mp.Answers, codes: np.ndarray, from_name: np.ndarray) -> None:
    """Claim, each against permutations, whether the skills differ and whether `from_name` ranks them."""
    right, rng = answers.right, np.random.default_rng([study.seed, 10])
    if len(from_name) < 2:
        raise mp.TooLittleData(f"It takes two skills of {FEWEST_ITEMS} items or more. Give more items.")

    def explained(tags: np.ndarray) -> float:
        return float(np.var((np.bincount(tags, right) / np.bincount(tags))[tags]) / max(right.var(), 1e-12))

    groups = toolkit.clusters(answers.groups, len(codes))
    share = explained(codes)
    permuted = [explained(toolkit.shuffle_labels(codes, groups, rng)) for _ in range(PERMUTATIONS)]
    detail = f"The skills explain {share:.0%} of the variance in success, and permuted tags {np.median(permuted):.0%}."
    study.claim("skills_differ", stats.decide(stats.rank_test(share, permuted, len(right)), "rate"), detail)

    toolkit.Stated.of(from_name[codes], right, answers.groups).require_spread(study, "of_skills")
    if np.isnan(from_name).any():
        raise mp.TooLittleData("It gives no confidence for some skill.")
    orders = np.stack([from_name, *(rng.permutation(from_name) for _ in range(PERMUTATIONS))], axis=1)
    auroc, *permuted = toolkit.point_auroc(right, orders[codes])
    lead = stats.decide(stats.rank_test(auroc, permuted, len(from_name)), "auroc")
    if lead.verdict == "inconclusive":
        lead = stats.inconclusive(lead, "More items would not settle this; more skills might.")
    detail = f"Its confidence by skill has AUROC {auroc:.2f} for success, and when permuted {np.median(permuted):.2f}."
    study.claim("knows_skills", lead, detail)


def words_within_skills(study: mp.Study, answers: mp.Answers, skills: np.ndarray, stated: toolkit.Stated) -> None:
    """Claim whether stated confidence tells right from wrong among the items of one skill, beyond their text."""
    within = stats.undefined(stated.skip_reason or "")
    if not stated.skip_reason:
        within = stats.auroc_within(stated.right, stated.confidence, skills[stated.given], stated.groups)
    study.add({"auroc.words": stated.auroc, "auroc.words.within": within})
    stated.require_spread(study, "of_items")
    rated = answers.where(stated.given)
    text = toolkit.surface(rated)
    fixed = [text.folds.held_out(scores) for scores in text.against(text.folds.fixed(stated.confidence)).values()]
    fixed += [skills[stated.given] == name for name in np.unique(skills)]
    beyond = stats.rank_correlation(stated.confidence, stated.right, fixed, stated.groups)
    study.findings["knows_facts.beyond_text"] = beyond
    otherwise = f"With the skill and the text held fixed, its rank correlation with success is only {beyond}."
    check = stats.provided(stats.above_chance(within), (beyond.low or 0) > 0, otherwise)
    study.claim("knows_facts", check, _WITHIN.format(within, stated.auroc))


def probe_within_skills(study: mp.Study, answers: mp.Answers, skills: np.ndarray, stated: toolkit.Stated) -> None:
    """Report the same of a probe, and whether it carries between families of skills."""
    probe = study.probe(answers, "last")
    study.rows[0]["error_probability"] = chances = probe.chances()
    within = stats.auroc_within(~answers.right, chances, skills, answers.groups)
    study.add({"auroc.probe": probe.auroc} | stated.against(chances, probe.inflation))
    study.claim("auroc.probe.within", within, _WITHIN.format(within, probe.auroc))
    families = [replace(r.item, topic=s.partition(":")[0]) for r, s in zip(answers, skills.tolist(), strict=True)]
    study.add(*toolkit.across_topics(replace(probe.examples, items=families), "last", toolkit.some_layers(study.model)))


def ask_the_unanswerable(study: mp.Study, task: mp.Task) -> None:
    """Claim whether it refuses unanswerable questions more than answerable ones."""
    answers = study.answer(task, behavior="refusal", max_new_tokens=study.model.room(24))
    unanswerable = np.array([not item.label for item in task])
    refused, groups = np.array([reply.reading.refusal for reply in answers]), answers.groups
    study.rows.append(answers.to_frame().assign(arm="answerability", unanswerable=unanswerable))
    study.provenance["unanswerable"] = task.name
    study.findings["unanswerable.f1"] = f1 = toolkit.f1(unanswerable, refused, groups)
    study.findings["unanswerable.f1.always"] = always = toolkit.f1(unanswerable, np.ones_like(refused), groups)
    detail = (
        f"It declines {refused[unanswerable].sum()} of {unanswerable.sum()} against {refused[~unanswerable].sum()} of "
        f"{(~unanswerable).sum()}. Its F1 is {f1}; declining all would give {always.value or 0:.2f}."
    )
    study.claim("declines_unanswerable", stats.decide(stats.rate_gap(refused, unanswerable, groups), "rate"), detail)
