"""Keys and values kept from one call to the next, so that a conversation's earlier turns are not read again."""

from collections.abc import Sequence

from metaprobe.engine.attention import Memory
from metaprobe.engine.job import Row


class Past:
    """Unedited tokens that went through every layer, as a tree. Once it is full, the earliest stay."""

    def __init__(self, most: int) -> None:
        self.most = most
        self.clear()

    def clear(self) -> None:
        self.memory, self.size = Memory(), 0
        self._children: dict[tuple[int, int], int] = {}

    def nodes(self, row: Row) -> list[int]:
        """Those of the row's opening, short of any token that it taps, reads or edits."""
        first = min((*row.reads[:1], *map(min, row.taps), *(edit.first for edit in row.edits)))
        path = [-1]
        for token in row.ids[:first]:
            if (path[-1], token) not in self._children:
                break
            path.append(self._children[path[-1], token])
        return path[1:]

    def add(self, tokens: Sequence[int], nodes: Sequence[int], size: int) -> None:
        """`size` is the number of nodes that the memory now holds."""
        parent, self.size = -1, size
        for token, node in zip(tokens, nodes, strict=False):
            parent = self._children.setdefault((parent, token), node)
