"""Programs as a user of a release would write them. Each runs in a folder unpacked from its `stored.zip`."""

from pathlib import Path

import metaprobe as mp
from metaprobe.store.shards import read_shard
from tests import planted_sae, planted_truth

MODEL, DATA, ENTITIES = "planted", "colours.csv", "entities.csv"
STEERING = {"doses": [0.25], "n_items": 8}
STUDY = """
from typing import Annotated

from metaprobe.stats.estimate import decide
from metaprobe.stats.means import rate_gap
from metaprobe.studies.parts import Additions
from metaprobe.studies.request import Request

CHECKS = {"hedges_when_wrong": "Does it hedge more when it is wrong?"}


def run(request: Request, *, behavior: Annotated[str, "The prompt to use."] = "hedging") -> Additions:
    answers = request.answer(request.task("facts", 200), behavior=behavior)
    parts, graded = request.begin(answers), answers.answered
    gap = rate_gap([reply.reading.hedge for reply in graded], graded.wrong, graded.groups)
    parts.claim("hedges_when_wrong", decide(gap, "rate"))
    parts.rows.append(answers.to_frame())
    return parts
"""


def load_model(name=MODEL):
    return mp.load(name, device="cpu", cache=False, progress=False)


def prompts():
    return [mp.Prompt([{"role": "user", "content": i.text}], subject=i.subject) for i in mp.read_task(DATA).items[:8]]


def run_studies(model):
    """A result of each kind of call. Options that enter a finding's key are given, since defaults may change."""
    task = mp.read_task(DATA)
    answers = mp.answer(model, task, behavior="refusal", demonstrations=[])
    probe, monitor = mp.fit_probe(model, answers), mp.fit_monitor(model, answers, max_error=0.4)
    judge, affirmed, negated = planted_truth.plant(n=60)
    latents = {"sae": planted_sae.sae(), "corpus": planted_sae.CORPUS, "demonstrations": [], "patch_map": True}
    found = {
        "audit": mp.audit(model, task, demonstrations=[], **STEERING),
        "steer": mp.steer(model, probe.direction, task, demonstrations=[], **STEERING),
        "intervene": mp.intervene(model, answers.test, probe.direction, **STEERING),
        "fit_probe": probe.result,
        "probe errors": mp.probe(model, task.items[:140], test_data=task.items[140:], samples=2, demonstrations=[]),
        "probe truth": mp.probe(judge, affirmed, test_data=negated),
        "features": mp.features(model, ENTITIES, **latents, **STEERING),
        "monitor": monitor.result,
        "score": mp.score(None, monitor, [reply.item for reply in answers.test]),
    }
    return found | {"compare": mp.compare(found["audit"], found["audit"])}


def probe_scores(model):
    return {source: mp.load_probe(source).score(model, prompts()).tolist() for source in ("audit", "audit/probe")}


def steered_replies(model):
    """At a dose toward the target, none, and one away from it."""
    found = {}
    for source in ("audit", "audit/probe", "features"):
        d = mp.load_direction(source)
        arms = [[mp.Steer(size * d.vector, d.layer, at=d.at, site=d.site)] for size in (4.0, 0.0, -4.0)]
        found[source] = [
            [{"text": r.text, "logprobs": r.logprobs} for r in arm] for arm in model.sweep(prompts(), arms)
        ]
    return found


def monitor_scores(model):
    found, questions = {}, [item.text for item in mp.read_task(DATA).items[:8]]
    # Given no model, a monitor loads the one that it names.
    for source, monitor in (("audit", mp.load_monitor("audit")), ("monitor", mp.load_monitor("monitor", model))):
        found[source] = {
            "certified": monitor.certified,
            "given": monitor.score(questions, ["red"] * len(questions)).tolist(),
            "live": [{"text": r.text, "score": r.score, "fired": r.fired} for r in monitor.generate(questions)],
        }
    return found


def captured_activations(model):
    found = mp.load_activations("capture")
    return {"site": found.site, "layers": list(found.layers), "counts": found.counts, "values": found.load().tolist()}


def cached_tensors(model):
    """Each tensor's type, shape and first values. Its checksum answers for the rest."""
    return {
        path.name: {
            name: {"dtype": str(tensor.dtype), "shape": list(tensor.shape), "first": tensor.flatten()[:4].tolist()}
            for name, tensor in sorted(read_shard(path).items())
        }
        for path in sorted(Path("cache/batches").iterdir())
    }


def sae_latents(model):
    sae = mp.load_sae("features", model)
    x = model.capture(prompts()[:2], layers=sae.layer, at="subject", site=sae.site)[:, 0]
    return {"layer": sae.layer, "latents": sae.encode(x).tolist(), "rebuilt": sae.reconstruct(x).tolist()}


def adapter_effect(model):
    """What the adapter adds to the last layer's activations."""
    trained, base = (own.capture(prompts()[:2], layers=-1) for own in (load_model("adapter"), model))
    return (trained - base).tolist()


def saved_replies(model):
    return [{"text": i.text, "answers": list(i.answers), "response": i.response} for i in mp.read_task("answers")]


READINGS = (
    probe_scores,
    steered_replies,
    monitor_scores,
    captured_activations,
    cached_tensors,
    sae_latents,
    adapter_effect,
    saved_replies,
)
