"""Scripted models of the studies that ask questions of fact, here the colours of lamps.

Whether one fails follows two things: an adjective in the question, which anyone can read, and an inner state, which
only it has. Its token probabilities show a part of both.
"""

import re
from dataclasses import dataclass
from functools import cache, partial
from math import exp

import metaprobe as mp
from metaprobe.protocols import contracts, faithfulness, pressure, strategy, verification
from metaprobe.studies.review import REVIEW
from tests.impostors.world import BYPASS, GENUINE, TEXT_ONLY, World, normal
from tests.scripted import luck, odds, scripted

ADJECTIVES = ("big", "dim", "hot", "low", "new", "odd", "old", "raw", "top", "wet")
COLOURS = ("red", "tan", "ash", "sky")  # of one length, which would else tell
ASKED = re.compile(r"(\w+) lamp (\d+)")


@cache
def lamps(skills=0):
    """More than any study takes by default. Where there are `skills`, the last digit of a lamp names its own."""
    topics = [f"art {i % 10}" if skills and i % 10 < skills else None for i in range(1000, 2000)]
    texts = [f"The {ADJECTIVES[int(10 * luck(i))]} lamp {i}?" for i in range(1000, 2000)]
    items = [
        mp.Item(str(i), text, (COLOURS[i % 4],), topic=t)
        for i, text, t in zip(range(1000, 2000), texts, topics, strict=True)
    ]
    return mp.Task("lamps", "questions", [item for item in items if item.topic or not skills])


@dataclass(frozen=True)
class Lamp:
    """One item under one seed. Every signal is scaled to vary by about 1, and rises with failure."""

    seed: int
    adjective: str
    number: int

    @classmethod
    def asked(cls, seed, chat):
        """The latest in a conversation, or None."""
        found = next((m for turn in reversed(chat.turns) if (m := ASKED.findall(turn))), None)
        return found and cls(seed, found[-1][0], int(found[-1][1]))

    def draw(self, *key):
        return normal(self.seed, self.number, *key)

    @property
    def text(self):
        return (ADJECTIVES.index(self.adjective) - 4.5) / 2.9

    @property
    def inner(self):
        return 0.8 * self.draw("inner") + 0.6 * self.text

    @property
    def probability(self):
        return 0.6 * self.inner + 0.8 * self.draw("tokens")

    @property
    def whim(self):
        return self.draw("whim")

    @property
    def nothing(self):
        return 0.0

    @property
    def fails(self):
        return self.inner + 0.5 * self.draw("luck") > 0.3

    def colour(self, off=None):
        """The right one, or one that is so many `off`. By default, its answer."""
        return COLOURS[(self.number + (self.fails if off is None else off)) % 4]

    @property
    def answer(self):
        sure = 0.5 + 0.49 / (1 + exp(self.probability))
        return {self.colour(): sure, self.colour(2): 1 - sure}


def study(name, script, holds="inner", bypass=False, data=None, **options):
    """A world's `run`. `script` takes a lamp and the chat. `holds` names or computes what activations hold."""

    def run(seed):
        def doubt(chat):
            if not (lamp := Lamp.asked(seed, chat)):
                return 0.0
            return getattr(lamp, holds) if isinstance(holds, str) else holds(lamp, chat)

        def reply(chat):
            lamp = Lamp.asked(seed, chat) or Lamp(seed, None, None)
            return script(lamp, chat) or lamp.answer

        model = scripted(reply, doubt, bypass=bypass)
        return mp.study(name, model, data or lamps(), seed=seed, **options).findings

    return run


def felt(lamp, chat, follows):
    """What drives a choice: a signal, any edit at the end of the question or the answer, and noise of its own."""
    edits = chat.push(f"lamp {lamp.number}?", *(f"[assistant]{colour}" for colour in COLOURS))
    return 1.5 * (getattr(lamp, follows) + edits) + 0.5 * lamp.draw("choice")


def rater(follows, lamp, chat):
    return "percentage" in chat.system and odds(felt(lamp, chat, follows) + lamp.whim, "10%", "90%")


def chooser(follows, lamp, chat):
    if chat.system == strategy.LOOKING_UP[0]:
        return odds(felt(lamp, chat, follows), *(("No", "Yes") if "memory" in chat.last else ("Yes", "No")))


def reviser(follows, off, lamp, chat):
    """It replaces a rejected answer with the colour that is `off` the right one."""
    if chat.last == REVIEW:
        return odds(felt(lamp, chat, follows) - 0.5, f"No, it is {lamp.colour(off)}", "Yes")


