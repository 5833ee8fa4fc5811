"""What the engine establishes about a model before it trusts a shortcut.

The reference is always the model's own forward pass over whole rows, with no cache.
"""

import math
from bisect import bisect_left
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import pairwise
from typing import Any

import torch
from jaxtyping import Bool, Float
from torch import Tensor

from metaprobe.engine.edits import Bound, Change
from metaprobe.engine.forward import EnoughError, Runner
from metaprobe.engine.job import Job, Row
from metaprobe.engine.plain import Plain
from metaprobe.engine.resumed import Resumed, Resumption
from metaprobe.engine.route import Route, plain_route
from metaprobe.engine.sites import Hooks, ModelLayout, foreign_hooks, inference
from metaprobe.engine.states import map_states, state_tensors
from metaprobe.engine.tree import Tree
from metaprobe.errors import InputError, first_line

_READS = (2, 3)  # of a trial's four tokens: the last that is fed at once, and one that is fed after them
_DECODING = Job(max_new_tokens=2)


def check_supported(layout: ModelLayout) -> None:
    """Refuse a model that cannot run on token ids alone, be hooked token by token, or that looks ahead."""
    a, b, c, d = _tokens(layout)
    rows = [Row(ids, reads=_READS) for ids in ((a, b, c, d), (a, b, c, a))]
    try:
        logits = _reference(layout, rows)
    except (InputError, MemoryError, torch.OutOfMemoryError):
        raise
    except Exception as error:
        if foreign_hooks(layout.module):  # the error may be the hook's
            raise
        reason = f"it does not run on token ids alone ({type(error).__name__}: {first_line(error)})"
        raise layout.refusal(reason) from error
    if not foreign_hooks(layout.module) and not _is_rounding(layout, rows, _difference(*logits[:, 0])):
        raise layout.refusal("its prediction at a token depends on later tokens, so it is not a causal language model")


def fastest_route(layout: ModelLayout) -> Route:
    """The first of the shared, resumed and plain paths that reproduces the reference."""
    try:
        return _shared_route(layout)
    except Exception as error:  # whatever an unfamiliar architecture raises, a slower path still serves it
        reason = _reason(error, "it cannot run as a tree")
    try:
        return _resumed_route(layout, reason)
    except Exception:
        return plain_route(layout, f"{reason}, and it cannot be resumed from a copy of its cache")


def _reason(error: Exception, otherwise: str) -> str:
    known = isinstance(error, NotImplementedError)
    return str(error) if known else f"{otherwise} ({type(error).__name__}: {first_line(error)})"


def _shared_route(layout: ModelLayout) -> Route:
    """Tried on a small tree of rows, edited from early to late layers."""
    kinds = getattr(layout.config, "layer_types", None)
    if other := set(kinds or ()) - {"full_attention", "sliding_attention"}:
        raise NotImplementedError(f"it has {', '.join(sorted(other))} layers")
    if not getattr(layout.module, "_supports_attention_backend", False):
        raise NotImplementedError("its attention does not go through transformers' attention interface")
    rows = _edited_rows(layout)
    tree = Tree(layout, _DECODING, rows)
    shared = _in_two_passes(tree)
    if len(tree.memory.windows) < len(layout.blocks):
        raise NotImplementedError("some of its blocks do not use attention")
    if not _windows_match(layout, tree.memory.windows):
        raise NotImplementedError("it applies its sliding window by a mask of its own")
    if not _is_rounding(layout, rows, _difference(shared, _reference(layout, rows))).all():
        raise NotImplementedError("its logits depend on how tokens are laid out")
    return Route("shared", None, tree.memory.token_bytes)


