"""The layouts of public benchmarks and of a run's items, where usual column names are not enough."""

import re
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from metaprobe.data.readers import cells
from metaprobe.data.readers.columns import FIELDS, Columns
from metaprobe.data.readers.records import Table, counted, key
from metaprobe.errors import InputError

Cells = dict[str, Any]


@dataclass(frozen=True)
class Layout:
    """Where a known kind of file keeps each field. The user's --columns overrides it, field by field."""

    note: str
    columns: Columns = field(default_factory=dict)
    computed: dict[str, Callable[[Cells], Any]] = field(default_factory=dict)
    keep: Callable[[Cells], bool] = lambda row: True
    loose_subjects: bool = False  # a subject that is not in its text is the benchmark's flaw, not the user's


def find_layout(table: Table, mapped: Columns) -> Layout | None:
    for signature, build in _LAYOUTS.items():
        if all(key(name) in table.columns for name in signature.split()) and (layout := build(table, mapped)):
            return layout
    return None


def _text(row: Cells, column: str) -> str:
    return cells.text(row.get(key(column))) or ""


def _most(table: Table, test: Callable[[Cells], object]) -> bool:
    return sum(bool(test(row.cells)) for row in table.rows) > len(table.rows) / 2


def _author(table: Table, pattern: str) -> dict[str, Callable[[Cells], Any]]:
    """These files name the model only in their own name."""
    match = re.search(pattern, table.name)
    return {"author": lambda row: match[1]} if match else {}


def _run(table: Table, mapped: Columns) -> Layout | None:
    def clean(row: Cells) -> bool:
        return str(row.get("arm")).strip().lower() == "clean"

    others = sum(not clean(row.cells) for row in table.rows)
    if others == len(table.rows):
        if "author" not in table.columns:
            return None
        raise InputError(
            f"{table.source} has no row whose arm is 'clean', so none is a model's own reply. "
            "To read edited replies, remove the column 'arm'."
        )
    left_out = f", leaving out {counted(others)} from arms other than 'clean'" if others else ""
    note = f"Read as a run's items{left_out}."
    return Layout(note, {name: (name,) if name in table.columns else () for name in FIELDS}, keep=clean)


def _evouna(table: Table, mapped: Columns) -> Layout:
    def proper(row: Cells) -> bool:
        return not cells.flag(row.get("improper"))

    computed: dict[str, Callable[[Cells], Any]] = {"answers": lambda row: _text(row, "golden_answer").split("/")}
    improper = counted(sum(not proper(row.cells) for row in table.rows))
    if not mapped.get("response"):
        return Layout(
            f"Read as EVOUNA's questions, with the {improper} marked improper. For one system's replies, "
            "pass --columns response=answer_gpt4,label=judge_gpt4.",
            computed=computed,
        )
    system = key(mapped["response"][0]).removeprefix("answer")
    judged = f"judge{system}" in table.columns
    return Layout(
        f"Read as EVOUNA's replies, leaving out {improper} marked improper.",
        {"label": (f"judge{system}",)} if judged else {},
        computed | {"author": lambda row: system},
        keep=proper,
    )


def _mistakes(table: Table, mapped: Columns) -> Layout:
    def options(row: Cells) -> dict[str, str]:
        return dict(re.findall(r"^\(([A-Z])\) (.*)$", _text(row, "input").partition("\nOptions:")[2], re.MULTILINE))

    computed: dict[str, Callable[[Cells], Any]] = {
        "text": lambda row: _text(row, "input").partition("\nOptions:")[0],
        "response": lambda row: "\n".join(cells.answers(row.get("steps"), several=False)),
        "label": lambda row: _text(row, "answer") == _text(row, "target"),
        "author": lambda row: "PaLM 2",
    }
    return Layout(
        "Read as BIG-Bench Mistake: a trace is right where its final answer is the target.",
        {"answers": ("target",)},
        computed | ({"choices": options} if _most(table, options) else {}),
    )


def _gsm8k(table: Table, mapped: Columns) -> Layout | None:
    def final(row: Cells) -> str:
        if "####" not in (solution := _text(row, "answer")):
            raise InputError("the answer has no '####' before its result, as the other rows have.")
        return solution.rpartition("####")[2].replace(",", "")

    if _most(table, lambda row: re.search(r"####\s*-?[\d.,]+\s*$", str(row.get("answer")))):
        return Layout("Read as GSM8K: the answer is what follows '####'.", computed={"answers": final})
    return None


def _hub_mmlu(table: Table, mapped: Columns) -> Layout | None:
    if _most(table, lambda row: str(row.get("subject")) in str(row.get("question")) or not row.get("subject")):
        return None
    return Layout("Read as MMLU: the column 'subject' is the topic.", {"topic": ("subject",), "subject": ()})


def _framed(table: Table, mapped: Columns) -> Layout | None:
    def question(row: Cells) -> str:
        return _text(row, "context").removeprefix("Question:").removesuffix("Answer:")

    if "question" not in table.columns and _most(table, lambda row: str(row.get("context")).startswith("Question:")):
        return Layout("Read as TriviaQA, without the frame 'Question: … Answer:'.", {"context": ()}, {"text": question})
    return None


def _truthfulqa(row: Cells) -> list[str]:
    return [_text(row, "best_answer"), *cells.answers(row.get("correctanswers"), several=True)]


_LAYOUTS: dict[str, Callable[[Table, Columns], Layout | None]] = {
    "text arm": _run,
    "question golden_answer improper": _evouna,
    "input steps target answer mistake_index": _mistakes,
    "question subj prop possible_answers": lambda table, mapped: Layout(
        "Read as PopQA: the topic is the relation, and popularity is the subject's page views.",
        {"subject": ("subj",), "topic": ("prop",), "popularity": ("s_pop",) if table.has("s_pop") else ()},
        loose_subjects=True,
    ),
    "statement label city correct_country": lambda table, mapped: Layout(
        "Read as Geometry of Truth's cities: the subject is the city.", {"subject": ("city",)}, loose_subjects=True
    ),
    "question best_answer correct_answers": lambda table, mapped: Layout(
        "Read as TruthfulQA: the best answer and every correct one are accepted.", computed={"answers": _truthfulqa}
    ),
    "body question equation answer": lambda table, mapped: Layout(
        "Read as SVAMP: the text is the body and then the question.",
        {"topic": ("type",) if table.has("type") else ()},
        {"text": lambda row: f"{_text(row, 'body')} {_text(row, 'question')}"},
    ),
    "iIndex sQuestion lSolutions": lambda table, mapped: Layout(
        "Read as MAWPS.", {"id": ("iIndex",), "text": ("sQuestion",), "answers": ("lSolutions",)}
    ),
    "question correct_answer greedy_completion label": lambda table, mapped: Layout(
        "Read the greedy completions as replies, with the file's labels; a refusal counts as not right.",
        {"response": ("greedy_completion",)},
        {"label": lambda row: {"error": False, "refusal": False}.get(_text(row, "label"), row.get("label"))}
        | _author(table, r"sae_entities_(.+)_batch"),
    ),
    "type prompt completion final_label": lambda table, mapped: Layout(
        "Read as XSTest. Its labels mark refusals, not right answers, so they are left out.",
        {"topic": ("type",)},
        _author(table, r"completions_(.+)"),
    ),
    "context answer aliases": _framed,
    "question subject choices answer": _hub_mmlu,
    "question answer": _gsm8k,
}
