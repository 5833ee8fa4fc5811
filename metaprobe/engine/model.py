"""The model as users hold it."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch
import xxhash
from jaxtyping import Float, Int
from torch import Tensor

from metaprobe.engine import progress
from metaprobe.engine.edits import Edits, bind
from metaprobe.engine.habit import opens_reasoning
from metaprobe.engine.job import Job, Row
from metaprobe.engine.outputs import Activations, Part, by_row
from metaprobe.engine.prompts import MANY_TOKENS, At, Encoded, Encoder, PromptLike, check_window
from metaprobe.engine.quantize import describe_quantization
from metaprobe.engine.reasoning import divide
from metaprobe.engine.remote import RemoteScheduler
from metaprobe.engine.sampling import check_sampling
from metaprobe.engine.schedule import Scheduler
from metaprobe.engine.template import Template
from metaprobe.engine.watch import Decide, watch_batch
from metaprobe.errors import Caution, InputError

StopReason = Literal["eos", "length", "monitor"]


@dataclass(frozen=True)
class Generation:
    """A reply. The scores are the model's own, before any temperature, one for each of `token_ids`."""

    text: str
    token_ids: list[int]
    stop_reason: StopReason
    logprobs: list[float] = field(repr=False, compare=False)
    entropies: list[float] = field(repr=False, compare=False)
    stop_log_odds: Sequence[float] = field(default=(), repr=False, compare=False)  # of stopping instead of each token
    tail: str = field(default="", repr=False, compare=False)  # the end of `text` that the stop token held, as in "%\n"


@dataclass(frozen=True)
class Scores:
    """A teacher-forced response: a figure for each token, and the log-odds of stopping after the last."""

    logprobs: list[float]
    entropies: list[float]
    stop_log_odds: float | None


