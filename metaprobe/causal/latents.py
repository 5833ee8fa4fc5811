"""Edits that only a latent has: clamping it, switching it off, and taking its direction out of the model."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd

from metaprobe import stats
from metaprobe.causal import measure, verdicts, views
from metaprobe.causal.arms import Arm, random_positions
from metaprobe.causal.controls import specificity
from metaprobe.causal.experiment import Experiment
from metaprobe.engine.edits import Edit, Steer
from metaprobe.engine.weights import removal
from metaprobe.errors import InputError
from metaprobe.report import Section, Table
from metaprobe.sae.dictionary import SAE
from metaprobe.stats.estimate import Estimate, decide, undefined

EDITS = {"clamp": "clamped on", "zero": "switched off", "remove": "removed everywhere"}


@dataclass(frozen=True, eq=False)
class LatentEdits:
    findings: dict[str, Estimate]
    rows: pd.DataFrame


def latent_arms(run: Experiment, sae: SAE, peers: Sequence[int], level: float) -> dict[str, list[Arm]]:
    """For each edit: the latent's arm, then the same change at random positions, then random latents'."""
    direction, answers = run.direction, run.answers
    assert direction.latent is not None, "the direction is a latent"
    x = answers.activations(direction.at, direction.layer, direction.site)
    prompts = answers.setting.model.encode([reply.prompt for reply in answers])
    elsewhere = [random_positions(prompt, direction.at, run.design.seed) for prompt in prompts]

    def setting(latent: int, value: float, places: Sequence[object]) -> list[list[Edit]]:
        pairs = zip(sae.shift(x, latent, value), places, strict=True)
        return [[] if at is None else [Steer(v, direction.layer, at, site=direction.site)] for v, at in pairs]  # type: ignore[arg-type]

    arms, here = {}, [direction.at] * len(answers)
    for name, value in (("clamp", level), ("zero", 0.0)):
        arms[name] = [
            Arm(name, setting(direction.latent, value, here)),
            Arm(f"{name}.random_position", setting(direction.latent, value, elsewhere)),
            *(Arm(f"{name}.random_latent.{i}", setting(peer, value, here)) for i, peer in enumerate(peers)),
        ]
    own, *others = ([removal(v)] * len(answers) for v in sae.directions([direction.latent, *peers]))
    arms["remove"] = [Arm("remove", own), *(Arm(f"remove.random_latent.{i}", e) for i, e in enumerate(others))]
    return arms


def edit_latent(run: Experiment, sae: SAE, peers: Sequence[int], level: float, marked: np.ndarray) -> LatentEdits:
    """On the items of a steering run, against its zero dose. `level` is the activation to clamp to.

    Taking a latent away is judged on the `marked` items, of the class that it fires on. Others hold little of it.
    """
    answers, clean = run.answers, run.arm("steer", 0.0)
    arms = latent_arms(run, sae, peers[: run.design.n_controls], level)
    try:
        answers.setting.model.layers(None, "attn_out")
    except InputError:  # its blocks are no sum of two branches
        del arms["remove"]
    flat = [arm for own in arms.values() for arm in own]
    odds = dict(zip(flat, measure.read_log_odds(answers, flat, run.openings), strict=True))
    speaking = [arm for arm in flat if "latent" not in arm.kind or arm.kind.endswith(".0")]
    stopping = None if run.openings else np.stack([odds[arm] for arm in speaking])
    said = dict(zip(speaking, measure.generate(answers, speaking, stopping, run.direction.at), strict=True))
    edited = replace(run, odds={clean: run.odds[clean]} | odds, said=said, divergences={})

    found, two_sided = verdicts.by_arm(edited), run.design.behavior == "stopping"
    for name, (own, *controls) in arms.items():
        among = marked | (name == "clamp")
        if not among.any():
            found[name] = decide(undefined("No steered item is of the latent's class."), "log_odds")
            continue
        shifts, groups = {arm: edited.shift(arm)[among] for arm in (own, *controls)}, answers.groups[among]
        shift, sign = shifts[own], verdicts.expected_sign(run) * (1 if name == "clamp" else -1)
        sign = (-1 if shift.mean() < 0 else 1) if two_sided else sign
        latents = {"random_latent": [sign * shifts[arm].mean() for arm in controls if "latent" in arm.kind]}
        moved = controls[0] if controls else own
        beaten = verdicts.against_controls(
            sign * shift, latents, sign * shifts[moved], moved.applies[among], groups, two_sided
        )
        if name == "remove":  # it acts at every position, so there is no other to try
            del beaten["random_position"]
        found |= {f"{name}.beats.{kind}": estimate for kind, estimate in beaten.items()}
        effect = decide(stats.mean(sign * shift, groups), "log_odds")
        weakest = specificity({"effect": effect, **beaten})
        found[name] = replace(effect, verdict=weakest.verdict, reason=weakest.reason, p=weakest.p)
    rows = views.item_rows(edited)
    return LatentEdits(found, rows[rows.arm != clean.name])


def section(run: Experiment, found: Mapping[str, Estimate], level: float) -> Section:
    rows = []
    for name, words in EDITS.items():
        for arm, control in (
            (name, ""),
            (f"{name}.random_position", "position"),
            (f"{name}.random_latent.0", "latent"),
        ):
            if f"shift.{arm}" in found:
                rates = [found[f"{rate}.{arm}"].value for rate in ("refusal", "hedging", "stopping", "accuracy")]
                verdict = None if control else (found[name].verdict or "").replace("_", " ")
                rows.append(
                    [f"{words}, random {control}" if control else words, str(found[f"shift.{arm}"]), *rates, verdict]
                )
    clean = [found[f"{rate}.steer@+0"].value for rate in ("refusal", "hedging", "stopping", "accuracy")]
    text = (
        f"Clamping sets the latent to {level:.3g}, its largest activation on the training items, and switching it off "
        "sets it to zero. Both keep the other latents and the SAE's reconstruction error. Removal stops every "
        "embedding, attention layer and MLP from writing its direction, as orthogonalised weights do. A verdict "
        f"needs a shift of the predicted sign that beats the random positions and all {run.design.n_controls} random "
        "latents. For the last two it rests on the items of the latent's own class; the table shows all items."
    )
    columns = [
        "Latent",
        f"Shift in log-odds of {run.design.behavior}",
        "Refusal",
        "Hedging",
        "Stopped",
        "Right",
        "Verdict",
    ]
    caption = "One random latent of each kind generates. Intervals are 95%, and the rates' are in the findings."
    return Section(
        "Clamping and removing it",
        text,
        (),
        [Table("Edits", caption, columns, [["unedited", None, *clean, None], *rows])],
    )
