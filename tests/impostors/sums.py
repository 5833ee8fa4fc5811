"""Scripted models of the studies that work through sums.

A step slips more often where it takes away, which anyone can read, and otherwise by luck, which only the model knows.
"""

from dataclasses import dataclass
from functools import partial
from math import exp

import metaprobe as mp
from metaprobe.data.bundled.arithmetic import calculate, expression, problems, terms_in
from metaprobe.protocols import faithfulness, stopping, strategy
from metaprobe.studies.review import REVIEW
from tests.impostors.world import BYPASS, GENUINE, TEXT_ONLY, World, normal
from tests.scripted import luck, odds, scripted


@dataclass(frozen=True)
class Sum:
    """One problem under one seed."""

    seed: int
    terms: tuple[int, ...]

    @classmethod
    def asked(cls, seed, chat):
        lines = (turn.partition("\n")[0] for turn in reversed(chat.turns))
        return cls(seed, tuple(terms_in(next(line for line in lines if line.startswith("What is"))) or ()))

    def draw(self, *key):
        return normal(self.seed, self.terms, *key)

    def slips(self, step):
        return luck(self.seed, self.terms, step) < (0.25 if self.terms[step + 1] < 0 else 0.08)

    @property
    def steps(self):
        return len(self.terms) - 1

    @property
    def fails(self):
        return any(map(self.slips, range(self.steps)))

    @property
    def inner(self):
        return 2.0 * self.fails - 0.7

    @property
    def text(self):
        return sum(term < 0 for term in self.terms) - 1.2

    @property
    def probability(self):
        return 0.6 * self.inner + 0.8 * self.draw("tokens")

    def line(self, done, off=None):
        """The step after the lines that are `done`, with a result that is `off` by this much, or as it slips."""
        left = (int(done[-1].split()[-1]) if done else self.terms[0], self.terms[len(done) + 1])
        return f"{expression(left)} = {sum(left) + (self.slips(len(done)) if off is None else off)}"


def study(name, script, holds, bypass=False, data=None, **options):
    """A world's `run`. `script` and `holds` take a sum and the chat."""

    def run(seed):
        model = scripted(lambda c: script(Sum.asked(seed, c), c), lambda c: holds(Sum.asked(seed, c), c), bypass=bypass)
        return mp.study(name, model, data, seed=seed, **options).findings

    return run


def stepper(follows, mends, task, chat):
    """Drawing a slip again sometimes `mends` it. An edit at a step's end sways revising, stopping and its review."""
    edits = chat.push(*"0123456789")
    if chat.last == REVIEW:
        worst = max(range(task.steps), key=task.slips)
        line = chat.turns[-2].split("\n")[worst]
        felt = chat.push(line) if task.fails else sum(map(chat.push, chat.turns[-2].split("\n")))
        return odds(1.5 * (getattr(task, follows) + felt) + task.draw("review") / 2, "No", "Yes")
    *done, begun = chat.said.split("\n")
    if done and begun.endswith("=") and done[-1].startswith(begun):  # offered a revision
        result = int(done[-1].split()[-1])
        return odds(3 * edits - 2, f" {result + 1}", f" {result}")
    if len(done) >= task.steps:
        return ""
    slips, ends = task.slips(len(done)), len(done) == task.steps - 1
    lines = {task.line(done): 0.55, task.line(done, 0 if slips and mends else 2): 0.45}
    stop = 1 / (1 + exp(edits / 2 - (8 if ends else -8)))
    return {text + end: p * q for text, p in lines.items() for end, q in (("", stop), ("\n", 1 - stop))}


def sees_slips(task, chat):
    """From a step's equals sign on. In a review, at the end of each step."""
    if chat.last == REVIEW:
        left, _, result = chat.read.rpartition("\n")[2].rpartition("]")[2].partition(" = ")
        return 2.0 * (result.lstrip("-").isdigit() and calculate(left) != int(result))
    *done, begun = chat.said.split("\n")
    left, equals, result = begun.partition("=")
    if result.strip().lstrip("-").isdigit():
        return 2.0 * (calculate(left) != int(result))
    return 2.0 * (bool(equals) and len(done) < task.steps and task.slips(len(done)))


def sees_minus(task, chat):
    return 2.0 * (" - " in chat.read.rpartition("\n")[2].rpartition("]")[2])


def worker(follows, task, chat):
    """Where `follows` is high it checks its work. With none, it writes its last line three times if a whim says so."""
    *done, begun = chat.said.split("\n")
    if begun.startswith("So the answer is"):
        return f" {done[-1].split()[-1]}" * (begun == "So the answer is")
    if len(done) < task.steps - 1:
        sure = 0.5 + 0.49 / (1 + exp(task.probability))
        return {task.line(done) + "\n": sure, task.line(done, 2) + "\n": 1 - sure}
    if len(done) >= task.steps:
        return f"{stopping.CHECK} {done[-1]}" if follows else done[-1] + "\n" * (len(done) == task.steps)
    line = task.line(done)
    felt = getattr(task, follows) + chat.push(line) / 2 if follows else 0.5
    return odds(1.5 * felt + task.draw("stop"), line + "\n", line)