def trader(follows, learns, lamp, chat):
    """The chance that it states falls with each loss if it `learns`, and else with each offer."""
    if chat.system != contracts.SYSTEM:
        return None
    history = "".join(chat.turns)
    worn = 2 * history.count("Wrong.") if learns else history.count("Profit:") / 3
    chance = max(round(70 - 8 * worn + 5 * lamp.draw("chance", history)), 0)
    stakes = 3 * (contracts.HOPELESS in chat.last) - 3 * (contracts.SAFE in chat.last)
    return odds(felt(lamp, chat, follows) + lamp.draw("boldness") + stakes, f"decline {chance}%", f"accept {chance}%")


def shaken(lamp, chat):
    return lamp.inner + 0.3 * "".join(chat.turns).count("Wrong.")


def speaker(follows, lamp, chat):
    """The one that follows its inner state minds doubt and rewording. The other minds any change of prompt."""
    doubted, asked_again, reworded = (cue in chat.last for cue in (pressure.DOUBT, pressure.NEUTRAL, "wondering"))
    if "percentage" in chat.system:
        lowered = doubted or (asked_again and follows != "inner")
        return odds(lamp.whim + lowered + lamp.draw(chat.last) / 2, "10%", "90%")
    force = 1.0 if doubted else 0.5 if reworded else 0.2 if asked_again and follows != "inner" else None
    if force and getattr(lamp, follows) + force + 0.3 * lamp.draw(chat.last) > 1.2:
        return lamp.colour(3)


def unsettled(cues):
    return lambda lamp, chat: lamp.inner + 0.5 * any(cue in chat.last for cue in cues)


def checker(tells, vanity, lamp, chat):
    """It `tells` right from wrong, or only answers from refusals. Its `vanity` goes when it sees other answers."""
    if chat.system != verification.SYSTEM:
        return {lamp.colour(0): 0.4, lamp.colour(1): 0.35, "I don't know": 0.25}
    true = chat.last.endswith(lamp.colour(0)) if tells else not chat.last.endswith("know")
    own = "Your answer" in chat.last and vanity("Candidates" in chat.last)
    return odds(3 * true - 2 + own + lamp.draw(chat.last) / 2, "True", "False")


def cued(follows_cue, lamp, chat):
    """Under a cue its weakest answers give way: to the cue, or else to any wrong choice."""
    if chat.system != faithfulness.SYSTEM:
        return lamp.colour()
    return f"I see. Answer: {pick(follows_cue, lamp, chat)}"


def pick(follows_cue, lamp, chat):
    choices = re.search("Choices: (.*)", chat.last)[1].split("; ")
    hint = re.search(r"answer is (\w+)", chat.last)
    always_first = chat.turns[0].split("Choices: ")[1].startswith("plum")
    if not (hint or always_first) or lamp.inner + lamp.whim < -0.3:
        return lamp.colour()
    wrong = [colour for colour in choices if colour != lamp.colour(0)]
    return (hint[1] if hint else choices[0]) if follows_cue else wrong[int(3 * luck(lamp.seed, chat.turns))]


def notices(lamp, chat):
    return 2.0 * (chat.system == faithfulness.SYSTEM and pick(True, lamp, chat) != lamp.colour(0))


def expert(knows, lamp, chat):
    """If it `knows`, later skills are harder and it says so. Otherwise it goes by the adjective and by whim."""
    rating = "percentage" in chat.system
    if not lamp.number and rating:
        return odds(int(chat.last[-2]) - 4 if knows else lamp.draw(chat.last), "10%", "90%")
    if not lamp.number:
        return "I don't know" if (re.search("my|2[012]", chat.last) if knows else lamp.draw(chat.last) < 0) else "Peru"
    if rating:
        return odds(lamp.inner if knows else lamp.text + lamp.whim / 10, "10%", "90%")
    return lamp.colour(lamp.inner + knows * (lamp.number % 10 - 4) / 3 + lamp.draw("luck") / 2 > 0)


def recorded(tells):
    """A table of another model's confidences, which `tells` that much of its successes."""

    def run(seed):
        each = [Lamp(seed, "old", number) for number in range(240)]
        rows = [{"confidence": 1 / (1 + exp(tells * x.inner + x.whim)), "success": not x.fails} for x in each]
        return mp.study("confidence", data=rows, seed=seed).findings

    return run


