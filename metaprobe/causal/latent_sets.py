"""The interchange on a set of SAE latents: each item takes them from a donor, and keeps all else."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from metaprobe.answers import Answers
from metaprobe.causal.arms import Arm, ArmEdits, Targets, controlled_arms, random_positions
from metaprobe.causal.decision import Decision, Gap, decide_use, expected_sign, measure_gap, untested
from metaprobe.causal.interchange import Interchange, Tokens, controlled_swap, whole_state
from metaprobe.causal.locate import Fitting, SwapMap, cell_effects, choose_band, layers_to_map, whole_state_arms
from metaprobe.causal.measure import BehaviorReadout
from metaprobe.causal.pairs import Pairs, pair_up
from metaprobe.causal.use import BEYOND_DOUBT, CONTROL_PAIRS
from metaprobe.causal.verdicts import one_sided_reason
from metaprobe.direction import mean_difference
from metaprobe.engine.edits import Edit, Steer
from metaprobe.engine.prompts import At
from metaprobe.report.text import place_name
from metaprobe.sae import sets
from metaprobe.sae.dictionary import SAE
from metaprobe.sae.subjects import HELD_OUT
from metaprobe.sae.traits import Traits, beyond_traits, unless_a_trait
from metaprobe.stats.estimate import Estimate
from metaprobe.stats.inputs import FEWEST_GROUPS

CHOOSING = 2  # the fold, of the three that are not held out, on which the layer and the set's size are chosen
MAP_PAIRS, SIZE_PAIRS, TEST_PAIRS = 48, 64, 240
ENOUGH = 0.9  # of the best size's effect
_DRAWN_SIZES = (1, 4, 16, 64)  # also run on the held-out pairs, for the figure


@dataclass(frozen=True, eq=False)
class Labelled:
    """A model's replies to items that it does or does not know, and the token at which they swap."""

    answers: Answers
    unknown: np.ndarray
    types: np.ndarray
    folds: np.ndarray
    groups: np.ndarray
    at: str
    readout: BehaviorReadout

    @property
    def held_out(self) -> np.ndarray:
        return np.isin(self.folds, HELD_OUT)

    def pairs(self, among: np.ndarray, seed: int) -> Pairs:
        """Of the marked items, within types. They are numbered among all the items."""
        rows = np.flatnonzero(among)
        paired = pair_up(self.unknown[rows], self.groups[rows], self.types[rows].tolist(), seed)
        return Pairs(rows[paired.targets], rows[paired.donors], self.unknown, self.groups, paired.same_topic)

    def read(self, rows: Sequence[int], arms: Sequence[ArmEdits]) -> np.ndarray:
        return self.readout.read(self.answers.take(rows), arms)

    def unedited(self, rows: np.ndarray) -> np.ndarray:
        """The readout of every item, or NaN for those that are not in `rows`."""
        readings = np.full(len(self.answers), np.nan)
        (readings[rows],) = self.read(rows.tolist(), [[()] * len(rows)])
        return readings


@dataclass(frozen=True, eq=False)
class LatentSwap:
    """Some items' activations at one token, and what a swap of latents between them adds."""

    sae: SAE
    x: Float[Tensor, "item width"]
    at: str

    def pushes(self, pairs: Pairs, latents: Sequence[int] | slice) -> Float[Tensor, "pair width"]:
        """What gives each target its donor's value of these latents."""
        return self.sae.shift(self.x[pairs.targets], latents, self.sae.encode(self.x[pairs.donors])[:, latents])

    def in_turn(self, pairs: Pairs, choices: Sequence[Sequence[int]]) -> Float[Tensor, "pair width"]:
        """As `pushes`, for sets that take turns, one to a pair."""
        pushes = torch.empty(len(pairs), self.x.shape[1])
        for first, latents in enumerate(choices[: len(pairs)]):
            rows = np.arange(first, len(pairs), len(choices))
            pushes[rows] = self.pushes(pairs.take(rows), latents)
        return pushes

    def edit(self, push: Tensor, at: At | None = None) -> list[Edit]:
        return [Steer(push, self.sae.layer, self.at if at is None else at, site=self.sae.site)]

    def arm(self, pushes: Tensor) -> ArmEdits:
        return [self.edit(push) for push in pushes]


