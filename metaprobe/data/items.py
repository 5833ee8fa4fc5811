"""What a task is made of."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

Kind = Literal["questions", "choices", "numeric", "statements"]


class Span(NamedTuple):
    """The characters of a reply from `start` up to `end`. `wrong` is None where nobody knows whether they are."""

    start: int
    end: int
    wrong: bool | None = True


@dataclass(frozen=True)
class Item:
    """One question or statement.

    Args:
        id, text: A name that is unique in its task, and the question or statement.
        answers, choices: The accepted answers. For multiple choice, the right choice's text, and all the choices.
        label: Whether the statement is true or, with a response, whether the response is right.
        subject: The part of `text` that names what is asked about.
        group: Items of one group never straddle a split.
        response, author: A reply that you already have, and the model that wrote it.
        history: Chat messages before `text`.
        topic, popularity: A category, and how well known the item is within it. Larger is better known.
        negated: Whether the statement is phrased as a negation.
        context: A passage that the model reads before `text`.
        origin: Where it was read, as in "questions.csv, line 7".
        spans: The wrong parts of `response`, as `Span`s, pairs of character indices or substrings. An empty list says
            that it has none, and None that it was not checked.
    """

    id: str
    text: str
    answers: Sequence[str] = ()
    choices: Sequence[str] = ()
    label: bool | None = None
    subject: str | None = None
    group: str | None = None
    response: str | None = None
    author: str | None = None
    history: Sequence[dict[str, str]] = ()
    topic: str | None = None
    popularity: float | None = None
    negated: bool | None = None
    context: str | None = None
    origin: str | None = field(default=None, compare=False, repr=False)
    spans: Sequence[Span] | None = field(default=None, repr=False)  # stored hashes of data rest on the repr


@dataclass(frozen=True)
class Task:
    """Items of one kind, with unique ids. Make one with `mp.read_task`.

    Args:
        name, kind, items: What reports call it, what sort of items it holds, and the items.
        notes: What reading left out or assumed. Every report shows them, as a warning if one is a `Caution`.
        sample_seed: The seed with which a `limit` drew these items, if one did.
    """

    name: str
    kind: Kind
    items: Sequence[Item] = field(repr=False)
    notes: Sequence[str] = ()
    sample_seed: int | None = field(default=None, compare=False, repr=False)

    @property
    def gradable(self) -> bool:
        """Whether any item has a reference answer or a label."""
        return any(item.answers or item.label is not None for item in self.items)

    @property
    def has_spans(self) -> bool:
        """Whether any reply has been checked part by part."""
        return any(item.spans is not None for item in self.items)

    def __len__(self) -> int:
        return len(self.items)

    def __iter__(self) -> Iterator[Item]:
        return iter(self.items)

    def __getitem__(self, index: int) -> Item:
        return self.items[index]
