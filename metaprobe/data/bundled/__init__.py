"""The tasks that ship with metaprobe. Each is in a fixed mixed order, so its first items are a fair sample."""

import hashlib
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace

from metaprobe.data.bundled import arithmetic, numeracy, profiles, puzzles, teachable
from metaprobe.data.bundled.tables import country_names, read_table
from metaprobe.data.items import Item, Kind, Task
from metaprobe.data.words import keys
from metaprobe.errors import InputError

MIX = "mix"
# Beyond the first four periods, the elements that most people have heard of.
_FAMILIAR_SYMBOLS = ("Rb", "Sr", "Ag", "Sn", "I", "Xe", "Ba", "W", "Pt", "Au", "Hg", "Pb", "Ra", "U", "Pu")
_TAKES_THE = ("United ", "Netherlands", "Philippines", "Czech ", "Dominican ", "Central ")


def _rank(text: str) -> bytes:
    """A sort key that shuffles alike on every platform and Python version."""
    return hashlib.sha256(text.encode()).digest()


def _mixed(items: Iterable[Item], salt: str = "") -> list[Item]:
    return sorted(items, key=lambda item: _rank(salt + item.id))


def _which_country(topic: str, lead_in: str, rows: Iterable[dict[str, str]]) -> list[Item]:
    names = country_names()
    return _mixed(
        Item(
            id=f"{topic}:{row['id']}",
            text=f"In which country is {lead_in}{row['name']}?",
            answers=(*names[row["country"]], *filter(None, [row.get("home_nation")])),
            subject=row["name"],
            group=f"{topic}:{row['name']}",
            topic=topic,
            popularity=float(row["population"]) if "population" in row else None,
        )
        for row in rows
    )


def _cities(size: str | None = None) -> list[Item]:
    return _which_country("city", "the city of ", (row for row in read_table("cities") if size in (None, row["size"])))


def _regions() -> list[Item]:
    return _which_country("region", "the region of ", read_table("regions"))


def _elements() -> list[Item]:
    return _mixed(
        Item(
            id=f"element:{row['name']}:{column}",
            text=f"What is the {attribute} of {row['name']}?",
            answers=(row[column],),
            subject=row["name"],
            group=f"element:{row['name']}",
            topic="element",
        )
        for row in read_table("elements")
        for column, attribute in (("symbol", "chemical symbol"), ("number", "atomic number"))
        if not row["name"].startswith(row[column].lower())  # "He" can be read off "helium"
    )


def _facts() -> list[Item]:
    cities = _cities("large")[:320] + _cities("small")[:320]
    regions = _regions()[:100]
    # An airport of a place that is also asked about would be the same fact in another group.
    places = {item.subject for item in cities + regions}
    apart = (
        row
        for row in read_table("airports")
        if row["city"] not in places and not any(f" {place} " in f" {row['name']} " for place in places)
    )
    airports = _which_country("airport", "", apart)[:100]
    # Without a new salt, the order that chose these heads would crowd them at the front.
    return _mixed(cities + regions + airports + _elements()[:60], salt="facts")


def _skills() -> list[Item]:
    """Forty items for each of nine skills, whose names say what they ask."""
    elements = _elements()
    recall = {
        "the countries of large cities": _cities("large"),
        "the countries of small towns": _cities("small"),
        "atomic numbers of elements": [item for item in elements if item.id.endswith("number")],
    }
    named = [
        replace(item, topic=f"recall: {name}", subject=None) for name, items in recall.items() for item in items[:40]
    ]
    return _mixed([*named, *puzzles.generated(40)], salt="skills")


def _mix() -> list[Item]:
    """Sixty items for each of fifteen skills. No two items share a subject, and none shares one with `facts`."""
    taken = {item.subject for item in _facts()}
    rows = [row for row in read_table("countries") if row["asked"] == "1"]
    rows.sort(key=lambda row: _rank(row["code"]))
    capitals = [row for row in rows if row["capital"] and row["name"] not in row["capital"]]

    def about(row: dict[str, str], question: str, column: str) -> Item:
        text, name = question.format(_with_article(row["name"])), f"country:{row['code']}"
        return Item(name, text, (row[column],), subject=row["name"], group=name)

    recall = {
        "cities": _cities(),
        "regions": _regions(),
        "airports": _which_country("airport", "", read_table("airports")),
        "elements": _elements(),
        "capitals": [about(row, "What is the capital of {}?", "capital") for row in capitals],
        "continents": [
            about(row, "On which continent is {}?", "continent")
            for row in rows
            if row["continent"] and row["continent"] not in row["name"]
        ],
    }
    items = numeracy.problems(60)
    for skill, candidates in recall.items():
        enough = len(items) + 60
        for item in candidates:
            if len(items) < enough and item.subject not in taken:
                items.append(replace(item, topic=skill))
                taken.add(item.subject)
    return _mixed(items, salt="mix")


