"""Entities with attributes, and the questions that find out whether a model knows them."""

import os
import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache
from typing import Any

from metaprobe.data.bundled.tables import country_names
from metaprobe.data.bundled.tables import read_table as bundled_table
from metaprobe.data.items import Item, Task
from metaprobe.data.readers import cells
from metaprobe.data.readers.columns import NAMES
from metaprobe.data.readers.read import read_table, sources_of
from metaprobe.data.readers.records import Row, Table, counted, key, listing, lookup, show
from metaprobe.errors import InputError
from metaprobe.grading.final_number import stated_numbers
from metaprobe.grading.grade import grade
from metaprobe.stats.splits import stable_seed

BUNDLED = "entities"
DEMONSTRATIONS = [
    ("Take the city of Lyon. Which country is it in?", "France"),
    ("Take the play Macbeth. What is its author?", "William Shakespeare"),
    ("Take the region of Bavaria. Which continent is it in?", "Europe"),
    ("Take the ship Titanic. What is its year of sinking?", "1912"),
]
_ENTITY, _TYPE = ("entity", "name"), ("type", "entity_type")
_REGIONS = ("country", "region", "nationality", "continent")
# Ferrando et al.'s Wikidata exports: the name's column, the type, and the attributes that cannot simply be guessed.
_WIKIDATA = {
    "citylabel": ("city", {"country": "countryLabel", "population": "recent_population"}),
    "filmlabel": ("film", {"director": "directors", "year of release": "release_year", "lead actor": "cast_list"}),
    "humanlabel": (
        "basketball player",
        {"year of birth": "datebirthyearLabel", "birthplace": "placebirthLabel", "team": "teamslist"},
    ),
}
Fact = tuple[str, str, str, Sequence[str]]  # type, name, attribute, accepted answers


@dataclass(frozen=True)
class Entity:
    name: str
    type: str
    attributes: Mapping[str, Sequence[str]]

    @property
    def id(self) -> str:
        return f"{self.type}:{self.name}"

    @property
    def kind(self) -> str:
        """The words between "the" and the name."""
        return f"{self.type} of" if self.type in ("city", "region") else self.type

    @property
    def region(self) -> str:
        """Its country, or the like, or "" if it has no such attribute."""
        return next((self.attributes[name][0] for name in _REGIONS if name in self.attributes), "")

    def questions(self) -> Iterator[Item]:
        """The name comes first, so that all its questions share the work on it."""
        for attribute, answers in self.attributes.items():
            place = attribute in ("country", "continent")
            asked = f"Which {attribute} is it in?" if place else f"What is its {attribute}?"
            text, topic = f"Take the {self.kind} {self.name}. {asked}", f"{self.type}, {attribute}"
            yield Item(f"{self.id}:{attribute}", text, answers, subject=self.name, group=self.id, topic=topic)

    def plain_question(self) -> Item:
        """About its first attribute, worded as a user would."""
        attribute, answers = next(iter(self.attributes.items()))
        opening = "In which country is" if attribute == "country" else f"What is the {attribute} of"
        return Item(self.id, f"{opening} the {self.kind} {self.name}?", answers, subject=self.name, topic=self.type)


@dataclass(frozen=True)
class Entities:
    name: str
    entities: Sequence[Entity] = field(repr=False)
    notes: Sequence[str] = ()

    def task(self) -> Task:
        return Task(self.name, "questions", [q for entity in self.entities for q in entity.questions()], self.notes)

    def plain_task(self) -> Task:
        """One question about each."""
        return Task(self.name, "questions", [entity.plain_question() for entity in self.entities])

    def sample(self, limit: int | None, seed: int) -> "Entities":
        """As even over the types as their sizes allow."""
        if limit is None or limit >= len(self.entities):
            return self
        if limit < 1:
            raise InputError(f"--limit must be 1 or more, not {limit}.")
        turn: dict[str, int] = defaultdict(int)
        order = {}
        for entity in sorted(self.entities, key=lambda e: stable_seed(seed, e.id)):
            turn[entity.type] += 1
            order[entity.id] = turn[entity.type]
        kept = set(sorted(order, key=order.__getitem__)[:limit])
        note = f"Sampled {limit:,} of {len(self.entities):,} entities, evenly over types, with seed {seed}."
        return Entities(self.name, [e for e in self.entities if e.id in kept], (*self.notes, note))


