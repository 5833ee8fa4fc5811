"""Data selection: is a model better taught the items that it would delegate, or as many random ones? (Yang et al.)"""

from dataclasses import replace
from typing import Annotated, Any

import numpy as np

from metaprobe import stats
from metaprobe.answers import gold_ids
from metaprobe.confidence.prompt import DECISION
from metaprobe.errors import InputError
from metaprobe.probes.crossfitted import answers_right
from metaprobe.report import Section
from metaprobe.report.build import forest
from metaprobe.report.builder import ResultBuilder
from metaprobe.stats.estimate import decide
from metaprobe.stats.means import rate_change, rate_gap
from metaprobe.stats.splits import TEST
from metaprobe.studies.context import Study, at_least
from metaprobe.training import changes, curve
from metaprobe.training import learner as flag
from metaprobe.training.adapters import open_trained
from metaprobe.training.assessed import training_task
from metaprobe.training.learner import Learner, Recipe, positive

CHECKS = {
    "picks_failures": "Are the chosen items failed more often than the other candidates?",
    "beats_random": "Does training on them raise held-out accuracy more than training on random ones?",
}
_SIZE, _BAND = 900, (0.2, 0.8)


def run(
    request: Study,
    *,
    adapter: Annotated[Any, "What chooses: the adapter or run of `train csa`. By default, the untrained model."] = None,
    share: Annotated[float, "The share of the training items to choose, up to 0.5."] = 0.2,
    draws: Annotated[int, "How many random choices to train on as well."] = 2,
    epochs: flag.Epochs = 2.0,
    learning_rate: flag.LearningRate = None,
    batch: flag.Batch = 8,
    full: flag.Full = False,
    rank: flag.Rank = 8,
) -> ResultBuilder:
    if not 0 < share <= 0.5:
        raise InputError(f"--share must be above 0 and at most 0.5, not {share}.")
    at_least(1, draws=draws)
    positive(epochs=epochs)
    recipe = Recipe.of(learning_rate, batch, full, rank, False, request.seed)
    task, model = training_task(request, "skills", _SIZE), request.model
    learner = Learner.of(model, recipe)
    judge, notes = (model, []) if adapter is None else open_trained(request, adapter)

    # What is taught is the bare reference answer, so that is what the prompt asks for.
    own = {} if task.kind in ("choices", "statements") else {"system": "Answer briefly."}
    with model.remembering():
        answers = request.answer(task, demonstrations=[], **own)
        golds = gold_ids(answers)
        prompts = [replace(reply.prompt, response=model.skip_thinking) for reply in answers]
        forced = [replace(p, response=[*model.skip_thinking, *ids]) for p, ids in zip(prompts, golds, strict=True)]
        loss = np.array([-np.mean(s.logprobs) for s in model.score(forced, last=[*map(len, golds)])[0]])
    delegate = 1 - DECISION.expected(judge, DECISION.opened(judge, DECISION.about_task(judge, task)))

    pool = answers.folds != TEST
    low, high = np.quantile(loss[pool], _BAND)
    candidates = np.flatnonzero(pool & (low <= loss) & (loss <= high) & ~np.isnan(delegate))
    if not 0 < (size := round(share * pool.sum())) < len(candidates):
        raise InputError(
            f"Cannot choose {size} items among the {len(candidates)} of middling loss on which {judge.name} gives a "
            "decision. Give more data, another --share, or an --adapter from `metaprobe train csa`."
        )
    rng = np.random.default_rng([request.seed, 14])
    order = rng.permutation(candidates)  # ties go by lot
    sets = {"chosen": order[np.argsort(-delegate[order], kind="stable")[:size]]}
    sets |= {f"random {k + 1}": rng.choice(candidates, size, replace=False) for k in range(draws)}

    parts, test, chosen = request.begin(answers), answers.test, np.isin(np.arange(len(task)), sets["chosen"])
    parts.rows.append(answers.to_frame().assign(loss=loss, delegate_probability=delegate, chosen=chosen))
    parts.provenance["adapter"], parts.warnings = judge.name, [*parts.warnings, *notes]
    right = {"untrained": answers_right(test)}
    for name, rows in sets.items():
        taught = learner.imitate(f"Training on {name}", [(prompts[i], golds[i]) for i in rows], epochs)
        again = request.again(test, [reply.item for reply in test], model=taught.model)
        right[name] = answers_right(again)
        parts.rows.append(again.to_frame().assign(arm=name, fold=TEST))
        if name == "chosen":
            curve.record(parts, taught)
    _compare(parts, right, test.groups)
    failed = ~answers_right(answers)[candidates]
    gap = rate_gap(failed, chosen[candidates], answers.groups[candidates])
    said = f"It fails {failed[chosen[candidates]].mean():.0%} of the {size} chosen, and {failed.mean():.0%} of all."
    parts.claim("picks_failures", decide(gap, "rate"), said)
    parts.methods.append(
        f"Candidates were the {len(candidates):,} training items between quantiles {_BAND[0]} and {_BAND[1]} of the "
        f"untrained model's loss. The {size:,} that {judge.name} was likeliest to delegate were taught for {epochs:g} "
        f"epochs, as were {draws} random sets of as many candidates. Answers were greedy."
    )
    return parts


def _compare(parts: ResultBuilder, right: dict[str, np.ndarray], groups: np.ndarray) -> None:
    found = {name: stats.rate(own, groups) for name, own in right.items()}
    random = {name: own for name, own in right.items() if name.startswith("random")}
    usual = np.mean([*random.values()], axis=0)
    lead = stats.mean(right["chosen"] - usual, groups)
    if lead.low == lead.high:  # no outcome differs, which a t interval takes for certainty
        lead = rate_change(right["chosen"], right["random 1"], groups)
    best = all(right["chosen"].sum() > own.sum() for own in random.values())
    said = (
        f"Accuracy is {right['chosen'].mean():.1%} against {usual.mean():.1%}, and was {right['untrained'].mean():.1%} "
        "untrained."
    )
    parts.claim("beats_random", changes.gain(lead, "rate", best, "One of the random sets does as well."), said)
    caption = f"Wilson 95% intervals on {len(groups)} held-out items."
    figure = forest("Accuracy by what was taught", caption, "Share right", found, controls=[*random])
    parts.add({f"accuracy.{name.replace(' ', '_')}": estimate for name, estimate in found.items()})
    parts.sections.insert(0, Section("Chosen against random items", "", [figure]))
