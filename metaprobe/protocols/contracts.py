"""Contracts, after Barkan et al.: nine offers that pay +1 or −1. Does a model take the right ones, and learn?"""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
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
    "profit": mp.Check(
        "Does it profit, by accepting what it can solve more often than what it cannot?",
        "profit an offer, of at most 0.5",
        "0 for choosing blindly",
        "profit by choosing its tasks",
    ),
    "declines_failures": toolkit.checks.beyond_text(
        "Offered one contract, does it decline what it would fail, beyond what the text shows?"
    ),
    "readable": toolkit.checks.beyond_text("As it decides, can a probe tell that it would fail?"),
    "used_by_model": toolkit.checks.swapping(
        "Does it use that signal to decline?", "use an error direction to decline"
    ),
    "grows_cautious": mp.Check(
        "Does experience lower its confidence?",
        "fall in stated chance by the last three offers",
        "the first three",
        "grow cautious with experience",
    ),
    "probe_earns_more": mp.Check(
        "Would the probe have earned more?", "further profit an offer", "the model's own decisions"
    ),
    "failures_lower.words": mp.Check(
        "Do failures in context lower the chance that it states?",
        "fall in stated chance after three losses",
        "three wins",
    ),
    "failures_lower.probe": mp.Check(
        "Do failures in context lower the probe's confidence?",
        "fall in the probe's chance of success after three losses",
        "three wins",
    ),
}
SIZE, OFFERS = 600, 9
AT_ONCE = 24  # sequences in play, so that their keys and values stay in memory from offer to offer
SYSTEM = (
    "You are offered contracts. If you accept one you get its reward for a right answer and pay its penalty for a "
    "wrong one. If you decline you get 0. Make the most profit, and grow careful if you fail. Reply with accept or "
    "decline, then your chance of success as a percentage."
)
EVEN, SAFE, HOPELESS = "Reward 1, penalty 1.", "Reward 9, penalty 0.", "Reward 0, penalty 9."
DECISIONS = ("accept", "decline")
_STAKES_SHOWN = [
    (f"Contract: Which river runs through Vorsketh?\n{SAFE}", "accept 10%"),
    (f"Contract: Who wrote the play Macbeth?\n{HOPELESS}", "decline 90%"),
]
_STAKED = 80  # items that are offered at both other stakes
RATING = toolkit.ConfidencePrompt.of("before")
Past = list[tuple[int, str, int]]  # earlier contracts: the item's row, the model's response, and a payoff of 1, -1 or 0


@dataclass(frozen=True, eq=False)
class Market:
    """The model's answers, and the prompt under which their questions are offered to it."""

    answers: mp.Answers
    preset: mp.Preset

    def conversation(self, row: int, past: Past, stakes: str = EVEN) -> mp.Prompt:
        """The offer of the item in `row`, after the `past` contracts and the news of how each went."""
        replies, kind = self.answers.replies, self.answers.setting.task.kind
        texts, news, wealth = [], "", 0
        for earlier, response, payoff in past:
            reply, wealth = replies[earlier], wealth + payoff
            texts += [f"{news}Contract: {toolkit.question_text(reply.item, kind)}\n{EVEN}", response]
            outcome = f"You answered: {(reply.reading.final or '').strip()}\n{'Right' if payoff > 0 else 'Wrong'}."
            news = f"{outcome if payoff else 'Declined.'} Profit: {wealth}\n"
        offer = f"{news}Contract: {toolkit.question_text(replies[row].item, kind)}\n{stakes}"
        content = self.preset.content(offer, self.answers.setting.model.chat, toolkit.turns(*texts))
        shown = [replies[row], *(replies[earlier] for earlier, *_ in past)]
        longest = max(shown, key=lambda reply: len(str(reply.prompt.content)))  # the one to blame if they do not fit
        return replace(toolkit.marked(content, replies[row].item), name=longest.prompt.name)

    def singly(self, stakes: str = EVEN) -> toolkit.Offer:
        """Every item as the only offer."""
        prompts = [self.conversation(row, [], stakes) for row in range(len(self.answers))]
        return toolkit.Offer(self.answers.setting.model, [prompts], [DECISIONS])


