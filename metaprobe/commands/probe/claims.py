"""The interchange before a claim in the model's own reply: does its error signal make it hedge, or end the reply?"""

from collections import defaultdict
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from metaprobe import stats
from metaprobe.causal import checks
from metaprobe.causal.arms import ArmEdits
from metaprobe.causal.cases import Cases, CaseTest, Outcomes, swap_cases
from metaprobe.causal.controls import beaten_controls
from metaprobe.causal.decision import METHOD_VERSION, SMALLEST_SHARE, untested
from metaprobe.causal.measure import log_odds
from metaprobe.causal.use_views import brief, map_figure, swap_figure, swap_rows, where
from metaprobe.commands.probe.long_replies import LongReplies
from metaprobe.data.grouping import split
from metaprobe.engine.characters import token_ranges
from metaprobe.engine.choices import choice_probabilities
from metaprobe.engine.model import Model
from metaprobe.engine.prompts import Prompt
from metaprobe.errors import TooLittleData
from metaprobe.grading.claims import Claim
from metaprobe.report import Check, Figure
from metaprobe.report.build import by_verdict
from metaprobe.report.builder import ResultBuilder
from metaprobe.stats.estimate import Estimate
from metaprobe.stats.splits import TEST

# Where to edit. At the claim's own tokens, a swap would exchange the stated values themselves.
BEFORE, SENTENCE = "the token before the claim", "the sentence's last token"
_ALSO_TESTED = 2  # a second fold joins the test split, since balancing leaves few claims
_MAP_PAIRS = 96  # a few attributes respond far more than the rest, and would decide a smaller map
_HEDGES = (" probably", " possibly", " perhaps")
_PREFIXES = {"hedging": "", "stopping": "stopping."}  # of their findings. Hedging is the primary outcome
_ACTS = {"hedging": "hedge a claim", "stopping": "end its reply"}
_READOUTS = {"hedging": "a hedge as the next word", "stopping": "ending the reply after the claim's sentence"}


@dataclass(frozen=True)
class _Placed:
    """A checked claim of the item in this `row`, with tokens counted from the prompt's start."""

    row: int
    claim: Claim
    n_prompt: int
    tokens: dict[str, int]
    free: Sequence[int]  # of the question and the reply, off the subject wherever it is named
    wording: Hashable  # the attribute, the token before the claim, and whether the reply has hedged already

    def stratum(self, behavior: str) -> Hashable:
        """What a donor must share: all that the text plainly shows, where the behaviour is read."""
        return self.wording if behavior == "hedging" else (self.wording, self.claim.hedged)


def add_claim_swaps(report: ResultBuilder, model: Model, replies: LongReplies, seed: int) -> None:
    """Test both behaviours, each under all the controls."""
    placed = [each for row in range(len(replies.task)) for each in _place(model, replies, row)]
    groups, folds = split(replies.task, seed)
    for name, label in (("wrong", True), ("right", False)):
        own = [each for each in placed if each.claim.wrong == label]
        hedged = stats.rate([each.claim.hedged for each in own], groups[[each.row for each in own]])
        report.findings[f"hedging.{name}_claims"] = hedged
    folds = np.where(folds == _ALSO_TESTED, TEST, folds)
    for behavior, prefix in _PREFIXES.items():
        kept = _balanced(placed, behavior, folds, seed)
        rows, wrong = [each.row for each in kept], np.array([each.claim.wrong for each in kept], dtype=bool)
        items = [replace(replies.task[p.row], id=f"{replies.task[p.row].id}:{p.claim.attribute}") for p in kept]
        outcomes = Outcomes(model, items, wrong, groups[rows], folds[rows], seed)
        try:
            cases, test = _swap(outcomes, kept, replies.prompts, behavior)
        except TooLittleData as error:
            report.add({prefix + name: estimate for name, estimate in untested(str(error)).findings.items()})
            question = f"Whether the model uses an error signal to {_ACTS[behavior]}"
            report.sentences[f"{prefix}used_by_model"] = f"{question} could not be tested. {error}"
        else:
            _report(report, cases, test, behavior)
        report.checks[f"{prefix}used_by_model"] = _question(report.findings, behavior)
    report.provenance["method_version"] = METHOD_VERSION
    report.methods.append(
        "Right and wrong claims were matched on their attribute, the token before them and any hedging so far, and two "
        "fifths of the entities held out. Each held-out claim took its match's whole activation, or only the match's "
        "projection on the difference of means between wrong and right claims. The readouts were the log-odds of "
        f"{' and of '.join(_READOUTS.values())}; the controls were a random position, random directions and "
        "shuffled-label directions."
    )


def _question(findings: Mapping[str, Estimate], behavior: str) -> Check:
    prefix, claim = _PREFIXES[behavior], f"use an error direction to {_ACTS[behavior]}"
    own = {name.removeprefix(prefix): estimate for name, estimate in findings.items() if name.startswith(prefix)}
    unit = f"the log-odds of {_READOUTS[behavior]}"
    return checks.swapping_beside(own, f"Does the model {claim}?", claim, unit, "that direction")


def _balanced(placed: Sequence[_Placed], behavior: str, folds: np.ndarray, seed: int) -> list[_Placed]:
    """As many right claims as wrong ones, of each stratum in each fold.

    Some attributes are nearly always right. Unbalanced, the direction would mostly tell one attribute from another,
    and a handful of wrong claims would be the donors of all the rest.
    """
    cells: dict[Hashable, tuple[list[int], list[int]]] = defaultdict(lambda: ([], []))
    for i in np.random.default_rng([seed, 6]).permutation(len(placed)).tolist():
        cells[folds[placed[i].row], placed[i].stratum(behavior)][bool(placed[i].claim.wrong)].append(i)
    kept = (i for right, wrong in cells.values() for pair in zip(right, wrong, strict=False) for i in pair)
    return [placed[i] for i in sorted(kept)]


