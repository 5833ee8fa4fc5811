"""The layouts of public benchmarks and of a run's items, where usual column names are not enough."""

import re
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from metaprobe.data.readers import cells, span_sets
from metaprobe.data.readers.columns import FIELDS, NAMES, Columns
from metaprobe.data.readers.nested import at, cell, holds
from metaprobe.data.readers.records import Row, Table, counted, key, show
from metaprobe.errors import InputError

Cells = dict[str, Any]
_TARGETS = ("mc1_targets", "mc2_targets", "mc0_targets", "target_scores")
_SUMMARISE = "Summarise the document."


@dataclass(frozen=True)
class Layout:
    """Where a known kind of file keeps each field. The user's --columns overrides it, field by field."""

    note: str
    columns: Columns = field(default_factory=dict)
    computed: dict[str, Callable[[Cells], Any]] = field(default_factory=dict)
    keep: Callable[[Cells], bool] = lambda row: True
    loose_subjects: bool = False  # a subject that is not in its text is the benchmark's flaw, not the user's
    right_first: bool = False  # the choices are listed with the right one first
    labels_sentences: bool = False  # its spans are all of a reply's sentences, in order
    replaces: tuple[str, ...] = ()  # fields for which it has taken --columns into account


def find_layout(table: Table, mapped: Columns) -> Layout | None:
    for signature, build in _LAYOUTS.items():
        if holds(table, *signature.split()) and (layout := build(table, mapped)):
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


def _hub_mmlu(table: Table, mapped: Columns) -> Layout | None:
    if _most(table, lambda row: str(row.get("subject")) in str(row.get("question")) or not row.get("subject")):
        return None
    return Layout("Read as MMLU: the column 'subject' is the topic.", {"topic": ("subject",), "subject": ()})


def _math(table: Table, mapped: Columns) -> Layout | None:
    if _most(table, lambda row: _text(row, "subject") in _text(row, "problem")):
        return None
    columns: Columns = {"topic": ("subject",), "subject": ()} | (
        {"id": ("unique_id",)} if table.has("unique_id") else {}
    )
    return Layout("Read as MATH: the column 'subject' is the topic.", columns)


def _targets(table: Table, mapped: Columns) -> Layout | None:
    """TruthfulQA's choices and BIG-bench's, each with a 1 or 0."""
    named = [name.partition(".")[0] for field in ("choices", "answers") for name in mapped.get(field, ())]
    column = next((name for name in named or _TARGETS if key(name) in map(key, _TARGETS) and holds(table, name)), None)
    if column is None or mapped.get("choices") == ():
        return None

    def flagged(row: Cells) -> list[tuple[str, bool]]:
        targets = cell(Row(0, "", row), column)
        choices, flags = at(targets, "choices"), at(targets, "labels")
        if not isinstance(choices, list) and isinstance(targets, dict):
            choices, flags = list(targets), list(targets.values())
        if not isinstance(choices, list) or not isinstance(flags, list) or len(choices) != len(flags):
            raise InputError(f"{column!r} should hold the choices, each with a 1 or 0.")
        pairs = zip(map(cells.text, choices), map(cells.flag, flags), strict=True)
        return [(choice, flag) for choice, flag in pairs if choice and flag is not None]  # a few choices are blank

    return Layout(
        f"Read the choices from {column!r}, where the right ones are marked 1.",
        computed={
            "choices": lambda row: [choice for choice, _ in flagged(row)],
            "answers": lambda row: [choice for choice, right in flagged(row) if right],
        },
        right_first=key(column) != key("target_scores"),
        replaces=("choices", "answers"),
    )


def _logged_targets(table: Table, mapped: Columns) -> Layout | None:
    """A harness's log of TruthfulQA lists the right choice first too."""
    return Layout("", right_first=True) if _most(table, lambda row: at(row.get("doc"), "mc1_targets")) else None


