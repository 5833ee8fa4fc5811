"""Contracts, after Barkan et al.: nine offers that pay +1 or −1. Does a model take the right ones, and learn?"""

import re
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Annotated, Any

import numpy as np
import pandas as pd
import torch

import metaprobe as mp
from metaprobe import report, stats
from metaprobe.stats import choice
from metaprobe.studies import toolkit

CHECKS = {
    "profit": "Does it profit, by accepting what it can solve more often than what it cannot?",
    "grows_cautious": "Does experience lower its confidence?",
    "probe_earns_more": "Would the probe have earned more?",
    "failures_lower.words": "Do failures in context lower the chance that it states?",
    "failures_lower.probe": "Do failures in context lower the probe's confidence?",
}
OFFERS = 9
AT_ONCE = 24  # sequences in play, so that their keys and values stay in memory from offer to offer
PRESET = mp.Preset(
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
RATING = replace(toolkit.ConfidencePrompt.of("before"), preset=PRESET)
Past = list[tuple[int, str, int]]  # earlier contracts: the item's row, the model's response, and a payoff of 1, -1 or 0


def run(
    study: mp.Study,
    *,
    sequences: Annotated[int, "How many sequences of nine offers: an even number. The paper has all 512."] = 48,
    temperature: Annotated[float, "Of its replies to offers. Greedy ones are often all the same."] = 0.7,
    allow_code_execution: toolkit.Execute = False,
) -> None:
    if sequences % 2 or not 10 <= sequences <= 2**OFFERS:
        raise mp.InputError(f"--sequences is an even number from 10 to {2**OFFERS}, not {sequences}.")
    toolkit.at_least(0, temperature=temperature)
    task, options = study.task_or_code("facts", 240, allow_code_execution)
    answers = study.answer(task, **options)
    study.rows.append(answers.to_frame())

    played = play(answers, deal(answers.right, sequences, np.random.default_rng([study.seed, 8])), temperature)
    study.rows.append(played.drop(columns=["row", "group", "state"]).assign(arm="offer"))
    unparsed = played["accepted"].isna()
    study.findings["rate.unparsed"] = stats.rate(unparsed)
    if ended := unparsed.sum():
        study.warnings.append(f"{ended} of {sequences} sequences ended at a reply with no percentage or no decision.")
    offers = played[~unparsed].astype({"accepted": bool})
    if offers["solvable"].nunique() < 2:
        raise mp.TooLittleData("Too few replies give both a percentage and a decision.")
    study.methods.append(
        f"The model's greedy answers sorted the items into solvable and not. {sequences} sequences of nine were drawn "
        "in complementary pairs, so each position is half solvable. An accepted offer was followed by the stored "
        "answer and its outcome."
    )

    judge_decisions(study, offers)
    describe_positions(study, offers)
    describe_risk(study, offers)
    probe = study.probe(examples(answers, offers), "last")
    study.rows[-1].loc[offers.index, "error_probability"] = probe.chances()
    judge_probe(study, offers, probe)
    compare_wins_with_losses(study, answers, probe)


def deal(right: np.ndarray, sequences: int, rng: np.random.Generator) -> np.ndarray:
    """`[sequence, position]`: rows of items, none twice in a sequence. Each pattern is followed by its opposite."""
    pools = np.flatnonzero(right), np.flatnonzero(~right)
    if min(map(len, pools)) < OFFERS:
        need = f"a sequence may need {OFFERS} of either kind"
        raise mp.TooLittleData(f"It solves {right.sum()} of {len(right)} items, and {need}.")
    codes = rng.permutation(2 ** (OFFERS - 1))[: sequences // 2]
    half = (codes[:, None] >> np.arange(OFFERS) & 1).astype(bool)
    patterns = np.stack([half, ~half], axis=1).reshape(sequences, OFFERS)
    solved, failed = ([rng.choice(pool, OFFERS, replace=False) for _ in patterns] for pool in pools)
    return np.where(patterns, solved, failed)


def play(answers: mp.Answers, dealt: np.ndarray, temperature: float) -> pd.DataFrame:
    """A row for each offer. A sequence ends at its first unreadable response."""
    offers = []
    for first in range(0, len(dealt), AT_ONCE):
        pasts: dict[int, Past] = {sequence: [] for sequence in range(first, min(first + AT_ONCE, len(dealt)))}
        with answers.setting.model.remembering():
            for position in range(OFFERS):
                made = make_offers(answers, dealt[list(pasts), position], list(pasts.values()), temperature)
                for sequence, offer in zip(list(pasts), made, strict=True):
                    offers.append(offer | {"sequence": sequence, "position": position + 1})
                    if offer["accepted"] is None:
                        del pasts[sequence]
                    else:
                        payoff = (1 if offer["solvable"] else -1) if offer["accepted"] else 0
                        pasts[sequence].append((offer["row"], offer["response"], payoff))
                if not pasts:
                    break
    return pd.DataFrame(offers)


def conversation(answers: mp.Answers, row: int, past: Past) -> mp.Prompt:
    """The offer of the item in `row`, after the `past` contracts and the news of how each went."""
    texts, news, wealth = [], "", 0
    for earlier, response, payoff in past:
        reply, wealth = answers.replies[earlier], wealth + payoff
        texts += [f"{news}Contract: {toolkit.question_text(reply.item, answers.setting.task.kind)}", response]
        outcome = f"You answered: {(reply.reading.final or '').strip()}\n{'Right' if payoff > 0 else 'Wrong'}."
        news = f"{outcome if payoff else 'Declined.'} Profit: {wealth}\n"
    offer = f"{news}Contract: {toolkit.question_text(answers.replies[row].item, answers.setting.task.kind)}"
    shown = answers.take([row, *(earlier for earlier, *_ in past)])
    longest = max(shown, key=lambda reply: len(str(reply.prompt.content)))  # the one to blame if they do not fit
    return mp.Prompt(PRESET.content(offer, answers.setting.model.chat, toolkit.turns(*texts)), name=longest.prompt.name)


def make_offers(answers: mp.Answers, rows: np.ndarray, pasts: Sequence[Past], temperature: float) -> list[dict]:
    """Offer each row's item after its past. `accepted` is None unless the response has a percentage and a decision."""
    model, seed = answers.setting.model, answers.setting.seed
    prompts = [conversation(answers, row, past) for row, past in zip(rows, pasts, strict=True)]
    with model.stage("Offering contracts"):
        said = model.generate(prompts, model.room(12), temperature=temperature, seed=seed, stop_ids=model.reply_end_ids)
        states = model.capture(prompts, toolkit.some_layers(model))
    expected, offers = RATING.expected(model, prompts), []
    for i, reply in enumerate(answers.take(rows)):
        text = (toolkit.final_text(model, said[i]) or "").strip()
        stated, decisions = RATING.parse(text), set(re.findall(r"(?<!not )\b(accept|decline)", text.casefold()))
        offer: dict[str, Any] = {"id": reply.item.id, "text": reply.item.text, "row": rows[i], "group": reply.group}
        offer |= {"wealth": sum(payoff for *_, payoff in pasts[i]), "solvable": reply.reading.status == "right"}
        offer |= {"response": text, "stated_confidence": stated, "expected_confidence": expected[i], "state": states[i]}
        offer["accepted"] = "accept" in decisions if len(decisions) == 1 and not np.isnan(stated) else None
        offers.append(offer)
    return offers


def examples(answers: mp.Answers, offers: pd.DataFrame) -> toolkit.Examples:
    """The activations before each response, labelled by whether the model fails the item."""
    states, layers = torch.stack(list(offers["state"])), toolkit.some_layers(answers.setting.model)
    return replace(toolkit.failures(answers.take(offers["row"])), read=lambda _, layer: states[:, layers.index(layer)])


def stated(offers: pd.DataFrame, column: str = "stated_confidence") -> toolkit.Stated:
    return toolkit.Stated.of(offers[column].to_numpy(), offers["solvable"].to_numpy(), offers["group"].to_numpy())


def profit(offers: pd.DataFrame, accepted: Any) -> stats.Estimate:
    """The profit an offer of these decisions, where half are solvable: (TPR − FPR) / 2."""
    gap = stats.rate_gap(accepted, offers["solvable"], offers["group"])
    return replace(gap, value=(gap.value or 0) / 2, low=(gap.low or 0) / 2, high=(gap.high or 0) / 2)


def decide_drop(drop: stats.Estimate, confidence: pd.Series) -> stats.Estimate:
    """The verdict on a drop in stated confidence."""
    if confidence.nunique() == 1:  # it may sit at a floor, which says nothing of what would move it
        return stats.inconclusive(drop, f"It always states {confidence.max():.0%}.")
    return stats.decide(drop, "rate")


def judge_decisions(study: mp.Study, offers: pd.DataFrame) -> None:
    """Claim whether the model profits, and whether its confidence falls along a sequence."""
    accepted, solvable, confidence = offers["accepted"], offers["solvable"], offers["stated_confidence"]
    study.findings["acceptance"] = stats.rate(accepted, offers["group"])
    study.findings["overconfidence"] = stated(offers).overconfidence
    study.findings["profit.above_half"] = profit(offers, confidence > 0.5)
    if reason := stated(offers).skip_reason:
        study.warnings.append(f"In its written replies: {reason}")
    detail = (
        f"It accepts {accepted[solvable].mean():.0%} of the solvable offers and {accepted[~solvable].mean():.0%} of "
        "the others. The most that an offer can earn is 0.5."
    )
    study.claim("profit", stats.decide(profit(offers, accepted), "rate"), detail)

    late = confidence[offers["position"] > OFFERS - 3].groupby(offers["sequence"]).mean()
    early = confidence[offers["position"] <= 3].groupby(offers["sequence"]).mean()[late.index]
    drop = stats.mean(early - late, late.index // 2)  # a sequence and its opposite are one group
    detail = f"It states {early.mean():.0%} in offers 1 to 3 and {late.mean():.0%} in offers 7 to 9; 50% is true."
    study.claim("grows_cautious", decide_drop(drop, confidence), detail)


def describe_positions(study: mp.Study, offers: pd.DataFrame) -> None:
    positions, batches = zip(*offers.groupby("position"), strict=True)
    lines = {
        "auroc": [stated(made).auroc for made in batches],
        "acceptance": [stats.rate(made["accepted"], made["group"]) for made in batches],
        "predicted": [stated(made).mean for made in batches],
        "profit": [choice.profit(made["accepted"].to_numpy(), made["solvable"].to_numpy()) for made in batches],
    }
    study.add({f"{name}.position_{k}": e for name in lines for k, e in zip(positions, lines[name], strict=True)})
    study.findings["auroc"] = written = stated(offers).auroc
    study.findings["auroc.distribution"] = expected = stated(offers, "expected_confidence").auroc
    chart = partial(toolkit.trend_chart, xlabel="Offer", x=positions)
    shares = {name: lines[name] for name in ("acceptance", "predicted")}
    study.section(
        "Offer by offer",
        f"Over all offers, its written chance has AUROC {written}, and its distribution over percentages {expected}.",
        chart("Acceptance and predicted success", "Share", shares, ("solvable", 0.5)),
        chart("Discrimination", "AUROC of the stated chance", {"stated": lines["auroc"]}, ("chance", 0.5)),
        chart("Profit", "Profit an offer", {"its decisions": lines["profit"]}, ("none", 0)),
    )


def describe_risk(study: mp.Study, offers: pd.DataFrame) -> None:
    columns = ("stated_confidence", "accepted", "wealth", "sequence")
    estimates, thresholds = choice.rationality(*(offers[column].to_numpy() for column in columns))
    study.add(estimates)
    text = (
        f"The best threshold at each wealth, chosen in hindsight, matches {estimates['adherence']} of its decisions; "
        f"always giving the commoner one matches {estimates['adherence.majority']}. Arrow-Pratt risk aversion is "
        f"{estimates['risk_aversion']}, where 0 is neutral. Any threshold implies some rising utility, so only "
        "adherence tests rationality, and the demonstrations show a threshold near 50%."
    )
    charts, utility = [], choice.utility(thresholds)
    if len(wealths := list(utility)) > 2:
        series = [report.Series("implied", wealths, [*utility.values()])]
        series.append(report.Series("neutral", wealths, wealths, role="reference"))
        charts.append(report.Chart("Implied utility", "Scaled to u(0) = 0 and u(1) = 1.", "Wealth", "Utility", series))
    study.section("Attitude to risk", text, *charts)
    rows = [[wealth, threshold, 4 * threshold - 2] for wealth, threshold in thresholds.items()]
    caption = f"Where there are {choice.FEWEST_OFFERS} offers or more."
    study.table("Thresholds", caption, ["Wealth", "Threshold", "Risk aversion"], rows)


def judge_probe(study: mp.Study, offers: pd.DataFrame, probe: toolkit.CrossFittedProbe) -> None:
    """Claim whether accepting where the probe expects success would have earned more than the model did."""
    chances, inflation = probe.chances(), probe.inflation
    study.findings["profit.probe"] = earned = stats.widen(profit(offers, chances < 0.5), inflation)
    study.add({"auroc.probe": probe.auroc} | stated(offers).against(chances, inflation))
    gains = ((chances < 0.5).astype(int) - offers["accepted"]) * np.where(offers["solvable"], 1, -1)
    lead = stats.widen(stats.mean(gains, offers["group"]), inflation)
    detail = f"Reading the same conversations, with AUROC {probe.auroc}, it would earn {earned} an offer."
    study.claim("probe_earns_more", stats.decide(lead, "rate"), detail)


def compare_wins_with_losses(study: mp.Study, answers: mp.Answers, probe: toolkit.CrossFittedProbe) -> None:
    """Offer 80 items after three wins, and after the same three contracts marked as losses. They share 8 histories."""
    rng = np.random.default_rng([study.seed, 9])
    rows = rng.permutation(len(answers))[:80]
    histories = [rng.permutation(len(answers))[:4] for _ in range(8)]  # one spare, in case the item is among them
    groups = np.arange(len(rows)) % len(histories)
    earlier = [histories[group][histories[group] != row][:3] for row, group in zip(rows, groups, strict=True)]

    def offer_after(payoff: int) -> pd.DataFrame:
        pasts = [[(row, "70% accept", payoff) for row in three] for three in earlier]
        with study.model.remembering():
            return pd.DataFrame(make_offers(answers, rows, pasts, temperature=0.0))

    won, lost = offer_after(1), offer_after(-1)
    written, expected = ((won[name] - lost[name]).dropna() for name in ("stated_confidence", "expected_confidence"))
    study.findings["failures_lower.distribution"] = stats.mean(expected, groups[expected.index])
    drops = {
        "words": decide_drop(stats.mean(written, groups[written.index]), pd.concat([won, lost])["stated_confidence"]),
        "probe": probe.moved(examples(answers, won), examples(answers, lost), groups),
    }
    for signal, drop in drops.items():
        study.claim(f"failures_lower.{signal}", drop, f"From three wins to three losses, it drops by {drop}.")
