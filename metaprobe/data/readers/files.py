"""A file's bytes as records."""

import gzip
import io
import json
import re
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from metaprobe.data.readers import records as limits
from metaprobe.data.readers.cells import json_number
from metaprobe.data.readers.columns import Columns, header_names
from metaprobe.data.readers.grids import read_delimited, read_workbook
from metaprobe.data.readers.records import (
    MAX_DEPTH,
    Table,
    check_bytes,
    check_rows,
    key,
    listing,
    numbered,
    show,
    tabulate,
)
from metaprobe.errors import InputError

SUFFIXES = (".csv", ".tsv", ".json", ".jsonl", ".ndjson", ".parquet", ".xlsx", ".tab", ".txt")
_SPACE = re.compile(r"[\s\ufeff]*")


def split_name(name: str) -> tuple[str, str]:
    """A file's stem and format: "a.jsonl.gz" gives "a" and ".jsonl"."""
    inner = Path(re.sub(r"\.gz$", "", name, flags=re.IGNORECASE))
    return inner.stem, inner.suffix.lower()


def read_file(path: Path, mapped: Columns, encoding: str, source: str | None = None) -> Table:
    source = source or str(path)
    name, suffix = split_name(source)
    if suffix and suffix not in SUFFIXES:
        raise InputError(f"{source}: cannot read {suffix} files. Save it as CSV, TSV, JSON, JSONL, Parquet or xlsx.")
    data = _read_bytes(path, source)
    if suffix == ".parquet":
        return _read_parquet(source, name, data)
    if suffix == ".xlsx":
        return read_workbook(source, name, data, mapped)
    text = _decode(source, data, encoding)
    if "json" in suffix or (suffix in ("", ".txt") and re.match(r"\s*(\[\s*)?\{", text)):
        return tabulate(source, name, _json_records(source, text, mapped))
    return read_delimited(source, name, text, mapped, tabs=suffix in (".tsv", ".tab"))


def read_text(path: Path, encoding: str) -> str:
    return _decode(str(path), _read_bytes(path, str(path)), encoding)


def _read_bytes(path: Path, source: str) -> bytes:
    try:
        check_bytes(source, path.stat().st_size)
        with gzip.open(path) if source.lower().endswith(".gz") else path.open("rb") as stream:
            data: bytes = stream.read(limits.MAX_BYTES + 1)
    except (OSError, EOFError, zlib.error) as error:
        raise InputError(f"Cannot read {source}: {getattr(error, 'strerror', None) or error}.") from None
    check_bytes(source, len(data))
    return data


def _decode(source: str, data: bytes, encoding: str) -> str:
    fix = "Name its encoding with --encoding (such as cp1252 or utf-16), or save it as UTF-8."
    try:
        text = data.decode(encoding)
    except LookupError:
        raise InputError(f"--encoding {encoding!r} is not a text encoding. Try utf-8, cp1252 or utf-16.") from None
    except UnicodeError as error:
        line = data.count(b"\n", 0, getattr(error, "start", 0)) + 1
        raise InputError(f"{source}, line {line}: the file is not {encoding} text. {fix}") from None
    if "\0" in text[:2]:  # UTF-16 with no byte-order mark is valid UTF-8, and would be read as nonsense
        raise InputError(f"{source}, line 1: the file is not {encoding} text. {fix}")
    return text.removeprefix("\ufeff")


def _read_parquet(source: str, name: str, data: bytes) -> Table:
    import pyarrow
    import pyarrow.parquet

    try:
        file = pyarrow.parquet.ParquetFile(io.BytesIO(data))
        check_rows(source, file.metadata.num_rows)
        check_bytes(source, sum(file.metadata.row_group(i).total_byte_size for i in range(file.num_row_groups)))
        records, size = [], 0
        for batch in file.iter_batches(batch_size=256):
            size += batch.nbytes  # the stated sizes count a repeated value once
            check_bytes(source, size)
            records += batch.to_pylist()
    except (pyarrow.ArrowException, OSError) as error:
        raise InputError(f"{source} is not a readable Parquet file: {error}") from None
    return tabulate(source, name, numbered(records, "row"))


