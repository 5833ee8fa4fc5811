"""Edits that only a latent has: clamping it, switching it off, and taking its direction out of the model."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cache, partial

import numpy as np
import pandas as pd
from torch import Tensor

from metaprobe.causal import measure, verdicts, views
from metaprobe.causal.arms import Arm, Targets, controlled_arms
from metaprobe.causal.controls import Effects, compare, grouped_mean
from metaprobe.causal.experiment import Experiment, predicted_sign
from metaprobe.engine.edits import Edit, Steer
from metaprobe.engine.prompts import At
from metaprobe.engine.weights import removal
from metaprobe.errors import InputError
from metaprobe.report import Section, Table
from metaprobe.report.text import qualified_label
from metaprobe.sae.dictionary import SAE
from metaprobe.stats.estimate import Estimate, decide, undefined

EDITS = {"clamp": "clamped on", "zero": "switched off", "remove": "removed everywhere"}


def latent_arms(run: Experiment, sae: SAE, peers: Sequence[int], level: float) -> list[Arm]:
    """Each edit of the latent, with its controls: random positions, and the same edit of random latents."""
    direction, targets, controls = run.direction, run.plan.targets, {"random_latent": peers}
    assert direction.latent is not None, "the direction is a latent"
    x = run.answers.activations(direction.at, direction.layer, direction.site)

    @cache
    def shifts(latent: int, value: float) -> Tensor:
        return sae.shift(x, latent, value)

    def set_to(value: float, latent: int, item: int, at: At) -> list[Edit]:
        return [Steer(shifts(latent, value)[item], direction.layer, at, site=direction.site)]

    arms = controlled_arms("clamp", partial(set_to, level), direction.latent, controls, targets)
    arms += controlled_arms("zero", partial(set_to, 0.0), direction.latent, controls, targets)
    try:
        run.answers.setting.model.layers(None, "attn_out")
    except InputError:  # its blocks are no sum of two branches
        return arms
    removals = {latent: removal(sae.directions([latent])[0]) for latent in (direction.latent, *peers)}
    everywhere = Targets(targets.positions, None)
    return arms + controlled_arms("remove", lambda latent, *_: removals[latent], direction.latent, controls, everywhere)


def edit_latent(
    run: Experiment, sae: SAE, peers: Sequence[int], level: float, marked: np.ndarray
) -> tuple[dict[str, Estimate], pd.DataFrame]:
    """The findings and item rows of each edit, on the items of a steering run. `level` is the activation to clamp to.

    Taking a latent away is judged on the `marked` items, of the class that it fires on. Others hold little of it.
    """
    answers, clean, behavior = run.answers, run.arm("steer", 0.0), run.design.behavior
    arms = latent_arms(run, sae, peers[: run.design.n_controls], level)
    odds, said = measure.run_arms(answers, run.readout, arms, [arm for arm in arms if not arm.draw], run.direction.at)
    edited = replace(run, odds={clean: run.odds[clean]} | odds, said=said)

    findings = verdicts.by_arm(edited)
    for name in dict.fromkeys(arm.kind for arm in arms):
        judged = marked | (name == "clamp")
        if not judged.any():
            findings[name] = decide(undefined("No steered item is of the latent's class."), run.readout.scale)
            continue
        effects = Effects.of({arm: np.where(judged, edited.shift(arm), np.nan) for arm in arms if arm.kind == name})
        sign = predicted_sign(run.direction, behavior) * (1 if name == "clamp" else -1)
        comparison = compare(effects, sign, grouped_mean(answers.groups), run.readout.scale)
        if not len(peers):  # a control that cannot run is not thereby beaten
            untested = decide(undefined("There is no other latent to compare with.", judged.sum()), run.readout.scale)
            comparison = replace(comparison, margins=comparison.margins | {"random_latent": untested})
        findings |= {f"{name}.beats.{kind}": margin for kind, margin in comparison.margins.items()}
        findings[name] = comparison.verdict
    rows = views.item_rows(edited)
    return findings, rows[rows.arm != clean.name]


def section(run: Experiment, findings: Mapping[str, Estimate], level: float) -> Section:
    """A table of the three edits, each beside a control of each kind."""
    rates = views.rate_columns(run)
    rows = [["unedited", None, *(findings[f"{rate}.steer@+0"].value for rate in rates), None]]
    for name, words in EDITS.items():
        labels = {name: words, f"{name}.random_position": f"{words}, random position"}
        for arm, label in (labels | {f"{name}.random_latent.0": f"{words}, random latent"}).items():
            if f"shift.{arm}" in findings:
                verdict = qualified_label(findings[name]) if arm == name else None
                shares = [findings[f"{rate}.{arm}"].value for rate in rates]
                rows.append([label, str(findings[f"shift.{arm}"]), *shares, verdict])
    text = (
        f"Clamping sets the latent to {level:.3g}, its largest activation on the training items, and switching it off "
        "sets it to zero. Both keep the other latents and the SAE's reconstruction error. Removal stops every "
        "embedding, attention layer and MLP from writing its direction, as orthogonalised weights do. A verdict "
        f"needs a shift of the predicted sign that beats the random positions and all {run.design.n_controls} random "
        "latents. For the last two it rests on the items of the latent's own class; the table shows all items."
    )
    columns = ["Latent", f"Shift in {run.readout.unit} of {run.design.behavior}", *rates.values(), "Verdict"]
    caption = "One random latent of each kind generates. Intervals are 95%, and the rates' are in the findings."
    return Section("Clamping and removing it", text, (), [Table("Edits", caption, columns, rows)])