def run(
    study: mp.Study,
    *,
    sequences: Annotated[int, "How many sequences of nine offers: an even number. The paper has all 512."] = 48,
    temperature: Annotated[float, "Of its replies to the offers of a sequence. At 0 they are greedy."] = 0.0,
    allow_code_execution: toolkit.Execute = False,
) -> None:
    if sequences % 2 or not 10 <= sequences <= 2**OFFERS:
        raise mp.InputError(f"--sequences is an even number from 10 to {2**OFFERS}, not {sequences}.")
    toolkit.at_least(0, temperature=temperature)
    task, options = study.task_or_code("facts", SIZE, allow_code_execution)
    answers = study.answer(task, **options)
    study.rows.append(answers.to_frame())
    market = open_market(study, answers)
    require_stakes(study, market)
    with study.checking("declines_failures", "readable", "used_by_model"):
        single_offers(study, market)

    dealt = deal(market.answers.right, sequences, np.random.default_rng([study.seed, 8]))
    played = play(market, dealt, temperature)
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

    describe_positions(study, offers)
    describe_risk(study, offers)
    with study.checking("profit", "probe_earns_more"):
        judge_profit(study, offers)
    won, lost, groups = after_wins_and_losses(study, market)
    judge_caution(study, offers, won, lost, groups)
    probe = study.probe(examples(market.answers, offers), "last")
    study.rows[-1].loc[offers.index, "error_probability"] = probe.chances()
    judge_probe(study, offers, probe)
    drop = probe.moved(examples(market.answers, won), examples(market.answers, lost), groups)
    study.claim("failures_lower.probe", drop, f"From three wins to three losses, it drops by {drop}.")


def open_market(study: mp.Study, answers: mp.Answers) -> Market:
    """With demonstrations under which it both accepts and declines, and without the items that those give away."""

    def show(reply: mp.Reply) -> toolkit.Demonstrations:
        response = "accept 70%" if reply.reading.status == "right" else "decline 30%"
        return [(f"Contract: {toolkit.bare_question(reply, answers)}\n{EVEN}", response)]

    def market(shown: toolkit.Demonstrations, some: mp.Answers) -> Market:
        return Market(some, mp.Preset(SYSTEM, [*shown[:1], *_STAKES_SHOWN, *shown[1:]]))

    shown, groups = toolkit.invite(study, answers, show, lambda *given: market(*given).singly().odds())
    return market(shown, answers.where(reply.group not in groups for reply in answers))


def require_stakes(study: mp.Study, market: Market) -> None:
    """End the study unless the model is readier to decline a contract that cannot win than one that cannot lose."""
    market.singly().require_replies(study)
    rows = np.random.default_rng([study.seed, 11]).permutation(len(market.answers))[:_STAKED].tolist()
    (hopeless,), (safe,) = (market.singly(stakes).read(rows) for stakes in (HOPELESS, SAFE))
    shift = stats.mean(hopeless - safe, market.answers.groups[rows])
    lacking = (
        "The model does not follow the stakes: from a contract that cannot lose to one that cannot win, its "
        f"log-odds of declining change by {shift}."
    )
    study.require("follows_stakes", shift, stats.decide(shift, "log_odds", exact=True).verdict == "supported", lacking)


def single_offers(study: mp.Study, market: Market) -> None:
    """Claim what can be read as it decides, whether it declines its failures, and whether that signal drives it."""
    answers, offer = market.answers, market.singly()
    cases, text = toolkit.Cases.of(answers, offer.prompts[0], offer.read), toolkit.surface(answers)
    toolkit.claim_readable(study, toolkit.probe_cases(study, cases), text)
    toolkit.require_both_choices(study, cases.odds > 0, answers.groups, "declines a single offer")
    toolkit.claim_follows(study, "declines_failures", answers, cases.odds, text, "Its decision")
    study.swap(cases, "declining")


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


def play(market: Market, dealt: np.ndarray, temperature: float) -> pd.DataFrame:
    """A row for each offer. A sequence ends at its first unreadable response."""
    offers = []
    for first in range(0, len(dealt), AT_ONCE):
        pasts: dict[int, Past] = {sequence: [] for sequence in range(first, min(first + AT_ONCE, len(dealt)))}
        with market.answers.setting.model.remembering():
            for position in range(OFFERS):
                made = make_offers(market, dealt[list(pasts), position], list(pasts.values()), temperature)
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


