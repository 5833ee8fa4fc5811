"""Grading against a reference that is a name, a phrase or a date."""

import re
from collections.abc import Sequence
from itertools import pairwise

import regex

from metaprobe.data.words import LEAD_IN, UNSPACED, Span, denied, words
from metaprobe.grading.commitment import Commitment, commitment
from metaprobe.grading.countries import country_code
from metaprobe.grading.dates import Date, compare_dates, dates
from metaprobe.grading.extraction import answer_span
from metaprobe.grading.matching import assertions
from metaprobe.grading.mentions import readings
from metaprobe.grading.outcome import RIGHT, WRONG, Grade, agreed, best
from metaprobe.grading.overlap import grade_overlap

_SHORT = 25  # words; a longer reply may hold part of a reference that is no country
_UNSPACED = regex.compile(f"[{UNSPACED}]")
# Such a script shows where a word ends only at punctuation, or at a word like "is".
_JOINS = regex.compile(rf"[[{UNSPACED}]--[是为為在于於的了叫はがでだ]]", regex.VERSION1)
_ENDS_ON_NAME = re.compile(r"\b(?:is|was|it['’]s) (?:the )?([A-Z]\w+(?: [A-Z]\w+){0,3})\W*$")
_OPENER = re.compile(r"(?i)\W*(?:sure|certainly|of course|great|okay|well|let me|let['’]s)\b[^.!\n]{0,30}\W*$")


def _opening(said: Commitment, question: str) -> Span:
    """Up to the end of the first sentence that says something new, and of any list that it opens."""
    asked = {word.key for word in words(question)}
    for start, end in said.sentences:
        sentence = said.text[start:end].strip()
        heading = sentence.startswith("#") or sentence.endswith((":", "?")) or _OPENER.match(sentence)
        if not heading and any(word.key not in asked and word.key != "1" for word in words(sentence)):
            return 0, end
    return 0, len(said.text)


def _inside(spans: Sequence[Span], part: Span) -> list[Span]:
    return [span for span in spans if part[0] <= span[0] < part[1]]


def _answer_in(sentence: str, question: str) -> str:
    span = answer_span(question, sentence.strip())
    return sentence.strip()[slice(*span)] if span else ""


def _names_another(sentence: str, question: str) -> bool:
    """Whether the sentence is a bare answer, or ends on a name after "is"."""
    every = words(sentence)
    new = [word for word in every if word.key not in LEAD_IN and not denied(sentence, (word.start, word.end))]
    is_name = _answer_in(sentence, question).istitle()
    bare = bool(new) and (len(new) <= 4 if is_name else len(new) <= 2 and len(every) < 5)
    named = _ENDS_ON_NAME.search(sentence)
    return bare or (named is not None and named[1] not in question)


def _placed(said: Commitment, asserted: Sequence[Span], listed: Sequence[Span], question: str) -> Grade:
    """The grade of a reply that names the reference, by where it does."""

    def within(part: Span) -> Grade:
        if _inside(asserted, part):
            return RIGHT
        return Grade(False, "several") if _inside(listed, part) else WRONG

    if said.marked and all(_answer_in(said.text[slice(*part)], question) for part in said.marked):
        grade = agreed([within(part) for part in said.marked])
        bare = _names_another(said.text[slice(*said.marked[0])], question)
        return Grade(bool(asserted), "mention") if grade == WRONG and not bare else grade
    opening = _opening(said, question)
    parts = [opening, *said.reply.bold[:1], *(part for part in said.sentences[-1:] if said.concludes(part))]
    if (grade := best(map(within, parts))) != WRONG:
        return grade
    return Grade(bool(asserted) and not _names_another(said.text[slice(*opening)], question), "mention")


def _unsplit(text: str, span: Span) -> bool:
    """Whether the span may be part of a longer word, as 京都 (Kyoto) is of 東京都 (Tokyo)."""
    edges = ((span[0], span[0] - 1), (span[1] - 1, span[1]))
    return any(_JOINS.match(text[a]) and 0 <= b < len(text) and _JOINS.match(text[b]) for a, b in edges)


def grade_text(response: str, answers: Sequence[str], question: str) -> Grade:
    said = commitment(response)
    forms = list(dict.fromkeys(reading for answer in answers for reading in readings(answer)))
    asserted, listed = assertions(said.text, forms, question)
    if asserted or listed:
        grade = _placed(said, asserted, listed, question)
        named = [said.text[slice(*span)] for span in asserted]
        if grade and all(_UNSPACED.search(name) and not any(form in name for form in forms) for name in named):
            return Grade(False, "script")  # some of the reference's characters, as 北京 is of 北京大学
        if grade and all(_unsplit(said.text, span) for span in asserted):
            # A reply that is hardly longer than the reference is more likely another word than a sentence.
            return Grade(len(words(said.text)) > len(words(named[0])) + 2, "script")
        return grade
    if any(map(country_code, answers)) and len(words(said.text)) <= _SHORT:
        return WRONG  # every name of a country is listed
    sentence = said.text[slice(*(said.marked[0] if said.marked else _opening(said, question)))]
    return grade_overlap(sentence, _answer_in(sentence, question), forms, question)


def grade_date(response: str, accepted: Sequence[Date], question: str) -> Grade:
    said = commitment(response)
    found = list(dates(said.text))
    for year in re.finditer(r"(?<![\d.,])\d{4}(?![\d,]\d)", said.text):
        if not any(date.span[0] <= year.start() < date.span[1] for date in found):
            found.append(Date(year.span(), [{"year": int(year[0])}]))
    if re.search(r"\b(?:what|which) year\b", question, re.IGNORECASE):
        years = [[{"year": one["year"]} for one in date.readings if "year" in one] for date in accepted]
        accepted = [Date(date.span, year or date.readings) for date, year in zip(accepted, years, strict=True)]
    grades = {date.span: best(compare_dates(date, one) for one in accepted) for date in found}
    grades = {span: grade for span, grade in sorted(grades.items()) if not denied(said.text, span)}
    if not (asserted := [span for span, grade in grades.items() if grade]):
        return best(grades.values())
    spans = list(grades)
    alternatives = [
        span
        for pair in pairwise(spans)
        if re.fullmatch(r",? or (?:on |in )?", said.text[pair[0][1] : pair[1][0]]) and not set(pair) <= set(asserted)
        for span in pair
    ]
    listed = [span for span in asserted if span in alternatives]
    grade = _placed(said, [span for span in asserted if span not in listed], listed, question)
    return best(grades[span] for span in asserted) if grade == RIGHT else grade
