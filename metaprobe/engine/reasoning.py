"""How a reply sets its reasoning apart from its answer."""

import re
from dataclasses import dataclass

from metaprobe.engine.tokens import Span

TAG = re.compile(r"<[^<>]+>|\[[^\[\]]+\]")


@dataclass(frozen=True)
class Reasoning:
    """A reply reads `opening`, the reasoning, `closing`, the answer.

    Where reasoning and answer are channels, every answer comes after a `header`, in which `closing` ends.
    """

    opening: str
    closing: str
    header: str = ""

    @property
    def marker(self) -> str:
        """What an answer follows."""
        return (self.header or self.closing).strip()

    @property
    def empty(self) -> str:
        """The shortest way to an answer."""
        return self.header or self.opening + self.closing.removeprefix("\n")

    def opens(self, text: str) -> bool:
        """Whether `text` starts to reason. In a format with channels, any channel but the answer's counts."""
        opening = self.opening.strip()
        shared = TAG.match(opening) if self.header else None
        return text.lstrip().startswith(shared[0] if shared else opening)


THINK = Reasoning("<think>\n", "\n</think>\n\n")  # also written by models whose templates know nothing of it
THOUGHT_CHANNEL = Reasoning("<|channel>thought\n", "<channel|>")


def divide(text: str, reasoning: Reasoning, opened: bool) -> tuple[Span, int | None]:
    """Where a reply's reasoning stands in its `text`, and where its answer starts: None if it never does.

    `opened` says that the prompt has opened the reasoning already.
    """
    thought, start = (0, 0), 0
    for form in dict.fromkeys((reasoning, THINK)):
        rest, opening = text[start:], form.opening.strip()
        before, marker, answer = rest.partition(form.marker)
        begins = start + (before.index(opening) + len(opening) if before.lstrip().startswith(opening) else 0)
        if marker:
            ends = start + len((before + marker).removesuffix(form.closing.strip()).removesuffix(marker))
            thought = (begins, ends) if text[begins:ends].strip() else thought
            start = len(text) - len(answer.lstrip())
        elif opened or form.opens(rest):
            return (begins, len(text)), None
        opened = False
    return thought, start
