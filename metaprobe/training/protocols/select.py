"""Data selection: is a model better taught the items that it would delegate, or as many random ones? (Yang et al.)"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Annotated, Any

import numpy as np

import metaprobe as mp
from metaprobe import report, stats
from metaprobe.studies import checks
from metaprobe.studies.toolkit import DECISION, TEST, at_least, gold_ids, gold_logprobs
from metaprobe.training import options
from metaprobe.training.learner import Learner, open_trained
from metaprobe.training.record import record_training
from metaprobe.training.tasks import training_task

_AT_RANDOM = "training on as many random items"
CHECKS = {
    "picks_failures": mp.Check(
        "Does it choose items that it fails?",
        "gap in the share failed",
        "the other candidates",
        "choose items that it fails",
    ),
    "beats_random": checks.accuracy_gain(
        "Does training on the chosen items raise held-out accuracy more?",
        _AT_RANDOM,
        "learn more from its chosen items than from random ones",
    ),
    "ceiling": checks.accuracy_gain("Would an oracle, which knows the items that it fails, gain anything?", _AT_RANDOM),
}
_SIZE = 1500


def run(
    study: mp.Study,
    *,
    adapter: Annotated[Any, "What chooses: the adapter or run of `train csa`. By default, the untrained model."] = None,
    share: Annotated[float, "The share of the training items to choose, up to 0.5."] = 0.2,
    draws: Annotated[int, "How many random choices to train on as well."] = 2,
    band: Annotated[Sequence[float], "Choose between these quantiles of loss. The paper has 0.2,0.8."] = (0.0, 1.0),
    epochs: options.Epochs = 4.0,
    tuning: options.Tuning,
) -> None:
    if not 0 < share <= 0.5:
        raise mp.InputError(f"--share must be above 0 and at most 0.5, not {share}.")
    if len(band) != 2 or not 0 <= band[0] < band[1] <= 1:
        raise mp.InputError(f"--band is two rising quantiles from 0 to 1, as in 0.2,0.8, not {band}.")
    at_least(1, draws=draws)
    options.positive(epochs=epochs)
    recipe = tuning.recipe(study.seed)
    task, model = training_task(study, "teachable", _SIZE), study.model
    # Facts are recalled in the lower and middle layers, so an adapter on the top third learns few of them.
    learner = Learner.of(
        model, recipe if recipe.full else replace(recipe, top_layers=recipe.top_layers or model.n_layers)
    )
    judge = model if adapter is None else open_trained(study, adapter)

    # What is taught is the bare reference answer, so that is what the prompt asks for, and not for steps.
    bare: dict[str, Any] = {"demonstrations": [], "system": "Answer briefly."} if task.kind == "numeric" else {}
    with model.remembering():
        answers = study.answer(task, **bare)
        loss = np.array([-np.mean(logprobs) for logprobs in gold_logprobs(answers)])
    delegate = 1 - DECISION.expected(judge, DECISION.about_task(judge, task))

    pool = answers.folds != TEST
    low, high = np.quantile(loss[pool], band)
    candidates = np.flatnonzero(pool & (low <= loss) & (loss <= high) & ~np.isnan(delegate))
    if not 0 < (size := round(share * pool.sum())) < len(candidates):
        raise mp.InputError(
            f"Cannot choose {size} items among the {len(candidates)} within --band on which {judge.name} gives a "
            "decision. Give more data, another --share, or an --adapter from `metaprobe train csa`."
        )
    rng = np.random.default_rng([study.seed, 14])
    order = rng.permutation(candidates)  # ties go by lot
    sets = {"chosen": order[np.argsort(-delegate[order], kind="stable")[:size]]}
    sets |= {f"random {k + 1}": rng.choice(candidates, size, replace=False) for k in range(draws)}
    sets["oracle"] = order[np.argsort(answers.right[order], kind="stable")[:size]]
    chosen, oracle = (np.isin(np.arange(len(task)), sets[name]) for name in ("chosen", "oracle"))
    study.rows.append(answers.to_frame().assign(loss=loss, delegate_probability=delegate, chosen=chosen, oracle=oracle))
    study.provenance["adapter"] = judge.name
    _judge_picks(study, ~answers.right[candidates], chosen[candidates], answers.groups[candidates])

    test, golds = answers.test, gold_ids(answers)
    prompts = [replace(reply.prompt, response=model.skip_thinking) for reply in answers]
    right = {"untrained": test.right}
    for name, rows in sets.items():
        taught = learner.imitate(f"Training on {name}", [(prompts[i], golds[i]) for i in rows], epochs)
        again = study.again(test, [reply.item for reply in test], model=taught.model)
        right[name] = again.right
        study.rows.append(again.to_frame().assign(arm=name, fold=TEST))
        if name == "chosen":
            record_training(study, taught)
    _compare(study, right, test.groups)
    study.methods.append(
        f"Candidates were the {len(candidates):,} training items between quantiles {band[0]:g} and {band[1]:g} of the "
        f"untrained model's loss. The {size:,} that {judge.name} was likeliest to delegate were taught for {epochs:g} "
        f"epochs, as were {draws} random sets of as many candidates, and an oracle's set of those that it fails. "
        "Answers were greedy."
    )


def _judge_picks(study: mp.Study, failed: np.ndarray, picked: np.ndarray, groups: np.ndarray) -> None:
    """Claim `picks_failures`, among the candidates."""
    detail = f"It fails {failed[picked].mean():.0%} of the {picked.sum()} chosen, and {failed.mean():.0%} of all."
    study.claim("picks_failures", stats.decide(stats.rate_gap(failed, picked, groups), "rate"), detail)


def _compare(study: mp.Study, right: dict[str, np.ndarray], groups: np.ndarray) -> None:
    """Claim `beats_random` and `ceiling`, from which held-out items each model gets right."""
    randoms = [name for name in right if name.startswith("random")]
    usual = np.mean([right[name] for name in randoms], axis=0)
    for check, taught in (("beats_random", right["chosen"]), ("ceiling", right["oracle"])):
        lead = stats.mean(taught - usual, groups)
        if lead.low == lead.high:  # no outcome differs, which a t interval takes for certainty
            lead = stats.rate_change(taught, right[randoms[0]], groups)
        best = all(taught.sum() > right[name].sum() for name in randoms)
        detail = (
            f"Accuracy is {taught.mean():.1%} against {usual.mean():.1%}; untrained, {right['untrained'].mean():.1%}."
        )
        study.claim(
            check, stats.provided(stats.decide(lead, "rate"), best, "One of the random sets does as well."), detail
        )
    accuracies = {name: stats.rate(flags, groups) for name, flags in right.items()}
    study.add({f"accuracy.{name.replace(' ', '_')}": estimate for name, estimate in accuracies.items()})
    caption = f"Wilson 95% intervals on {len(groups)} held-out items."
    figure = report.forest("Accuracy by what was taught", caption, "Share right", accuracies, controls=randoms)
    study.sections.insert(0, report.Section("Chosen against random items", "", [figure]))
