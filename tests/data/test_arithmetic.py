import re
from collections import Counter
from itertools import accumulate

from metaprobe.data import bundled
from metaprobe.data.bundled import arithmetic
from metaprobe.grading.grade import grade_item


def test_worked_steps():
    assert arithmetic.worked((23, 48, -17, 6)) == "23 + 48 = 71\n71 - 17 = 54\n54 + 6 = 60"


def test_problems_are_distinct_graded_and_right():
    task = bundled.load("arithmetic")
    assert task.kind == "numeric" and len({item.text for item in task}) == 400
    wide = Counter()
    for item in task:
        assert re.fullmatch(r"What is \d\d?( [+-] \d\d?){3}\?", item.text)
        terms = [int(term) for term in re.findall(r"[+-]?\d+", item.text.replace(" ", ""))]
        assert item.answers == (str(sum(terms)),)
        assert min(accumulate(terms)) >= 0
        assert grade_item(item, "numeric", arithmetic.worked(terms))
        wide[sum(abs(term) > 9 for term in terms)] += 1
    assert wide == dict.fromkeys(range(5), 80)
