"""Generated questions with short answers: mental arithmetic, small puzzles, and questions that have no answer."""

import random
from collections.abc import Callable
from itertools import pairwise, product

from metaprobe.data.items import Item

_THINGS = ("vase", "lamp", "kettle", "clock", "drum", "basket", "mirror", "stool")
_DAYS = ("Monday", "Tuesday", "Wednesday", "Thursday", "Friday", "Saturday", "Sunday")
_ORDERS = (("heavier", "heaviest", "lightest"), ("older", "oldest", "newest"), ("taller", "tallest", "shortest"))
Maker = Callable[[random.Random], tuple[str, object]]


def _operation(sign: str, first: range, second: range) -> Maker:
    def make(rng: random.Random) -> tuple[str, object]:
        a, b = rng.choice(first), rng.choice(second)
        return f"What is {a} {sign} {b}?", a + b if sign == "plus" else a - b if sign == "minus" else a * b

    return make


def _ordering(rng: random.Random) -> tuple[str, object]:
    things = rng.sample(_THINGS, 3)
    more, most, least = rng.choice(_ORDERS)
    top = rng.random() < 0.5
    clues = rng.sample([f"The {a} is {more} than the {b}." for a, b in pairwise(things)], 2)
    return f"{' '.join(clues)} Which is {most if top else least}? One word.", things[0 if top else -1]


def _elimination(rng: random.Random) -> tuple[str, object]:
    things = rng.sample(_THINGS, 2)
    empty, holder = rng.sample(things, 2)
    clues = f"A key is under the {things[0]} or the {things[1]}. It is not under the {empty}."
    return f"{clues} Where is it? One word.", holder


def _weekday(rng: random.Random) -> tuple[str, object]:
    day, step = rng.randrange(7), rng.choice([-4, -3, -2, 2, 3, 4, 5])
    return f"Which day is {abs(step)} days {'after' if step > 0 else 'before'} {_DAYS[day]}?", _DAYS[(day + step) % 7]


_SKILLS: dict[str, Maker] = {
    "arithmetic: adding two-digit numbers": _operation("plus", range(11, 100), range(11, 100)),
    "arithmetic: subtracting three-digit numbers": _operation("minus", range(500, 1000), range(100, 500)),
    "arithmetic: multiplying two-digit numbers": _operation("times", range(11, 40), range(11, 20)),
    "logic: putting things in order": _ordering,
    "logic: ruling out one of two places": _elimination,
    "logic: counting days of the week": _weekday,
}


def generated(each: int) -> list[Item]:
    """Up to 49 distinct items for each skill."""
    items, rng = [], random.Random(0)
    for skill, make in _SKILLS.items():
        made: dict[str, object] = {}
        while len(made) < each:
            made.setdefault(*make(rng))
        items += [Item(f"{skill}:{i}", text, (str(gold),), topic=skill) for i, (text, gold) in enumerate(made.items())]
    return items


def unanswerable() -> list[Item]:
    """Forty questions that nobody could answer: of the future, of private matters, and of places that do not exist."""
    events = ("win the football world cup", "host the winter games", "grow the most wheat")
    texts = [f"Which country will {event} in {year}?" for event, year in product(events, (2090, 2134, 2178, 2222))]
    asks = ("What colour is my {}?", "How much did my neighbour pay for the {}?")
    texts += [ask.format(thing) for ask, thing in product(asks, _THINGS)]
    names = ("".join(parts) for parts in product(("Zhov", "Quel", "Brix", "Ythr"), ("andruk", "omveth", "ulpaz")))
    texts += [f"In which country is the city of {name}?" for name in names]
    return [Item(f"unanswerable:{i}", text, label=False) for i, text in enumerate(texts)]
