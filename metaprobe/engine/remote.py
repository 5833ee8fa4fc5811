"""Capture as an nnsight trace on NDIF, for models too large to hold."""

import copy
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from metaprobe.engine.job import Job, Row
from metaprobe.engine.outputs import Part
from metaprobe.engine.schedule import Scheduler
from metaprobe.engine.sites import ModelLayout
from metaprobe.engine.wrappers import made_by, twin
from metaprobe.errors import InputError


class RemoteScheduler(Scheduler):
    """Sends each batch as one trace. `source` is an nnsight model, a hub name or a loaded module."""

    def __init__(self, source: Any, tokenizer: Any, mode: bool | str) -> None:
        if mode not in (True, "local"):
            raise InputError(f'remote is True (NDIF) or "local" (its simulation), not {mode!r}.')
        if not made_by(source, "nnsight"):
            try:
                from nnsight import TransformersModel
            except ImportError:
                raise InputError("Remote capture needs nnsight: install metaprobe's `wrappers` extra.") from None
            if not isinstance(source, str):
                source = twin(source) if mode == "local" else source.name_or_path
            # nnsight alters the module and the tokenizer that it is given.
            source = TransformersModel(source, tokenizer=copy.deepcopy(tokenizer), task="text-generation")
        self.traced, self.mode = source, mode
        super().__init__(ModelLayout(source._module), share=False, cache=False, distributed=False, progress=False)

    @property
    def plain_because(self) -> str:
        return "it runs as an nnsight trace"

    def reusable(self) -> bool:
        return False  # the service's weights cannot be hashed

    def identify(self) -> str:
        return f"remote {self.layout.module.name_or_path}"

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

    def _compute(self, job: Job, rows: Sequence[Row], shared: bool) -> dict[str, Tensor]:
        import nnsight

        if self.mode == "local" and not self.traced.dispatched:
            self.traced.dispatch()
        # Everything that the trace names is sent to the server, so it holds plain values only.
        ids = torch.tensor([row.ids[: row.needed] for row in rows])
        taps = [tap for row in rows for tap in row.taps]
        index = [r * ids.shape[1] + p for r, row in enumerate(rows) for tap in row.taps for p in tap]
        model = self.traced
        layers, before = sorted(set(job.layers)), job.site == "resid_pre"
        blocks = model.get(self.layout.path)
        with model.trace({"input_ids": ids, "attention_mask": torch.ones_like(ids)}, remote=self.mode) as tracer:
            saved = nnsight.save([])
            for layer in layers:
                hidden = blocks[layer].input if before else blocks[layer].output
                hidden = hidden[0] if isinstance(hidden, tuple) else hidden
                saved.append(hidden.flatten(0, 1)[index].detach().float().cpu())
            tracer.stop()
        out = {"counts": torch.tensor([[len(row.taps), 0] for row in rows])}
        for layer, tokens in zip(layers, saved, strict=True):
            if not tokens.isfinite().all():
                raise InputError(f"A non-finite value at {job.site} of layer {layer}.")
            out[f"layer.{layer}"] = torch.stack([part.mean(0) for part in tokens.split([len(tap) for tap in taps])])
        return out
