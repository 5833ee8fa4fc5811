"""Grading against a reference that is a number or a formula."""

import re
from fractions import Fraction

from metaprobe.data.words import LEAD_IN, Span, denied, word_set, words
from metaprobe.grading.commitment import commitment
from metaprobe.grading.final_number import stated_numbers
from metaprobe.grading.mathematics import formulas, is_formula, same_formula
from metaprobe.grading.outcome import RIGHT, WRONG, Grade, agreed, best, offered
from metaprobe.grading.quantities import Quantity, evaluated, quantities

_ROUGHLY = LEAD_IN | word_set("about around approximately roughly nearly circa c ad")
_SPELLINGS = (  # of each unit, without a final "s"
    "mm millimeter millimetre|cm centimeter centimetre|m meter metre|km kilometer kilometre|inch inche|ft foot feet"
    "|yd yard|mi mile|mg milligram|g gram|kg kilogram kilo|oz ounce|ml milliliter millilitre|l liter litre|gallon"
    "|sec second|min minute|hr hour|day|week|month|year|°c celsiu|°f fahrenheit|bc bce|ad ce|cent|dollar"
)
_UNITS = {name: unit for unit in _SPELLINGS.split("|") for name in unit.split()}
_EXACT_DECIMALS = 6  # as in Math-Verify


def as_quantity(answer: str) -> Quantity | None:
    """The reference as one number, with or without a unit. A title such as "12 Angry Men" is none."""
    found = quantities(answer)
    if len(found) != 1:
        return None
    before, after = answer[: found[0].span[0]], answer[found[0].span[1] :]
    is_unit = re.fullmatch(r"[%°\s]*(?:[a-z/²³^\d-]+ ?){0,2}(?:BCE?|AD|CE|[CFK])?\.?", after)
    is_number = is_unit and not re.search("[=<>≤≥≠]", before) and all(word.key in _ROUGHLY for word in words(before))
    return quantity if is_number and (quantity := evaluated(found[0])).value is not None else None


def _decimals(quantity: Quantity) -> int:
    return len(match[1]) if (match := re.fullmatch(r"-?[\d,]*\.(\d+)", quantity.written)) else 0


def _compare(said: Quantity, wanted: Quantity) -> Grade:
    assert wanted.value is not None
    if said.value is None:
        same = same_formula(said.written, str(wanted.value))
        return Grade(False, "wording") if same is None else Grade(same)
    units = [_UNITS.get(quantity.unit.removesuffix("s")) for quantity in (said, wanted)]
    if None not in units and units[0] != units[1]:  # we convert nothing
        return WRONG if said.value == wanted.value else Grade(False, "wording")
    shares = [q.value / 100 if q.unit == "%" else q.value for q in (said, wanted) if q.value is not None]
    if said.value == wanted.value or shares[0] == shares[1]:
        return RIGHT
    if re.search(r"(?:illion|thousand)$", said.written) and said.value in (wanted.value * 1000**n for n in (1, 2, 3)):
        return Grade(True, "partial")  # the question may count in millions
    gap = abs(said.value - wanted.value)
    for short, other in ((said, wanted), (wanted, said)):
        places = _decimals(short)
        if places > 1 and 2 * gap <= Fraction(1, 10**places) and 50 * gap < abs(wanted.value):
            # 0.333333 is 1/3, but 0.33 may be too rough an answer.
            return RIGHT if places >= _EXACT_DECIMALS and not _decimals(other) else Grade(False, "partial")
    return WRONG


def grade_number(response: str, accepted: list[Quantity], question: str) -> Grade:
    def graded(said: Quantity) -> Grade:
        return best(_compare(said, wanted) for wanted in accepted)

    stated = stated_numbers(response, question)
    if stated.offered:
        return offered([graded(said).right for said in stated.candidates])
    # A year is no rival to a count, nor a count to a year.
    years = {wanted.is_year for wanted in accepted}
    mentioned = [said for said in stated.mentioned if said.value is not None]
    candidates = [said for said in stated.candidates if said.is_year in years]
    grade = agreed([graded(said) for said in candidates or stated.candidates])
    if not stated.in_prose:
        return grade
    if grade.doubt == "several":
        return Grade(True, "several")
    return Grade(True, "mention") if not grade and any(map(graded, mentioned)) else grade


def _stated_formulas(response: str) -> list[str]:
    said = commitment(response)
    text = said.text

    def within(part: Span) -> list[str]:
        if part in said.reply.boxed or is_formula(text[slice(*part)].strip().rstrip(".")):
            return [text[slice(*part)].strip().rstrip(".")]
        spans = [(part[0] + start, part[0] + end) for start, end in formulas(text[slice(*part)])]
        found = [text[slice(*span)] for span in spans if not denied(text, span)]
        return [formula for formula in found if is_formula(formula) or re.search(r"\d", formula)]

    if marked := [found[0] for part in said.marked if (found := within(part))]:
        return marked
    body = [part for part in said.sentences if within(part)]
    body = [part for part in body if said.concludes(part)] or [p for p in body if not said.comments(p)] or body
    if not body:
        return []
    # Only a reply that works towards its answer is sure to end with it.
    found = within(body[-1])[::-1] if said.concludes(body[-1]) else [*within(body[-1])[::-1], within(body[0])[0]]
    return [formula for formula in found if is_formula(formula)] or found


def grade_formula(response: str, accepted: list[str]) -> Grade:
    def graded(formula: str) -> Grade:
        same = [same_formula(formula, wanted) for wanted in accepted]
        return RIGHT if any(same) else Grade(False, "wording") if None in same else WRONG

    return agreed([graded(formula) for formula in _stated_formulas(response)[:4]])
