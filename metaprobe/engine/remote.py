"""Capture as an nnsight trace on NDIF, for models too large to hold."""

import copy
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from metaprobe.engine import batching
from metaprobe.engine.job import Job, Row
from metaprobe.engine.outputs import Part
from metaprobe.engine.pretrained import Checkpoint, unloadable
from metaprobe.engine.quantize import describe_quantization
from metaprobe.engine.resumed import Opening
from metaprobe.engine.route import Route, plain_route
from metaprobe.engine.schedule import Scheduler
from metaprobe.engine.sites import ModelLayout
from metaprobe.engine.wrappers import made_by, twin
from metaprobe.errors import InputError, first_line

# Of one job, which waits in the service's queue: its tokens, and the bytes that it sends back.
_MOST_TOKENS, _MOST_BYTES = 2**16, 2**28


class RemoteScheduler(Scheduler):
    """Sends many traces as one job. `source` is an nnsight model, a checkpoint, or a module loaded at `revision`."""

    def __init__(self, source: Any, tokenizer: Any, mode: bool | str, revision: str | None = None) -> None:
        if mode not in (True, "local"):
            raise InputError(f'remote is True (NDIF) or "local" (its simulation), not {mode!r}.')
        if not made_by(source, "nnsight"):
            if not isinstance(source, Checkpoint):
                source = twin(source) if mode == "local" else _published(source, revision)
            source = _traced(source, tokenizer)
        self.traced, self.mode = source, mode
        super().__init__(ModelLayout(source._module), share=False, cache=False, distributed=False, progress=False)

    @property
    def route(self) -> Route:
        return plain_route(self.layout, "it runs as an nnsight trace")

    def reusable(self) -> bool:
        return False  # the service's weights cannot be hashed

    def identify(self) -> str:
        return f"remote {self.layout.module.name_or_path} {self.traced.revision}"

    def layers(self, layers: int | Sequence[int] | None, site: str) -> tuple[int, ...]:
        if site in ("attn_out", "mlp_out"):
            raise InputError(f"The remote backend cannot capture {site}; it reads resid_pre and resid_post.")
        return super().layers(layers, site)

    def run(self, job: Job, rows: Sequence[Row], batch_size: int | None = None, out: Path | None = None) -> list[Part]:
        if any(row.reads for row in rows):
            raise InputError("The remote backend cannot generate or score; it only captures.")
        if any(row.edits for row in rows):
            raise InputError("The remote backend cannot apply edits; it only captures.")
        return super().run(job, rows, batch_size, out)

    def runners(self, job: Job, rows: Sequence[Row], rewinds: bool) -> Any:
        raise InputError("The remote backend cannot generate or score; it only captures.")

    def plan(
        self, job: Job, rows: Sequence[Row], chosen: Sequence[int], most_rows: int | None
    ) -> tuple[Sequence[Row], list[batching.Batch]]:
        """The plain path's batches, joined into jobs."""
        rows, traces = super().plan(job, rows, chosen, most_rows)
        jobs: list[batching.Batch] = []
        tokens = size = 0
        for trace in traces:
            fed = sum(rows[r].needed for r in trace.rows)
            sent = 4 * self.layout.width * len(job.layers) * sum(len(tap) for r in trace.rows for tap in rows[r].taps)
            tokens, size = tokens + fed, size + sent
            few = jobs and (most_rows is None or len(jobs[-1].rows) + len(trace.rows) <= most_rows)
            if few and tokens <= _MOST_TOKENS and size <= _MOST_BYTES:
                jobs[-1] = batching.Batch(jobs[-1].rows + trace.rows, jobs[-1].tokens + trace.tokens, trace.route)
            else:
                jobs.append(trace)
                tokens, size = fed, sent
        return rows, jobs

    def _compute(self, job: Job, rows: Sequence[Row], route: Route, opening: Opening | None) -> dict[str, Tensor]:
        # A trace holds prompts of one length, since padding can change a model's positions.
        traces, layers = batching.plan(self.layout, job, rows, range(len(rows)), route, None), sorted(set(job.layers))
        feeds = []
        for trace in traces:
            ids = torch.tensor([rows[r].ids[: rows[r].needed] for r in trace.rows])
            index = [i * ids.shape[1] + p for i, r in enumerate(trace.rows) for tap in rows[r].taps for p in tap]
            feeds.append((ids, index))
        if self.mode == "local":
            self.traced.dispatch()
        try:
            saved = _send(self.traced, self.layout.path, feeds, layers, job.site == "resid_pre", self.mode)
        except Exception as error:  # of the service, its websocket, HTTP or the hub, which share no class
            if self.mode == "local":
                raise
            raise InputError(
                f"NDIF did not run this capture. Check NDIF_API_KEY and the connection, and that it serves "
                f"{self.layout.module.name_or_path} at this revision. ({first_line(error) or type(error).__name__})"
            ) from error
        order = [r for trace in traces for r in trace.rows]
        sizes = [sum(map(len, rows[r].taps)) for r in order]
        out = {"counts": torch.tensor([[len(row.taps), 0] for row in rows])}
        for i, layer in enumerate(layers):
            tokens = torch.cat(saved[i :: len(layers)])
            if not tokens.isfinite().all():
                raise InputError(f"A non-finite value at {job.site} of layer {layer}.")
            by_row = dict(zip(order, tokens.split(sizes), strict=True))
            spans = (by_row[r].split([len(tap) for tap in row.taps]) for r, row in enumerate(rows))
            out[f"layer.{layer}"] = torch.stack([span.mean(0) for of_row in spans for span in of_row])
        return out


def _send(
    model: Any, path: str, feeds: list[tuple[Tensor, list[int]]], layers: list[int], before: bool, mode: bool | str
) -> list[Tensor]:
    """Each feed's tokens at each layer. Everything that the session names is sent, so it holds plain values only."""
    import nnsight

    blocks = model.get(path)
    with model.session(remote=mode):
        saved = nnsight.save([])
        for ids, index in feeds:
            with model.trace({"input_ids": ids, "attention_mask": torch.ones_like(ids)}) as tracer:
                for layer in layers:
                    hidden = blocks[layer].input if before else blocks[layer].output
                    hidden = hidden[0] if isinstance(hidden, tuple) else hidden
                    saved.append(hidden.flatten(0, 1)[index].detach().float().cpu())
                tracer.stop()
    return list(saved)


def _published(module: Any, revision: str | None) -> Checkpoint:
    """The checkpoint that the service should run in a local module's place."""
    name = module.name_or_path
    if not name or describe_quantization(module) or any(made_by(part, "peft") for part in module.modules()):
        raise InputError(
            "NDIF runs checkpoints as they are published, and this model is quantised, adapted or unsaved."
        )
    # The service knows a model by its revision too, and most by none.
    return Checkpoint(name, None if revision == Checkpoint(name).commit() else revision)


def _traced(source: Any, tokenizer: Any) -> Any:
    try:
        from nnsight import TransformersModel
    except ImportError:
        raise InputError("Remote capture needs nnsight: install metaprobe's `wrappers` extra.") from None
    options = {"tokenizer": copy.deepcopy(tokenizer), "task": "text-generation"}  # nnsight alters the tokenizer
    if not isinstance(source, Checkpoint):
        return TransformersModel(source, **options)
    options |= {"trust_remote_code": True} if source.trust_remote_code else {}
    try:
        return TransformersModel(source.name, revision=source.revision, **options)
    except (OSError, ValueError) as error:
        raise unloadable(source, error) from error