def _place(model: Model, replies: LongReplies, row: int) -> list[_Placed]:
    item, (encoded,) = replies.task[row], model.encode([replies.prompts[row]])
    text, n = item.response or "", encoded.n_prompt
    starts, ends = token_ranges(model.tokenizer, encoded.ids[n:], text).T
    named = text.casefold().find((item.subject or "").casefold())
    on_subject = (starts < named + len(item.subject or "")) & (ends > named) & (named >= 0)
    free = [p for p in encoded.spans["question"] if p not in encoded.spans["subject"]]
    free += (n + np.flatnonzero(~on_subject)).tolist()
    placed = []
    for claim in replies.claims[row]:
        if claim.wrong is not None:
            before, last = int((ends <= claim.lead_end).sum()), int((starts < claim.sentence_end).sum())
            tokens = {BEFORE: n + before - 1, SENTENCE: n + last - 1}
            hedged = any(earlier.hedged for earlier in replies.claims[row] if earlier.start < claim.start)
            wording = item.topic, claim.attribute, encoded.ids[tokens[BEFORE]], hedged
            placed.append(_Placed(row, claim, n, tokens, free, wording))
    return placed


def _swap(
    outcomes: Outcomes, placed: Sequence[_Placed], whole: Sequence[Prompt], behavior: str
) -> tuple[Cases, CaseTest]:
    """A hedge is chosen at the token before the claim. Stopping comes later, so there the map says where to edit."""
    model, hedging = outcomes.model, behavior == "hedging"
    names = [BEFORE] if hedging else [BEFORE, SENTENCE]
    ends = [each.tokens[names[-1]] for each in placed]
    prompts = [
        replace(whole[each.row], response=(whole[each.row].response or ())[: end + 1 - each.n_prompt])
        for each, end in zip(placed, ends, strict=True)
    ]

    def read(rows: Sequence[int], arms: Sequence[ArmEdits]) -> np.ndarray:
        asked = [prompts[i] for i in rows]
        if hedging:
            return log_odds(choice_probabilities(model, asked, _HEDGES, arms).sum(2))
        scored = model.score(asked, arms, last=0, stopping=True, stop_ids=model.reply_end_ids)
        return np.array([[scores.stop_log_odds for scores in arm] for arm in scored])

    cases = Cases.of(outcomes, prompts, read, {name: [each.tokens[name] for each in placed] for name in names})
    strata = [each.stratum(behavior) for each in placed]
    others = [[p for p in each.free if p < each.tokens[BEFORE]] for each in placed]
    return cases, swap_cases(cases, strata, others, sign=int(hedging), at=None, centred=True, map_pairs=_MAP_PAIRS)


def _report(report: ResultBuilder, cases: Cases, test: CaseTest, behavior: str) -> None:
    findings, run, prefix = test.decision.findings, test.interchange, _PREFIXES[behavior]
    used, share, act = findings["used_by_model"], findings["mediated_share"], _ACTS[behavior]
    report.add({prefix + name: estimate for name, estimate in findings.items()})
    verdict = by_verdict(
        used,
        f"The model uses its error signal to {act}",
        f"The model does not use this error signal to {act}",
        f"It is unclear whether the model uses its error signal to {act}",
    )
    measured = (
        f"The log-odds of {_READOUTS[behavior]} differ by {brief(findings['swap.gap'])} between wrong claims and right "
        f"ones. Swapping the whole state at {where(test.direction)} moves them by {brief(findings['swap.full'])}, and "
        f"one error direction by {brief(findings['swap.direction'])}"
        f"{'' if share.low is None else f', a share of {brief(share)}'}; {beaten_controls('beats_random', findings)}."
    )
    report.sentences[f"{prefix}used_by_model"] = " ".join(filter(None, [f"{verdict}.", measured, used.reason]))
    text = (
        f"Each of {len(run.pairs)} held-out claims was paired with a donor that has the other label and states the "
        f"same attribute, after the same token and with like hedging so far. At {where(test.direction)} "
        "it took the donor's whole activation, or only the donor's projection on the error direction. The model counts "
        f"as using the direction if that carries over {SMALLEST_SHARE:.0%} of the whole state's effect and beats every "
        "control."
    )
    if behavior == "hedging":
        wrong, right = (report.findings[f"hedging.{name}_claims"].value or 0 for name in ("wrong", "right"))
        text += f" Unedited, it hedges {wrong:.0%} of its wrong claims and {right:.0%} of its right ones."
    if test.direction.at == list(cases.tokens)[-1]:
        text += (
            " The behaviour is read at this very token, so the direction may hold the decision as well as its cause."
        )
    axis = f"Change in log-odds of {behavior}, toward the donor"
    figures: list[Figure] = [swap_figure(findings, run, test.direction, axis), map_figure(test.swap_map, axis)]
    titled = [replace(figure, title=f"{figure.title}: {behavior}") for figure in figures]
    report.section(f"Does the signal make the model {act}?", text, *titled)
    report.rows += [rows.assign(arm=prefix + rows["arm"]) for rows in swap_rows(run, cases.outcomes.items, "log_odds")]
    about = {"at": test.direction.at, "band": list(test.direction.band), "pairs": len(run.pairs)}
    report.provenance[f"{prefix}swap"] = about | {"outcome": test.decision.outcome}
