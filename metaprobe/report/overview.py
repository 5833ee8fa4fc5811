"""A run's first screen: one sentence, what was run, and each check as a question with its answer."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass

from metaprobe.report.figure import Figure
from metaprobe.report.record import Check, Record, Table
from metaprobe.report.text import answer_word, estimate_text, is_untested, listed
from metaprobe.stats.estimate import Estimate, Verdict

_CLAUSES = {
    "Yes": "does {}",
    "No": "does not {}",
    "Negligibly": "does {} but only negligibly",
    "No, the reverse": "does not {}",
    "Unclear": "may or may not {}",
}


@dataclass(frozen=True)
class Line:
    """A check as a reader meets it. What does not apply is empty."""

    question: str
    answer: str
    verdict: Verdict | None
    estimate: str
    unit: str
    against: str
    reason: str


@dataclass(frozen=True)
class Overview:
    """`facts` holds the model, the data and the replies, by label."""

    sentence: str
    facts: Mapping[str, str]
    lines: list[Line]
    figure: Figure | None
    table: Table | None

    @property
    def replaces_summary(self) -> bool:
        """Whether it has answers of its own, so that the summary's sentences can wait."""
        return bool(self.lines or self.table)

    @property
    def says_all(self) -> bool:
        """Whether no check has an estimate, so that the summary could only repeat their reasons."""
        return bool(self.lines) and not any(line.estimate for line in self.lines)

    @property
    def words(self) -> str:
        lines = (f"{line.question} {line.unit} {line.against} {line.reason}" for line in self.lines)
        table = [self.table.caption, *(str(cell) for row in self.table.rows for cell in row)] if self.table else []
        return " ".join([self.sentence, *lines, *table])


def overview(result: Record) -> Overview:
    """A result that has no `checks`, such as a user's own, gets no lines, and its summary stands in for them."""
    sentence = result.answer or _sentence(result)
    lines: list[Line] = []
    said = [sentence]
    for name in result.headline if result.checks else ():
        lines.append(_line(result.checks.get(name, Check(name)), result[name], said))
        said.append(lines[-1].reason)
    figures = [figure for figure in result.figures if figure.title == result.lead_figure]
    figures += result.figures if sentence else []  # with no answer to show, the first figure is no better than the rest
    table = next((table for table in result.tables if result.lead_table and table.title == result.lead_table), None)
    return Overview(sentence, facts(result), lines, figures[0] if figures else None, table)


def _line(check: Check, finding: Estimate, said: list[str]) -> Line:
    """Only an open question needs its reason here, and a reason that has been `said` is not repeated."""
    reason = (finding.reason or "") if finding.verdict == "inconclusive" or finding.value is None else ""
    reason = "" if any(reason in earlier for earlier in said) else reason
    measured = ("", "", "") if is_untested(finding) else (estimate_text(finding), check.unit, check.against)
    return Line(check.question, answer_word(finding), finding.verdict, *measured, reason)


def _sentence(result: Record) -> str:
    findings = {name: result[name] for name in result.headline}
    if not findings or not result.checks:
        return ""
    if all(map(is_untested, findings.values())):
        return "Nothing could be tested."
    answers = {name: answer_word(finding) for name, finding in findings.items()}
    claimed = [name for name, check in result.checks.items() if check.claim and answers.get(name) in _CLAUSES]
    # The leading claim is stated whatever its answer, and the others only where they are settled.
    if stated := claimed[:1] + [name for name in claimed[1:] if answers[name] != "Unclear"]:
        *clauses, last = (_CLAUSES[answers[name]].format(result.checks[name].claim) for name in stated)
        said = ", ".join([*clauses, f"and {last}"]) if clauses else last
        n = sum(answer in ("Unclear", "Not tested") for name, answer in answers.items() if name not in stated)
        rest = "; one other question is left open" if n == 1 else f"; {n} other questions are left open"
        return f"The model {said}{rest if n else ''}."
    counts = Counter(answer.lower() for answer in answers.values() if answer)
    return f"The answers are {listed([f'“{answer}” to {n}' for answer, n in counts.items()])}." if counts else ""


def facts(result: Record) -> dict[str, str]:
    """The model, the data and the counts of replies, by label, as far as the run records them."""
    about, stated = result.provenance, {}
    if about.get("model"):
        stated["Model"] = str(about["model"])
    if about.get("chat_model"):
        stated["Model that was edited"] = str(about["chat_model"])
    if about.get("data"):
        items = about.get("items")
        stated["Data"] = f"{about['data']}, {items:,} items" if isinstance(items, int) else str(about["data"])
    # A user's own provenance may use this key for anything.
    counts = about.get("replies")
    if isinstance(counts, Mapping) and counts and all(isinstance(n, int) for n in counts.values()):
        graded = "right" in counts or "wrong" in counts
        counts = dict.fromkeys(("right", "wrong", "refused") if graded else (), 0) | dict(counts)
        stated["Replies"] = ", ".join(f"{n:,} {status}" for status, n in counts.items())
    return stated