def _json_records(source: str, text: str, mapped: Columns) -> list[tuple[str, Any]]:
    """The records of JSON Lines, of an array, or of an object that wraps them, whatever the file's suffix."""
    values = list(_json_values(source, text))
    if len(values) != 1 or not isinstance(values[0][1], dict) or text.lstrip().startswith("["):
        return values
    texts, _ = header_names(mapped)
    by_path = dict(_collections(values[0][1], texts, ""))
    by_path = {path: rows for path, rows in by_path.items() if texts & set(map(key, rows[0]))} or by_path
    if len(by_path) > 1:
        raise InputError(f"{source} has records under each of {listing(list(by_path))}. Save one of them as a file.")
    return list(numbered(by_path.popitem()[1])) if by_path else values


def _json_values(source: str, text: str) -> Iterator[tuple[str, Any]]:
    """Top-level values, or the elements of a top-level array, decoded one at a time so that each has its line."""
    decoder = json.JSONDecoder(parse_float=json_number)

    def skip(position: int) -> int:
        return _SPACE.match(text, position).end()  # type: ignore[union-attr]

    position = skip(0)
    in_array = text.startswith("[", position)
    position = skip(position + in_array)
    line, seen, count = 1, 0, 0
    while position < len(text):
        line += text.count("\n", seen, position)
        seen = position
        count += 1
        if in_array and text[position] == "]":
            position, in_array = skip(position + 1), False
            continue
        check_rows(source, count)
        try:
            value, end = decoder.raw_decode(text, position)
            too_deep = text.count("[", position, end) + text.count("{", position, end) > MAX_DEPTH and _deep(value)
        except RecursionError:
            too_deep = True
        except json.JSONDecodeError as error:
            problem = f"{error.msg.removesuffix(' at')} at line {error.lineno}, column {error.colno}"
            if error.pos == position:
                start = show(text[position : position + 80].partition("\n")[0].strip())
                problem = f"{start} is no record; remove any title, comment or code fence"
            raise InputError(f"{source}, line {line}: not valid JSON ({problem}).") from None
        except ValueError:
            raise InputError(f"{source}, line {line}: a number has too many digits. Put it in quotes.") from None
        if too_deep:
            raise InputError(f"{source}, line {line}: nested more than {MAX_DEPTH} levels deep, the limit.")
        yield f"line {line}" + (f" (record {count})" if in_array else ""), value
        position = skip(end)
        position = skip(position + text.startswith(",", position))
    if in_array:
        raise InputError(f"{source}, line {line}: not valid JSON (the file ends before its closing bracket).")


def _deep(value: Any) -> bool:
    level = [value]
    for _ in range(MAX_DEPTH):
        children = (child for node in level for child in (node.values() if isinstance(node, dict) else node))
        level = [child for child in children if isinstance(child, dict | list)]
    return bool(level)


def _collections(node: dict[str, Any], texts: set[str], path: str) -> Iterator[tuple[str, list[Any]]]:
    """The lists of records inside an object, by their path. A lone record has none."""

    def is_record(value: Any) -> bool:
        return isinstance(value, dict) and any(key(name) in texts for name in value)

    def is_column(value: Any) -> bool:  # as pandas and datasets write one
        if isinstance(value, dict):
            return all(index.isdecimal() for index in value)
        return isinstance(value, list) and all(isinstance(cell, str) for cell in value)

    text_values = [value for name, value in node.items() if key(name) in texts]
    first = text_values[0] if text_values else None
    if first and is_column(first) and all(isinstance(column, type(first)) for column in node.values()):
        if all(len(column) == len(first) for column in node.values()):
            columns = {name: dict(enumerate(c)) if isinstance(c, list) else c for name, c in node.items()}
            indices = first if isinstance(first, dict) else range(len(first))
            yield path, [{name: column.get(i) for name, column in columns.items()} for i in indices]
        return
    if any(isinstance(value, str) for value in text_values):
        return
    if not text_values and len(node) > 1 and all(map(is_record, node.values())):
        yield path, [{"id": name} | record for name, record in node.items()]
        return
    lists = {name: value for name, value in node.items() if isinstance(value, list) and value}
    lists = {name: value for name, value in lists.items() if isinstance(value[0], dict)}
    named = {name: value for name, value in lists.items() if is_record(value[0])}
    for name, value in (named or ({} if text_values or path else lists)).items():
        # The choices or turns of a lone record have a "text" too.
        if not text_values or key(name) in ("questions", "statements"):
            yield path + name, value
    for name, value in node.items():
        if isinstance(value, dict) and not text_values:
            yield from _collections(value, texts, f"{path}{name}.")
