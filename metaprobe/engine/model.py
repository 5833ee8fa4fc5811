"""The model as users hold it."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, Literal

import torch
import xxhash
from jaxtyping import Float
from torch import Tensor

from metaprobe.engine import progress
from metaprobe.engine.edits import Edits, bind
from metaprobe.engine.job import Job, Row
from metaprobe.engine.outputs import Activations, Part, by_row
from metaprobe.engine.prompts import MANY_TOKENS, At, Encoded, PromptLike, encode
from metaprobe.engine.remote import RemoteScheduler
from metaprobe.engine.schedule import Scheduler
from metaprobe.engine.thinking import OPEN, answer_start, closing_text
from metaprobe.engine.watch import Decide, watch_batch
from metaprobe.errors import InputError

StopReason = Literal["eos", "length", "monitor"]


@dataclass(frozen=True)
class Generation:
    """A reply. The scores are the model's own, before any temperature, one for each of `token_ids`."""

    text: str
    token_ids: list[int]
    stop_reason: StopReason
    logprobs: list[float] = field(repr=False, compare=False)
    entropies: list[float] = field(repr=False, compare=False)
    stop_log_odds: Sequence[float] = field(default=(), repr=False, compare=False)  # of stopping in each token's place


@dataclass(frozen=True)
class Scores:
    """A teacher-forced response: a figure for each token, and the log-odds of stopping after the last."""

    logprobs: list[float]
    entropies: list[float]
    stop_log_odds: float | None