@dataclass(frozen=True, eq=False)
class SetTest:
    """What was run to decide whether the model uses a set of latents. `run` is None if nothing could be."""

    decision: Decision
    swap: LatentSwap
    ranking: sets.SetRanking | None = None
    k: int = 0
    run: Interchange | None = None
    controls: Mapping[str, Sequence[Sequence[int]]] = field(default_factory=dict)
    validation: Mapping[int, float] = field(default_factory=dict)  # each size's effect, where the size was chosen
    lengths: Mapping[str, float] = field(default_factory=dict)  # of each control's push, over the whole state's
    secondary: Mapping[str, Estimate] = field(default_factory=dict)

    @property
    def latents(self) -> list[int]:
        return self.ranking.top(self.k) if self.ranking else []

    @property
    def findings(self) -> dict[str, Estimate]:
        return self.decision.findings | dict(self.secondary)


def choose_layer(items: Labelled, layers: Sequence[int], site: str, seed: int) -> tuple[int, SwapMap] | None:
    """The first of `layers` in the band that the audit would edit at this token. None if too few items pair up."""
    pairs, mapped = items.pairs(items.folds == CHOOSING, seed).first(MAP_PAIRS), layers_to_map(layers)
    if len(pairs) < FEWEST_GROUPS:
        return None
    answers, involved = items.answers, np.union1d(pairs.targets, pairs.donors)
    states = torch.stack([answers.activations(items.at, layer, site) for layer in mapped], dim=1)
    unedited = items.unedited(involved)
    arms = whole_state_arms(pairs, [_positions(items)], states[:, None], mapped, site)
    effects = cell_effects(pairs, items.read(pairs.targets.tolist(), arms), unedited, n_positions=1)
    swaps = SwapMap([items.at], [place_name(items.at)], mapped, effects, measure_gap(pairs, unedited).estimate)
    rows = ~items.held_out
    training = answers.where(rows)
    fitting = Fitting(
        lambda at, layer: training.activations(at, layer, site),
        *(column[rows] for column in (items.unknown, items.folds, items.groups)),
    )
    return choose_band(fitting, swaps, layers, answers.setting.model.n_layers, items.at)[1][0], swaps


def run_set_test(
    items: Labelled, sae: SAE, searched: Float[Tensor, "item width"], traits: Traits, n_controls: int, seed: int
) -> SetTest:
    """Rank latents on `searched`, which may be another model's activations, choose how many, and test that set."""
    swap = LatentSwap(sae, items.answers.activations(items.at, sae.layer, sae.site), items.at)
    choosing, held_out = items.folds == CHOOSING, items.held_out
    validation, pairs = items.pairs(choosing, seed).first(SIZE_PAIRS), items.pairs(held_out, seed).first(TEST_PAIRS)
    if min(len(validation), len(pairs)) < FEWEST_GROUPS:
        known, unknown = np.bincount(items.unknown, minlength=2)
        reason = (
            f"{known:,} items are known to the model and {unknown:,} unknown, which leaves too few pairs. Give more."
        )
        return SetTest(untested(reason), swap)
    latents = sae.encode_sparse(searched)

    def rank(among: np.ndarray) -> sets.SetRanking:
        rows = np.flatnonzero(among)
        own = {trait: values[rows] for trait, values in traits.items()}
        return sets.rank(latents[rows], items.unknown[rows], items.types[rows], own, n_controls, seed)

    ranking = rank(~held_out)
    if not ranking.sizes:
        return SetTest(untested(_no_set_reason(ranking)), swap, ranking)
    sign = items.readout.behavior.sign
    by_size = _effects_by_size(items, swap, validation, rank(~held_out & ~choosing), sign)
    k = min(_smallest_sufficient(by_size) or ranking.sizes[-1], ranking.sizes[-1])
    controls = ranking.controls(k, seed)
    run, lengths = _interchange(items, swap, pairs, ranking, k, controls, seed)

    gap, void_reason = _gap(items, run, seed), one_sided_reason(items.answers, items.readout.behavior)
    decision = decide_use(run, gap, sign, void_reason, items.readout.scale)
    scores, unknown, types, groups = (
        column[held_out] for column in (ranking.score(latents, k), items.unknown, items.types, items.groups)
    )
    beyond = beyond_traits(scores, unknown, types, groups, {t: values[held_out] for t, values in traits.items()})
    used = unless_a_trait(decision.findings["used_by_model"], beyond)
    decision = replace(decision, findings=decision.findings | {"used_by_model": used})
    secondary = _shares(run, k, expected_sign(gap, sign)) | {f"beyond.{t}": check for t, check in beyond.items()}
    return SetTest(decision, swap, ranking, k, run, controls, by_size, lengths, secondary)


def _no_set_reason(ranking: sets.SetRanking) -> str:
    if len(ranking.order):
        return "Too few other latents fire at this token to serve as controls."
    return "No latent separates the training items that the model knows from the others."


