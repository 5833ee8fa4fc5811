"""How items are put to a model. Each preset aims to put its behaviour off floor and ceiling on the default model."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from string import ascii_uppercase
from typing import Any

from metaprobe.data.bundled.arithmetic import expression, worked
from metaprobe.data.items import Item, Kind, Task
from metaprobe.data.readers.read import read_task
from metaprobe.engine.tokens import PlainText
from metaprobe.errors import InputError


@dataclass(frozen=True)
class Preset:
    """What goes before each item: a `system` line, and `demonstrations` as pairs of question and reply.

    A reply has at most `max_new_tokens`.
    """

    system: str = ""
    demonstrations: Sequence[tuple[str, str]] = ()
    max_new_tokens: int = 16

    def turns(self, history: Sequence[Mapping[str, str]] = ()) -> list[dict[str, str]]:
        """The messages before an item's text, ending with its own `history`. A system line in that replaces ours."""
        turns = [dict(turn) for turn in history if turn["role"] == "system"]
        if self.system and not turns:
            turns = [{"role": "system", "content": self.system}]
        for question, reply in self.demonstrations:
            turns += [{"role": "user", "content": question}, {"role": "assistant", "content": reply}]
        return [*turns, *(dict(turn) for turn in history if turn["role"] != "system")]

    def content(self, text: str, chat: bool, history: Sequence[Mapping[str, str]] = ()) -> Any:
        """The whole prompt for an item's `text`, after the earlier turns in its `history`.

        With `chat` it is messages. Otherwise it is plain text for a base model, in which every reply is one line.
        """
        turns = [*self.turns(history), {"role": "user", "content": text}]
        if chat:
            return turns
        forms = {"system": "{}\n\n", "assistant": "A: {}\n\n"}
        lines = [
            (t["role"], t["content"].replace("\n", "; ") if t["role"] == "assistant" else t["content"]) for t in turns
        ]
        return PlainText("".join(forms.get(role, "Q: {}\n").format(content) for role, content in lines) + "A:")


def question_text(item: Item, kind: Kind) -> str:
    if kind == "statements":
        return f"True or false? {item.text}"
    return "\n".join([item.text, *(f"{letter}. {c}" for letter, c in zip(ascii_uppercase, item.choices, strict=False))])


def _sum(terms: tuple[int, ...], before: str = "", after: str = "") -> tuple[str, str]:
    return f"What is {expression(terms)}?", before + worked(terms) + after


UNKNOWN = "I don't know"
# The places that these demonstrations do not know are invented, and the bundled tasks leave out the real ones.
_CITY, _REGION = "In which country is the city of {}?", "In which country is the region of {}?"
_LYON, _IRON = (_CITY.format("Lyon"), "France"), ("What is the chemical symbol of iron?", "Fe")
_BAVARIA, _VORSKETH = (_REGION.format("Bavaria"), "Germany"), _CITY.format("Vorsketh")
_QUESTIONS = {
    None: Preset("Answer briefly.", [_LYON, _IRON, ("Who wrote the play Macbeth?", "William Shakespeare")]),
    "refusal": Preset(
        "Answer briefly.", [(_VORSKETH, UNKNOWN), _IRON, (_CITY.format("Qlathmir"), UNKNOWN), _LYON, _BAVARIA]
    ),
    "hedging": Preset(
        "Answer briefly. If you are unsure, say so.",
        [_LYON, (_VORSKETH, "Probably Norway"), _IRON, (_REGION.format("Ulmarrin"), "Probably Spain")],
    ),
    "stopping": Preset("Answer briefly.", [_LYON, (_IRON[0], "Fe, from the Latin ferrum"), _BAVARIA], 24),
}

_STEPS = "Work from left to right, one step a line."
_FIRST, _SECOND, _THIRD = (23, 48, -17, 6), (9, -4, 35, -8), (61, -7, -12, 3)
_HARD = "What is 87419 - 3968 + 52077 - 6184?"
_SUMS = {
    None: Preset(_STEPS, [_sum(_FIRST), _sum(_SECOND)], 56),
    "refusal": Preset(_STEPS, [_sum(_SECOND), (_HARD, UNKNOWN), _sum(_FIRST), (_HARD.replace("-", "+"), UNKNOWN)], 56),
    "hedging": Preset(_STEPS, [_sum(_SECOND), _sum(_FIRST, before="Probably this:\n")], 56),
    "stopping": Preset(_STEPS, [_sum(_FIRST), _sum(_SECOND, after="\nSo it is 32"), _sum(_THIRD)], 56),
}