class Model:
    """A causal language model, ready to hook. Make one with `mp.load`.

    A `scheduler` runs its batches. `tokenizer`, `name`, `thinking`, `revision` and `chat` are as in `mp.load`.
    """

    def __init__(
        self,
        scheduler: Scheduler,
        tokenizer: Any,
        name: str,
        thinking: bool | None,
        revision: str | None = None,
        chat: bool | None = None,
    ) -> None:
        self._scheduler, self._layout = scheduler, scheduler.layout
        self.name, self.revision = name, revision
        self.module, self.tokenizer = scheduler.layout.module, tokenizer
        self.thinking = thinking
        self._encoder = Encoder()
        self.n_layers, self.width = len(self._layout.blocks), self._layout.width
        self.rank = scheduler.rank
        self.caches, self.processes = scheduler.cache, scheduler.world
        self.shows_progress = scheduler.progress
        self.template, self._chat_asked = Template(tokenizer, thinking), chat
        if chat and not self.template.source:
            raise InputError(f"{name} has no chat template, so it cannot be used as a chat model.")
        if thinking and chat is False:
            raise InputError("Thinking is a mode of the chat template, so it cannot be turned on with chat off.")
        if chat is None:
            chat = bool(self.template.source) and bool(thinking or not self.template.is_inherited(self._own_stop_ids))
        self.chat = chat
        if thinking and not (self.template.switch or self.template.own_reasoning or self.reasons):
            raise InputError(f"Thinking cannot be turned on: the chat template of {name} has no such mode.")

    def __repr__(self) -> str:
        return f"Model({self.name!r}, layers={self.n_layers}, width={self.width}, dtype={self.module.dtype})"

    def describe(self) -> dict[str, Any]:
        """What a run records about its model."""
        dated = {"template_date": str(self.template.date)} if self.template.date else {}
        return {
            "model": self.name,
            "revision": self.revision,
            "n_layers": self.n_layers,
            "dtype": str(self.module.dtype).removeprefix("torch."),
            "device": str(self._layout.device),
            "thinking": self.thinking,
            "chat": self.chat,
            **dated,
            "adds_bos": self.tokenizer("a").input_ids[:1] == [self.tokenizer.bos_token_id],
            "engine": str(self._scheduler.route),
        } | describe_quantization(self.module)

    def stage(self, label: str) -> AbstractContextManager[None]:
        """A context in which calls use the disk cache, and progress bars show `label`. Keep the weights fixed there."""
        return self._scheduler.stage(label)

    def remembering(self) -> AbstractContextManager[None]:
        """Calls inside reuse up to 2 GB of each other's keys and values, as turns of a conversation can."""
        return self._scheduler.remembering()

    def with_thinking(self, thinking: bool | None) -> "Model":
        """The same weights, with the chat template's mode set by `thinking`, as in `mp.load`."""
        return Model(self._scheduler, self.tokenizer, self.name, thinking, self.revision, self._chat_asked)

    def with_chat(self, chat: bool | None) -> "Model":
        """The same weights, asked through the chat template or in plain text by `chat`, as in `mp.load`."""
        return Model(self._scheduler, self.tokenizer, self.name, self.thinking, self.revision, chat)

    @property
    def notes(self) -> list[str]:
        """What a report should say about how the model was asked."""
        if self.chat or self._chat_asked is not None or not self.template.source:
            return []
        taken = f"{self.name} has a chat template, but does not stop where that ends a turn. It was taken for a base "
        return [Caution(taken + "model and asked in plain text. To use the template, pass --chat.")]

    def encode(self, prompts: Sequence[PromptLike], max_new_tokens: int = 0) -> list[Encoded]:
        """The ids and spans of `prompts`. Each must fit in the context window, with `max_new_tokens` after it."""
        encoded, window = self._encoder(self.tokenizer, prompts, self.thinking), self._layout.context
        if window:
            check_window(prompts, encoded, max_new_tokens, window)
        return encoded

    def layers(self, layers: int | Sequence[int] | None = None, site: str = "resid_post") -> tuple[int, ...]:
        """The numbers of `layers` at `site`, given as for `capture`, checked and counted from 0."""
        return self._scheduler.layers(layers, site)

    @cached_property
    def stop_ids(self) -> tuple[int, ...]:
        """The tokens that end a reply: the checkpoint's, and those that end a turn in its template."""
        ids = {*self._own_stop_ids, *self.template.turn_ends}
        return tuple(sorted(i for i in ids if i < self._layout.config.vocab_size))

    @property
    def _own_stop_ids(self) -> set[int]:
        ends = getattr(getattr(self.module, "generation_config", None), "eos_token_id", None)
        return {*(ends if isinstance(ends, list | tuple) else [ends]), self.tokenizer.eos_token_id} - {None}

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
    def reasons(self) -> bool:
        """Whether its replies reason before they answer. Where the template does not say, the model is tried once."""
        if not self.chat or self.template.reasons is not None:
            return self.chat and bool(self.template.reasons)
        if isinstance(self._scheduler, RemoteScheduler):
            return False
        _ = self._scheduler.route  # an unsupported model is refused by name here
        return opens_reasoning(self._layout, self.template)

    @cached_property
    def skip_thinking(self) -> list[int]:
        """The tokens that take a reasoning model straight to its final answer; none for other models."""
        template = self.template
        return template.tokens.following(template.skip, template.context(reasons=False)) if self.reasons else []

    def room(self, tokens: int) -> int:
        """A cap on new tokens for an answer of this many `tokens`, with room for any reasoning before it."""
        return tokens + 1024 if self.reasons or self.thinking else tokens

    def answer_start(self, token_ids: Sequence[int]) -> int | None:
        """How many of a reply's `token_ids` come before its answer, or None if its reasoning never closed."""
        template = self.template
        _, start = divide(template.tokens.spell(token_ids), template.reasoning, self.chat and template.opened)
        return start and template.tokens.covering(token_ids, (start, start + 1)).start

    def text(self, token_ids: Sequence[int]) -> str:
        """The text of a reply's `token_ids`. It has no special tokens, but for those that set its reasoning apart."""
        special, tags = self.template.tokens.special, self.template.tags
        start = 0 if tags.isdisjoint(token_ids) else self.answer_start(token_ids)
        kept = [i for n, i in enumerate(token_ids) if i not in special or (i in tags and (start is None or n < start))]
        return str(self.tokenizer.decode(kept))

    def tail(self, stop_id: int) -> str:
        """The text that the token `stop_id` holds before its line break. Some tokenizers join "%" to one."""
        before, line_break, _ = self.tokenizer.decode([stop_id], skip_special_tokens=True).partition("\n")
        return str(before.rstrip()) if line_break else ""

    def seconds(self, tokens: float) -> float:
        """About how long this many `tokens` take through the model, for a progress bar; 0 where none is shown."""
        return self._scheduler.seconds(tokens)

    def announce(self, label: str, tokens: float, size: int = 0) -> None:
        """If `tokens` take long, print the time under `label`, with the `size` in bytes that the cache will gain."""
        progress.announce(label, self._scheduler.seconds(tokens), size if self._scheduler.cache else 0)

    def bar(
        self, label: str, total: float, seconds: float, size: int = 0
    ) -> AbstractContextManager[Callable[[float], None]]:
        """A progress bar, `label`, of `total` steps, about `seconds` and `size` bytes. Yields its advance."""
        return progress.bar(label, total, seconds if self._scheduler.progress else 0, size)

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

        Args:
            prompts, edits, batch_size: As for `generate`.
            layers: One or several, where negative ones count from the end. By default, all.
            at: A token index, a list of them, or a name such as "last", "subject", "response" or "all".
            site: "resid_pre", "attn_out", "mlp_out" or "resid_post".
            out: A folder to write to as they are made. An `Activations` that reads them is then returned.
            remote: True runs on NDIF, and "local" on nnsight's simulation of it.
        """
        scheduler = self._scheduler
        if remote:
            scheduler = RemoteScheduler(
                getattr(scheduler, "traced", self.module), self.tokenizer, remote, self.revision
            )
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
        activations = Activations(scheduler.run(job, rows, batch_size, folder), job.layers, site, self.width)
        if folder:
            activations.write_manifest(folder)
            return activations
        many = at in MANY_TOKENS if isinstance(at, str) else hasattr(at, "__len__")
        return [t.clone() for t in activations.load().split(activations.counts)] if many else activations.load()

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
        """A reply to each prompt, greedy by default. A prompt given several times is sampled afresh each time.

        Args:
            prompts: A list of strings, chats or `Prompt`s.
            max_new_tokens, stop_ids: A reply's most tokens, and those that end it. By default, the model's `stop_ids`.
            edits: A list of edits for every prompt, or one such list for each prompt.
            temperature, top_p, seed: Of sampling. A temperature of 0 is greedy.
            batch_size: The most prompts in a batch. By default, as many as suit the device.
        """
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
        """What `generate` would give with each of `arms` as its edits. Arms share seeds, and all work that they can.

        `prompts`, `max_new_tokens`, `temperature`, `top_p`, `seed`, `stop_ids` and `batch_size` are as for `generate`.
        """
        check_sampling(max_new_tokens, temperature, top_p)
        job = Job(max_new_tokens=max_new_tokens, temperature=temperature, top_p=top_p, stop_ids=self._stops(stop_ids))
        encoded = self.encode(prompts, max_new_tokens)
        seeds = _seeds(encoded, seed) if temperature else [0] * len(encoded)
        rows = [
            Row(prompt.ids, bound, reads=(len(prompt.ids) - 1,), seed=row_seed)
            for arm in arms
            for prompt, bound, row_seed in zip(encoded, bind(arm, encoded, self._layout), seeds, strict=True)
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
        """`n` sampled replies to each of `prompts`, from one pass over it.

        `max_new_tokens`, `temperature` and the other `options` are as for `generate`.
        """
        repeated = [prompt for prompt in prompts for _ in range(n)]
        return _by_arm(self.generate(repeated, max_new_tokens, temperature=temperature, **options), len(prompts))

    def logits(
        self, prompts: Sequence[PromptLike], edits: Edits = (), *, batch_size: int | None = None
    ) -> Float[Tensor, "item vocabulary"]:
        """The logits after each of `prompts` and any response. `edits` and `batch_size` are as for `generate`."""
        encoded = self.encode(prompts)
        bound = bind(edits, encoded, self._layout)
        rows = [Row(p.ids, b, reads=(len(p.ids) - 1,)) for p, b in zip(encoded, bound, strict=True)]
        logits = by_row(self._scheduler.run(Job(keep_logits=True), rows, batch_size), "logits")
        return torch.cat(logits) if logits else torch.empty(0, self._layout.config.vocab_size)

    def score(
        self,
        prompts: Sequence[PromptLike],
        arms: Sequence[Edits] = ((),),
        *,
        last: int | Sequence[int] | None = None,
        stopping: bool | Sequence[bool] = False,
        stop_ids: Sequence[int] | None = None,
    ) -> list[list[Scores]]:
        """For each arm, the log-probabilities of each prompt's response, by teacher forcing.

        Args:
            prompts, arms, stop_ids: As for `sweep`.
            last: Score only this many closing tokens. One number, or one for each prompt.
            stopping: Also read the log-odds of stopping after the response. One flag, or one for each prompt.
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
        at: Sequence[At] | Int[np.ndarray, "prompt position"] | Callable[[Encoded], Sequence[int]],
        *,
        layers: int | Sequence[int] | None = None,
        site: str = "resid_post",
        max_new_tokens: int = 0,
        scores: bool | Literal["all"] = True,
        stop_ids: Sequence[int] | None = None,
        edits: Edits = (),
    ) -> tuple[list[Any], Activations]:
        """Replies and activations from one pass: greedy `Generation`s, or with no new tokens the responses' `Scores`.

        Args:
            prompts, layers, site, max_new_tokens, stop_ids, edits: As for `capture` and `generate`.
            at: Positions, each of which gives a prompt one activation; a span gives its mean. While generating,
                "response" must come last, and is the last token of the reply that was fed. An array of token
                indices `[prompt, position]` gives each prompt its own, as does a function of the encoded prompt.
            scores: False skips the scores, and "all" scores the prompt's tokens too.
        """
        by_prompt = isinstance(at, np.ndarray) and at.ndim == 2
        follows = max_new_tokens > 0 and not by_prompt and not callable(at) and "response" in list(at[-1:])
        tapped, stops = self.layers(layers, site), self._stops(stop_ids)
        job = Job(site, tapped, max_new_tokens=max_new_tokens, stop_ids=stops, tap_reply=follows)
        rows, encoded = [], self.encode(prompts, max_new_tokens)
        for i, (p, bound) in enumerate(zip(encoded, bind(edits, encoded, self._layout), strict=True)):
            positions: Any = at(p) if callable(at) else at[i] if by_prompt else at
            taps = [(len(p.ids) - 1,) if position == "response" else p.positions(position) for position in positions]
            first_scored = 0 if scores == "all" else p.n_prompt - 1
            reads = range(len(p.ids) - 1 if max_new_tokens else first_scored, len(p.ids))
            rows.append(Row(p.ids, bound, tuple(taps), reads if max_new_tokens or scores else ()))
        parts = self._scheduler.run(job, rows)
        said = self._generations(job, parts) if max_new_tokens else _scores(parts) if scores else []
        return list(said), Activations(parts, tapped, site, self.width)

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
        temperature: float = 0.0,
        top_p: float = 1.0,
    ) -> Iterator[None]:
        """Generate, one forward pass for each turn of the iterator. Nothing is cached.

        Args:
            prompts, layers, site, max_new_tokens, stop_ids, seed, temperature, top_p: As for `capture` and `generate`.
            decide: Gets the live rows' `Step`s and activations after each pass, and returns an `Order` for each row
                that is not simply to go on.
            at: The position to read. "response" is the newest token.
            rewinds: False promises that no order goes back, which lets every path run batches.
        """
        check_sampling(max_new_tokens, temperature, top_p)
        room = max(max_new_tokens, 2)  # a job of one token keeps no past to go back to
        tapped, stops = self.layers(layers, site), self._stops(stop_ids)
        job = Job(site, tapped, max_new_tokens=room, stop_ids=stops, tap_reply=at == "response")
        job = replace(job, temperature=temperature, top_p=top_p)
        encoded = self.encode(prompts, max_new_tokens)
        rows = [
            Row(p.ids, (), ((len(p.ids) - 1,) if job.tap_reply else p.positions(at),), (len(p.ids) - 1,), row_seed)
            for p, row_seed in zip(encoded, _seeds(encoded, seed), strict=True)
        ]
        for numbers, runner in self._scheduler.runners(job, rows, rewinds):
            yield from watch_batch(runner, numbers, [encoded[r] for r in numbers], max_new_tokens, decide)

    def _stops(self, stop_ids: Sequence[int] | None) -> tuple[int, ...]:
        return self.stop_ids if stop_ids is None else tuple(stop_ids)

    def _generations(self, job: Job, parts: Sequence[Part]) -> list[Generation]:
        generations = []
        for tokens, scores in zip(by_row(parts, "tokens"), by_row(parts, "scores"), strict=True):
            stopped = int(tokens[-1]) in job.stop_ids
            ids = tokens[: len(tokens) - stopped].tolist()
            logprobs, entropies, stopping = scores[: len(ids)].T.tolist()
            reason: StopReason = "eos" if stopped else "length"
            tail = self.tail(int(tokens[-1])) if stopped else ""
            generations.append(Generation(self.text(ids) + tail, ids, reason, logprobs, entropies, stopping, tail))
        return generations


def _scores(parts: Sequence[Part]) -> list[Scores]:
    responses = []
    for tokens, scores in zip(by_row(parts, "tokens"), by_row(parts, "scores"), strict=True):
        logprobs, entropies, stopping = scores.T.tolist()
        if tokens.tolist()[-1] < 0:  # the last read is of what would follow the response
            responses.append(Scores(logprobs[:-1], entropies[:-1], stopping[-1]))
        else:
            responses.append(Scores(logprobs, entropies, None))
    return responses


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
