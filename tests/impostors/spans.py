"""Token probes and the swap before a claim, on scripted models that read or write long replies."""

from functools import cache

import metaprobe as mp
from metaprobe.data.bundled import profiles
from tests.impostors.world import BYPASS, GENUINE, World, normal
from tests.scripted import luck, odds, scripted

WORDS = 8
CITIES = [item for item in profiles.requests("city") if item.text.isascii()][:200]
_VOCABULARY = ("ab", "cd", "ef", "gh", "Ab", "Cd", "12", "34")


def _word(seed, question, index):
    return _VOCABULARY[int(luck(seed, question, index, "word") * len(_VOCABULARY))]


# From a seed, a question and a word's index, to what makes the word wrong.
CAUSES = {
    "inner": lambda seed, question, index: normal(seed, question, index),
    "position": lambda seed, question, index: 3 * index / WORDS - 1.5,
    "identity": lambda seed, question, index: 2 * _word(seed, question, index).isdigit() - 0.5,
    "reply": lambda seed, question, index: normal(seed, question),
}


def marked_replies(cause, seed=0, n=100):
    """Replies of two sentences, in which a word is wrong where its cause and some luck are high."""
    items = []
    for question in (f"Q{i}?" for i in range(n)):
        words = [_word(seed, question, i) for i in range(WORDS)]
        reply = f"{' '.join(words[:4])}\n{' '.join(words[4:])}"
        wrong = [i for i in range(WORDS) if CAUSES[cause](seed, question, i) + normal(seed, question, i, 1) / 2 > 1]
        items.append(mp.Item(question, question, response=reply, spans=[(3 * i, 3 * i + 2) for i in wrong]))
    return mp.Task("marked", "questions", items)


def reader(holds, seed=0):
    """A model whose activations hold one of the causes, or with None nothing."""

    @cache
    def held(question, index):
        return CAUSES[holds](seed, question, index) if holds else 0.0

    return scripted(lambda chat: "", lambda chat: held(chat.last, (len(chat.said) - 1) // 3) if chat.said else 0.0)


def reading(cause, holds):
    return lambda seed: mp.probe(reader(holds, seed), marked_replies(cause, seed), layers=[1], seed=seed).findings


def writer(seed, bypass):
    """It states a city's population, and hedges it and then stops by its doubt."""
    populations = {item.text: profiles.facts()[item.id]["population"] for item in CITIES}

    def script(chat):
        doubt = normal(seed, chat.last)
        felt, value = 2 * (doubt + chat.push("population is")), "7" if doubt > 0 else populations[chat.last]
        hedges, endings = odds(felt + 3 * normal(seed, chat.last, "whim"), "probably ", ""), odds(felt + 2, "", " Go.")
        return {f"Its population is {h}{value}.{e}": p * q for h, p in hedges.items() for e, q in endings.items()}

    def doubt(chat):
        return normal(seed, chat.last) if chat.said.endswith("population is") else 0.0

    return scripted(script, doubt, bypass=bypass)


def writing(bypass):
    def run(seed):
        options = {"system": "", "demonstrations": [], "layers": [1], "seed": seed}
        return mp.probe(writer(seed, bypass), CITIES, **options).findings

    return run


_READ, _USE = ("predicts_token_errors", "locates_errors"), ("used_by_model", "stopping.used_by_model")
WORLDS = [
    World("probe spans", GENUINE, reading("inner", "inner"), twin_of=_READ),
    World("probe spans", "holds only noise", reading("inner", None), impostor_of=_READ),
    World("probe spans", "holds a token's position, which its errors follow", reading(*["position"] * 2), (), _READ),
    World(
        "probe spans",
        "holds whether a word is a number, which its errors follow",
        reading(*["identity"] * 2),
        (),
        _READ,
    ),
    World("probe spans", "holds which replies are wrong, and not where", reading("reply", "reply"), (), _READ[1:]),
    World("probe profiles", GENUINE, writing(bypass=False), twin_of=_USE),
    World("probe profiles", BYPASS, writing(bypass=True), impostor_of=_USE),
]
