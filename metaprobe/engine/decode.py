"""The one loop: feed a batch its prompts, read what was asked, then decode."""

from itertools import chain

import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor

from metaprobe.engine.devices import upload
from metaprobe.engine.forward import Feeds, Pass, Runner
from metaprobe.engine.job import Place
from metaprobe.engine.sampling import Logits, block_rows, likeliest, sample, summarise
from metaprobe.engine.sites import inference
from metaprobe.errors import InputError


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
        self._stops = np.array(sorted(self.stop_ids), dtype=np.int64)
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
            else:
                reads += [(r, p) for p in row.reads if p in fed]
                wanted = [(t, p, 1 / len(tap)) for t, tap in enumerate(row.taps) for p in tap if p in fed]
            for t, position, weight in wanted:
                taps.append((r, position))
                targets.append(self.first_tap[r] + t)
                weights.append(weight)
        out = self.runner.step(feeds, taps, reads)
        order = np.argsort(out.reads, kind="stable")
        reads = [reads[i] for i in order]
        states, scored = out.fetch(*self._score(reads, out.reads[order], out))
        if taps:
            index = torch.tensor(targets)
            if decoding:  # the reply's tap moves on to the newest token
                self.taps[index] = states
            else:
                self.taps.index_add_(0, index, states.mul_(torch.tensor(weights)[:, None, None]))
        if reads:
            self._keep(reads, torch.cat(scored))

    def _score(self, reads: list[Place], index: Int[np.ndarray, " read"], out: Pass) -> list[Float[Tensor, "read 5"]]:
        """For each read: its token, that token's logit, and its summary. `index` rises, as the pieces come."""
        scored, done = [], 0
        for logits in out.logits if reads else ():
            mine = slice(*np.searchsorted(index, [done, done + len(logits)]))
            within = upload(index[mine] - done, logits.device)
            top = likeliest(logits)
            if self.job.max_new_tokens:
                tokens = self._choose(reads[mine], logits, within, top[within])
            else:
                following = [self.rows[r].ids[p + 1 : p + 2] or (-1,) for r, p in reads[mine]]
                tokens = upload(np.array(following, dtype=np.int64)[:, 0], logits.device)
            summary = summarise(logits, top, upload(self._stops, logits.device))[within]
            scored.append(torch.cat([tokens[:, None], logits[within, tokens][:, None], summary], dim=1))
            if self.job.keep_logits:
                for (r, _), row in zip(reads[mine], logits[within].cpu(), strict=True):
                    self.logits[r].append(row)
            done += len(logits)
            del logits  # so that the next piece can take its memory
        return scored

    def _choose(self, reads: list[Place], logits: Logits, within: Tensor, greedy: Tensor) -> Int[Tensor, " read"]:
        """The next token of each read, whose logits are `logits[within]`."""
        sampled, step = [i for i, (r, _) in enumerate(reads) if self.temperatures[r]], block_rows(logits)
        for block in (sampled[i : i + step] for i in range(0, len(sampled), step)):
            rows, at = [reads[i][0] for i in block], upload(np.array(block), logits.device)
            for r in {*rows} - self.random.keys():
                self.random[r] = torch.Generator(logits.device).manual_seed(self.rows[r].seed)
            temperatures, generators = [self.temperatures[r] for r in rows], [self.random[r] for r in rows]
            greedy.index_copy_(0, at, sample(logits[within[at]], temperatures, self.job.top_p, generators))
        return greedy

    def _keep(self, reads: list[Place], scored: Float[Tensor, "read 5"]) -> None:
        if not scored[:, 2].isfinite().all():
            raise InputError("The model's logits are not finite. Try float32, or a smaller edit.")
        scored[:, 2] = scored[:, 1] - scored[:, 2]
        for (r, _), (token, _, *scores) in zip(reads, scored.tolist(), strict=True):
            self.tokens[r].append(int(token))
            self.scores[r].append(scores)

    def tensors(self) -> dict[str, Tensor]:
        out = {f"layer.{layer}": self.taps[:, i].contiguous() for i, layer in enumerate(self.job.layers)}
        out["counts"] = torch.tensor([[len(row.taps), len(t)] for row, t in zip(self.rows, self.tokens, strict=True)])
        out["tokens"] = torch.tensor(list(chain(*self.tokens)), dtype=torch.long)
        out["scores"] = torch.tensor(list(chain(*self.scores))).reshape(-1, 3)
        if self.job.keep_logits:
            out["logits"] = torch.stack(list(chain(*self.logits)))
        return out