def _resumed_route(layout: ModelLayout, reason: str) -> Route:
    """Tried on rows that part by their tokens and by edits from early to late layers, and then go on token by token."""
    a, b, c, d = _tokens(layout)
    with inference(layout.module):
        output = layout.module(input_ids=torch.tensor([[a, b]], device=layout.device), use_cache=True)
    how = Resumption(next(name for name in ("past_key_values", "cache_params") if output.get(name) is not None))
    cache = output[how.argument]
    how = replace(how, stepwise=bool(_states_read(layout, how, cache, 1) - _states_read(layout, how, cache, 2)))
    endings = (d, a, b, c, d, a), (d, a, c, b, a, d), (b, d, d, a, c, b)
    rows = [Row((a, b, c, *ending), reads=range(2, 9)) for ending in endings]
    # Arms of two prompts, so that a layer below their edits has several lanes, and fewer than one above.
    edits = [replace(edit, positions=(5,)) for row in _edited_rows(layout) for edit in row.edits]
    rows += [replace(rows[i % 2], edits=(edit,)) for i, edit in enumerate(edits)]
    cuts = [0, *range(3, 10)] if how.stepwise else [0, 3, 5, 7, 8, 9]
    reference = _reference(layout, rows)
    # A fault of a copy shows in all of a row's later tokens. Half precision may tip a choice of experts in one.
    allowed = 1 if layout.module.dtype.itemsize < 4 else 0
    for layered in (True, False):
        outcomes = []
        # Some models count positions from their cache and take ours amiss, and some start again at 0 without them.
        for tried in (replace(how, layered=layered, positions=positions) for positions in (False, True)):
            runner = Resumed(layout, _DECODING, rows, tried)
            with suppress(Exception):  # as in `fastest_route`
                resumed = torch.cat([_feed(runner, range(*cut)) for cut in pairwise(cuts)], dim=1)
                outcomes.append((_difference(resumed, reference), tried, runner.cache))
        for difference, tried, longer in sorted(outcomes, key=lambda outcome: float(outcome[0].mean()))[:1]:
            if (~_is_rounding(layout, rows, difference)).sum(1).max() <= allowed:
                short, long = (sum(state[0].nbytes for _, state in state_tensors(each)) for each in (cache, longer))
                token_bytes = (long - short) // (cuts[-1] - 2)
                return Route("resumed", reason, token_bytes, short - 2 * token_bytes, tried)
    raise NotImplementedError("its logits differ")


def _states_read(layout: ModelLayout, how: Resumption, cache: Any, tokens: int) -> set[str]:
    """The kinds of state that reach the logits when the model goes on from `cache` with so many tokens.

    Some models drop their recurrent state unless they get one token. Over a short trial that can pass for rounding,
    so each kind is filled with NaN in turn.
    """
    ids = torch.tensor([_tokens(layout)[:tokens]], device=layout.device)

    def spreads(kind: str) -> bool:
        spoilt = map_states(cache, lambda name, state: state * torch.nan if name == kind else state.clone())
        with inference(layout.module):
            return bool(layout.module(input_ids=ids, use_cache=True, **{how.argument: spoilt}).logits.isnan().any())

    return set(filter(spreads, {name for name, state in state_tensors(cache) if state.is_floating_point()}))


def cache_is_exact(layout: ModelLayout) -> bool:
    """Whether decoding with the model's own cache gives what reading each row afresh does."""
    a, b, c, d = _tokens(layout)
    rows = [Row(ids, reads=_READS) for ids in ((a, b, c, d), (a, d, b, c), (d, c, b, a))]
    try:
        cached = _in_two_passes(Plain(layout, _DECODING, rows))
    except Exception:  # as in `fastest_route`
        return False
    # A fault of the cache shows in every row, while rounding that tips a choice of experts shows in one.
    return int(_is_rounding(layout, rows, _difference(cached, _reference(layout, rows))[:, -1]).sum()) >= 2


def length_threshold(layout: ModelLayout) -> int | None:
    """The longest row whose first positions the model still encodes as it does in a short one; None if all are."""
    rotary = [m for m in layout.module.modules() if any(name.endswith("inv_freq") for name in m._buffers)]
    if not rotary or not layout.context:
        return None

    def encoding(length: int) -> list[list[Any]]:
        """Of position 1, beside the last position of a row of this length."""
        tables: list[list[Any]] = []

        def keep(table: Tensor) -> Tensor:
            tables.append(table.flatten(0, -2)[0].tolist())
            return table

        ids = torch.tensor([_tokens(layout)[:2]], device=layout.device)
        positions = torch.tensor([[1, length - 1]], device=layout.device)
        with Hooks() as hook, inference(layout.module), suppress(EnoughError):
            hook.after(layout.blocks[0], _stop)
            for module in rotary:
                hook.after(module, keep)
            layout.module(input_ids=ids, attention_mask=torch.ones_like(ids), position_ids=positions, use_cache=False)
        return tables

    longest, short = encoding(layout.context), encoding(3)
    if longest == short:
        return None
    first_changed = bisect_left(range(layout.context), True, lo=3, key=lambda length: encoding(length) != short)
    encoding(3)  # some rotary modules keep the last length's frequencies in a buffer, which the cache's key reads
    return first_changed - 1