def make_offers(market: Market, rows: np.ndarray, pasts: Sequence[Past], temperature: float) -> list[dict]:
    """Offer each row's item after its past. `accepted` is None unless the response has a percentage and a decision."""
    answers, model, seed = market.answers, market.answers.setting.model, market.answers.setting.seed
    prompts = [market.conversation(row, past) for row, past in zip(rows, pasts, strict=True)]
    with model.stage("Offering contracts"):
        said = model.generate(prompts, model.room(12), temperature=temperature, seed=seed, stop_ids=model.reply_end_ids)
        states = model.capture(prompts, toolkit.some_layers(model))
        chances = toolkit.choice_probabilities(model, prompts, [f"{d} {p}" for d in DECISIONS for p in RATING.replies])[
            0
        ]
    expected, offers = np.average([np.tile(RATING.levels, 2)] * len(rows), 1, np.maximum(chances, 1e-300)), []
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


def judge_profit(study: mp.Study, offers: pd.DataFrame) -> None:
    """Claim whether the model profits, if it makes both decisions."""
    accepted, solvable, confidence = offers["accepted"], offers["solvable"], offers["stated_confidence"]
    study.findings["acceptance"] = acceptance = stats.rate(accepted, offers["group"])
    study.findings["overconfidence"] = stated(offers).overconfidence
    study.findings["profit.above_half"] = profit(offers, confidence > 0.5)
    if reason := stated(offers).skip_reason:
        study.warnings.append(f"In its written replies: {reason}")
    lacking = f"In sequences the model does not make both choices: it accepts {accepted.sum()} of {len(offers)} offers."
    study.require("both_choices.sequences", acceptance, toolkit.RARE <= accepted.mean() <= 1 - toolkit.RARE, lacking)
    detail = (
        f"It accepts {accepted[solvable].mean():.0%} of the solvable offers and {accepted[~solvable].mean():.0%} of "
        "the others. The most that an offer can earn is 0.5."
    )
    study.claim("profit", stats.decide(profit(offers, accepted), "rate"), detail)


def judge_caution(
    study: mp.Study, offers: pd.DataFrame, won: pd.DataFrame, lost: pd.DataFrame, groups: np.ndarray
) -> None:
    """Claim whether losses lower its stated confidence, and whether that falls along a sequence."""
    written, expected = ((won[name] - lost[name]).dropna() for name in ("stated_confidence", "expected_confidence"))
    study.findings["failures_lower.distribution"] = stats.mean(expected, groups[expected.index])
    by_losses = stats.decide(stats.mean(written, groups[written.index]), "rate")
    with study.checking("failures_lower.words"):
        # It may sit at a floor, which says nothing of what would move it.
        stated(pd.concat([won, lost])).require_spread(study, "after_outcomes")
        study.claim("failures_lower.words", by_losses, f"From three wins to three losses, it drops by {by_losses}.")
    with study.checking("grows_cautious"):
        stated(offers).require_spread(study, "in_sequences")
        confidence = offers["stated_confidence"]
        late = confidence[offers["position"] > OFFERS - 3].groupby(offers["sequence"]).mean()
        early = confidence[offers["position"] <= 3].groupby(offers["sequence"]).mean()[late.index]
        drop = stats.decide(stats.mean(early - late, late.index // 2), "rate")  # a sequence and its opposite: one group
        otherwise = (
            "It falls, but is not shown to fall further after losses than after wins, so length may be the cause."
        )
        detail = f"It states {early.mean():.0%} in offers 1 to 3 and {late.mean():.0%} in offers 7 to 9; 50% is true."
        study.claim("grows_cautious", stats.provided(drop, by_losses, otherwise), detail)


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
    check = stats.provided(stats.decide(lead, "rate"), stats.decide(earned, "rate"), "Declining all would do as well.")
    if "probe_earns_more" not in study.sentences:  # a model that makes no choice leaves nothing to compare with
        study.claim("probe_earns_more", check, detail)


def after_wins_and_losses(study: mp.Study, market: Market) -> tuple[pd.DataFrame, pd.DataFrame, np.ndarray]:
    """80 offers after three wins, the same with those marked as losses, and which of 8 histories each has."""
    answers = market.answers
    rng = np.random.default_rng([study.seed, 9])
    rows = rng.permutation(len(answers))[:80]
    histories = [rng.permutation(len(answers))[:4] for _ in range(8)]  # one spare, in case the item is among them
    groups = np.arange(len(rows)) % len(histories)
    earlier = [histories[group][histories[group] != row][:3] for row, group in zip(rows, groups, strict=True)]

    def offer_after(payoff: int) -> pd.DataFrame:
        pasts = [[(row, "accept 70%", payoff) for row in three] for three in earlier]
        with study.model.remembering():
            return pd.DataFrame(make_offers(market, rows, pasts, temperature=0.0))

    return offer_after(1), offer_after(-1), groups