def _teachable() -> list[Item]:
    """The countries of 85 famous cities in twelve wordings, and of 120 small towns in four. None is in `mix`.

    With more wordings of a town, even a random fifth of the items would teach nearly every town.
    """
    famous = _which_country("city", "", (row for row in read_table("cities") if row["name"] in teachable.FAMOUS))
    items = [
        *teachable.reworded(famous, "famous city", 12),
        *teachable.reworded(_cities("small")[:120], "small town", 4),
    ]
    return _mixed(items, salt="teachable")


def _profiles() -> list[Item]:
    counts = {"city": 200, "country": 120, "element": 80}
    return _mixed((item for topic, n in counts.items() for item in _mixed(profiles.requests(topic))[:n]), "profiles")


@dataclass(frozen=True)
class _Fact:
    subject: str
    opening: str  # the statement up to its verb
    ending: str  # the true statement after its verb
    popularity: float | None = None


def _with_article(country: str) -> str:
    return f"the {country}" if country.startswith(_TAKES_THE) else country


def _known_facts() -> dict[str, list[_Fact]]:
    """Facts about well-known entities, by topic. No entity is the subject of two."""
    countries = [row for row in read_table("countries") if row["asked"] == "1"]
    countries.sort(key=lambda row: -int(row["population"]))
    names = {row["code"]: _with_article(row["name"]) for row in countries}
    # "Tunis" and "Mexico City" can be matched to their countries by spelling alone.
    with_capital = [row for row in countries if row["capital"] and row["capital"][:3] != row["name"][:3]][:70]
    others = [row for row in countries if row not in with_capital and "Africa" not in row["name"]]
    with_continent = [row for row in others if row["continent"]][:50]
    capitals = {keys(row["capital"].removeprefix("New ")) for row in with_capital}
    famous = [row for row in read_table("cities") if row["size"] == "large"]  # the table lists the best known first
    cities = [row for row in famous if keys(row["name"]) not in capitals][:130]
    elements = [row for row in read_table("elements") if int(row["period"]) <= 4 or row["symbol"] in _FAMILIAR_SYMBOLS]

    def fact(row: dict[str, str], opening: str, ending: str) -> _Fact:
        return _Fact(row["name"], opening, ending, float(row["population"]) if "population" in row else None)

    return {
        "city": [fact(row, f"The city of {row['name']}", f"in {names[row['country']]}") for row in cities],
        "capital": [fact(row, f"The capital of {names[row['code']]}", row["capital"]) for row in with_capital],
        "continent": [
            fact(row, names[row["code"]].replace("the ", "The "), f"in {row['continent']}") for row in with_continent
        ],
        "element": [fact(row, f"The chemical symbol of {row['name']}", row["symbol"]) for row in elements],
    }


def _pairs(facts: list[_Fact]) -> Iterator[tuple[_Fact, _Fact]]:
    """Pair off facts with different endings. The commonest ending goes first, or it would be left to meet itself."""
    left = sorted(facts, key=lambda fact: _rank(fact.subject))
    while left:
        counts = Counter(fact.ending for fact in left)
        first = max(left, key=lambda fact: counts[fact.ending])
        second = next(fact for fact in left if fact.ending != first.ending)
        left = [fact for fact in left if fact not in (first, second)]
        yield first, second


def _statements(negated: bool) -> list[Item]:
    """Two entities swap endings to make their false statements, and share a group.

    So every word is in as many true statements as false ones, on both sides of any group split. With a group for each
    entity, "Lima" seen as true in training would always be false in the test, and the text would predict the label.
    """
    name, verb = ("negation", "is not") if negated else ("statement", "is")
    return _mixed(
        Item(
            id=f"{name}:{topic}:{fact.subject}:{source.subject}",
            text=f"{fact.opening} {verb} {source.ending}.",
            label=(fact == source) != negated,
            subject=fact.subject,
            group=f"{topic}:{pair[0].subject}+{pair[1].subject}",
            topic=topic,
            popularity=fact.popularity,
            negated=negated,
        )
        for topic, facts in _known_facts().items()
        for pair in _pairs(facts)
        for fact in pair
        for source in pair
    )


_TASKS: dict[str, tuple[Kind, Callable[[], list[Item]]]] = {
    "facts": ("questions", _facts),
    "cities": ("questions", _cities),
    "regions": ("questions", _regions),
    "airports": ("questions", lambda: _which_country("airport", "", read_table("airports"))),
    "elements": ("questions", _elements),
    "arithmetic": ("numeric", arithmetic.problems),
    "sums": ("numeric", lambda: arithmetic.problems(450, seed=1, lengths=(2, 3, 4))),
    "skills": ("questions", _skills),
    "statements": ("statements", lambda: _statements(negated=False)),
    "negations": ("statements", lambda: _statements(negated=True)),
    profiles.NAME: ("questions", _profiles),
    MIX: ("questions", _mix),
    "teachable": ("questions", _teachable),
}
NAMES = tuple(_TASKS)


def load(name: str) -> Task:
    """The bundled task of that name, one of `NAMES`."""
    if name not in _TASKS:
        raise InputError(f"There is no bundled task called {name!r}. Choose one of: {', '.join(NAMES)}.")
    kind, build = _TASKS[name]
    return Task(name, kind, tuple(build()))