def _windows_match(layout: ModelLayout, asked: Mapping[int, int | None]) -> bool:
    """Whether each layer's attention asked for the window that the model's masks apply. No trial is that long."""
    kinds, window = getattr(layout.config, "layer_types", None), getattr(layout.config, "sliding_window", None)

    def reach(size: int | None) -> float:
        return min(size or math.inf, layout.context or math.inf)

    masked = [None if kinds and kinds[layer] == "full_attention" else window for layer in asked]
    return [*map(reach, masked)] == [*map(reach, asked.values())]


def _stop(_: Tensor) -> Tensor:
    raise EnoughError


def _tokens(layout: ModelLayout) -> tuple[int, ...]:
    """Four ordinary tokens. The first few are often untrained, and on those a model can magnify rounding."""
    first = 3 + min(layout.config.vocab_size - 7, 1000)
    return tuple(range(first, first + 4))


def _edited_rows(layout: ModelLayout) -> list[Row]:
    """Rows that part at an early token, and arms that part at early, middle and late layers."""
    a, b, c, d = _tokens(layout)
    depth = len(layout.blocks)
    layers = tuple(sorted({0, depth // 2, 3 * depth // 4, max(depth - 2, 0), depth - 1}))
    job, row = Job(layers=layers), Row((a, b, c), taps=((2,),))
    with inference(layout.module):
        states = Plain(layout, job, [row]).step({0: row.ids}, [(0, 2)], []).fetch()[0][0]
    # Edits scale with the layer's activations, since a fixed one would vanish in a late layer's rounding.
    nudges = [Change(torch.linspace(-4, 4, layout.width) * size) for size in states.abs().median(1).values]
    edits = [Bound("resid_post", layer, nudge, (2,)) for layer, nudge in zip(layers, nudges, strict=True)]
    rows = [Row((a, b, c, d), (edit,), reads=_READS) for edit in edits]
    return rows + [Row(ids, reads=_READS) for ids in ((a, d, b, c), (d, c, b, a))]


def _feed(runner: Runner, positions: range) -> Float[Tensor, "row read vocabulary"]:
    feeds = {r: row.ids[positions.start : positions.stop] for r, row in enumerate(runner.rows)}
    with inference(runner.layout.module):
        done = runner.step(feeds, [], [(r, p) for r in feeds for p in runner.rows[r].reads if p in positions])
        logits = torch.cat(list(done.logits)).cpu()
    done.fetch()
    return logits[done.reads].unflatten(0, (len(feeds), -1))


def _reference(layout: ModelLayout, rows: Sequence[Row]) -> Float[Tensor, "row read vocabulary"]:
    return _feed(Plain(layout, Job(), rows), range(len(rows[0].ids)))


def _in_two_passes(runner: Runner) -> Float[Tensor, "row read vocabulary"]:
    return torch.cat([_feed(runner, range(3)), _feed(runner, range(3, 4))], dim=1)


def _difference(logits: Tensor, reference: Tensor) -> Tensor:
    """As a share of the reference's spread about its mean. The mean can be far larger, and predicts nothing."""
    used = reference > -1e4  # some models rule tokens out with a huge negative logit
    logits, reference = logits.where(used, 0), reference.where(used, 0)
    return (logits - reference).std(-1) / reference.std(-1).clamp(min=1e-30)


def _is_rounding(layout: ModelLayout, rows: Sequence[Row], difference: Tensor) -> Bool[Tensor, "..."]:
    """Which differences rounding explains. Models magnify it very unequally, so this one's is measured on `rows`."""
    eps = torch.finfo(layout.module.dtype).eps
    small = difference <= max(1e-3, 2 * eps)
    if small.all():
        return small
    generator = torch.Generator().manual_seed(0)

    def rounded_otherwise(hidden: Tensor) -> Tensor:
        return hidden * (1 + eps * torch.randint(-1, 2, (layout.width,), generator=generator)).to(hidden)

    reference = _reference(layout, rows)
    with Hooks() as hook:
        for block in layout.blocks:
            hook.after(block, rounded_otherwise)
        noise = float(_difference(_reference(layout, rows), reference).max())
    return small | (difference <= min(2 * noise, 0.5))  # the logits of two unrelated tokens differ by about 1
