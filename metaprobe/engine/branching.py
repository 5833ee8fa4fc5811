"""Where the rows of a batch part from one another."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import chain, compress, count, pairwise
from operator import ne

import numpy as np
from jaxtyping import Bool, Int

from metaprobe.engine.forward import Feeds, spans

_EDITED = 1 << 32  # above any token id: a code is a token plus this times the number of its edit list


@dataclass(frozen=True)
class Branches:
    """The rows' next tokens in tree order, where each row follows the one with which it has most in common."""

    rows: Int[np.ndarray, " row"]
    tokens: Int[np.ndarray, "row token"]  # -1 past a row's last
    common: Int[np.ndarray, " row"]  # how many it shares with the row above, edits included; -1 if their pasts differ

    @cached_property
    def counts(self) -> Int[np.ndarray, " row"]:
        return np.asarray((self.tokens >= 0).sum(1))

    @cached_property
    def fresh(self) -> Bool[np.ndarray, "row token"]:
        """The tokens that are not the row above's."""
        return np.asarray((np.arange(self.tokens.shape[1]) >= self.common[:, None]) & (self.tokens >= 0))


def branch(
    feeds: Feeds,
    lengths: Sequence[int],
    pasts: Int[np.ndarray, " fed_row"],
    lists: Int[np.ndarray, "row position"],
    alike: Int[np.ndarray, " list"],
) -> Branches:
    """Sort `feeds` into a tree. Rows agree so far if their `pasts` do, and edit `lists` if they do in `alike`."""
    rows, counts = np.fromiter(feeds, dtype=np.int64), np.fromiter(map(len, feeds.values()), dtype=np.int64)
    places = spans(rows, np.array(lengths)[rows], counts)
    codes = np.full((len(rows), counts.max() + 2), -1, dtype=np.int64)
    codes[:, 0] = pasts
    fed = np.arange(counts.max()) < counts[:, None]
    tokens = np.fromiter(chain.from_iterable(feeds.values()), dtype=np.int64, count=len(places))
    codes[:, 1:-1][fed] = tokens + _EDITED * alike[lists[places[:, 0], places[:, 1]]]
    # As big-endian bytes, rows sort in one step however long they are.
    order = np.argsort((codes + 1).astype(">u8").view(f"V{8 * codes.shape[1]}")[:, 0], kind="stable")
    codes = codes[order]
    parted = (codes[1:] != codes[:-1]) | (np.arange(codes.shape[1]) > counts[order][1:, None])
    return Branches(rows[order], np.fmod(codes[:, 1:-1], _EDITED), np.append(-1, parted.argmax(1) - 1))


def in_common(a: Sequence[int], b: Sequence[int]) -> int:
    """How many tokens two rows start with alike."""
    return next(compress(count(), map(ne, a, b)), min(len(a), len(b)))


def distinct_tokens(rows: Iterable[tuple[int, ...]]) -> int:
    """How many tokens these rows have, if those that they start with alike count once."""
    return sum(len(row) - in_common(before, row) for before, row in pairwise([(), *sorted(rows)]))