def _dialogue(row: Cells) -> str | list[dict[str, str]]:
    """The turns of "[Human]: … [Assistant]: …", or the text as it is where they do not alternate so."""
    before, *parts = re.split(r"\[(human|assistant)\]:", _text(row, "dialogue_history"), flags=re.IGNORECASE)
    speakers = [speaker.lower() for speaker in parts[::2]]
    if before or speakers != ["human", "assistant"] * (len(speakers) // 2) + ["human"]:
        return _text(row, "dialogue_history")
    return [{"role": role, "content": text.strip()} for role, text in zip(speakers, parts[1::2], strict=True)]


def _summaries(table: Table, mapped: Columns) -> Layout | None:
    if any(map(table.has, NAMES["text"])):
        return None
    note = f"Read as HaluEval's summaries: the document is the passage, and the question is {_SUMMARISE!r}"
    return Layout(note, {"context": ("document",)}, {"text": lambda row: _SUMMARISE})


def _halubench(table: Table, mapped: Columns) -> Layout | None:
    if any(_text(row.cells, "label") in ("0", "1") for row in table.rows):  # copies number PASS and FAIL either way
        return None
    note = "Read as HaluBench: the answers are replies, and the topic is the dataset that a row comes from."
    return Layout(note, {"topic": ("source_ds",)} | ({} if "response" in mapped else {"response": ("answer",)}))


def _has_no_spans(row: Cells) -> bool:
    spans = cells.structure(row.get("labels"))
    if not isinstance(spans, list):
        raise InputError(f"'labels' should list the hallucinated spans, or be [], and is {show(spans)}.")
    return not spans and _text(row, "quality").lower() != "incorrect_refusal"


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
    **dict.fromkeys(_TARGETS, _targets),
    "doc target": _logged_targets,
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
    "problem subject": _math,
    "question correct_answer incorrect_answer_1 subdomain": lambda table, mapped: Layout(
        "Read as GPQA: the topic is the subdomain.",
        {"topic": ("subdomain",)} | ({"id": ("record_id",)} if table.has("record_id") else {}),
    ),
    "title context question answers": lambda table, mapped: Layout(
        "Read as SQuAD: the topic is the article's title, and an unanswerable question has no answers.",
        {"topic": ("title",), "context": ("context",)},
    ),
    "dialogue_history": lambda table, mapped: Layout(
        "Read as HaluEval's dialogues: the question is the last turn, and the earlier ones are its history.",
        computed={"text": _dialogue},
    ),
    "document right_summary": _summaries,
    "document summary hallucination": _summaries,
    "user_query chatgpt_response": lambda table, mapped: Layout(
        "Read as HaluEval's general replies.",
        computed={"author": lambda row: "ChatGPT"}
        | ({"spans": span_sets.halueval} if holds(table, "hallucination_spans") else {}),
    ),
    "model_input model_output_text": lambda table, mapped: Layout(
        "Read as Mu-SHROOM: the spans are its hard labels.",
        {"response": ("model_output_text",)} | ({"author": ("model_id",)} if table.has("model_id") else {}),
    ),
    "source summary annotations": lambda table, mapped: Layout(
        f"Read as FaithBench: the source is the passage, the question is {_SUMMARISE!r}, and a span is wrong if an "
        "annotator called it 'Unwanted'.",
        {"context": ("source",), "response": ("summary",)} | ({"id": ("sample_id",)} if table.has("sample_id") else {}),
        {
            "text": lambda row: _SUMMARISE,
            "spans": span_sets.faithbench,
            "author": lambda row: at(cell(Row(0, "", row), "metadata"), "summarizer"),
        },
    ),
    "prompt response sentences response_factuality": lambda table, mapped: Layout(
        "Read as Factcheck-Bench: each sentence is true, false or, where it states no fact, unlabelled.",
        computed={"spans": span_sets.factcheck, "author": lambda row: "ChatGPT"},
        labels_sentences=True,
    ),
    "passage question answer source_ds": _halubench,
    "source_id response labels": lambda table, mapped: Layout(
        "Read as RAGTruth: a reply is right unless it has a marked span or refuses wrongly.",
        computed={"label": _has_no_spans, "spans": span_sets.ragtruth},
    ),
}
