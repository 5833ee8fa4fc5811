"""One hooked forward pass, for any layout of tokens."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor

from metaprobe.engine.edits import Change
from metaprobe.engine.job import Job, Place, Row
from metaprobe.engine.sites import SITES, Hooks, ModelLayout, stage
from metaprobe.errors import InputError

Feeds = Mapping[int, Sequence[int]]  # the next tokens of each row


@dataclass(frozen=True)
class Pass:
    taps: Float[Tensor, "tap layer width"]
    logits: Float[Tensor, "distinct vocabulary"]
    reads: Int[Tensor, " read"]  # each read's row in `logits`


class UnusedSiteError(InputError, RuntimeError):
    """A site that the forward pass does not reach, such as a layer that only attends to images."""


class EnoughError(Exception):
    """Ends a forward pass once nothing deeper is wanted."""


class Runner:
    """Feeds tokens to a batch of rows and keeps their past. Subclasses decide where each token sits."""

    def __init__(self, layout: ModelLayout, job: Job, rows: Sequence[Row]) -> None:
        self.layout, self.job, self.rows = layout, job, list(rows)
        self.lengths = [0] * len(rows)
        whole = any(row.reads for row in rows)
        self.deepest = ("resid_post", len(layout.blocks) - 1) if whole else (job.site, max(job.layers))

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

    def locate(self, at_stage: int, places: Sequence[Place]) -> Int[np.ndarray, " place"]:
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

    def active(self) -> AbstractContextManager[None]:
        return nullcontext()

    def finish(self, output: Any) -> None:
        """The model has run to its end, with this output."""

    def step(self, feeds: Feeds, taps: Sequence[Place], reads: Sequence[Place]) -> Pass:
        layout, job = self.layout, self.job
        arguments = self.lay_out(feeds)
        edits = self._edits(feeds)
        for row, tokens in feeds.items():
            self.lengths[row] += len(tokens)
        tapped = {(job.site, layer) for layer in job.layers} if taps else set()
        by_layer: dict[int, Tensor] = {}
        sums: dict[tuple[str, int], Tensor] = {}
        where = np.array(taps, dtype=np.int64)

        def visit(site: str, layer: int, hidden: Tensor) -> Tensor:
            if (site, layer) in sums:
                raise layout.refusal("it runs a block more than once, so a layer has no one activation")
            if site.startswith("resid"):
                hidden = self.cross(stage(site, layer), hidden)
                # A model may drop, pad or reorder tokens, and an index would then name another token without an error.
                if hidden.shape[-3:] != (*self.grid(stage(site, layer)), layout.width):
                    raise layout.refusal("its blocks do not pass on one vector for each token")
            if (site, layer) in edits:
                flat = hidden.reshape(-1, layout.width).clone()
                for change, index in edits[site, layer]:
                    flat[index] = change(flat[index])
                hidden = flat.view(hidden.shape)
            if (site, layer) in tapped:
                index = torch.from_numpy(self.locate(stage(site, layer), where))  # type: ignore[arg-type]
                by_layer[layer] = hidden.reshape(-1, layout.width)[index]
            sums[site, layer] = hidden.sum(dtype=torch.float32)
            if (site, layer) == self.deepest and self.stops_early(bool(reads)):
                raise EnoughError
            return hidden

        wanted, index = np.unique(self.locate(2 * len(layout.blocks), reads), return_inverse=True)
        picked = torch.from_numpy(wanted)
        logits, narrowed = torch.empty(0, 0), False

        def narrow(hidden: Tensor) -> Tensor:
            """Only the tokens that are read go through the output layer."""
            nonlocal narrowed
            narrowed = hidden.shape[:-1] == self.grid(2 * len(layout.blocks))
            return hidden.flatten(0, 1)[picked][None] if narrowed else hidden

        with Hooks() as hook, self.active(), suppress(EnoughError):
            for layer, block in enumerate(layout.blocks):
                hook.before(block, partial(visit, "resid_pre", layer), partial(self.beside, 2 * layer))
                hook.after(block, partial(visit, "resid_post", layer))
            for site, layer in {*edits, *tapped, self.deepest}:
                if not site.startswith("resid"):
                    hook.after(layout.branch(site, layer), partial(visit, site, layer))
            # Not `logits_to_keep`: with it some models drop tokens in their late blocks, and accelerate moves its
            # index to the first device.
            hook.before(layout.module.get_output_embeddings(), narrow, first=True)
            output = layout.module(**arguments)
            self.finish(output)
            logits = output.logits.flatten(0, 1)
            logits = (logits if narrowed else logits[picked]).float()
        for site, layer in {*edits, *tapped} - sums.keys():
            name = layout.module.config.model_type
            raise UnusedSiteError(f"The hook at {site} of layer {layer} never ran: this {name} model skips that part.")
        _check_finite(sums, logits)
        states = [by_layer[layer].to("cpu", torch.float32) for layer in job.layers if taps]
        return Pass(torch.stack(states, 1) if taps else logits[:0], logits, torch.from_numpy(index))

    def stops_early(self, reading: bool) -> bool:
        return not reading

    def _edits(self, feeds: Feeds) -> dict[tuple[str, int], list[tuple[Change, Tensor]]]:
        """By site: each change with its tokens, ordered so that a row's edits apply as they were listed."""
        places: dict[tuple[int, str, int, int], list[Place]] = defaultdict(list)
        changes = {}
        deepest = (self.deepest[1], SITES.index(self.deepest[0]))
        for row, tokens in feeds.items():
            start, earlier = self.lengths[row], Counter[tuple[str, int, int]]()
            for edit in self.rows[row].edits:
                if (edit.layer, SITES.index(edit.site)) > deepest:
                    continue
                for position in edit.within(start, start + len(tokens)):
                    rank = earlier[edit.site, edit.layer, position]
                    earlier[edit.site, edit.layer, position] += 1
                    places[rank, edit.site, edit.layer, edit.change.digest].append((row, position))
                    changes[edit.change.digest] = edit.change
        edits = defaultdict(list)
        for (_, site, layer, digest), edited in sorted(places.items()):
            # Rows that share a token share its edits, so each token is changed once.
            index = np.unique(self.locate(stage(site, layer), edited))
            edits[site, layer].append((changes[digest], torch.from_numpy(index)))
        return dict(edits)


def _check_finite(sums: Mapping[tuple[str, int], Tensor], logits: Tensor) -> None:
    for (site, layer), total in sums.items():
        if not total.isfinite():
            raise InputError(f"A non-finite value at {site} of layer {layer}. Try float32, or a smaller edit.")
    if logits.numel() and not logits.amax(-1).isfinite().all():
        raise InputError("The model's logits are not finite. Try float32, or a smaller edit.")
