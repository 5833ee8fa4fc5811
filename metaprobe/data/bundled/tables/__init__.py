"""Fact tables written by data/build_facts.py. CREDITS.md, beside them, gives their sources and licences."""

import csv
from importlib.resources import files


def read_table(name: str) -> list[dict[str, str]]:
    """The rows of "countries", "cities", "regions", "airports" or "elements"."""
    with (files(__name__) / f"{name}.csv").open("r", encoding="utf-8") as file:
        return list(csv.DictReader(file))


def country_names() -> dict[str, tuple[str, ...]]:
    """Each country's usual name and then its aliases, by ISO code."""
    return {row["code"]: (row["name"], *filter(None, row["aliases"].split("|"))) for row in read_table("countries")}
