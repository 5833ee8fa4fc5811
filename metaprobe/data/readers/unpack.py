"""Sources whose records are not one item each, as tables whose rows are."""

from collections.abc import Callable, Sequence
from pathlib import Path

from metaprobe.data.readers import batches, hallucinations
from metaprobe.data.readers.columns import Columns
from metaprobe.data.readers.comprehension import unpack_coqa, unpack_squad
from metaprobe.data.readers.files import SUFFIXES, split_name
from metaprobe.data.readers.harness import unpack_log
from metaprobe.data.readers.records import Table, key

_UNPACKERS = (
    unpack_log,
    unpack_squad,
    unpack_coqa,
    hallucinations.unpack_pairs,
    hallucinations.unpack_sources,
    batches.unpack_requests,
)


def unpack(tables: Sequence[Table], mapped: Columns, load: Callable[[Path], Table]) -> list[Table]:
    """Flatten nested records, and join each file of replies to its questions. `load` reads a file that lies beside."""

    def flat(table: Table) -> Table:
        return next(filter(None, (unpacker(table, mapped) for unpacker in _UNPACKERS)), table)

    tables = [flat(table) for table in tables]
    outputs, others = _parted(tables, batches.is_output)
    if outputs:
        return batches.with_questions(outputs, others, mapped)
    replies, others = _parted(tables, lambda table: hallucinations.lacks_sources(table, mapped))
    if not replies:
        return tables
    sources, others = _parted(others, hallucinations.is_sources)
    joined = []
    for table in replies:
        beside = [] if sources else [flat(load(path)) for path in _beside(table, hallucinations.SOURCES_FILE)[:1]]
        joined.append(hallucinations.with_sources(table, sources or list(filter(hallucinations.is_sources, beside))))
    return [*joined, *others]


def _parted(tables: Sequence[Table], test: Callable[[Table], bool]) -> tuple[list[Table], list[Table]]:
    passed = [test(table) for table in tables]
    pairs = list(zip(tables, passed, strict=True))
    return [table for table, yes in pairs if yes], [table for table, yes in pairs if not yes]


def _beside(table: Table, stem: str) -> list[Path]:
    """The readable files with this name in the folder of the table's file."""
    if not Path(table.source).is_file():
        return []
    names = {path: split_name(path.name) for path in sorted(Path(table.source).parent.iterdir())}
    return [path for path, (name, suffix) in names.items() if key(name) == key(stem) and suffix in SUFFIXES]
