"""The one loop: feed a batch its prompts, read what was asked, then decode."""

from itertools import chain

import torch
from jaxtyping import Float, Int
from torch import Tensor

from metaprobe.engine.forward import Feeds, Runner
from metaprobe.engine.job import Job, Place
from metaprobe.engine.sites import inference


def run_batch(runner: Runner) -> dict[str, Tensor]:
    """Everything the job asks for, row after row.

    `layer.N` holds the taps. For each read, `tokens` holds the token that followed (-1 for none) and `scores` its
    log-probability, the entropy and the log-odds of stopping. `counts` holds each row's taps and reads.
    """
    decoder = Decoder(runner)
    with inference(runner.layout.module):
        decoder.prefill()
        for _ in range(runner.job.max_new_tokens - 1):
            going = {r: said[-1:] for r, said in enumerate(decoder.tokens) if said[-1] not in decoder.stop_ids}
            if not going:
                break
            decoder.feed(going, decoding=True)
    runner.remember(decoder.tokens)
    return decoder.tensors()


class Decoder:
    """What a batch has read and written so far."""

    def __init__(self, runner: Runner) -> None:
        self.runner, self.job, self.rows = runner, runner.job, runner.rows
        self.stop_ids = frozenset(self.job.stop_ids)
        self.tokens: list[list[int]] = [[] for _ in self.rows]
        self.scores: list[list[list[float]]] = [[] for _ in self.rows]
        self.logits: list[list[Tensor]] = [[] for _ in self.rows]
        self.first_tap = [0, *torch.tensor([len(row.taps) for row in self.rows]).cumsum(0).tolist()]
        self.taps = torch.zeros(self.first_tap[-1], len(self.job.layers), runner.layout.width)
        self.random: dict[int, torch.Generator] = {}
        self.temperatures = [self.job.temperature] * len(self.rows)

    def prefill(self) -> None:
        waiting = {r: row.ids[self.runner.lengths[r] : row.needed] for r, row in enumerate(self.rows)}
        while waiting:
            take = self.runner.fit(waiting)
            self.feed({r: tokens[:take] for r, tokens in waiting.items()})
            waiting = {r: tokens[take:] for r, tokens in waiting.items() if len(tokens) > take}

    def feed(self, feeds: Feeds, decoding: bool = False) -> None:
        taps: list[Place] = []
        reads: list[Place] = []
        targets: list[int] = []
        weights: list[float] = []
        for r, tokens in feeds.items():
            row, start = self.rows[r], self.runner.lengths[r]
            fed = range(start, start + len(tokens))
            if decoding:
                reads.append((r, fed[-1]))
                wanted = [(len(row.taps) - 1, fed[-1], 1.0)] if self.job.tap_reply else []
                if wanted:
                    self.taps[self.first_tap[r + 1] - 1] = 0
            else:
                reads += [(r, p) for p in row.reads if p in fed]
                wanted = [(t, p, 1 / len(tap)) for t, tap in enumerate(row.taps) for p in tap if p in fed]
            for t, position, weight in wanted:
                taps.append((r, position))
                targets.append(self.first_tap[r] + t)
                weights.append(weight)
        out = self.runner.step(feeds, taps, reads)
        if taps:
            self.taps.index_add_(0, torch.tensor(targets), out.taps.mul_(torch.tensor(weights)[:, None, None]))
        if reads:
            self._read(reads, out.logits, out.reads.to(out.logits.device))

    def _read(self, reads: list[Place], logits: Float[Tensor, "distinct vocabulary"], index: Tensor) -> None:
        if self.job.max_new_tokens:
            tokens = self._choose([r for r, _ in reads], logits, index)
        else:
            following = [self.rows[r].ids[p + 1 : p + 2] or (-1,) for r, p in reads]
            tokens = torch.tensor(following, device=logits.device)[:, 0]
        parts = logits.split(max(32, 2**18 // logits.shape[1]))  # small enough to stay in the processor's cache
        summary = torch.cat([_summarise(part, self.job) for part in parts])[index]
        summary[:, 0] = logits[index, tokens] - summary[:, 0]
        for i, ((r, _), token, scores) in enumerate(zip(reads, tokens.tolist(), summary.tolist(), strict=True)):
            self.tokens[r].append(token)
            self.scores[r].append(scores)
            if self.job.keep_logits:
                self.logits[r].append(logits[index[i]].cpu())

    def _choose(self, rows: list[int], logits: Tensor, index: Tensor) -> Int[Tensor, " row"]:
        if not any(self.temperatures[r] for r in rows):
            return logits.argmax(-1)[index]
        chosen = []
        for r, i in zip(rows, index.tolist(), strict=True):
            if not self.temperatures[r]:
                chosen.append(logits[i].argmax())
                continue
            if r not in self.random:
                self.random[r] = torch.Generator(logits.device).manual_seed(self.rows[r].seed)
            p = (logits[i] / self.temperatures[r]).softmax(-1)
            if self.job.top_p < 1:
                ranked, order = p.sort(descending=True)
                p[order[ranked.cumsum(0) - ranked >= self.job.top_p]] = 0
            # Racing exponential clocks samples exactly, and arms with one seed differ only where their odds do.
            clocks = torch.empty_like(p).exponential_(generator=self.random[r])
            clocks.masked_fill_(clocks == 0, 1)  # MPS can draw -0.0, and 0 / 0 would win for an excluded token
            chosen.append((p / clocks).argmax())
        return torch.stack(chosen)

    def tensors(self) -> dict[str, Tensor]:
        out = {f"layer.{layer}": self.taps[:, i].contiguous() for i, layer in enumerate(self.job.layers)}
        out["counts"] = torch.tensor([[len(row.taps), len(t)] for row, t in zip(self.rows, self.tokens, strict=True)])
        out["tokens"] = torch.tensor(list(chain(*self.tokens)), dtype=torch.long)
        out["scores"] = torch.tensor(list(chain(*self.scores))).reshape(-1, 3)
        if self.job.keep_logits:
            out["logits"] = torch.stack(list(chain(*self.logits)))
        return out


def _summarise(logits: Float[Tensor, "row vocabulary"], job: Job) -> Float[Tensor, "row 3"]:
    """The log-normaliser, the entropy and the log-odds of stopping."""
    logp = logits.log_softmax(-1)
    p = logp.exp()
    entropy = -torch.linalg.vecdot(p, logp.clamp_(min=-1e4))
    stop = list(job.stop_ids)
    p[:, stop] = 0  # summing the rest stays exact where 1 - P(stop) would round to zero
    odds = logp[:, stop].logsumexp(-1).clamp(min=-1e4) - p.sum(-1).clamp(min=1e-37).log()
    return torch.stack([logits.amax(-1) - logp.amax(-1), entropy, odds], dim=1)
