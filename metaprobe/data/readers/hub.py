"""Datasets on the Hugging Face hub, and folders laid out like them."""

import re
from pathlib import Path
from typing import Any

from metaprobe.data.readers.columns import Columns
from metaprobe.data.readers.files import read_file
from metaprobe.data.readers.records import Table, check_rows, listing, numbered, tabulate
from metaprobe.errors import InputError

_SPLITS = ("validation", "dev", "test", "train")  # by preference: many test splits withhold their answers
_SAVED = ("state.json", "dataset_dict.json")


def is_dataset(source: str) -> bool:
    """Whether this names a dataset. Whatever could be a mistyped path does not, so it never reaches the network."""
    if source.startswith("hf:"):
        return True
    name = source.partition(":")[0]
    if name and Path(name).is_dir():
        return name != source or any((Path(name) / file).is_file() for file in (*_SAVED, "README.md"))
    if not re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", name) or re.search(r"\.[A-Za-z]+$", name):
        return False
    return not Path(name).parent.exists()


def read_dataset(source: str, mapped: Columns, encoding: str) -> Table:
    """Read `owner/name[:config][:split]`."""
    name, *parts = source.removeprefix("hf:").split(":")
    if len(parts) > 2:
        raise InputError(f"{source}: write a dataset as owner/name, owner/name:config or owner/name:config:split.")
    config, split = ["", *parts] if len(parts) == 1 and parts[0] in _SPLITS else [*parts, "", ""][:2]
    try:
        import datasets

        if any((Path(name) / file).is_file() for file in _SAVED):
            saved = datasets.load_from_disk(name)
            if not isinstance(saved, dict):
                return from_dataset(source, Path(name).name, saved)
            split = _choose(source, split, list(saved))
            table = from_dataset(source, Path(name).name, saved[split])
        else:
            builder = datasets.load_dataset_builder(name, config or None)
            files = builder.config.data_files
            split = _choose(source, split, [str(each) for each in files or builder.info.splits])
            if builder.name == "csv":  # datasets would turn "NA" into a blank and "007" into 7
                urls = list(files[split])
                paths = datasets.DownloadManager().download(urls)
                shards = [read_file(Path(path), mapped, encoding, url) for path, url in zip(paths, urls, strict=True)]
                table = _joined(source, shards)
            else:
                table = from_dataset(source, "", datasets.load_dataset(name, config or None, split=split))
    except InputError:
        raise
    except Exception as error:  # datasets raises a dozen unrelated types for a bad name or a lost connection
        reason = " ".join(str(error).split())[:400]
        raise InputError(f"{source}: no such file, and it did not load as a dataset: {reason}") from None
    table.name = Path(name).name + (f"-{config}" if config else "")
    table.notes.append(f"Read the split {split!r}.")
    return table


def from_dataset(source: str, name: str, dataset: Any) -> Table:
    """A `datasets.Dataset`, with class numbers replaced by their names: 0 is "true" in some."""
    if hasattr(dataset, "__len__"):
        check_rows(source, len(dataset))
    classes = {column: kind.names for column, kind in (dataset.features or {}).items() if hasattr(kind, "int2str")}

    def named(record: dict[str, Any]) -> dict[str, Any]:
        for column, names in classes.items():
            record[column] = None if record[column] in (None, -1) else names[record[column]]
        return record

    return tabulate(source, name, numbered(map(named, dataset), "row"))


def _choose(source: str, wanted: str, splits: list[str]) -> str:
    if wanted and wanted not in splits:
        raise InputError(f"{source} has no split {wanted!r}. Its splits are {listing(splits)}.")
    return wanted or next((split for split in _SPLITS if split in splits), splits[0])


def _joined(source: str, shards: list[Table]) -> Table:
    records = (
        (f"{Path(shard.source).name}, {row.place}", {shard.columns[short]: cell for short, cell in row.cells.items()})
        for shard in shards
        for row in shard.rows
    )
    table = tabulate(source, "", records)
    table.notes = [note for shard in shards for note in shard.notes]
    table.repeated = {short for shard in shards for short in shard.repeated}
    return table
