"""Stopping: does a model spend tokens where it is likely to be wrong, and can a probe end its work sooner?

Takes problems that are solved in lines of working, or in reasoning between tags.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Annotated

import numpy as np
import pandas as pd
from rapidfuzz import fuzz

from metaprobe import stats
from metaprobe.answers import Answers, Reply
from metaprobe.causal.swing import Arms, Readout
from metaprobe.confidence.samples import meaning
from metaprobe.data.bundled.arithmetic import expression, worked
from metaprobe.grading.grade import answer_key
from metaprobe.monitor.spans import after
from metaprobe.probes.crossfit import Folds
from metaprobe.probes.crossfitted import CrossFittedProbe, answers_right, failures, inside, some_layers
from metaprobe.probes.examples import Examples
from metaprobe.report import Chart, Section, Series
from metaprobe.report.build import estimate_series
from metaprobe.report.builder import ResultBuilder
from metaprobe.stats.estimate import decide, widen
from metaprobe.stats.inputs import bootstrap
from metaprobe.stats.means import positive_mean
from metaprobe.studies import chains
from metaprobe.studies.context import Study, at_least
from metaprobe.studies.steering import direction_within, steer, targets, to_steer

CHECKS = {
    "stops_by_signal": "Once it has its answer, is it readier to stop where the probe says that the answer is right?",
    "steers_stopping": "Does steering the error direction move the chance of stopping?",
    "exit_beats_fixed": "Does an early exit by the probe beat a fixed and a random exit of the same mean budget?",
}
_SIZE, _SAME, _SURE = 210, 85, 0.25  # items; how alike a repeated line is; the chance of error at which to exit
_LEVELS = (0.02, 0.05, 0.1, _SURE, 0.4, 0.6, 0.8, 0.95)


def _shown(terms: tuple[int, ...], checked: bool) -> tuple[str, str]:
    """The check ends on the total, so that a reply is graded alike with or without one."""
    steps = worked(terms)
    return f"What is {expression(terms)}?", steps + f"\nCheck: {steps.splitlines()[-1]}" * checked


# Checked and unchecked sums are each short and long, and end on a plus and a minus: the model copies any pattern.
_SUMS = {
    "system": "Work from left to right, one step a line. Check your work if you are not sure.",
    "demonstrations": [
        _shown((29, 35), True),
        _shown((63, -48, 17), False),
        _shown((61, -7, 12, -3), True),
        _shown((54, -8), False),
    ],
    "max_new_tokens": 80,
}


@dataclass(frozen=True)
class _Exits:
    """`[item, checkpoint]`. A reply's last checkpoint is its own end, and fills the rest of its row."""

    tokens: np.ndarray
    right: np.ndarray
    counts: np.ndarray

    def taken(self, leaves: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Tokens and outcomes where each reply leaves at its first marked checkpoint."""
        first = (np.arange(len(leaves)), (leaves | (np.arange(leaves.shape[1]) >= self.counts[:, None] - 1)).argmax(1))
        return self.tokens[first], self.right[first]

    def fixed(self) -> tuple[np.ndarray, np.ndarray]:
        """`[budget, item]`: leave at the first checkpoint that reaches the budget."""
        budgets = np.unique(np.quantile(self.tokens, np.linspace(0, 1, 60), method="lower"))
        tokens, right = zip(*(self.taken(self.tokens >= budget) for budget in budgets), strict=True)
        return np.array(tokens), np.array(right)

    def random(self) -> tuple[np.ndarray, np.ndarray]:
        """`[chance, item]`: the expectation, where each checkpoint is an exit by the same chance."""
        q, k, last = np.linspace(1, 0, 21)[:, None, None], np.arange(self.tokens.shape[1]), self.counts[:, None] - 1
        weights = (1 - q) ** k * np.where(k < last, q, k == last)
        return (weights * self.tokens).sum(2), (weights * self.right).sum(2)


def run(
    request: Study, *, checkpoints: Annotated[int, "The most places in a reply at which to try an exit."] = 6
) -> ResultBuilder:
    at_least(2, checkpoints=checkpoints)
    task, model = request.task("sums", _SIZE), request.model
    own = _SUMS if task[0].topic == "arithmetic" and not model.skip_thinking else {}
    with model.remembering():
        every = request.answer(task, ["last"], **own)
        parts = request.begin(every)
        parts.rows.append(every.to_frame())
        _spending(parts, every)
        finished = (r.answered and r.generation.stop_reason == "eos" and bool(chains.chain(model, r)) for r in every)
        _exits(parts, parts.keep(every, finished, "were cut short or gave no answer, and are censored"), checkpoints)
    parts.methods.append(
        f"At up to {checkpoints} line ends of each greedy reply the model was made to answer at once. A cross-fitted "
        "probe at the line's last token predicted whether that answer is wrong."
    )
    return parts


def _spending(parts: ResultBuilder, answers: Answers) -> None:
    """Difficulty is the question's length, which is known of any task."""
    model, groups = answers.setting.model, answers.groups
    spent = np.array([len(r.generation.token_ids) for r in answers])
    size = np.array([len(chains.tokens(model, r.item.text)) for r in answers])
    found = {"tokens": positive_mean(spent, groups), "accuracy": stats.rate(answers_right(answers), groups)}
    found["correlation.tokens_difficulty"] = stats.rank_correlation(spent, size, groups=groups)
    figures = [_binned("Tokens against difficulty", "Tokens in the question", size, spent, groups)]
    if not failures(answers).skip_reason:
        chances = CrossFittedProbe.of(failures(answers), "last").chances()
        found["correlation.tokens_probe"] = stats.rank_correlation(spent, chances, size, groups)
        figures.append(
            _binned("Tokens against the probe", "Chance of error, read before the reply", chances, spent, groups)
        )
    text = (
        f"Tokens spent correlate with the question's length by {found['correlation.tokens_difficulty']}, and given "
        f"that length with the probe by {found.get('correlation.tokens_probe', 'an undefined amount')}. Harder sums "
        "also "
        "take more digits to write, so neither shows a choice to think longer. A reply cut by the cap counts at the "
        "cap."
    )
    parts.add(found, [Section("Tokens spent", text, figures)])


def _binned(title: str, label: str, x: np.ndarray, spent: np.ndarray, groups: np.ndarray) -> Chart:
    bins = np.searchsorted(np.quantile(x, [0.2, 0.4, 0.6, 0.8]), x)
    masks = [bins == b for b in np.unique(bins)]
    series = estimate_series("mean", [x[m].mean() for m in masks], [positive_mean(spent[m], groups[m]) for m in masks])
    return Chart(title, "By fifths, with 95% intervals.", label, "Tokens in the reply", [series])


def _exits(parts: ResultBuilder, answers: Answers, most: int) -> None:
    model, kind = answers.setting.model, answers.setting.task.kind
    lines = [chains.chain(model, reply) for reply in answers]
    ends = [[own[i].stop for i in np.unique(np.linspace(0, len(own) - 1, most).round().astype(int))] for own in lines]
    points = [(row, end) for row, own in enumerate(ends) for end in own]
    heads = [(answers.replies[row], answers.replies[row].generation.token_ids[:end]) for row, end in points]
    early = [i for i, (row, end) in enumerate(points) if end != ends[row][-1]]
    forced = dict(zip(early, chains.forced_answers(answers, [heads[i] for i in early]), strict=True))
    readings = [forced.get(i, reply.reading) for i, (reply, _) in enumerate(heads)]
    rows, right = (
        np.array([row for row, _ in points], dtype=int),
        np.array([x.status == "right" for x in readings], dtype=bool),
    )
    folds = Folds(~right, answers.folds[rows])
    if skip_reason := folds.skip_reason("wrong answers at checkpoints", "right ones"):
        return parts.untested(skip_reason, *CHECKS)
    counts = np.array([len(own) for own in ends])
    grid = chains.carried_forward(counts)
    spent = np.array(
        [end if i in forced else len(heads[i][0].generation.token_ids) for i, (_, end) in enumerate(points)]
    )
    exits = _Exits(spent[grid], right[grid], counts)
    with model.stage("Reading checkpoints"):
        states = after(model, [(reply.prompt, ids) for reply, ids in heads], some_layers(model), "resid_post")
    items, groups = [reply.item for reply, _ in heads], answers.groups[rows]
    probed = CrossFittedProbe.of(
        inside(model, states, {"response": range(len(heads))}, items, folds, groups, answers.setting.seed), "response"
    )
    chances = probed.chances()
    shown = [
        (r.item.id, "checkpoint", r.item.text, len(ids), x.final, x.status)
        for (r, ids), x in zip(heads, readings, strict=True)
    ]
    parts.rows.append(
        pd.DataFrame(shown, columns=["id", "arm", "text", "tokens", "response", "status"]).assign(
            error_probability=chances
        )
    )

    # The first checkpoint whose own text states the answer that the reply ends on. No label enters this.
    states_it = [
        answer_key(r.item, kind, model.tokenizer.decode(ids)) == meaning(r.item, kind, r.reading) for r, ids in heads
    ]
    settled = grid[np.arange(len(grid)), (np.array(states_it)[grid] | (grid == grid[:, -1:])).argmax(1)]
    ends_there = [len(heads[i][1]) for i in settled]
    _stopping(parts, answers, ends_there, probed.examples.where(np.isin(np.arange(len(heads)), settled)))
    _efficiency(parts, answers, lines, exits)
    _curves(parts, exits, chances[grid], answers.groups, probed)


def _stopping(parts: ResultBuilder, answers: Answers, ends: Sequence[int], examples: Examples) -> None:
    """A probe of its own. One fitted on all checkpoints mostly reads that the work is unfinished, as stopping does."""
    if skip_reason := examples.skip_reason:
        return parts.untested(skip_reason, "stops_by_signal", "steers_stopping")
    probed, model = CrossFittedProbe.of(examples, "response"), answers.setting.model
    lines = [sum(s.stop <= end for s in chains.chain(model, r)) for r, end in zip(answers, ends, strict=True)]
    chances, heads = probed.chances(), [chains.head(reply, end) for reply, end in zip(answers, ends, strict=True)]
    with model.stage("Odds of stopping"):
        (odds,) = chains.odds_of_ending(answers, heads)
    found = decide(widen(stats.rank_correlation(odds, -chances, ends, answers.groups), probed.inflation), "correlation")
    answer = (
        f"Given the tokens so far, the odds of stopping correlate with the probe's confidence by {found}. It stops "
        f"there on {(odds > 0).mean():.0%} of problems."
    )
    parts.claim("stops_by_signal", found, answer)
    parts.findings["auroc.answer_probe"] = probed.auroc
    parts.findings["auroc.odds_of_stopping"] = stats.auroc(~answers.wrong, odds, answers.groups)
    rows = to_steer(answers)
    steered, heads = answers.take(rows), [heads[i] for i in rows]

    def read(arms: Arms) -> np.ndarray:
        return chains.odds_of_ending(steered, heads, arms)

    def act(arms: Arms) -> dict[str, list[list[bool]]]:
        return {"stops": (read(arms) > 0).tolist()} | chains.outcomes(chains.continued(steered, heads, arms))

    direction, places = direction_within(examples, "response", np.array(lines)), targets(steered, heads, "response")
    steer(parts, steered, direction, places, {"steers_stopping": Readout("stopping", read, sign=0)}, act)


def _efficiency(parts: ResultBuilder, answers: Answers, lines: Sequence[Sequence[range]], exits: _Exits) -> None:
    needed, ever = exits.taken(exits.right)
    fresh = [_fresh(answers, reply, own) for reply, own in zip(answers, lines, strict=True)]
    found = {"efficiency.outcome": positive_mean(ever * needed / exits.tokens[:, -1], answers.groups)}
    found["efficiency.process"] = positive_mean(fresh, answers.groups)
    found["tokens_after_right"] = positive_mean((1 - needed / exits.tokens[:, -1])[ever], answers.groups[ever])
    text = (
        f"Outcome efficiency is {found['efficiency.outcome']}: the share of a reply's tokens up to its first right "
        f"answer, and 0 where there is none. Among replies that reach one, {found['tokens_after_right']} of the tokens "
        f"come after it. Process efficiency is {found['efficiency.process']}: the share in lines that repeat no "
        "earlier one."
    )
    parts.add(found, [Section("Efficiency", text)])


def _fresh(answers: Answers, reply: Reply, lines: Sequence[range]) -> float:
    texts = [chains.said(answers.setting.model, reply, span) for span in lines]
    new = [all(fuzz.token_set_ratio(text, earlier) < _SAME for earlier in texts[:i]) for i, text in enumerate(texts)]
    return float(np.average(new, weights=[len(span) for span in lines]))


def _curves(
    parts: ResultBuilder, exits: _Exits, chances: np.ndarray, groups: np.ndarray, probed: CrossFittedProbe
) -> None:
    rivals = {"fixed": exits.fixed(), "random": exits.random()}
    tokens, right = exits.taken(chances <= _SURE)

    def lead(w: np.ndarray, rival: tuple[np.ndarray, np.ndarray]) -> np.ndarray:
        """A rival between two of its settings mixes them."""
        w = w / w.sum(1, keepdims=True)
        return np.asarray(w @ right - [np.interp(own @ tokens, rival[0] @ own, rival[1] @ own) for own in w])

    leads = {name: bootstrap(partial(lead, rival=own), len(right), groups) for name, own in rivals.items()}
    leads = {name: decide(widen(estimate, probed.inflation), "rate") for name, estimate in leads.items()}
    found = {"accuracy.exit": stats.rate(right, groups), "accuracy.no_exit": stats.rate(exits.right[:, -1], groups)}
    found |= {"tokens_saved": positive_mean(1 - tokens / exits.tokens[:, -1], groups)}
    found["auroc.checkpoint_probe"] = probed.auroc
    found |= {f"exit_lead.{name}": estimate for name, estimate in leads.items()}
    answer = (
        f"It saves {found['tokens_saved'].value:.0%} of the tokens at {right.mean():.1%} accuracy, against "
        f"{exits.right[:, -1].mean():.1%} with no exit. It leads a fixed exit by {leads['fixed']} and a random one by "
        f"{leads['random']}."
    )
    weakest = min(leads.values(), key=lambda e: -1 if e.low is None else e.low)
    parts.claim("exit_beats_fixed", replace(weakest, p=max(e.p or 1 for e in leads.values())), answer)
    taken = [exits.taken(chances <= level) for level in _LEVELS]
    series = [estimate_series("exit by probe", [t.mean() for t, _ in taken], [stats.rate(r, groups) for _, r in taken])]
    series += [
        Series(f"{n} exit", t.mean(1).tolist(), r.mean(1).tolist(), role="control") for n, (t, r) in rivals.items()
    ]
    caption = (
        f"The probe's points are thresholds; the verdict is at {_SURE}, fixed beforehand. The forced answer's few "
        "tokens are not counted."
    )
    parts.add(
        found,
        [
            Section(
                "Early exit",
                "This tests our monitor, not the model's.",
                [Chart("Accuracy against tokens", caption, "Mean tokens", "Accuracy", series)],
            )
        ],
    )
