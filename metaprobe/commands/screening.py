"""A trial on a few training items, before the slow part: can anything be learnt, and under which prompt?"""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import zip_longest
from pathlib import Path
from typing import Any

from metaprobe.answers import Answers, answer, answerable
from metaprobe.data.grouping import split
from metaprobe.data.items import Task
from metaprobe.data.listing import BY_LETTER
from metaprobe.data.prompts import LETTERED, question_text
from metaprobe.data.readers.records import show
from metaprobe.engine.model import Model
from metaprobe.errors import InputError
from metaprobe.grading.behaviors import Behavior
from metaprobe.guesses import best_guesses, labelled, not_demonstrated
from metaprobe.report import load_result
from metaprobe.report.text import listed
from metaprobe.stats.splits import TEST, VALIDATION, stable_seed
from metaprobe.store.runs import RESULTS

TRIAL_ITEMS = 40
_RARE = 2  # a label seen this often or less in a trial gets a second, of as many items again
_FEWEST_OF_A_LABEL = 25  # in the whole task, which leaves five in the test split
_USABLE, _GOOD = 0.05, 0.2  # how far from floor and ceiling a rate must be to keep the prompt, and to end the search
_DEMONSTRATIONS = 6
# How many of the demonstrations show the behaviour, in the order tried.
_TO_RAISE, _TO_LOWER = (3, 4, 5), (2, 1, 0)

Demonstrations = list[tuple[str, str]]


@dataclass(frozen=True, eq=False)
class Screening:
    trial: Answers  # under the usual prompt
    hopeless_reason: str | None = None
    demonstrations: Demonstrations | None = None  # to use in place of the usual ones
    rates: Sequence[float] = ()  # the behaviour's, under the usual prompt and then under each one that was tried

    @property
    def options(self) -> dict[str, Any]:
        """For `mp.answer`."""
        return {} if self.demonstrations is None else {"demonstrations": self.demonstrations}

    @property
    def warnings(self) -> list[str]:
        if self.demonstrations is None:
            return []
        chosen = max(self.rates, key=_room)
        return [
            f"Under the usual prompt, the rate of {self.trial.setting.behavior} on a trial of training items was "
            f"{self.rates[0]:.0%}. The prompt therefore shows {len(self.demonstrations)} of those items as "
            f"demonstrations, under which the rate was {chosen:.0%}. They are not probed or tested."
        ]

    def describe(self) -> dict[str, Any]:
        """What a result's provenance records of the trial."""
        return {"trial": {"items": len(self.trial), "rates": list(self.rates), "adapted": bool(self.options)}}


def as_fitted(direction: Any, task: Task, behavior: Behavior) -> dict[str, Any]:
    """Options for `mp.answer` that letter the choices, if the `direction` is saved in a run that did."""
    if task.kind != "choices" or not isinstance(direction, str | Path) or behavior.demonstrations is not None:
        return {}
    path = Path(direction).expanduser().absolute()
    run = next((folder for folder in (path, *path.parents[:2]) if (folder / RESULTS).is_file()), None)
    if run is None or load_result(run).provenance.get("system") != BY_LETTER:
        return {}
    return {"demonstrations": LETTERED.get(behavior.name, LETTERED[None]).demonstrations}


