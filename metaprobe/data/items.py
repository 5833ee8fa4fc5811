"""What a task is made of."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Literal

Kind = Literal["questions", "choices", "numeric", "statements"]


@dataclass(frozen=True)
class Item:
    """One question or statement."""

    id: str
    text: str
    answers: Sequence[str] = ()  # accepted answers; for multiple choice, the right choice's text
    choices: Sequence[str] = ()
    label: bool | None = None  # the statement is true or, with a response, the response is right
    subject: str | None = None  # the part of `text` that names what is asked about
    group: str | None = None  # items of one group never straddle a split
    response: str | None = None  # a reply that the user already has
    author: str | None = None  # the model that wrote `response`
    history: Sequence[dict[str, str]] = ()  # chat messages before `text`
    topic: str | None = None  # entity type, category or source file
    popularity: float | None = None  # larger is better known; compared within a topic
    negated: bool | None = None  # the statement is phrased as a negation


@dataclass(frozen=True)
class Task:
    """Items of one kind, with unique ids."""

    name: str
    kind: Kind
    items: Sequence[Item] = field(repr=False)
    notes: Sequence[str] = ()  # what reading left out or assumed; every report shows them

    def __len__(self) -> int:
        return len(self.items)

    def __iter__(self) -> Iterator[Item]:
        return iter(self.items)

    def __getitem__(self, index: int) -> Item:
        return self.items[index]