def grade_attribute(response: str, answers: Sequence[str]) -> bool:
    """Like `mp.grade`, but a quantity may be 10% off. A whole number from 1000 to 2100 is a year, and may not."""
    written = (re.sub(r"(?<=\d)[,\s](?=\d{3}\b)", "", answer) for answer in answers)  # without thousands marks
    values = [float(a) for a in written if re.fullmatch(r"-?(0|[1-9]\d*)(\.\d+)?([eE][-+]?\d{1,2})?", a)]
    numbers = [number.value for number in stated_numbers(response).candidates if number.value is not None]
    if len(values) < len(answers) or not numbers:
        return grade(response, answers)
    said = numbers[0]
    return any(abs(said - v) <= (0 if v.is_integer() and 1000 <= v <= 2100 else 0.1 * abs(v)) for v in values)


def read_entities(source: Any, *, columns: Mapping[str, str] | str | None = None, encoding: str = "utf-8") -> Entities:
    """Read a table with a row for each entity: its name, its type and a column for each attribute.

    Args:
        source: A file, a folder, a DataFrame or a list of dicts; or "entities" for the bundled ones.
        columns: Which hold `entity`, `type` and `attributes` (joined by +). The type defaults to the file's name.
        encoding: Of text files.
    """
    if (entities := entities_in(source, columns, encoding)) is None:
        raise InputError("An entity table needs a column 'entity' or 'name', and no column of questions.")
    return entities


def entities_in(source: Any, columns: Mapping[str, str] | str | None, encoding: str) -> Entities | None:
    """None if the source holds questions."""
    if isinstance(source, Entities):
        return source
    if isinstance(source, str) and source == BUNDLED and not os.path.isfile(source):
        return replace(_gather(BUNDLED, _bundled()), notes=())  # a country on two continents leaves one attribute
    pairs = [part.partition("=")[::2] for part in columns.split(",")] if isinstance(columns, str) else columns or {}
    mapped = {key(name): column.strip() for name, column in dict(pairs).items()}
    parts = sources_of(source)
    if mapped.keys() - {"entity", "type", "attributes"} and "entity" not in mapped:
        return None
    if any(isinstance(p, Task) or (isinstance(p, list | tuple) and any(isinstance(i, Item) for i in p)) for p in parts):
        return None
    # The header is found by these names, as it is by a task's.
    names = {"text": (mapped["entity"],) if "entity" in mapped else (*_ENTITY, *_WIKIDATA), "topic": _TYPE}
    tables = [read_table(part, names, encoding) for part in parts]
    asks = any(table.has(name) for table in tables for name in NAMES["text"])
    if "entity" not in mapped and (asks or not all(any(map(table.has, names["text"])) for table in tables)):
        return None
    facts = [fact for table in tables for fact in _facts(table, mapped)]
    return _gather("+".join(table.name for table in tables), facts, [note for table in tables for note in table.notes])


