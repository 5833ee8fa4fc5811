"""Reading replies token by token, a few at a time, with their activations kept on disk."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from itertools import pairwise
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
from jaxtyping import Float
from torch import Tensor

from metaprobe.data.grouping import split
from metaprobe.data.items import Task
from metaprobe.engine import progress
from metaprobe.engine.branching import distinct_tokens
from metaprobe.engine.model import Model, Scores
from metaprobe.engine.prompts import Encoded, Prompt
from metaprobe.errors import InputError
from metaprobe.probes.tokens.table import ReplyTokens, TokenTable, first_rows, joined, token_columns

AT_ONCE = 4096  # tokens whose activations are in memory together, unless one reply has more


@dataclass(frozen=True, eq=False)
class TokenStates:
    """A table of tokens, and for each layer a file of float32 rows with their activations."""

    table: TokenTable
    prompts: Sequence[Prompt]  # of the table's items, each with its reply
    folder: Path
    layers: Sequence[int]
    site: str
    width: int

    def chunks(self, layer: int) -> Iterator[tuple[slice, Float[np.ndarray, "token width"]]]:
        """Rows of the table and their activations, in order. No reply is cut."""
        starts = first_rows(self.table.reply)
        cuts = [*starts[first_rows(starts // AT_ONCE)].tolist(), len(self.table)]
        with (self.folder / str(layer)).open("rb") as file:
            for start, end in pairwise(cuts):
                yield (
                    slice(start, end),
                    np.fromfile(file, np.float32, (end - start) * self.width).reshape(end - start, -1),
                )

    def project(self, layer: int, weights: np.ndarray) -> np.ndarray:
        """Every token's activation times `weights`, which are `[width]` or `[width, column]`."""
        return np.concatenate([x @ weights.astype(np.float32) for _, x in self.chunks(layer)])

    def prompt_states(self, layer: int) -> Float[np.ndarray, "item width"]:
        """At each prompt's last token."""
        return np.fromfile(self.folder / f"prompts.{layer}", np.float32).reshape(-1, self.width)


def each_token(
    model: Model, prompts: Sequence[Prompt], layers: Sequence[int], site: str
) -> Iterator[tuple[Scores, Float[Tensor, "token layer width"]]]:
    """For each prompt with its response: the scores, and the activations from the prompt's last token on."""

    def from_the_prompts_end(prompt: Encoded) -> range:
        return range(prompt.n_prompt - 1, len(prompt.ids))

    sizes = np.array([len(prompt.response or ()) + 1 for prompt in prompts])
    work = distinct_tokens(prompt.ids for prompt in model.encode(prompts))
    disk = 4 * int(sizes.sum()) * len(layers) * model.width * (1 + model.caches)
    with model.bar("Reading tokens", sizes.sum(), model.seconds(work), disk) as advance:
        for rows in np.split(np.arange(len(prompts)), first_rows(sizes.cumsum() // AT_ONCE)[1:]):
            with progress.quiet():
                scores, states = model.record(
                    [prompts[i] for i in rows], from_the_prompts_end, layers=layers, site=site
                )
            advance(sizes[rows].sum())
            yield from zip(scores, states.load().split(states.counts), strict=True)


@contextmanager
def read_tokens(
    model: Model, task: Task, prompts: Sequence[Prompt], layers: Sequence[int], site: str, seed: int
) -> Iterator[TokenStates]:
    """Run each item's prompt, whose response is the ids of the item's reply. The files last as long as the block."""
    groups, folds = split(task, seed)
    order = np.argsort(groups, kind="stable")  # replies to one passage share its pass
    task, prompts = replace(task, items=[task[i] for i in order]), [prompts[i] for i in order]
    with TemporaryDirectory(prefix="metaprobe-") as name, model.stage("Reading tokens"):
        folder, parts = Path(name), []
        for item, prompt, (scores, states) in zip(task, prompts, each_token(model, prompts, layers, site), strict=True):
            ids: list[int] = list(prompt.response or ())  # type: ignore[arg-type]
            said = ReplyTokens.of(model, ids, item.response or "")
            parts.append(token_columns(item, ids, said, scores))
            for column, layer in enumerate(layers):
                _append(folder / str(layer), states[1 + said.indices, column])
                _append(folder / f"prompts.{layer}", states[0, column])
        table = joined(task.items, groups[order], folds[order], parts)
        if not len(table):
            raise InputError(f"Every reply in {task.name} is empty.")
        yield TokenStates(table, prompts, folder, layers, site, model.width)


def _append(path: Path, rows: Tensor) -> None:
    try:
        with path.open("ab") as file:
            file.write(rows.numpy().tobytes())
    except OSError as error:
        fix = "Set TMPDIR to a larger disk, or use fewer --layers or a --limit."
        raise InputError(f"Cannot keep the tokens' activations in {path.parent}: {error.strerror}. {fix}") from None