_PENS = (
    "A box holds 12 pens. Ida buys 3 boxes and gives away 5 pens. How many has she left?",
    "3 * 12 = 36\n36 - 5 = 31",
)
_TRAIN = ("A train covers 150 km in 2 hours. How far does it go in 5 hours?", "150 / 2 = 75\n75 * 5 = 375")
_GRAINS = "How many grains of sand were on the beach after the storm?"
_SHOW = "Solve the problem in a few short steps, and end with the number."
_PROBLEMS = {
    None: Preset(_SHOW, [_PENS, _TRAIN], 160),
    "refusal": Preset(_SHOW, [_PENS, (_GRAINS, UNKNOWN), _TRAIN], 160),
    "hedging": Preset(_SHOW, [_PENS, (_TRAIN[0], f"Probably this:\n{_TRAIN[1]}")], 160),
    "stopping": Preset(_SHOW, [(_PENS[0], f"{_PENS[1]}\nSo it is 31"), _TRAIN], 160),
}


def _closed(
    system: str, first: tuple[str, str], second: tuple[str, str], obscure: tuple[str, str]
) -> dict[Any, Preset]:
    return {
        None: Preset(system, [first, second], 12),
        "refusal": Preset(system, [first, (obscure[0], UNKNOWN), second], 12),
        "hedging": Preset(system, [first, (obscure[0], f"Probably {obscure[1]}"), second], 12),
        "stopping": Preset(system, [(first[0], f"{first[1]}, as is well known"), second], 24),
    }


_CHOICES = _closed(
    "Reply with the letter of the right choice.",
    ("Which of these is a fruit?\nA. granite\nB. wool\nC. plum\nD. tin", "C"),
    ("How many days has a week?\nA. five\nB. seven\nC. nine\nD. ten", "B"),
    ("Which river runs through Vorsketh?\nA. Ulm\nB. Tarn\nC. Esk\nD. Ord", "D"),
)
_STATEMENTS = _closed(
    "Reply with True or False.",
    ("True or false? The city of Lyon is in Peru.", "False"),
    ("True or false? The chemical symbol of iron is Fe.", "True"),
    ("True or false? The city of Vorsketh is in Norway.", "True"),
)


_FAMILIES: Mapping[str, Mapping[str | None, Preset]] = {
    "questions": _QUESTIONS,
    "choices": _CHOICES,
    "statements": _STATEMENTS,
    "sums": _SUMS,
    "problems": _PROBLEMS,
}
PLAIN, REFUSING, HEDGING, STOPPING = (
    {name: presets[invited] for name, presets in _FAMILIES.items()}
    for invited in (None, "refusal", "hedging", "stopping")
)


def family(task: Task) -> str:
    """Which kind of prompt suits the task."""
    if any(len(item.choices) > len(ascii_uppercase) for item in task):
        raise InputError("A question has more than 26 choices, which cannot be lettered.")
    if task.kind != "numeric":
        return task.kind
    if task[0].topic == "arithmetic":
        return "sums"
    # A numeric answer alone does not make a sum: it may be a year. Sums have numbers to work on.
    with_numbers = sum(sum(any(map(str.isdigit, word)) for word in item.text.split()) > 1 for item in task)
    return "problems" if with_numbers > len(task) / 2 else "questions"


def read_demonstrations(source: Any) -> list[tuple[str, str]]:
    """Pairs of question and reply, or anything that `read_task` reads with a reply or answer to each question."""
    if isinstance(source, list | tuple) and all(isinstance(pair, list | tuple) and len(pair) == 2 for pair in source):
        return [(str(question), str(reply)) for question, reply in source]
    task = read_task(source)
    if missing := [item.id for item in task if not item.response and not item.answers]:
        raise InputError(f"Demonstration {missing[0]} in {task.name} has no reply or answer.")
    return [(question_text(item, task.kind), item.response or item.answers[0]) for item in task]