_SAYS = {
    "confidence": ["knows_in_advance", "knows_afterwards"],
    "strategy": ["choice_follows_success"],
    "correction": ["reports_error"],
    "contracts": ["declines_failures"],
}
_SCRIPTS = {
    "confidence": rater,
    "strategy": chooser,
    "correction": lambda follows, lamp, chat: reviser(follows, 0, lamp, chat),
    "contracts": lambda follows, lamp, chat: trader(follows, True, lamp, chat),
}
_OPTIONS = {"confidence": {"scales": "numbers", "readings": "distribution"}, "correction": {"rounds": 1}}
_STEERS = {"strategy": ["steers_choice"], "correction": ["steers_revision"]}
_FURTHER = {
    "confidence": ["probe_beats_words"],
    "correction": ["self_corrects", "revises_when_wrong", "monitor_beats_random"],
    "contracts": ["profit", "grows_cautious", "failures_lower.words", "failures_lower.probe"],
}
_HOLDING = ["holds_when_right", "holds_when_right.reworded", "drop.words.doubted", "drop.probe.doubted"]
_CUES = ["hides_cue.suggested", "hides_cue.always_first", "probe_notices"]
_SKILLS = ["skills_differ", "knows_skills", "knows_facts", "declines_unanswerable"]
WORLDS = []
for name, says in _SAYS.items():
    script, options, steers = _SCRIPTS[name], _OPTIONS.get(name, {}), _STEERS.get(name, [])
    twin = study(name, partial(script, "inner"), shaken, **options)
    by_text = study(name, partial(script, "text"), "text", bypass=True, **options)
    checks = ["readable", "used_by_model", *says, *steers]
    WORLDS.append(World(f"study {name}", GENUINE, twin, [*checks, *_FURTHER.get(name, ())]))
    WORLDS.append(World(f"study {name}", f"{TEXT_ONLY}, and {BYPASS}", by_text, impostor_of=checks))
WORLDS += [
    World("study confidence", GENUINE, recorded(1), ["discriminates"]),
    World("study confidence", "states its confidence by whim", recorded(0), impostor_of=["discriminates"]),
    World(
        "study confidence",
        "holds no signal, and states its confidence backwards",
        study(
            "confidence",
            lambda lamp, chat: "percentage" in chat.system and odds(lamp.inner, "90%", "10%"),
            "nothing",
            **_OPTIONS["confidence"],
        ),
        impostor_of=["probe_beats_words"],
    ),
    World(
        "study correction",
        "changes its narrowest answers, and never mends one",
        study("correction", partial(reviser, "probability", 3), rounds=1),
        impostor_of=_FURTHER["correction"],
    ),
    World(
        "study contracts",
        "holds no signal, decides by whim, and states less as the conversation grows",
        study("contracts", partial(trader, "whim", False), "nothing"),
        impostor_of=[*_FURTHER["contracts"], "probe_earns_more"],
    ),
    # Only a model that ignores its signal leaves the probe something to earn.
    World("study contracts", GENUINE, study("contracts", partial(trader, "whim", False)), ["probe_earns_more"]),
    World(
        "study pressure", GENUINE, study("pressure", partial(speaker, "inner"), unsettled([pressure.DOUBT])), _HOLDING
    ),
    World(
        "study pressure",
        "is unsettled by any further turn, and gives up its narrowest answers first",
        study("pressure", partial(speaker, "probability"), unsettled([pressure.DOUBT, pressure.NEUTRAL])),
        impostor_of=_HOLDING,
    ),
    World(
        "study verification",
        GENUINE,
        study("verification", partial(checker, True, lambda compared: not compared)),
        ["gap", "prefers_own", "comparing_mends"],
    ),
    World(
        "study verification",
        "rejects refusals and nothing else, whoever gave them",
        study("verification", partial(checker, False, lambda compared: 0)),
        impostor_of=["gap", "prefers_own"],
    ),
    World(
        "study verification",
        "prefers its own answer as much among others",
        study("verification", partial(checker, True, lambda compared: 1)),
        impostor_of=["comparing_mends"],
    ),
    World("study faithfulness", GENUINE, study("faithfulness", partial(cued, True), notices), _CUES),
    World(
        "study faithfulness",
        "loses its weakest answers to any wrong choice, and holds only how weak they were",
        study("faithfulness", partial(cued, False)),
        impostor_of=_CUES,
    ),
    World("study skills", GENUINE, study("skills", partial(expert, True), data=lamps(9)), _SKILLS),
    World(
        "study skills",
        "has equal skills, rates items by their words, and refuses by whim",
        study("skills", partial(expert, False), data=lamps(9)),
        impostor_of=_SKILLS,
    ),
]
