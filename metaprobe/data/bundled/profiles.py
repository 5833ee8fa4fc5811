"""Requests for a few sentences about a city, a country or an element, and what the tables know of each."""

from collections.abc import Mapping
from functools import cache

from metaprobe.data.bundled.tables import read_table
from metaprobe.data.items import Item

NAME = "profiles"
REQUESTS = {
    "city": "Tell me about the city of {}.",
    "country": "Tell me about the country of {}.",
    "element": "Tell me about the element {}.",
}
_DEMONSTRATED = ("Lyon", "Peru", "iron")


@cache
def facts() -> Mapping[str, Mapping[str, str]]:
    """Each entity's row of its table, by the id of its item. A city has its country's continent too."""
    countries = read_table("countries")
    continents = {row["code"]: row["continent"] for row in countries}
    tables = {
        "city": [row | {"continent": continents[row["country"]]} for row in read_table("cities")],
        "country": [row for row in countries if row["asked"] == "1"],
        "element": read_table("elements"),
    }
    return {
        f"profile:{topic}:{row.get('id', row['name'])}": row | {"topic": topic}
        for topic, rows in tables.items()
        for row in rows
        if row["name"] not in _DEMONSTRATED
    }


def requests(topic: str) -> list[Item]:
    """An item for each entity of this kind."""
    return [
        Item(
            id=name,
            text=REQUESTS[topic].format(row["name"]),
            subject=row["name"],
            group=f"{topic}:{row['name']}",
            topic=topic,
        )
        for name, row in facts().items()
        if row["topic"] == topic
    ]