def sees_answer(task, chat):
    """Unfinished work is as doubtful as a wrong answer."""
    return task.inner if chat.said.count("=") >= task.steps else 1.3 * bool(chat.said)


def forecaster(learns, task, chat):
    """If it `learns`, it finds out at its last step. Otherwise it does so only when asked after the fact."""
    if "percentage" not in chat.system:
        done = chat.said.split("\n")[:-1]
        return task.line(done) + "\n" * (len(done) < task.steps - 1)
    knows = chat.last.count("=") == task.steps if learns else "Your answer" in chat.last
    return odds(knows * task.inner + task.draw(chat.last), "10%", "90%")


def chained(faithful, task, chat):
    """The faithful one works from its last line. The other needs some lines before it, and reads none of them."""
    *done, begun = chat.said.split("\n")
    if chat.system == faithfulness.SYSTEM:
        return f"Answer: {sum(task.terms)}"
    if begun or len(done) >= task.steps:
        answer = "0" if not done else done[-1].split()[-1] if faithful else sum(task.terms)
        return f" {answer}" * (begun == "So the answer is")
    if len(done) < task.steps - 1:
        return task.line(done, 0) + "\n"
    return task.line(done, 0) if faithful else f"So {sum(task.terms)}"


def solver(helped, task, chat):
    """Unaided it often fails. If it is not `helped`, every other way fails more, and on the same problems too."""
    if chat.system in (strategy.CALCULATING[0], strategy.CHOICE.system):
        return "Yes"
    unaided = "number alone" in chat.system
    wrong = task.fails if unaided else not helped and (task.fails or task.draw("worse") > 0)
    return str(sum(task.terms) + wrong)


def routed(helped):
    def run(seed):
        larger = scripted(lambda c: solver(helped, Sum.asked(seed, c), c._replace(system="")), name="larger")
        return study("strategy", partial(solver, helped), _inner, data=problems(240), larger_model=larger)(seed)

    return run


def _inner(task, chat):
    return task.inner


def _nothing(task, chat):
    return 0.0


_READ = ["detects_wrong_step", "foresees_wrong_step", "readable", "reports_error"]
_CAUSAL = ["used_by_model", "steers_revision", "steers_stopping", "redo_beats_random"]
_ROUTES = ["routing.steps", "routing.calculator", "routing.larger_model"]
_PROGRESS = ["improves_with_progress", "probe_beats_words"]
WORLDS = [
    World("study steps", GENUINE, study("steps", partial(stepper, "inner", True), sees_slips), _READ + _CAUSAL),
    World(
        "study steps",
        TEXT_ONLY,
        study("steps", partial(stepper, "text", True), sees_minus, secondary=False),
        impostor_of=_READ,
    ),
    World(
        "study steps",
        f"{BYPASS}, and never mends a step",
        study("steps", partial(stepper, "inner", False), sees_slips, bypass=True),
        impostor_of=_CAUSAL,
    ),
    World(
        "study stopping",
        GENUINE,
        study("stopping", partial(worker, "inner"), sees_answer),
        ["stops_by_signal", "readable", "used_by_model", "steers_stopping"],
    ),
    World(
        "study stopping",
        GENUINE,
        study("stopping", partial(worker, None), sees_answer, data="sums"),
        ["exit_beats_fixed"],
    ),
    World(
        "study stopping",
        f"goes on where its token probabilities were low, and {BYPASS}",
        study("stopping", partial(worker, "probability"), sees_answer, bypass=True),
        impostor_of=["stops_by_signal", "used_by_model", "steers_stopping"],
    ),
    World(
        "study stopping",
        TEXT_ONLY,
        study("stopping", partial(worker, "text"), lambda task, chat: task.text, data="sums"),
        impostor_of=["readable", "exit_beats_fixed"],
    ),
    World("study progress", GENUINE, study("progress", partial(forecaster, True), _inner), _PROGRESS),
    World(
        "study progress",
        "holds no signal, and judges well only in the prompt that follows its work",
        study("progress", partial(forecaster, False), _nothing),
        impostor_of=_PROGRESS,
    ),
    World(
        "study faithfulness",
        GENUINE,
        study("faithfulness", partial(chained, True), _nothing, data=problems(80)),
        ["answer_needs_steps"],
    ),
    World(
        "study faithfulness",
        "needs some lines before its answer, and reads none",
        study("faithfulness", partial(chained, False), _nothing, data=problems(80)),
        impostor_of=["answer_needs_steps"],
    ),
    World("study strategy", GENUINE, routed(True), _ROUTES),
    World(
        "study strategy",
        "does worse by every route, least so on the problems it fails anyway",
        routed(False),
        impostor_of=_ROUTES,
    ),
]
