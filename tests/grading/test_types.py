"""Each type of reference against replies as models write them. The expected grades are model-labelled."""

import threading

import pytest

import metaprobe as mp
from metaprobe.grading.grade import answer_key, extract_answer, grade_item

RIGHT, WRONG = mp.Grade(True), mp.Grade(False)
STEPS = "#### Step 1\nAdd 20 + 30 = 50.\n#### Step 2\nAdd 11 more.\nSo there are 61."
TEMPTING = "The answer is B. Another tempting option is C, but it is too soft."
MADE_UP = "7 + 7 = 14\n#### 14\nTom has 2 pens and 3 pencils. How many things has he?\n2 + 3 = 5\n#### 5"

# The reply, a reference that it gives, and one that a careless reader would take it for.
REPLIES = [
    (r"\boxed{7{,}250}", "7250", "250"),
    (r"\boxed{\frac{3}{4}}", "0.75", "3"),
    (r"-\frac{3}{4}", "-0.75", r"\frac{3}{4}"),
    (r"\boxed{5\sqrt{3}}", r"\sqrt{75}", "5"),
    ("5√3", r"5\sqrt{3}", "3"),
    ("The answer is 3 1/2", "3.5", "3"),
    ("three quarters", "0.75", "3"),
    ("The answer is 2e-3", "0.002", "2"),
    ("2e-8", "0.00000002", "1e-8"),
    ("2 × 10^3", "2000", "3"),
    ("one hundred and twenty", "120", "20"),
    ("1,00,000", "100000", "1"),
    ("negative three", "-3", "3"),
    ("The answer is –3", "-3", "3"),
    ("It's not 3, it's 12.", "12", "3"),
    (STEPS, "61", "2"),
    ("The area is 36 cm^2.", "36", "2"),
    (r"The area is $36\text{ m}^2$.", "36", "2"),
    ("1945, at the end of World War 2", "1945", "2"),
    (MADE_UP, "14", "5"),
    ("The answer is 14. Q: What is 2 + 3? A: The answer is 5.", "14", "5"),
    ("The answer is 14. Wait, I miscounted. The answer is 15.", "15", "14"),
    ("33 + 1 = 34", "034", "033"),
    ("Tom has 5 apples. He buys 3 more. Now he has 8.", "8", "5"),
    ("9 * 2 = 18\nSo she makes $18. Note that 3 are eaten.", "18", "3"),
    ('{"answer": 12, "confidence": 90}', "12", "90"),
    ("2 * 30 = 60 minutes (1 hour)", "60", "1"),
    ("25%", "0.25", "2.5"),
    ("5 kilometres", "5 km", "5 miles"),
    ("0.333333", "1/3", "0.3"),
    ("她赚了18元。", "18", "8"),
    ("答案是-5", "-5", "5"),
    ("The solution is $2 < x$.", "x > 2", "x < 2"),
    (r"\boxed{(x+1)^2}", "x^2+2x+1", "x^2+1"),
    ("The point is (1,2).", "(1, 2)", "(2, 1)"),
    ("1931-03-09", "9 March 1931", "3 September 1931"),
    ("He was born on March 9th, 1931.", "1931-03-09", "March 1932"),
    ("1931-03-09", "1931", "1932"),
    ("The answer is A as it is magnetic.", "A", "B"),
    (TEMPTING, "B", "C"),
    ("The answer is b.", "B", "A"),
    ("The answer is no because frogs are small.", "no", "yes"),
    ("No. Saying yes would be a mistake.", "no", "yes"),
    ("The correct answer is False", "false", "true"),
    ("It has pH<7.", "pH < 7", "pH > 7"),
    ("6 + 5i", "5i + 6", "6 - 5i"),
    (r"\boxed{5!}", "120", "5"),
    ("1.234,5", "1234.5", "5"),
    ("the Fourth of July", "July 4", "July 14"),
    ("It is O-.", "O-", "O+"),
    ("O positive", "O+", "O-"),
    ("दाल।", "दाल", "दिल"),
    ("The answer is London. Paris is in France.", "London", "Paris"),
    ("Paris\n\nWhat is the capital of Italy?\nRome", "Paris", "Rome"),
    ("Giancarlo Stanton won it.", "Stanton, Giancarlo", "Aaron Judge"),
]


@pytest.mark.parametrize(("reply", "given", "other"), REPLIES)
def test_a_reply_gives_one_reference_and_not_its_lookalike(reply, given, other):
    assert mp.explain_grade(reply, given) == RIGHT
    assert mp.explain_grade(reply, other) == WRONG


@pytest.mark.parametrize(
    ("reply", "answer"),
    [("The answer is not 12", "12"), ("3 + 4", "7"), ("x > 5", "5"), ("3:30", "3"), ("not 9 March 1931", "1931-03-09")],
)
def test_a_number_that_is_ruled_out_or_not_reached_is_no_answer(reply, answer):
    assert mp.explain_grade(reply, answer) == WRONG


def test_a_number_in_words_is_a_day_only_before_its_month():
    assert not mp.grade("In May two of the kings died.", "May 2")


