"""results.json: a result's fields to strict JSON values, and back."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import fields, is_dataclass
from typing import Any

from pydantic import BaseModel, ValidationError

from metaprobe.report.record import Check, Record, Section
from metaprobe.stats.estimate import Estimate

FORMAT = 1


class _Stored(BaseModel, defer_build=True):
    """Unknown keys are ignored at every depth, so a later release can add some without a new format number."""

    command: str
    provenance: dict[str, Any]
    findings: dict[str, Estimate]
    title: str
    summary: list[str] = []
    headline: list[str] = []
    warnings: list[str] = []
    notes: list[str] = []
    methods: str = ""
    sections: list[Section] = []
    checks: dict[str, Check] = {}
    answer: str = ""
    lead_figure: str = ""
    lead_table: str = ""


def plain(value: Any) -> Any:
    """`value` as lists, dicts and scalars, with None for a missing or non-finite number."""
    if hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    if value is None or isinstance(value, str | int):
        return value
    import pandas

    if value is pandas.NA:
        return None
    if isinstance(value, Estimate):
        return value.to_dict()
    if is_dataclass(value):
        return {field.name: plain(getattr(value, field.name)) for field in fields(value)}
    if isinstance(value, Mapping):
        return {str(key): plain(entry) for key, entry in value.items()}
    if isinstance(value, Sequence | pandas.api.extensions.ExtensionArray):
        return [plain(entry) for entry in value]
    return str(value)  # a path, a dtype, a device


def encode(result: Record) -> dict[str, Any]:
    return {"format": FORMAT} | {name: plain(getattr(result, name)) for name in _Stored.model_fields}


def decode(stored: dict[str, Any]) -> dict[str, Any]:
    """The fields of a `Record`, without items and artifacts. Anything that a view could not draw is a ValueError."""
    try:
        return dict(_Stored.model_validate({"title": stored["command"]} | stored))
    except ValidationError as error:
        first = error.errors()[0]
        raise ValueError(f"{'.'.join(map(str, first['loc']))} is {first['input']!r:.40}: {first['msg']}") from error
