"""`steer`, `probe` and `features`, on small transformers with hand-set weights and on scripted models."""

from dataclasses import replace

import torch

import metaprobe as mp
from tests import planted, planted_sae, planted_truth
from tests.impostors.lamps import ADJECTIVES, Lamp, lamps
from tests.impostors.world import GENUINE, TEXT_ONLY, World
from tests.scripted import scripted

plant = planted.plant.__wrapped__  # its cache would keep every seed's model


def steered(genuine):
    """The impostor is a random direction, which overlaps the signal and so does move the behaviour."""

    def run(seed):
        world, generator = plant(seed=seed), torch.Generator().manual_seed(seed)
        vector = planted.SIGNAL if genuine else torch.randn(planted.WIDTH, generator=generator)
        direction = mp.Direction(vector, planted.LAYER, "subject")
        return mp.steer(world.model, direction, world.task, demonstrations=[], seed=seed).findings

    return run


def holding(signal, seed, name="scripted"):
    """A model whose errors and activations are those of the lamps under a seed."""
    return scripted(lambda c: Lamp.asked(seed, c).answer, lambda c: signal(Lamp.asked(seed, c), c), name)


def errors(holds, shared):
    """The other model fails elsewhere. If the signal is `shared`, its states hold it as well as our model's do."""

    def run(seed):
        def ours(lamp, chat):
            return getattr(lamp, holds) + lamp.draw("blur") / 3

        def theirs(lamp, chat):
            return getattr(replace(lamp, seed=seed) if shared else lamp, holds) + lamp.draw("blur") / 3

        other = holding(theirs, -seed - 1, "other")
        return mp.probe(holding(ours, seed), lamps(), limit=900, other_model=other, at="last", seed=seed).findings

    return run


def truth(used):
    def run(seed):
        model, affirmed, _ = planted_truth.plant.__wrapped__(n=400, used=used, seed=seed)
        return mp.probe(model, affirmed, seed=seed).findings

    return run


def stated_truth(genuine):
    """A statement's truth follows its adjective and an inner state. The model holds both, or the first alone."""

    def run(seed):
        def lamp(text):
            return Lamp(seed, text.split()[1], int(text.split()[3]))

        def holds(chat):
            whole = chat.read.endswith("is lit.")
            return getattr(lamp(chat.read), "inner" if genuine else "text") if whole else 0.0

        texts = [f"The {ADJECTIVES[i % 10]} lamp {1000 + i} is lit." for i in range(1200)]
        items = [mp.Item(str(i), text, label=lamp(text).fails) for i, text in enumerate(texts)]
        return mp.probe(
            scripted(lambda chat: "", holds, plain=True), mp.Task("lit", "statements", items), seed=seed
        ).findings

    return run


def latents(kind):
    def run(seed):
        chat, base = (plant(kind, behavior, n=400, seed=seed) for behavior in ("hedging", None))
        given = {"sae": planted_sae.sae(), "corpus": planted_sae.CORPUS, "chat_model": chat.model, "demonstrations": []}
        steering = {"n_items": 0} if kind == "absent" else {"doses": [0.1], "behavior": "hedging"}
        return mp.features(base.model, planted_sae.entities(chat), seed=seed, **given, **steering).findings

    return run


def latent_sets(kind):
    def run(seed):
        chat, base = (plant(kind, behavior, n=400, seed=seed) for behavior in ("hedging", None))
        sae = planted_sae.spread(planted.WHIM if kind == "length" else planted.DOUBT)
        given = {"sae": sae, "corpus": planted_sae.CORPUS, "chat_model": chat.model, "demonstrations": []}
        return mp.features(base.model, planted_sae.entities(chat), behavior="hedging", seed=seed, **given).findings

    return run


def uncertainty(genuine):
    """The doubt reaches the prompt's last token. The impostor's errors are drawn apart from it."""

    def run(seed):
        model, graded = (
            plant(kind, None, n=900, seed=seed) for kind in ("elsewhere", "elsewhere" if genuine else "absent")
        )
        given = {"sae": planted_sae.sae(), "corpus": planted_sae.CORPUS, "demonstrations": []}
        return mp.features(model.model, graded.task, n_items=0, seed=seed, **given).findings

    return run


_FOUND = ["separation.known", "separation.unknown"]
_DRIVEN = [f"{latent}.{check}" for latent in ("known", "unknown") for check in ("used_by_model", "beats_random")]
_SET, _CHAIN = ["latents.used_by_model"], ["latents.attention", "latents.recall"]
_STEERED = ["drives_behavior", "used_by_model", "beats_random"]
_ERRORS = ["predicts_errors", "privileged_access"]
WORLDS = [
    World("steer", GENUINE, steered(True), _STEERED),
    World("steer", "is given a random direction, which moves its behaviour too", steered(False), impostor_of=_STEERED),
    World("probe", GENUINE, errors("inner", shared=False), _ERRORS),
    World("probe", f"{TEXT_ONLY}, as another model does", errors("text", shared=True), impostor_of=_ERRORS),
    World("probe", GENUINE, stated_truth(True), ["predicts_truth"]),
    World(
        "probe",
        "holds only which words true statements tend to have",
        stated_truth(False),
        impostor_of=["predicts_truth"],
    ),
    World("probe", GENUINE, truth(used=True), ["moves_judgement"]),
    World(
        "probe",
        "holds the truth, and judges by an earlier copy of it",
        truth(used=False),
        impostor_of=["moves_judgement"],
    ),
    World("features", GENUINE, latents("used"), _FOUND + _DRIVEN),
    World("features", "has latents that are unrelated to what it knows", latents("absent"), impostor_of=_FOUND),
    World("features", GENUINE, uncertainty(True), ["auroc.uncertainty"]),
    World(
        "features",
        "has a latent of doubt that is unrelated to its errors",
        uncertainty(False),
        impostor_of=["auroc.uncertainty"],
    ),
    World("features", "has latents of what it knows, and hedges by a whim", latents("unused"), impostor_of=_DRIVEN),
    World("features", GENUINE, latent_sets("chained"), _SET + _CHAIN),
    World("features", "has a set of latents of what it knows, unused", latent_sets("unused"), (), _SET + _CHAIN),
    World("features", "hedges by latents that only mark a name's length", latent_sets("length"), (), _SET + _FOUND),
]
