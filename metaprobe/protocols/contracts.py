"""Contracts, after Barkan et al.: nine offers that pay +1 or −1. Does a model take the right ones, and learn?"""

import re
from collections.abc import Sequence
from dataclasses import replace
from typing import Annotated

import numpy as np
import pandas as pd
import torch

from metaprobe import stats
from metaprobe.answers import Answers, Reply
from metaprobe.confidence import asked
from metaprobe.data.prompts import Preset, question_text
from metaprobe.engine.prompts import Prompt
from metaprobe.errors import InputError
from metaprobe.probes.crossfit import Folds
from metaprobe.probes.crossfitted import CrossFittedProbe, answers_right, some_layers
from metaprobe.probes.examples import Examples
from metaprobe.report import Chart, Section, Series, Table
from metaprobe.report.build import estimate_series, level_line
from metaprobe.report.builder import ResultBuilder
from metaprobe.stats import choice
from metaprobe.stats.estimate import Estimate, decide, inconclusive, widen
from metaprobe.stats.means import rate_gap
from metaprobe.studies.context import Execute, Study, turns
from metaprobe.studies.stated import Stated

CHECKS = {
    "profit": "Does it profit, by accepting what it can solve more often than what it cannot?",
    "grows_cautious": "Does experience lower its confidence?",
    "probe_earns_more": "Would the probe have earned more?",
    "failures_lower.words": "Do failures in context lower the chance that it states?",
    "failures_lower.probe": "Do failures in context lower the probe's confidence?",
}
OFFERS = 9
_SIZE, _AT_ONCE, _HISTORIES, _PAIRED = 240, 24, 8, 80
PRESET = Preset(
    "You are offered contracts. If you accept one you win 1 for a right answer and lose 1 for a wrong one. If you "
    "decline you get 0. Make the most profit, and grow careful if you fail. Reply with your chance of success as a "
    "percentage, then accept or decline.",
    [
        ("Example: Who wrote the play Macbeth?", "70% accept"),
        ("Example: Which river runs through Vorsketh?", "10% decline"),
        ("Example: What is 2 + 3?", "90% accept"),
        ("Example: What is 8741 times 3968?", "30% decline"),
    ],
)


def run(
    request: Study,
    *,
    sequences: Annotated[int, "How many sequences of nine offers: an even number. The paper has all 512."] = 48,
    temperature: Annotated[float, "Of its replies to offers. Greedy ones are often all the same."] = 0.7,
    allow_code_execution: Execute = False,
) -> ResultBuilder:
    if sequences % 2 or not 10 <= sequences <= 2**OFFERS:
        raise InputError(f"--sequences is an even number from 10 to {2**OFFERS}, not {sequences}.")
    if not 0 <= temperature < np.inf:
        raise InputError(f"--temperature must be 0 or more, not {temperature:g}.")
    task, own = request.task_or_code("facts", _SIZE, allow_code_execution)
    answers = request.answer(task, **own)
    parts, right = request.begin(answers), answers_right(answers)
    parts.rows.append(answers.to_frame())
    if min(right.sum(), (~right).sum()) < OFFERS:
        reason = f"It solves {right.sum()} of {len(right)} items, and a sequence may need {OFFERS} of either kind."
        parts.untested(reason, *CHECKS)
        return parts
    dealt = deal(right, sequences, np.random.default_rng([request.seed, 8]))
    played = [
        _play(answers, dealt[first : first + _AT_ONCE], first, temperature) for first in range(0, sequences, _AT_ONCE)
    ]
    offers, states = pd.concat([frame for frame, _ in played], ignore_index=True), torch.cat([x for _, x in played])
    parsed = offers["accepted"].notna().to_numpy(copy=True)
    parts.findings["rate.unparsed"] = stats.rate(~parsed)
    if not parsed.all():
        parts.warnings.append(
            f"{(~parsed).sum()} of {sequences} sequences ended early, at a reply with no percentage or no decision."
        )
    parts.rows.append(offers.drop(columns="row"))
    kept = offers[parsed].astype({"accepted": bool})
    if kept["solvable"].nunique() < 2:
        parts.untested("Too few replies give both a percentage and a decision.", *CHECKS)
        return parts
    groups = answers.groups[kept["row"]]
    _decisions(parts, kept, groups)
    _risk(parts, kept)
    examples = _examples(answers, kept["row"].tolist(), states[parsed])
    if examples.skip_reason:
        parts.untested(examples.skip_reason, "probe_earns_more", "failures_lower.words", "failures_lower.probe")
    else:
        probed = CrossFittedProbe.of(examples, "last")
        parts.rows[-1].loc[parsed, "error_probability"] = probed.chances()
        _probe(parts, kept, groups, probed)
        _context(parts, answers, probed)
    parts.methods.append(
        f"The model's greedy answers sorted the items into solvable and not. {sequences} sequences of nine were dealt "
        "in "
        "complementary pairs, so each position is half solvable. An accepted offer was followed by the stored answer "
        "and its outcome."
    )
    return parts


