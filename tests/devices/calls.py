"""Single calls to repeat on a device: the engine's, and each public one that takes a tensor."""

from functools import cache

import pytest
import torch

import metaprobe as mp
from metaprobe.engine import schedule
from metaprobe.engine.decode import run_batch
from metaprobe.engine.sites import find_blocks
from tests import planted, planted_sae, tiny
from tests.devices import simulator

PROMPTS = ["one and so on", "only two", "one and three"]
_V, _X = tiny.vector(0), torch.randn(40, tiny.WIDTH, generator=torch.Generator().manual_seed(0))
_Y, _GROUPS = _X[:, 0] + _X[:, 1] > 0, torch.arange(40) // 2


def engine(kind, devices):
    """Each way to run a model, whose later blocks are on the last of `devices`."""
    built = tiny.build(kind)
    built.save_pretrained("model")
    tiny.tokenizer().save_pretrained("model")
    (path, blocks), base = find_blocks(built), built.base_model_prefix
    others = [f"{base}.{name}" for name, part in built.base_model.named_children() if part is not blocks]
    places = dict.fromkeys([*others, "lm_head"], devices[0])
    places |= {f"{path}.{i}": devices[-(i >= len(blocks) // 2)] for i in range(len(blocks))}
    model = mp.load("model", dtype="bfloat16", device_map=places)
    arms = [[], [mp.Steer(_V, 1, -2)], [mp.Ablate(_V)], [mp.Patch(_V, 2, direction=tiny.vector(1))]]
    with model.remembering():
        remembered = [model.generate([prompt + more for prompt in PROMPTS], 2) for more in ("", " more")]
    replies = [*model.sweep(PROMPTS, arms, 2), *model.sample(PROMPTS, 2, 2, top_p=0.8), *remembered]
    site = "mlp_out" if kind in tiny.SHARED else "resid_pre"
    return {
        "engine": model.describe()["engine"],
        "captured": torch.cat(model.capture(PROMPTS, at="all", site=site)),
        "logits": model.logits(PROMPTS, arms[1]),
        "tokens": [str(reply.token_ids) for each in replies for reply in each],
        "scores": [x for scores in model.score(PROMPTS, last=3)[0] for x in scores.logprobs],
    }


def waits_a_step(kind, share):
    """For each way to decode, how often one more step makes the host wait. The Llama has 32 layers."""
    sizes = {"num_hidden_layers": 32} if kind == "llama" else {}
    model = mp.load(tiny.build(kind, **sizes).to("sim:0"), tiny.tokenizer(), share=share, progress=False)
    arms, never = [[], [mp.Steer(_V, 1)], [mp.Ablate(_V)]], {"stop_ids": [257]}
    calls = {
        "greedy": lambda n: model.sweep(PROMPTS[:1], arms, n, **never),
        "top_p": lambda n: model.sample(PROMPTS[:1], 5, n, top_p=0.9, **never),
        "recording": lambda n: model.record(PROMPTS[:1], ["last", "response"], max_new_tokens=n, **never),
        "watching": lambda n: list(
            model.watch(PROMPTS[:1], lambda *_: {}, layers=[0, 1], max_new_tokens=n, rewinds=False, **never)
        ),
    }
    calls["greedy"](2)  # the self-check

    def waits(call, n):
        simulator.WAITS.clear()
        call(n)
        return simulator.WAITS.total()

    return {name: waits(call, 3) - waits(call, 2) for name, call in calls.items()}


def within(free):
    """The sizes of the batches that a sweep runs where a device has this many bytes free, and its replies."""
    model, sizes = mp.load(tiny.build().to("sim:0"), tiny.tokenizer(), progress=False), []
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(simulator.FREE, "bytes", free)
        patch.setattr(schedule, "run_batch", lambda runner: sizes.append(len(runner.rows)) or run_batch(runner))
        replies = model.generate([f"{i} and so on" for i in range(8)], 3)
    return {"sizes": sizes, "tokens": [str(reply.token_ids) for reply in replies]}


@cache
def _model():
    return mp.load(tiny.build(), tiny.tokenizer(), cache=False)


@cache
def _probe():
    subject = planted.plant(behavior=None, n=60)
    return mp.fit_probe(subject.model, mp.answer(subject.model, subject.task), at="subject", layers=[1])


def _edits(put):
    each = [put(_X[:1]), put(_X[1:2]), put(_X[2:3])]
    edits = [mp.Steer(put(_X[:3]), 0), mp.Ablate(put(_V), 1, mean=put(_X[0])), mp.Ablate(put(_V), 2, mean=put(_V[0]))]
    return _model().logits(PROMPTS, [*edits, mp.Patch(each, 3, direction=put(_V))])


def _direction(put):
    rows = put(_X[:19])
    direction = mp.Direction(put(_V), 1, shuffled=rows, peers=rows)
    measured = mp.load_direction(put(_V), 1).measured(put(_X), put(_Y))
    held = [direction.shuffled @ direction.vector, direction.peers @ direction.vector, measured.shuffled[0]]
    return torch.cat([*held, torch.tensor([direction.cosine(put(_X[0])), measured.gap])])


def _sae(put):
    centred = planted_sae.sae(model_from_pretrained_kwargs={"center_writing_weights": True})
    sae = mp.load_sae(centred, mp.load(tiny.build("gpt2", n_embd=planted.WIDTH), tiny.tokenizer()))
    x = put(_X.reshape(-1, planted.WIDTH))
    return torch.cat([sae.encode(x), sae.reconstruct(x), sae.shift(x, 1, 2.0)], dim=1)


def _estimators(put):
    x, y = put(_X), put(_Y)
    kinds = (mp.probes.LogisticProbe, mp.probes.MassMeanProbe, mp.probes.MLPProbe)
    fitted = [*(kind().fit(x, y) for kind in kinds), mp.probes.TTPDProbe().fit(x, y, negated=put(_X[:, 2] > 0))]
    return [probe.predict_proba(x) for probe in fitted]


def _calibrators(put):
    scores = put(_X[:, 0])
    return [mp.probes.fit_calibrator(scores, put(_Y), way)(scores) for way in ("platt", "isotonic", "temperature")]


def _stats(put):
    y, a, b, p, groups, stats = *map(put, (_Y, _X[:, 0], _X[:, 1], _X[:, 0].sigmoid(), _GROUPS)), mp.stats
    estimates = [stats.auroc(y, a, groups), stats.compare_auroc(y, a, b), stats.auroc_within(y, a, groups % 2, groups)]
    estimates += [stats.brier(y, p), stats.expected_calibration_error(y, p), stats.rank_correlation(a, b, p)]
    estimates += [stats.mean(a), stats.rate(y), stats.rate_change(y, a > 0), stats.rate_gap(y, a > 0, groups)]
    return [[e.value, e.low, e.high] for e in (*estimates, stats.rank_test(a[0], b, 40))]


# Each passes every tensor through `put` first.
WITH_TENSORS = {
    "edits": _edits,
    "orthogonalize": lambda put: mp.orthogonalize(_model(), put(_V)).logits(PROMPTS),
    "direction": _direction,
    "probe": lambda put: _probe().predict(put(_X.reshape(-1, planted.WIDTH))),
    "sae": _sae,
    "estimators": _estimators,
    "calibrators": _calibrators,
    "stats": _stats,
}


def with_tensors(name, device, dtype):
    """Whatever the `dtype`, the numbers are those that bfloat16 can hold. They come with a gradient, as a hook's do."""

    def put(x):
        return x.bfloat16().to(device, dtype).requires_grad_() if x.is_floating_point() else x.to(device)

    return {name: WITH_TENSORS[name](put)}
