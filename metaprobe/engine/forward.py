"""One hooked forward pass, for any layout of tokens."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor

from metaprobe.engine.devices import download, upload
from metaprobe.engine.editmap import EditMap, Site
from metaprobe.engine.edits import Bound
from metaprobe.engine.job import Job, Place, Row
from metaprobe.engine.logits import Unembedding
from metaprobe.engine.sites import Hooks, ModelLayout, stage
from metaprobe.errors import InputError

Feeds = Mapping[int, Sequence[int]]  # the next tokens of each row
Places = Int[np.ndarray, "place 2"]


@dataclass(frozen=True)
class Pass:
    """What a pass computed, still on its device. Nothing in it may be trusted before `fetch` has returned."""

    taps: Sequence[Float[Tensor, "tap width"]]  # for each layer
    logits: Iterator[Float[Tensor, "distinct vocabulary"]]  # in pieces, each made when it is asked for
    reads: Int[np.ndarray, " read"]  # each read's row in `logits`
    sums: Mapping[Site, Tensor] = field(default_factory=dict)  # of hidden states, to tell whether they are finite

    def fetch(self, *others: Tensor) -> tuple[Float[Tensor, "tap layer width"], list[Tensor]]:
        """The taps and some small `others`, on the CPU. The host waits for the device once for each."""
        small = [*self.sums.values(), *others]
        fetched = download(small) if small else []
        if self.sums and not (finite := torch.stack(fetched[: len(self.sums)]).isfinite()).all():
            site, layer = list(self.sums)[finite.tolist().index(False)]
            raise InputError(f"A non-finite value at {site} of layer {layer}. Try float32, or a smaller edit.")
        taps = torch.stack([t.to(self.taps[-1].device) for t in self.taps], 1).cpu() if self.taps else torch.empty(0)
        return taps.float(), fetched[len(self.sums) :]


class UnusedSiteError(InputError, RuntimeError):
    """A site that the forward pass does not reach, such as a layer that only attends to images."""


class EnoughError(Exception):
    """Ends a forward pass once nothing deeper is wanted."""


def spans(rows: np.ndarray, starts: np.ndarray, counts: np.ndarray) -> Places:
    """The places of so many consecutive tokens of each row."""
    return np.stack(
        [rows.repeat(counts), np.arange(counts.sum()) + (starts + counts - counts.cumsum()).repeat(counts)], 1
    )


class Runner:
    """Feeds tokens to a batch of rows and keeps their past. Subclasses decide where each token sits."""

    def __init__(self, layout: ModelLayout, job: Job, rows: Sequence[Row]) -> None:
        self.layout, self.job, self.rows = layout, job, list(rows)
        self.lengths = [0] * len(rows)
        self.longest = max(row.needed for row in rows) + job.max_new_tokens
        self.reading = any(row.reads for row in rows)
        self.deepest = ("resid_post", len(layout.blocks) - 1) if self.reading else (job.site, max(job.layers))

    @cached_property
    def edits(self) -> EditMap:
        return EditMap([row.edits for row in self.rows], self.longest, self.deepest)

    def add_edits(self, row: int, edits: tuple[Bound, ...]) -> None:
        if edits:
            self.rows[row] = replace(self.rows[row], edits=self.rows[row].edits + edits)
            vars(self).pop("edits", None)

    def splits(self) -> list[int]:
        """The stages at which some row's first edit acts. Before each, more rows may agree than after it."""
        firsts = {min(edit.stage for edit in row.edits) for row in self.rows if row.edits}
        return sorted(first for first in firsts if first <= stage(*self.deepest))

    def held(self) -> tuple[float, int]:
        """The most tokens and rows whose states it holds at once. A model's own cache grows and forks by copies."""
        return 2 * len(self.rows) * self.longest, 2 * len(self.rows)

    def pass_tokens(self) -> int:
        """About the most tokens in one pass."""
        return sum(row.needed for row in self.rows)

    def fit(self, feeds: Feeds) -> int:
        """How many tokens of each row one pass should take."""
        return max(map(len, feeds.values()))

    def rewind(self, row: int, length: int) -> None:
        """Forget all but a row's first tokens."""
        self.lengths[row] = length

    def remember(self, written: Sequence[Sequence[int]]) -> None:
        """The batch is finished, and each row wrote these tokens."""

    def lay_out(self, feeds: Feeds) -> dict[str, Any]:
        """Place the new tokens, and return the model's arguments."""
        raise NotImplementedError

    def fed(self, feeds: Feeds) -> Places:
        """The tokens that the pass now laid out computes."""
        rows = np.fromiter(feeds, dtype=np.int64)
        return spans(rows, np.array(self.lengths)[rows], np.fromiter(map(len, feeds.values()), dtype=np.int64))

    def locate(self, at_stage: int, places: Places) -> Int[np.ndarray, " place"]:
        """Where these tokens sit in the flattened hidden state."""
        raise NotImplementedError

    def grid(self, at_stage: int) -> tuple[int, int]:
        """The rows and columns of tokens that the hidden state must have."""
        raise NotImplementedError

    def cross(self, at_stage: int, hidden: Tensor) -> Tensor:
        """The hidden state as laid out from this block boundary on."""
        return hidden

    def beside(self, at_stage: int, argument: Any) -> Any:
        """Another argument of a block, to match."""
        return argument

    def active(self, used: Places) -> AbstractContextManager[Any]:
        """The context of a pass, of whose deepest layer only the tokens `used` are looked at."""
        return nullcontext()

    def finish(self, output: Any) -> None:
        """The model has run to its end, with this output."""

    def stops_early(self, reading: bool) -> bool:
        return not reading

    def step(self, feeds: Feeds, taps: Sequence[Place], reads: Sequence[Place]) -> Pass:
        layout, job, end = self.layout, self.job, 2 * len(self.layout.blocks)
        arguments, fed = self.lay_out(feeds), self.fed(feeds)
        lists = self.edits.lists[fed[:, 0], fed[:, 1]]
        edited_places, lists = fed[lists > 0], lists[lists > 0]
        edited = self.edits.sites(lists)
        for row, tokens in feeds.items():
            self.lengths[row] += len(tokens)
        tapped = {(job.site, layer) for layer in job.layers} if taps else set()
        tap_places, read_places = (np.array(places, dtype=np.int64).reshape(-1, 2) for places in (taps, reads))
        by_layer: dict[int, Tensor] = {}
        sums: dict[Site, Tensor] = {}
        visited: set[Site] = set()

        def visit(name: str, layer: int, hidden: Tensor) -> Tensor:
            site, at_stage = (name, layer), stage(name, layer)
            if site in visited:
                raise layout.refusal("it runs a block more than once, so a layer has no one activation")
            visited.add(site)
            if name.startswith("resid"):
                hidden = self.cross(at_stage, hidden)
                # A model may drop, pad or reorder tokens, and an index would then name another token without an error.
                if hidden.shape[-3:] != (*self.grid(at_stage), layout.width):
                    raise layout.refusal("its blocks do not pass on one vector for each token")
            if site in edited:
                flat = hidden.reshape(-1, layout.width).clone()
                self.edits.apply(site, flat, self.locate(at_stage, edited_places), lists)
                hidden = flat.view(hidden.shape)
            if site in tapped:
                index = upload(self.locate(at_stage, tap_places), hidden.device)
                by_layer[layer] = hidden.reshape(-1, layout.width)[index]
            if name != "resid_pre" or layer == 0 or site in edited or site in tapped:
                sums[site] = hidden.sum(dtype=torch.float32)
            if site == self.deepest and self.stops_early(bool(reads)):
                raise EnoughError
            return hidden

        wanted, index = np.unique(self.locate(end, read_places), return_inverse=True)
        unembedding = Unembedding(layout, self.grid(end), wanted)
        logits: Iterator[Tensor] = iter(())
        with self.active(np.concatenate([tap_places, read_places])), Hooks() as hook, suppress(EnoughError):
            for layer, block in enumerate(layout.blocks):
                hook.before(block, partial(visit, "resid_pre", layer), partial(self.beside, 2 * layer))
                hook.after(block, partial(visit, "resid_post", layer))
            for name, layer in {*edited, *tapped, self.deepest}:
                if not name.startswith("resid"):
                    hook.after(layout.branch(name, layer), partial(visit, name, layer))
            unembedding.attach(hook)
            output = layout.module(**arguments)
            self.finish(output)
            logits = unembedding.pieces(output.logits) if reads else logits
        for name, layer in {*edited, *tapped} - visited:
            kind = layout.module.config.model_type
            raise UnusedSiteError(f"The hook at {name} of layer {layer} never ran: this {kind} model skips that part.")
        return Pass([by_layer[layer] for layer in job.layers if taps], logits, index, sums)