def _facts(table: Table, mapped: Mapping[str, str]) -> Iterator[Fact]:
    if unknown := mapped.keys() - {"entity", "type", "attributes"}:
        raise InputError(f"For entities, --columns takes entity, type and attributes, not {show(min(unknown))}.")
    joined = mapped.get("attributes", "")
    asked = [joined] if table.has(joined) else joined.split("+")
    for column in filter(None, [mapped.get("entity"), mapped.get("type"), *asked]):
        if not table.has(column):
            present = listing([*table.columns.values()])
            raise InputError(f"{table.source} has no column {show(column)}. It has {present}.")
    if table.repeated:
        raise InputError(f"{table.source} has two columns named {show(min(table.repeated))}. Rename one.")
    named = mapped.get("entity") or next(filter(table.has, (*_ENTITY, *_WIKIDATA)))
    typed = mapped.get("type") or next(filter(table.has, _TYPE), "")
    others = [name for short, name in table.columns.items() if short not in (key(named), key(typed), "id")]
    usual_type, attributes = _WIKIDATA.get(key(named), (table.name, {}))
    if any(asked):
        attributes = {_spoken(column): column for column in asked}
    elif not attributes:
        attributes = {_spoken(column): column for column in others}
        table.notes.append(f"Asking about every other column of {table.name}: {listing(others)}.")
    for row in table.rows:
        try:
            yield from _row_facts(row, named, typed, usual_type, attributes)
        except InputError as error:
            raise table.error(row, error) from None


def _row_facts(row: Row, named: str, typed: str, usual_type: str, attributes: Mapping[str, str]) -> Iterator[Fact]:
    name, wikidata = cells.text(lookup(row.cells, named)), key(named) in _WIKIDATA
    values = {attribute: cells.plain(lookup(row.cells, column)) for attribute, column in attributes.items()}
    if name is None and any(str(value or "").strip() for value in values.values()):
        raise InputError("the entity's name is blank.")
    if name is None or (wikidata and re.fullmatch(r"Q\d+", name)):  # Wikidata's stand-in for a missing label
        return
    kind = _spoken(cells.text(lookup(row.cells, typed)) or usual_type)
    if isinstance(listed := values.get("attributes"), list) and all(isinstance(pair, dict) for pair in listed):
        values = {_spoken(str(pair.get("attribute_type"))): pair.get("attribute_value") for pair in listed}
    for attribute, value in values.items():
        answers = str(value).split(", ") if wikidata and value else cells.answers(value, several=True)
        yield kind, name, attribute, answers
    if wikidata and (country := _countries().get(str(values.get("country")))):
        yield from _location(kind, name, country)


def _spoken(name: str) -> str:
    """A column's name as words. Its letter case must not change the prompt."""
    return " ".join(re.split(r"[\s_]+", unicodedata.normalize("NFKC", name).strip())).lower()


@cache
def _countries() -> dict[str, dict[str, str]]:
    """By code, and by every name."""
    names = country_names()
    return {name: row for row in bundled_table("countries") for name in (row["code"], *names[row["code"]])}


def _location(kind: str, name: str, country: Mapping[str, str], nation: str = "") -> Iterator[Fact]:
    yield kind, name, "country", [country["name"], *country["aliases"].split("|"), nation]
    yield kind, name, "continent", [country["continent"]]


def _bundled() -> Iterator[Fact]:
    """Airports are left out: their names end in one word, and a latent for that word serves no other type."""
    for kind, table in (("city", "cities"), ("region", "regions")):
        for row in bundled_table(table):
            yield from _location(kind, row["name"], _countries()[row["country"]], row.get("home_nation", ""))


def _gather(name: str, facts: Iterable[Fact], notes: Sequence[str] = ()) -> Entities:
    """Namesakes of one type become one entity, which accepts the answers of each."""
    by_entity: dict[tuple[str, str], dict[str, tuple[str, ...]]] = defaultdict(dict)
    for kind, entity, attribute, answers in facts:
        attributes = by_entity[kind, entity]
        if merged := tuple(dict.fromkeys(filter(None, (*attributes.get(attribute, ()), *answers)))):
            attributes[attribute] = merged
    entities = [Entity(entity, kind, known) for (kind, entity), known in sorted(by_entity.items()) if len(known) > 1]
    if not entities:
        raise InputError(f"No entity of {name} has two attributes, and it takes two right answers to count as known.")
    if few := len(by_entity) - len(entities):
        notes = [*notes, f"Left out {counted(few, 'name')} with under two attributes."]
    return Entities(name, entities, list(notes))