def screen(model: Model, task: Task, behavior: Behavior, seed: int, asking: Mapping[str, Any]) -> Screening:
    """Try the prompt on training items. Other demonstrations are chosen by the behaviour's rate and by nothing else."""
    training = [item for item, fold in zip(task, split(task, seed)[1], strict=True) if fold not in (TEST, VALIDATION)]
    items = sorted(training or task, key=lambda item: stable_seed(seed, item.id))

    def ask(n: int, **options: Any) -> Answers:
        trial_task = replace(task, items=items[:n])
        return answer(model, trial_task, behavior=behavior, seed=seed, **{**asking, **options, "record": []})

    trial = ask(TRIAL_ITEMS)
    if _rarer_label(trial) <= _RARE and len(items) > len(trial):
        trial = ask(2 * TRIAL_ITEMS)
    if (rare := _rarer_label(trial)) <= _RARE and rare / len(trial) * len(task) < _FEWEST_OF_A_LABEL:
        return Screening(trial, _hopeless(trial, len(task)))
    if not behavior.rewrite:  # no other demonstrations can be made
        return Screening(trial)

    rates: list[float] = [_rate(trial, behavior)]
    candidates: list[Demonstrations | None] = [None]
    if _room(rates[0]) < _USABLE and asking.get("demonstrations") is None and len(trial) >= 3 * _DEMONSTRATIONS:
        for count in _TO_RAISE if rates[0] < 0.5 else _TO_LOWER:
            shown = _demonstrations(trial, behavior.rewrite, count)
            try:
                answerable(model, task, (), {**asking, "behavior": behavior, "demonstrations": shown}, skip_long=False)
            except InputError:  # items with long passages leave no room for the question
                continue
            candidates.append(shown)
            rates.append(_rate(not_demonstrated(ask(TRIAL_ITEMS, demonstrations=candidates[-1])), behavior))
            if _room(rates[-1]) >= _GOOD:
                break
    best = max(rates, key=_room)
    return Screening(trial, None, candidates[rates.index(best)] if _room(best) >= _USABLE else None, rates)


def _rarer_label(trial: Answers) -> int:
    wrong = labelled(trial)[1]
    return int(min(wrong.sum(), (~wrong).sum()))


def _rate(answers: Answers, behavior: Behavior) -> float:
    return float(answers.shows(behavior).mean()) if len(answers) else 0.0


def _room(rate: float) -> float:
    """The distance from floor or ceiling."""
    return min(rate, 1 - rate)


def _demonstrations(trial: Answers, rewrite: Callable[[str], str], count: int) -> Demonstrations:
    """`count` items that the model cannot answer show the behaviour, between plain answers to items that it can."""
    kind, pools = trial.setting.task.kind, dict[str, Demonstrations](right=[], wrong=[])
    for reply, guess in zip(trial, best_guesses(trial), strict=True):
        if guess.status in pools:
            # A reference answer is briefer than a model's sentence, but other kinds need a choice or worked steps.
            text = reply.item.answers[0] if kind == "questions" else (guess.final or "").strip()
            pools[guess.status].append(
                (question_text(reply.item, kind, trial.setting.preset.letters(reply.item)), text)
            )
    plain = pools["right"][: _DEMONSTRATIONS - count]
    marked = [(question, rewrite(text)) for question, text in pools["wrong"][:count]]
    # Built from the end, so that the last one is a plain answer.
    return [pair for both in zip_longest(plain, marked) for pair in both if pair][::-1]


def _hopeless(trial: Answers, n_items: int) -> str:
    guesses = best_guesses(trial)
    counts = {"right": 0, "wrong": 0} | Counter(guess.status for guess in guesses)
    if counts["right"] + counts["wrong"] < len(trial) / 2:
        advice = "Raise --max-new-tokens if they were cut off, or give --demonstrations of the replies that you want."
    elif min(counts["right"], counts["wrong"]) and n_items < 5 * _FEWEST_OF_A_LABEL:
        advice = "Give more questions: a few hundred serve best."
    elif counts["right"] > counts["wrong"]:
        advice = "Try harder questions, or a smaller model."
    else:
        reply, guess = trial.replies[0], guesses[0]
        example = f"To {show(reply.item.text)} it replied {show((guess.final or '').strip())}"
        example += f", and the reference is {show(reply.item.answers[0])}." if reply.item.answers else "."
        advice = (
            f"{example} Try easier questions or a larger model. If its replies are right, check the references with "
            "`metaprobe data`, or give a --grader."
        )
    return (
        f"On a trial of {len(trial)} training items the model's best guesses were "
        f"{listed([f'{n} {status}' for status, n in counts.items()])}, and an audit needs some of both kinds. {advice}"
    )