class Model:
    """A causal LM, ready to hook. Make one with `mp.load`.

    `edits` is always a list of edits for every prompt, or a list of such lists, one for each prompt.
    """

    def __init__(
        self, scheduler: Scheduler, tokenizer: Any, name: str, thinking: bool | None, revision: str | None = None
    ) -> None:
        self.revision = revision
        self._scheduler, self._layout = scheduler, scheduler.layout
        self.module, self.tokenizer, self.name, self.thinking = scheduler.layout.module, tokenizer, name, thinking
        self.n_layers, self.width = len(self._layout.blocks), self._layout.width
        self.chat, self.rank = bool(tokenizer.chat_template), scheduler.rank
        self.caches, self.processes = scheduler.cache, scheduler.world

    def __repr__(self) -> str:
        return f"Model({self.name!r}, layers={self.n_layers}, width={self.width}, dtype={self.module.dtype})"

    def describe(self) -> dict[str, Any]:
        """What a run records about its model."""
        plain = self._scheduler.plain_because
        return {
            "model": self.name,
            "revision": self.revision,
            "dtype": str(self.module.dtype).removeprefix("torch."),
            "device": str(self._layout.device),
            "thinking": self.thinking,
            "engine": "shared" if plain is None else f"plain: {plain}",
        }

    def stage(self, label: str) -> AbstractContextManager[None]:
        """Calls inside use the disk cache, and show `label` on their progress bar. Keep the weights fixed there."""
        return self._scheduler.stage(label)

    def remembering(self) -> AbstractContextManager[None]:
        """Calls inside reuse up to 2 GB of each other's keys and values, as turns of a conversation can."""
        return self._scheduler.remembering()

    def with_thinking(self, thinking: bool | None) -> "Model":
        """The same weights, with the chat template's other mode."""
        return Model(self._scheduler, self.tokenizer, self.name, thinking, self.revision)

    def encode(self, prompts: Sequence[PromptLike], max_new_tokens: int = 0) -> list[Encoded]:
        """The ids and spans of each prompt, checked against the context window."""
        encoded, window = encode(self.tokenizer, prompts, self.thinking), self._layout.context
        for i, prompt in enumerate(encoded):
            if window and len(prompt.ids) + max(max_new_tokens - 1, 0) > window:
                more = f", and up to {max_new_tokens} more are to be generated" if max_new_tokens else ""
                raise InputError(
                    f"Prompt {i + 1} has {len(prompt.ids):,} tokens{more}; the model's context window is {window:,}."
                )
        return encoded

    def layers(self, layers: int | Sequence[int] | None = None, site: str = "resid_post") -> tuple[int, ...]:
        """Layer numbers, checked and counted from 0. None is all."""
        return self._scheduler.layers(layers, site)

    @cached_property
    def stop_ids(self) -> tuple[int, ...]:
        """The tokens that end a reply."""
        ends = getattr(getattr(self.module, "generation_config", None), "eos_token_id", None)
        found = {*(ends if isinstance(ends, list | tuple) else [ends]), self.tokenizer.eos_token_id}
        return tuple(sorted(i for i in found if i is not None and i < self._layout.config.vocab_size))

    @cached_property
    def line_end_ids(self) -> tuple[int, ...]:
        """`stop_ids` and every token with a line break: how a base model's one-line reply ends."""
        size = min(len(self.tokenizer), self._layout.config.vocab_size)
        texts = self.tokenizer.batch_decode([[i] for i in range(size)])
        return tuple(sorted({*self.stop_ids, *(i for i, text in enumerate(texts) if "\n" in text)}))

    @property
    def reply_end_ids(self) -> tuple[int, ...]:
        """What ends the answer to a question."""
        return self.stop_ids if self.chat else self.line_end_ids

    @cached_property
    def skip_thinking(self) -> list[int]:
        """The tokens that take a thinking model straight to its final answer; none for other models."""
        return list(self.tokenizer(closing_text(self.tokenizer, self.thinking), add_special_tokens=False)["input_ids"])

    def room(self, tokens: int) -> int:
        """A cap for an answer of this length, with room for any reasoning before it."""
        return tokens + 1024 * bool(self.skip_thinking)

    def answer_start(self, token_ids: Sequence[int]) -> int | None:
        """How many of a reply's tokens are reasoning, or None if its reasoning never closed."""
        lead = self.tokenizer.decode(self.skip_thinking)
        return answer_start(self.tokenizer, token_ids, opened=bool(lead) and OPEN not in lead)

    def seconds(self, tokens: float) -> float:
        """About how long this many tokens take, for a progress bar; 0 where none is shown."""
        return self._scheduler.seconds(tokens) if self._scheduler.progress and tokens > 500 else 0.0

    def announce(self, label: str, tokens: float, size: int = 0) -> None:
        """Print how long this many tokens will take, if that is long."""
        if self._scheduler.progress:
            progress.announce(label, self._scheduler.seconds(tokens), size if self._scheduler.cache else 0)

    def bar(self, label: str, total: float, seconds: float) -> AbstractContextManager[Callable[[float], None]]:
        """A progress bar like the model's own, for work of about `seconds`. It yields a function that advances it."""
        return progress.bar(label, total, seconds if self._scheduler.progress else 0)

    def capture(
        self,
        prompts: Sequence[PromptLike],
        layers: int | Sequence[int] | None = None,
        at: At = "last",
        site: str = "resid_post",
        edits: Edits = (),
        *,
        out: str | Path | None = None,
        batch_size: int | None = None,
        remote: bool | str = False,
    ) -> Any:
        """Float32 activations: `[item, layer, width]` for one position, else `[token, layer, width]` for each item.

        With `out` they go to that folder as they are made, and an `Activations` that reads them is returned.
        `remote=True` runs on NDIF, and `remote="local"` on nnsight's simulation of it.
        """
        scheduler = self._scheduler
        if remote:
            scheduler = RemoteScheduler(getattr(scheduler, "traced", self.module), self.tokenizer, remote)
        job, encoded = Job(site, scheduler.layers(layers, site)), self.encode(prompts)
        rows = [
            Row(prompt.ids, bound, tuple((p,) for p in prompt.positions(at)))
            for prompt, bound in zip(encoded, bind(edits, encoded, self._layout), strict=True)
        ]
        if out is not None and not rows:
            raise InputError("There are no prompts to capture.")
        if not all(row.taps for row in rows):
            raise InputError("Give at least one position.")
        folder = None if out is None else Path(out).expanduser()
        found = self._activations(job, scheduler.run(job, rows, batch_size, folder))
        if folder:
            found.write_manifest(folder)
            return found
        many = at in MANY_TOKENS if isinstance(at, str) else hasattr(at, "__len__")
        return [t.clone() for t in found.load().split(found.counts)] if many else found.load()

    def generate(
        self,
        prompts: Sequence[PromptLike],
        max_new_tokens: int = 32,
        edits: Edits = (),
        *,
        temperature: float = 0.0,
        top_p: float = 1.0,
        seed: int = 0,
        stop_ids: Sequence[int] | None = None,
        batch_size: int | None = None,
    ) -> list[Generation]:
        """A reply to each prompt, greedy by default. A prompt given several times is sampled afresh each time."""
        options: Any = {"temperature": temperature, "top_p": top_p, "seed": seed, "stop_ids": stop_ids}
        return self.sweep(prompts, [edits], max_new_tokens, batch_size=batch_size, **options)[0]

    def sweep(
        self,
        prompts: Sequence[PromptLike],
        arms: Sequence[Edits],
        max_new_tokens: int = 32,
        *,
        temperature: float = 0.0,
        top_p: float = 1.0,
        seed: int = 0,
        stop_ids: Sequence[int] | None = None,
        batch_size: int | None = None,
    ) -> list[list[Generation]]:
        """For each arm, what `generate` would give. Arms share sampling seeds, and all work that they can."""
        if max_new_tokens < 1 or temperature < 0 or not 0 < top_p <= 1:
            raise InputError("Generation needs max_new_tokens ≥ 1, temperature ≥ 0 and 0 < top_p ≤ 1.")
        job = Job(max_new_tokens=max_new_tokens, temperature=temperature, top_p=top_p, stop_ids=self._stops(stop_ids))
        encoded = self.encode(prompts, max_new_tokens)
        seeds = _seeds(encoded, seed) if temperature else [0] * len(encoded)
        rows = [
            Row(prompt.ids, bound, reads=(len(prompt.ids) - 1,), seed=own)
            for arm in arms
            for prompt, bound, own in zip(encoded, bind(arm, encoded, self._layout), seeds, strict=True)
        ]
        return _by_arm(self._generations(job, self._scheduler.run(job, rows, batch_size)), len(arms))

    def sample(
        self,
        prompts: Sequence[PromptLike],
        n: int,
        max_new_tokens: int = 32,
        *,
        temperature: float = 1.0,
        **options: Any,
    ) -> list[list[Generation]]:
        """`n` sampled replies to each prompt, from one pass over it. Takes the options of `generate`."""
        repeated = [prompt for prompt in prompts for _ in range(n)]
        return _by_arm(self.generate(repeated, max_new_tokens, temperature=temperature, **options), len(prompts))

    def logits(
        self, prompts: Sequence[PromptLike], edits: Edits = (), *, batch_size: int | None = None
    ) -> Float[Tensor, "item vocabulary"]:
        """The logits of the token that follows each prompt, and its response if it has one."""
        encoded = self.encode(prompts)
        bound = bind(edits, encoded, self._layout)
        rows = [Row(p.ids, b, reads=(len(p.ids) - 1,)) for p, b in zip(encoded, bound, strict=True)]
        found = by_row(self._scheduler.run(Job(keep_logits=True), rows, batch_size), "logits")
        return torch.cat(found) if found else torch.empty(0, self._layout.config.vocab_size)

    def score(
        self,
        prompts: Sequence[PromptLike],
        arms: Sequence[Edits] = ((),),
        *,
        last: int | Sequence[int] | None = None,
        stopping: bool | Sequence[bool] = False,
        stop_ids: Sequence[int] | None = None,
    ) -> list[list[Scores]]:
        """For each arm, each prompt's response by teacher forcing.

        `last` scores only that many closing tokens, and `stopping` also reads what would follow; either may be a list.
        """
        job, encoded = Job(stop_ids=self._stops(stop_ids)), self.encode(prompts)
        lasts, stops = ([x] * len(encoded) if not isinstance(x, Sequence) else x for x in (last, stopping))
        reads = [
            range((p.n_prompt if n is None else len(p.ids) - n) - 1, len(p.ids) - (not stop))
            for p, n, stop in zip(encoded, lasts, stops, strict=True)
        ]
        if not all(reads):
            raise InputError("There is nothing to score: give mp.Prompt(..., response=...).")
        rows = [
            Row(prompt.ids, bound, reads=read)
            for arm in arms
            for prompt, bound, read in zip(encoded, bind(arm, encoded, self._layout), reads, strict=True)
        ]
        return _by_arm(_scores(self._scheduler.run(job, rows)), len(arms))

    def record(
        self,
        prompts: Sequence[PromptLike],
        at: Sequence[At],
        *,
        layers: int | Sequence[int] | None = None,
        site: str = "resid_post",
        max_new_tokens: int = 0,
        scores: bool | Literal["all"] = True,
        stop_ids: Sequence[int] | None = None,
    ) -> tuple[list[Any], Activations]:
        """Replies and activations from one pass: greedy `Generation`s, or with no new tokens the responses' `Scores`.

        Each prompt gives one activation for each of `at`, a span's being its mean. While generating, "response" must
        come last, and is the last token of the reply that was fed. `scores="all"` scores the prompt's tokens too.
        """
        follows = max_new_tokens > 0 and "response" in at[-1:]
        job = Job(site, self.layers(layers, site), False, max_new_tokens, 0.0, 1.0, self._stops(stop_ids), follows)
        rows = []
        for p in self.encode(prompts, max_new_tokens):
            taps = [(len(p.ids) - 1,) if place == "response" else p.positions(place) for place in at]
            reads = range(len(p.ids) - 1 if max_new_tokens else 0 if scores == "all" else p.n_prompt - 1, len(p.ids))
            rows.append(Row(p.ids, (), tuple(taps), reads if max_new_tokens or scores else ()))
        parts = self._scheduler.run(job, rows)
        said = self._generations(job, parts) if max_new_tokens else _scores(parts) if scores else []
        return list(said), self._activations(job, parts)

    def watch(
        self,
        prompts: Sequence[PromptLike],
        decide: Decide,
        *,
        layers: int | Sequence[int],
        at: At = "response",
        site: str = "resid_post",
        max_new_tokens: int = 32,
        stop_ids: Sequence[int] | None = None,
        rewinds: bool = True,
        seed: int = 0,
    ) -> Iterator[None]:
        """Generate greedily, one pass for each turn of the iterator, asking `decide` after each. Nothing is cached.

        It gets the live rows' `Step`s and activations, at "response" those of the newest token, and returns an `Order`
        for each row that is not simply to go on. Promise `rewinds=False` to let the plain path run batches.
        """
        room = max(max_new_tokens, 2)  # a job of one token keeps no past to go back to
        job = Job(site, self.layers(layers, site), False, room, 0.0, 1.0, self._stops(stop_ids), at == "response")
        encoded = self.encode(prompts, max_new_tokens)
        rows = [
            Row(p.ids, (), ((len(p.ids) - 1,) if job.tap_reply else p.positions(at),), (len(p.ids) - 1,), own)
            for p, own in zip(encoded, _seeds(encoded, seed), strict=True)
        ]
        for numbers, runner in self._scheduler.runners(job, rows, rewinds):
            yield from watch_batch(runner, numbers, [encoded[r] for r in numbers], max_new_tokens, decide)

    def _stops(self, stop_ids: Sequence[int] | None) -> tuple[int, ...]:
        return self.stop_ids if stop_ids is None else tuple(stop_ids)

    def _activations(self, job: Job, parts: Sequence[Part]) -> Activations:
        return Activations(parts, job.layers, job.site, self.width)

    def _generations(self, job: Job, parts: Sequence[Part]) -> list[Generation]:
        found = []
        for tokens, scores in zip(by_row(parts, "tokens"), by_row(parts, "scores"), strict=True):
            stopped = int(tokens[-1]) in job.stop_ids
            ids = tokens[: len(tokens) - stopped].tolist()
            logprobs, entropies, stopping = scores[: len(ids)].T.tolist()
            text = self.tokenizer.decode(ids, skip_special_tokens=True)
            found.append(Generation(text, ids, "eos" if stopped else "length", logprobs, entropies, stopping))
        return found


def _scores(parts: Sequence[Part]) -> list[Scores]:
    found = []
    for tokens, scores in zip(by_row(parts, "tokens"), by_row(parts, "scores"), strict=True):
        logprobs, entropies, _ = scores[tokens >= 0].T.tolist()
        found.append(Scores(logprobs, entropies, float(scores[-1, 2]) if tokens[-1] < 0 else None))
    return found


def _seeds(prompts: Sequence[Encoded], seed: int) -> list[int]:
    """From each prompt's own tokens, so that its neighbours and the batching change nothing."""
    seen, seeds = Counter[tuple[int, ...]](), []
    for prompt in prompts:
        seeds.append(xxhash.xxh3_64_intdigest(repr((int(seed), prompt.ids, seen[prompt.ids])).encode()) >> 1)
        seen[prompt.ids] += 1
    return seeds


def _by_arm(flat: list[Any], n: int) -> list[list[Any]]:
    size = len(flat) // max(n, 1)
    return [flat[i * size : (i + 1) * size] for i in range(n)]