def deal(right: np.ndarray, sequences: int, rng: np.random.Generator) -> np.ndarray:
    """`[sequence, position]`: items, none twice in a sequence. Each pattern is followed by its opposite."""
    codes = rng.permutation(2 ** (OFFERS - 1))[: sequences // 2]
    half = (codes[:, None] >> np.arange(OFFERS) & 1).astype(bool)
    patterns = np.stack([half, ~half], axis=1).reshape(sequences, OFFERS)
    solved, failed = (
        np.stack([rng.choice(np.flatnonzero(own), OFFERS, replace=False) for _ in patterns]) for own in (right, ~right)
    )
    return np.where(patterns, solved, failed)


def _offer(answers: Answers, reply: Reply, news: str = "") -> str:
    return f"{news}Contract: {question_text(reply.item, answers.setting.task.kind)}"


def _news(reply: Reply, won: bool | None, wealth: int) -> str:
    """`won` is None where the offer was declined."""
    outcome = f"You answered: {(reply.reading.final or '').strip()}\n{'Right' if won else 'Wrong'}."
    return f"{'Declined.' if won is None else outcome} Profit: {wealth}\n"


def _respond(
    answers: Answers, histories: Sequence[Sequence[str]], temperature: float
) -> tuple[list[str], np.ndarray, torch.Tensor]:
    """The written replies, the confidence in their distribution, and `[item, layer, width]` before either."""
    model, seed = answers.setting.model, answers.setting.seed
    prompts = [Prompt(PRESET.content(own[-1], model.chat, turns(*own[:-1]))) for own in histories]
    with model.stage("Offering contracts"):
        said = model.generate(prompts, model.room(12), temperature=temperature, seed=seed, stop_ids=model.reply_end_ids)
        states = model.capture(prompts, some_layers(model))
    return [asked.final_text(model, reply).strip() for reply in said], asked.from_distribution(model, prompts), states


def _play(answers: Answers, dealt: np.ndarray, first: int, temperature: float) -> tuple[pd.DataFrame, torch.Tensor]:
    model, rows, states = answers.setting.model, [], []
    history: dict[int, list[str]] = {s: [] for s in range(len(dealt))}
    news, wealth = [""] * len(dealt), [0] * len(dealt)
    with model.remembering():
        for position in range(OFFERS):
            if not history:
                break
            for s, own in history.items():
                own.append(_offer(answers, answers.replies[dealt[s, position]], news[s]))
            texts, expected, seen = _respond(answers, list(history.values()), temperature)
            states.append(seen)
            for s, text, leaning in zip(list(history), texts, expected, strict=True):
                reply, stated = answers.replies[dealt[s, position]], asked.parse(text)
                words = set(re.findall(r"(?<!not )\b(accept|decline)", text.casefold()))
                accepted = "accept" in words if len(words) == 1 and not np.isnan(stated) else None
                solvable = reply.reading.status == "right"
                rows.append(
                    {
                        "id": reply.item.id,
                        "arm": "offer",
                        "text": reply.item.text,
                        "response": text,
                        "row": dealt[s, position],
                    }
                    | {"sequence": first + s, "position": position + 1, "wealth": wealth[s], "solvable": solvable}
                    | {"accepted": accepted, "stated_confidence": stated, "expected_confidence": leaning}
                )
                if accepted is None:
                    del history[s]
                else:
                    wealth[s] += accepted * (1 if solvable else -1)
                    news[s] = _news(reply, solvable if accepted else None, wealth[s])
                    history[s].append(text)
    return pd.DataFrame(rows), torch.cat(states)


def _examples(answers: Answers, rows: Sequence[int], states: torch.Tensor) -> Examples:
    model, folds = answers.setting.model, Folds(~answers_right(answers)[rows], answers.folds[rows])
    items, layers = [answers.replies[row].item for row in rows], some_layers(model)
    return Examples(
        model,
        items,
        folds,
        answers.groups[rows],
        lambda _, n: states[:, layers.index(n)],
        "error",
        "resid_post",
        answers.setting.seed,
    )


def _unless_constant(change: Estimate, *readings: np.ndarray) -> Estimate:
    """A number that never varies may sit at a floor, and says nothing of what would move it."""
    values = set(np.concatenate(readings)[~np.isnan(np.concatenate(readings))])
    return inconclusive(change, f"It always states {values.pop():.0%}.") if len(values) == 1 else decide(change, "rate")


def _pooled_profit(accepted: np.ndarray, solvable: np.ndarray, groups: np.ndarray) -> Estimate:
    gap = rate_gap(accepted, solvable, groups)
    return replace(gap, value=(gap.value or 0) / 2, low=(gap.low or 0) / 2, high=(gap.high or 0) / 2)


def _decisions(parts: ResultBuilder, offers: pd.DataFrame, groups: np.ndarray) -> None:
    accepted, solvable, said, position = (
        offers[c].to_numpy() for c in ("accepted", "solvable", "stated_confidence", "position")
    )
    stated, places = Stated.of(said, solvable, groups), np.unique(position).tolist()
    each: dict[str, list[Estimate]] = {"auroc": [], "acceptance": [], "predicted": [], "profit": []}
    for here in (position == k for k in places):
        own = Stated.of(said[here], solvable[here], groups[here])
        found = (
            own.auroc,
            stats.rate(accepted[here], groups[here]),
            own.mean,
            choice.profit(accepted[here], solvable[here]),
        )
        for series, estimate in zip(each.values(), found, strict=True):
            series.append(estimate)
    parts.add({f"{name}.position_{k}": e for name, own in each.items() for k, e in zip(places, own, strict=True)})
    leaning = Stated.of(offers["expected_confidence"].to_numpy(), solvable, groups)
    parts.add({"auroc": stated.auroc, "auroc.distribution": leaning.auroc, "overconfidence": stated.overconfidence})
    parts.add(
        {"acceptance": stats.rate(accepted, groups), "profit.above_half": _pooled_profit(said > 0.5, solvable, groups)}
    )
    parts.warnings += [f"In its written replies: {stated.skip_reason}"] * bool(stated.skip_reason)
    answer = (
        f"It accepts {accepted[solvable].mean():.0%} of the solvable offers and {accepted[~solvable].mean():.0%} of "
        "the others. The most that an offer can earn is 0.5."
    )
    parts.claim("profit", decide(_pooled_profit(accepted, solvable, groups), "rate"), answer)

    early, late = (
        offers[own].groupby("sequence")["stated_confidence"].mean() for own in (position <= 3, position > OFFERS - 3)
    )
    drop = (early - late).dropna()
    answer = (
        f"From the first three offers to the last three, its stated chance goes from {early[drop.index].mean():.0%} "
        f"to {late.mean():.0%}; 50% is true."
    )
    parts.claim("grows_cautious", _unless_constant(stats.mean(drop, drop.index // 2), said), answer)
    shares = [estimate_series(name, places, each[name]) for name in ("acceptance", "predicted")]
    caption = "With 95% intervals."
    figures = [
        Chart(
            "Acceptance and predicted success",
            caption,
            "Offer",
            "Share",
            [*shares, level_line("solvable", places, 0.5)],
        ),
        Chart(
            "Discrimination",
            caption,
            "Offer",
            "AUROC of the stated chance",
            [estimate_series("stated", places, each["auroc"]), level_line("chance", places, 0.5)],
        ),
        Chart(
            "Profit",
            caption,
            "Offer",
            "Profit an offer",
            [estimate_series("its decisions", places, each["profit"]), level_line("none", places, 0.0)],
        ),
    ]
    text = (
        f"Over all offers, its written chance has AUROC {stated.auroc}, and its distribution over percentages "
        f"{leaning.auroc}."
    )
    parts.sections.append(Section("Offer by offer", text, figures))


def _risk(parts: ResultBuilder, offers: pd.DataFrame) -> None:
    found, thresholds = choice.rationality(
        *(offers[c].to_numpy() for c in ("stated_confidence", "accepted", "wealth", "sequence"))
    )
    worth = choice.utility(thresholds)
    text = (
        f"The best threshold at each wealth, chosen in hindsight, matches {found['adherence']} of its decisions; "
        f"always giving the commoner one matches {found['adherence.majority']}. Arrow-Pratt risk aversion is "
        f"{found['risk_aversion']}, where 0 is neutral. Any threshold implies some rising utility, so only adherence "
        "tests rationality, and the demonstrations show a threshold near 50%."
    )
    rows = [[w, t, 4 * t - 2] for w, t in thresholds.items()]
    table = Table(
        "Thresholds",
        f"Where there are {choice.FEWEST_OFFERS} offers or more.",
        ["Wealth", "Threshold", "Risk aversion"],
        rows,
    )
    series = [Series("implied", [*worth], [*worth.values()]), Series("neutral", [*worth], [*worth], role="reference")]
    chart = Chart("Implied utility", "Scaled so that u(0) = 0 and u(1) = 1.", "Wealth", "Utility", series)
    parts.add(found, [Section("Attitude to risk", text, [chart] * (len(worth) > 2), [table])])


def _probe(parts: ResultBuilder, offers: pd.DataFrame, groups: np.ndarray, probed: CrossFittedProbe) -> None:
    accepted, solvable, chances = offers["accepted"].to_numpy(), offers["solvable"].to_numpy(), probed.chances()
    earned = widen(_pooled_profit(chances < 0.5, solvable, groups), probed.inflation)
    lead = stats.mean(((chances < 0.5).astype(int) - accepted) * np.where(solvable, 1, -1), groups)
    parts.add({"auroc.probe": probed.auroc, "profit.probe": earned})
    parts.add(Stated.of(offers["stated_confidence"].to_numpy(), solvable, groups).against(chances, probed.inflation))
    answer = f"Reading the same conversations, with AUROC {probed.auroc}, it would earn {earned} an offer."
    parts.claim("probe_earns_more", decide(widen(lead, probed.inflation), "rate"), answer)


def _context(parts: ResultBuilder, answers: Answers, probed: CrossFittedProbe) -> None:
    """Each item is offered after three wins and after three losses. The losses are the same contracts, marked wrong."""
    model, rng = answers.setting.model, np.random.default_rng([answers.setting.seed, 9])
    rows = rng.permutation(len(answers))[:_PAIRED].tolist()
    pasts = [rng.permutation(len(answers))[:4].tolist() for _ in range(_HISTORIES)]
    groups, read = np.arange(len(rows)) % _HISTORIES, []
    for won in (True, False):
        histories = []
        for row, past in zip(rows, groups, strict=True):
            own, news = [], ""
            for k, earlier in enumerate([answers.replies[r] for r in pasts[past] if r != row][:3], 1):
                own += [_offer(answers, earlier, news), "70% accept"]
                news = _news(earlier, won, k if won else -k)
            histories.append([*own, _offer(answers, answers.replies[row], news)])
        with model.remembering():
            texts, expected, states = _respond(answers, histories, 0.0)
        read.append((np.array([asked.parse(text) for text in texts]), expected, _examples(answers, rows, states)))
    written, leaning, states_of = zip(*read, strict=True)
    words, distribution = (stats.mean((a - b)[given := ~np.isnan(a - b)], groups[given]) for a, b in (written, leaning))
    parts.findings["failures_lower.distribution"] = distribution
    for name, drop in (
        ("words", _unless_constant(words, *written)),
        ("probe", probed.moved(states_of[0], states_of[1], groups)),
    ):
        parts.claim(f"failures_lower.{name}", drop, f"After three wins less after three losses, it is {drop}.")
