"""The tokens of some replies, with their places and labels."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from jaxtyping import Bool, Float, Int

from metaprobe.data.items import Item
from metaprobe.data.sentences import sentence_ranges, trimmed
from metaprobe.engine.characters import is_blank, token_ranges
from metaprobe.engine.model import Model, Scores

UNMARKED, UNKNOWN, RIGHT, WRONG = range(4)  # of a character. Where spans overlap, the later of these holds
_STATES = {None: UNKNOWN, False: RIGHT, True: WRONG}
_SOME_RIGHT = 0.1  # the share of right ones among the spans, from which the data is taken to mark every claim
_FILLER_WEIGHT = 0.2


@dataclass(frozen=True, eq=False)
class ReplyTokens:
    """The tokens that say something in one reply: not its spaces, nor any reasoning before it."""

    indices: Int[np.ndarray, " token"]  # among all the reply's tokens
    ranges: Int[np.ndarray, "token 2"]  # their characters, without the space around them
    sentence: Int[np.ndarray, " token"]  # an index into `sentences`
    sentences: Sequence[tuple[int, int]]

    @classmethod
    def of(cls, model: Model, ids: Sequence[int], text: str) -> "ReplyTokens":
        start = model.answer_start(ids) if model.reasons else 0
        said = [] if start is None or not text.strip() else range(start, len(ids))
        indices = np.array([i for i in said if not is_blank(model.tokenizer, ids[i])], dtype=int)
        covered = token_ranges(model.tokenizer, ids, text)[indices].tolist()
        return cls.within(text, indices, np.array([trimmed(text, *each) for each in covered], dtype=int).reshape(-1, 2))

    @classmethod
    def within(cls, text: str, indices: np.ndarray, ranges: np.ndarray) -> "ReplyTokens":
        sentences = sentence_ranges(text)
        sentence = np.searchsorted([start for start, _ in sentences], ranges[:, 0], "right") - 1
        return cls(indices, ranges, sentence.clip(0), sentences)

    def among(self, allowed: Sequence[bool]) -> "ReplyTokens":
        """Those that are `allowed`, which has an entry for each of the reply's tokens."""
        kept = np.array(allowed, dtype=bool)[self.indices]
        return ReplyTokens(self.indices[kept], self.ranges[kept], self.sentence[kept], self.sentences)


@dataclass(frozen=True, eq=False)
class TokenTable:
    """A row for each token of `ReplyTokens`, reply after reply. `groups` and `folds` have an entry for each item."""

    items: Sequence[Item]
    groups: np.ndarray
    folds: np.ndarray
    reply: Int[np.ndarray, " token"]
    sentence: Int[np.ndarray, " token"]  # numbered through all the replies
    ids: Int[np.ndarray, " token"]
    ranges: Int[np.ndarray, "token 2"]
    surprisal: Float[np.ndarray, " token"]
    entropy: Float[np.ndarray, " token"]
    state: Int[np.ndarray, " token"]  # the gravest of its characters'
    wrong_characters: Int[np.ndarray, " token"]

    def __len__(self) -> int:
        return len(self.reply)

    @property
    def wrong(self) -> Bool[np.ndarray, " token"]:
        return np.asarray(self.state == WRONG)

    @cached_property
    def marks_right(self) -> bool:
        """Whether the data marks right spans as well as wrong ones, so that text in no span makes no checked claim."""
        labels = [span.wrong for item in self.items for span in item.spans or () if span.wrong is not None]
        return bool(labels) and labels.count(False) >= _SOME_RIGHT * len(labels)

    @cached_property
    def scored(self) -> Bool[np.ndarray, " token"]:
        """The tokens that figures count. To tell a claim from the words around it would be too easy."""
        return np.asarray(self.state >= RIGHT if self.marks_right else self.state != UNKNOWN)

    @cached_property
    def weights(self) -> Float[np.ndarray, " token"]:
        """For fitting. The words around a checked claim count as right, since a monitor will meet them too."""
        around = (self.state == UNMARKED) & np.isin(self.sentence, self.sentence[self.scored])
        return np.where(self.scored, 1, _FILLER_WEIGHT * around).astype(np.float32)

    @cached_property
    def span(self) -> Int[np.ndarray, " token"]:
        """A number for each run of tokens in one state within a sentence."""
        return run_numbers(self.sentence, self.state)

    def labels_of(self, units: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """For each of the `units`, such as `sentence`: whether it holds a wrong token, and whether that is known."""
        starts = first_rows(units)
        wrong, checked = (np.logical_or.reduceat(flags, starts) for flags in (self.wrong, self.scored))
        return wrong, wrong | (checked if self.marks_right else np.logical_and.reduceat(self.scored, starts))

    def text(self, first: int, last: int) -> str:
        """The reply from one of its rows to another."""
        return (self.items[self.reply[first]].response or "")[self.ranges[first, 0] : self.ranges[last, 1]]


def run_numbers(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """A number for each run of rows in which neither column changes. No entry is negative."""
    return np.asarray(((np.diff(a, prepend=-1) != 0) | (np.diff(b, prepend=-1) != 0)).cumsum() - 1)


def first_rows(units: np.ndarray) -> np.ndarray:
    """Where each run of equal numbers begins."""
    return np.flatnonzero(np.diff(units, prepend=-1))


def last_rows(units: np.ndarray) -> np.ndarray:
    """Where each run of equal numbers ends."""
    return np.flatnonzero(np.diff(units, append=-1))


def token_columns(
    item: Item, ids: Sequence[int], tokens: ReplyTokens, scores: Scores | None = None
) -> dict[str, np.ndarray]:
    """One reply's part of the table, with its sentences numbered from 0. Without `scores`, those are NaN."""
    scores = scores or Scores([np.nan] * len(ids), [np.nan] * len(ids), None)
    states = np.full(len(item.response or ""), UNKNOWN if item.spans is None else UNMARKED, dtype=np.int8)
    for start, end, wrong in item.spans or ():
        states[start:end] = states[start:end].clip(_STATES[wrong])
    covered = [states[start:end] for start, end in tokens.ranges]
    return {
        "sentence": tokens.sentence,
        "ids": np.array(ids, dtype=int)[tokens.indices],
        "ranges": tokens.ranges,
        "surprisal": -np.array(scores.logprobs, dtype=np.float32)[tokens.indices],
        "entropy": np.array(scores.entropies, dtype=np.float32)[tokens.indices],
        "state": np.array([each.max() if len(each) else UNKNOWN for each in covered], dtype=np.int8),
        "wrong_characters": np.array([(each == WRONG).sum() for each in covered], dtype=int),
    }


def joined(
    items: Sequence[Item], groups: np.ndarray, folds: np.ndarray, parts: Sequence[dict[str, np.ndarray]]
) -> TokenTable:
    """The table of these replies, from `token_columns` of each."""
    columns = {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}
    reply = np.repeat(np.arange(len(parts)), [len(part["ids"]) for part in parts])
    return TokenTable(items, groups, folds, reply, **columns | {"sentence": run_numbers(reply, columns["sentence"])})