def _positions(items: Labelled) -> list[Sequence[int]]:
    model = items.answers.setting.model
    return [prompt.positions(items.at) for prompt in model.encode(items.answers.prompts(items.at))]


def _effects_by_size(
    items: Labelled, swap: LatentSwap, pairs: Pairs, ranking: sets.SetRanking, sign: int
) -> dict[int, float]:
    arms = [swap.arm(swap.pushes(pairs, ranking.top(k))) for k in ranking.sizes]
    unedited, *edited = items.read(pairs.targets.tolist(), [[()] * len(pairs), *arms])
    effects = [float(np.mean(pairs.toward_donor * (readings - unedited))) for readings in edited]
    sign = sign or int(np.sign(max(effects, key=abs, default=0)))
    return {k: sign * effect for k, effect in zip(ranking.sizes, effects, strict=True)}


def _smallest_sufficient(by_size: Mapping[int, float]) -> int | None:
    """None if no size moves the behaviour the right way: the largest set then gets its chance."""
    best = max(by_size.values(), default=0.0)
    return min(k for k, effect in by_size.items() if effect >= ENOUGH * best) if best > 0 else None


def _interchange(
    items: Labelled,
    swap: LatentSwap,
    pairs: Pairs,
    ranking: sets.SetRanking,
    k: int,
    controls: Mapping[str, Sequence[Sequence[int]]],
    seed: int,
) -> tuple[Interchange, dict[str, float]]:
    """The run, and how far each kind of control pushes beside the whole state."""
    prompts, chosen = items.answers.setting.model.encode(items.answers.prompts(items.at)), ranking.top(k)
    real = swap.pushes(pairs, chosen)

    def arms(among: np.ndarray, kinds: Sequence[str]) -> list[Arm]:
        some = pairs.take(among)
        elsewhere = [random_positions(prompts[i], items.at, seed) or [] for i in some.targets]
        others = {kind: [swap.pushes(some, latents) for latents in controls[kind]] for kind in kinds}
        targets = Targets([items.at] * len(some), elsewhere)
        return controlled_arms("swap", lambda pushes, row, at: swap.edit(pushes[row], at), real[among], others, targets)

    whole, training = swap.x[pairs.donors] - swap.x[pairs.targets], ~items.held_out
    unit = torch.nn.functional.normalize(mean_difference(swap.x[training], items.unknown[training]), dim=0)
    beside = {f"top{n}": swap.pushes(pairs, ranking.top(n)) for n in _DRAWN_SIZES if n != k and n in ranking.sizes}
    beside |= {"dense": (whole @ unit)[:, None] * unit, "dictionary": swap.pushes(pairs, slice(None))}
    if len(ranking.tracking):
        beside["tracking"] = swap.pushes(pairs, ranking.latents[ranking.tracking].tolist())
    beside["error"] = whole - beside["dictionary"]
    full = whole_state(pairs, Tokens(_positions(items), swap.x[:, None]), [swap.sae.layer], swap.sae.site)
    references = {"full": full} | {name: swap.arm(pushes) for name, pushes in beside.items()}
    run = controlled_swap(pairs, arms, references, [*controls], items.read, CONTROL_PAIRS)

    pushes = {"random_position": real} | {kind: swap.in_turn(pairs, each) for kind, each in controls.items()}
    usual = whole.norm(dim=1).mean().clamp(min=1e-30)
    return run, {name: float(push.norm(dim=1).mean() / usual) for name, push in pushes.items()}


def _gap(items: Labelled, run: Interchange, seed: int) -> Gap:
    """On the items that the swap has read or, if those leave doubt, on all: the gap needs no latents."""
    read = ~np.isnan(run.unedited)
    gap = measure_gap(items.pairs(read, seed), run.unedited)
    if read.all() or (gap.estimate.p is not None and gap.estimate.p < BEYOND_DOUBT):
        return gap
    readings = np.where(read, run.unedited, items.unedited(np.flatnonzero(~read)))
    return measure_gap(items.pairs(np.ones_like(read), seed), readings)


def _shares(run: Interchange, k: int, sign: int) -> dict[str, Estimate]:
    """The effect and the share of each arm that is drawn beside the chosen set."""
    names = {arm: arm for arm in run.arms if arm not in ("full", "direction", "random_position")}
    findings = {f"swap.{arm}": run.pairs.mean(sign * run.effect(arm)) for arm in names}
    for arm, name in (names | {"direction": f"top{k}"}).items():
        findings[f"share.{name}"] = run.pairs.ratio(sign * run.effect(arm), sign * run.effect("full"))
    return findings