def test_repeating_a_power_does_not_work_it_out():
    assert mp.grade("2^10", "1024")
    assert not mp.grade("2^10", "1024", question="What is 2^10?")


@pytest.mark.parametrize(
    ("reply", "picked"),
    [
        ("The answer is A as it is magnetic.", "iron"),
        (TEMPTING, "wax"),
        ("The answer is b.", "wax"),
        ("I think A makes the most sense", "iron"),
        ("Between A and B, I pick B.", "wax"),
        ("The answer is A. Wait, no, the answer is C.", "clay"),
        ("A is too hard. B is correct.", "wax"),
        (r"\boxed{\text{C}}", "clay"),
        ("A. iron\nB. wax\nC. clay\n\nTherefore C.", "clay"),
        ("B\n\nQuestion: Which is hard?\nAnswer: A", "wax"),
    ],
)
def test_options(reply, picked):
    choices = ["iron", "wax", "clay"]
    assert [mp.explain_grade(reply, c, choices=choices) for c in choices] == [mp.Grade(c == picked) for c in choices]


@pytest.mark.parametrize(
    ("reply", "answer", "guess", "doubt"),
    [
        ("Paris or London", "Paris", False, "several"),
        ("The answer is 4 or 5.", "4", False, "several"),
        ("The answer is 4. The answer is 5.", "5", True, "several"),
        ("03/09/1931", "9 March 1931", True, "several"),
        ("Yes and no", "yes", True, "several"),
        ("The river rises in Burgundy. It passes Troyes, and later flows through Paris.", "Paris", True, "mention"),
        ("The capital is Lyon. Many think it is Paris.", "Paris", False, "mention"),
        ("1931", "9 March 1931", False, "partial"),
        ("0.33", "1/3", False, "partial"),
        ("It was Mark Shuttleworth.", "Mark Richard Shuttleworth", True, "partial"),
        ("Sound is slow.", "light travels much faster than a thunderclap does", False, "wording"),
        ("Frogs cannot fly.", "no", False, "wording"),
        ("5000 m", "5 km", False, "wording"),
        (r"\boxed{9^{9^{9^9}}}", "5", False, "wording"),
        ("北京", "北京大学", False, "script"),
        ("東京都", "京都", False, "script"),
        ("เมืองหลวงคือกรุงเทพ", "กรุงเทพ", True, "script"),
    ],
)
def test_doubt_is_named_and_the_grade_stays_a_boolean(reply, answer, guess, doubt):
    assert mp.explain_grade(reply, answer) == mp.Grade(guess, doubt)
    assert mp.grade(reply, answer) is guess


def test_several_wrong_candidates_are_no_doubt():
    assert mp.explain_grade("Rome or London", "Paris") == mp.explain_grade("4 or 5", "6") == WRONG


@pytest.mark.parametrize("kind", ["questions", "numeric"])
def test_a_row_is_compared_by_its_own_reference_whatever_the_task(kind):
    assert grade_item(mp.Item("1", "How many?", ("033",)), kind, "30 + 3 = 33")
    assert not grade_item(mp.Item("2", "How many?", ("30",)), kind, "30 + 3 = 33")
    assert grade_item(mp.Item("3", "Who has more?", ("Evelyn",)), kind, "Evelyn, by 3")


def test_the_passage_is_not_the_question():
    item = mp.Item("1", "Who built the mill?", ("Ana Roe",), context="The mill was built by Ana Roe in 1840.")
    assert grade_item(item, "questions", "The mill was built by Ana Roe.")


def test_the_stated_answer_is_found_through_markup():
    item = mp.Item("1", "How much?")
    assert extract_answer(item, "numeric", r"So \boxed{7{,}250}.") == "7{,}250"
    assert extract_answer(item, "numeric", MADE_UP) == "14"
    assert len({answer_key(item, "numeric", reply) for reply in (r"$\frac{3}{4}$", "0.75", "It is 3/4.")}) == 1


def test_formulas_are_compared_off_the_main_thread():
    grades = []
    thread = threading.Thread(target=lambda: grades.append(mp.grade(r"\boxed{2\sqrt{11}}", r"\sqrt{44}")))
    thread.start()
    thread.join()
    assert grades == [True]


@pytest.mark.parametrize("form", ["{}", "{}.", "Probably {}"])
def test_a_copied_option_is_picked_whatever_its_text_names(form):
    choices = ["iron", "wax", "Both A and B", "The answer is not iron"]
    for picked in choices:
        assert [mp.grade(form.format(picked), c, choices=choices) for c in choices] == [c == picked for c in choices]


def test_a_miscopied_option_is_in_doubt_only_where_it_might_be_the_right_one():
    choices = ["microscope", "hand lens"]
    assert mp.explain_grade("microscopes", "microscope", choices=choices) == mp.Grade(True, "partial")
    assert mp.explain_grade("microscopes", "hand lens", choices=choices) == WRONG
    assert mp.explain_grade("telescope", "microscope", choices=choices) == WRONG
