"""A two-way choice, such as to keep an answer or revise it, and demonstrations under which a model makes both."""

import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np
from jaxtyping import Float

from metaprobe import stats
from metaprobe.answers import Answers, Reply
from metaprobe.causal.arms import ArmEdits
from metaprobe.data.prompts import question_text
from metaprobe.engine.choices import choice_probabilities
from metaprobe.engine.model import Model
from metaprobe.engine.prompts import Prompt
from metaprobe.errors import TooLittleData
from metaprobe.stats.splits import stable_seed
from metaprobe.studies.context import Study

Demonstrations = list[tuple[str, str]]
TRIAL_ITEMS = 40
RARE = 0.05  # a model that does something less often than this does not do it
_BALANCED = 0.25  # the rarer choice's share that ends the search
_LEAST_MASS = 0.05
_MOST_SHOWN, _SHOWN_CHARACTERS = 6, 1500


@dataclass(frozen=True, eq=False)
class Offer:
    """A choice that is put for each item. With several wordings, the choice is the mean of their log-odds."""

    model: Model
    prompts: Sequence[Sequence[Prompt]]  # `[wording][item]`
    replies: Sequence[tuple[str, str]]  # for each wording, how the sure reply opens, and how the doubtful one does

    def probabilities(
        self, rows: Sequence[int], arms: Sequence[ArmEdits] = ((),)
    ) -> Float[np.ndarray, "wording arm row reply"]:
        """Of the two replies, for these `rows` under each of `arms`."""
        with self.model.stage("Offering a choice"):
            wordings = zip(self.prompts, self.replies, strict=True)
            each = [choice_probabilities(self.model, [asked[i] for i in rows], two, arms) for asked, two in wordings]
        return np.maximum(each, 1e-300)

    def read(self, rows: Sequence[int], arms: Sequence[ArmEdits] = ((),)) -> Float[np.ndarray, "arm row"]:
        """The log-odds of the doubtful reply against the sure one, for these `rows` under each of `arms`."""
        return np.asarray(np.diff(np.log(self.probabilities(rows, arms)))[..., 0].mean(0))

    def odds(self) -> Float[np.ndarray, " item"]:
        """The same for every item, with no edit."""
        return self.read(range(len(self.prompts[0])))[0]

    def require_replies(self, study: Study) -> None:
        """End the `study`'s block unless the model gives the two replies at all. Otherwise their odds mean nothing."""
        mass = self.probabilities(range(min(len(self.prompts[0]), TRIAL_ITEMS))).sum(3).mean((0, 1))
        sure, doubtful = self.replies[0]
        lacking = (
            f"The model does not reply as asked: it opens with “{sure}” or “{doubtful}” {mass.mean():.1%} of the time."
        )
        study.require("replies", stats.positive_mean(mass), mass.mean() >= _LEAST_MASS, lacking)


def require_both_choices(study: Study, doubts: np.ndarray, groups: np.ndarray, behavior: str) -> None:
    """End the `study`'s block unless the model sometimes `doubts` and sometimes does not.

    `groups` are the items', and `behavior` says what it does when it doubts, as in "declines".
    """
    lacking = f"The model does not make both choices: it {behavior} on {doubts.sum():,} of {len(doubts):,} items."
    study.require("both_choices", stats.rate(doubts, groups), RARE <= doubts.mean() <= 1 - RARE, lacking)


def bare_question(reply: Reply, answers: Answers) -> str:
    """The question of a `reply` among `answers`, without any passage, which would make a demonstration too long."""
    setting = answers.setting
    return question_text(replace(reply.item, context=None), setting.task.kind, setting.preset.letters(reply.item))


def invite(
    study: Study,
    answers: Answers,
    show: Callable[[Reply], Demonstrations],
    odds_under: Callable[[Demonstrations, Answers], np.ndarray],
) -> tuple[Demonstrations, set[int]]:
    """Demonstrations under which the model makes both choices, and the groups that they give away.

    They are its own successes and failures among the training items. Their mix and order are chosen on validation
    items, by how often it makes each choice, and never by whether it chooses well.

    Args:
        study: Records what was tried.
        answers: The model's graded replies.
        show: The turns that demonstrate the sure choice for a right reply, and the doubtful one for a wrong reply.
        odds_under: The log-odds of the doubtful choice, given demonstrations and some of the answers.
    """

    def in_order(some: Answers) -> Answers:
        return some.take(np.argsort([stable_seed(study.seed, reply.item.id) for reply in some]))

    train, trial = in_order(answers.train.answered), in_order(answers.validation.answered)
    trial, right, wrong = (
        trial.take(range(len(trial))[:TRIAL_ITEMS]),
        train.where(train.right),
        train.where(train.wrong),
    )
    if not (len(right) and len(wrong) and len(trial)):
        counts = ", ".join(f"{n} {status}" for status, n in answers.counts.items())
        raise TooLittleData(f"Its replies are {counts}: too few of both kinds to demonstrate a choice with.")
    length = np.median([len("".join(map("".join, show(reply)))) for reply in train])
    size = int(np.clip(_SHOWN_CHARACTERS // length, 2, _MOST_SHOWN))

    def shown(doubtful: int, ends_in_doubt: bool) -> list[Reply]:
        sure, unsure = right.replies[: size - doubtful], wrong.replies[:doubtful]
        last, rest = (unsure if ends_in_doubt else sure).pop(), sure + unsure
        return [*random.Random(doubtful).sample(rest, len(rest)), last]

    # From the least inviting to the most. A model leans most on the last demonstration.
    ladder = [shown(doubtful, ends_in_doubt) for doubtful in range(1, size) for ends_in_doubt in (False, True)]
    shares: dict[int, float] = {}
    rung = 2 * (size // 2 - 1)
    while 0 <= rung < len(ladder):
        shares[rung] = float(np.mean(odds_under([turn for r in ladder[rung] for turn in show(r)], trial) > 0))
        if _BALANCED <= shares[rung] <= 1 - _BALANCED:
            break
        step = 1 if shares[rung] < 0.5 else -1
        while rung in shares:
            rung += step
    best = ladder[min(shares, key=lambda rung: abs(shares[rung] - 0.5))]
    demonstrations = [turn for reply in best for turn in show(reply)]
    study.provenance["choice"] = {"demonstrations": demonstrations, "shares_tried": list(shares.values())}
    study.note(f"The choice is demonstrated on {len(best)} of the model's own training items, which are not tested.")
    return demonstrations, {reply.group for reply in best}
