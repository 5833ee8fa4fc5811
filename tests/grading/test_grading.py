import random
from dataclasses import replace

import pytest

from metaprobe.data import bundled
from metaprobe.data.bundled.tables import country_names, read_table
from metaprobe.data.items import Item, Task
from metaprobe.errors import InputError
from metaprobe.grading.grade import answer_key, extract_answer, grade, grade_item, long_answers_warning

CITY = Item("city", "In which country is the city of Cusco?", ("Peru",))
SUM = Item("sum", "What is 23 + 48 - 17 + 6?", ("60",))
WATER = Item("water", "What do fish need?", ("salt water",), ("water", "salt water", "vitamin A", "a dry cave"))


@pytest.mark.parametrize(
    ("reply", "answer"),
    [
        ("It is in **PERU**.", "Peru"),
        ("I'm not sure, but maybe Peru", "Peru"),
        ("Peru, I think", "Peru"),
        ("Peru, not Chile", "Peru"),
        ("Not Chile but Peru", "Peru"),
        ("Peru. It borders Chile and Bolivia.", "Peru"),
        ("Cusco, Cusco Region, Peru", "Peru"),
        ("Atlanta, Georgia, USA", "United States"),
        ("the U.S.", "US"),
        ("Turkiye", "Turkey"),
        ("Cote d’Ivoire", "Ivory Coast"),
        ("Guinea", "Guinea"),
        ("Trinidad and Tobago", "Trinidad and Tobago"),
        ("Paris, France", "Paris"),
        ("Paris, the capital, on the Seine", "Paris"),
        ("Sao Paulo", "São Paulo"),
        ("Beatles", "The Beatles"),
        ("It was The Who.", "The Who"),
        ("John Fitzgerald Kennedy", "John Kennedy"),
        ("I think it's Kennedy", "John F. Kennedy"),
        ("Fyodor Dostoevsky", "Fyodor Dostoyevsky"),
        ("The longest is the River Nile.", "Nile River"),
        ("Everest", "Mount Everest"),
        ("Spiderman", "Spider-Man"),
        ("aluminium", "aluminum"),
        ("sulphur", "sulfur"),
        ("cherries", "cherry"),
        ("World War 2", "World War II"),
        ("green, red and blue", "Red, Blue and Green"),
        ("Gannet", "(Northern) Gannet"),
        ("There are four.", "4"),
        ("twenty-one", "21"),
        ("one thousand two hundred", "1200"),
        ("1,000", "1000.0"),
        ("2.5 million", "2,500,000"),
        ("July 4, 1776", "4 July 1776"),
        ("Nine", "nine years"),
        ("K", "K"),
        ("The symbol is I.", "I"),
        ("I think it's W", "W"),
        ("As", "As"),
        ("No, it is not.", "no"),
        ("首都是北京。", "北京"),
        ("C++", "C++"),
    ],
)
def test_right(reply, answer):
    assert grade(reply, [answer])


@pytest.mark.parametrize(
    ("reply", "answer"),
    [
        ("", "Peru"),
        ("Nigeria", "Niger"),
        ("Niger", "Nigeria"),
        ("Papua New Guinea", "Guinea"),
        ("Guinea", "Papua New Guinea"),
        ("Northern Ireland", "Ireland"),
        ("New South Wales", "Wales"),
        ("New York", "York"),
        ("York", "New York"),
        ("South Carolina", "North Carolina"),
        ("Mexico", "Gulf of Mexico"),
        ("Kenya", "Mount Kenya"),
        ("Victoria Falls", "Lake Victoria"),
        ("Atlantic Ocean", "Pacific Ocean"),
        ("Ocean", "Pacific Ocean"),
        ("John", "John Lennon"),
        ("Julian Lennon", "John Lennon"),
        ("John Smith and Julian Lennon", "John Lennon"),
        ("Henry VII", "Henry VIII"),
        ("Elizabeth II", "Elizabeth I"),
        ("World War", "World War II"),
        ("vitamin C", "vitamin A"),
        ("sodium sulfite", "sodium sulfate"),
        ("Sodium Sulfite", "Sodium Sulfate"),
        ("Manet", "Monet"),
        ("42", "4"),
        ("4", "42"),
        ("4.5", "4"),
        ("-4", "4"),
        ("4,000", "4"),
        ("twenty-four", "4"),
        ("3/4", "4"),
        ("I don't know which one", "1"),
        ("July 5, 1776", "4 July 1776"),
        ("It is not Paris.", "Paris"),
        ("It isn't in Peru", "Peru"),
        ("I don't think it's Peru", "Peru"),
        ("Lyon rather than Paris", "Paris"),
        ("Please tell us more", "US"),
        ("I don't know", "I"),
        ("Sorry, I do not know.", "I"),
        ("As far as I know, Ar", "As"),
        ("No idea", "No"),
        ("It has no symbol", "No"),
        ("Kr", "K"),
        ("C++", "C"),
        ("Chile or Peru", "Peru"),
        ("Peru, Chile", "Peru"),
        ("Chile. Peru is further north.", "Peru"),
        ("Georgia, USA", "Georgia"),
        ("Paris or London", "Paris"),
        ("It is either London or Paris.", "Paris"),
        ("Paris, London, Rome", "Paris"),
        ("London, Paris, Rome and Berlin", "Paris"),
        ("It could be London, Rome, Paris, or Berlin.", "Paris"),
        ("A. London\nB. Paris\nC. Rome", "Paris"),
        ("A, B, C, D", "B"),
        ("1, 2, 3, 4, 5", "4"),
        ("red and blue", "Red, Blue and Green"),
    ],
)
def test_wrong(reply, answer):
    assert not grade(reply, [answer])


@pytest.mark.slow
def test_no_country_passes_for_another():
    names = country_names()
    # Every pair at once: a reply must match its own country, and none of the names of all the others.
    for code, own in names.items():
        others = [name for other in names if other != code for name in names[other]]
        for name in own:
            assert grade(f"It is in {name}.", own[0]), name
            assert not grade(f"It is in {name}.", [*others, "England", "Scotland", "Wales"]), name


@pytest.mark.slow
@pytest.mark.parametrize("column", ["symbol", "number", "name"])
def test_no_element_passes_for_another(column):
    values = [row[column] for row in read_table("elements")]
    for value in values:
        others = [other for other in values if other != value]
        for reply in (value, f"I think it's {value}."):
            assert grade(reply, value), reply
            assert not grade(reply, others), reply


def test_every_bundled_alias_is_right_and_repeating_the_question_is_not():
    for item in (item for name in ("cities", "regions", "airports", "elements") for item in bundled.load(name)):
        assert all(grade_item(item, "questions", answer) for answer in item.answers), item
        assert not grade_item(item, "questions", f"{item.text} I don't know."), item


@pytest.mark.parametrize("side", ["north", "south"])
def test_an_alternative_that_the_question_offers_is_an_answer(side):
    question = "Is Lille in the north or the south?"
    for gold in ("north", "south"):
        assert grade(f"It is in the {side}.", [gold], question=question) == (gold == side)
    assert not grade("It is in the north or the south.", [side], question=question)


def test_the_question_tells_an_answer_from_an_echo():
    question = "What is the capital of Luxembourg?"
    assert not grade("The capital of Luxembourg is Metz.", "Luxembourg", question=question)
    assert grade("The capital of Luxembourg is Luxembourg.", "Luxembourg", question=question)
    assert not grade_item(CITY, "questions", "It is in Chile, near the border with Peru.")
    assert not grade_item(replace(CITY, answers=("UK", "England")), "questions", "It is in France, facing England.")


@pytest.mark.parametrize(
    ("reply", "option"),
    [
        ("B", 2),
        ("(b)", 2),
        ("B. salt water", 2),
        ("Salt water.", 2),
        ("water", 1),
        ("A", 1),
        ("A dry cave", 4),
        ("Vitamin A", 3),
        ("C. vitamin A", 3),
        ("I think the answer is B, because A is too fresh.", 2),
        ("A is tempting.\nAnswer: **D**", 4),
        ("B. salt water\n\nPlain water would harm them.", 2),
        ("The answer is B. Option A is too fresh.", 2),
        ("Not A, but B", 2),
        ("A. salt water", None),
        ("A or B", None),
        ("A, B, C, D", None),
        ("A. water\nB. salt water\nC. vitamin A\nD. a dry cave", None),
        ("A. water B. salt water C. vitamin A D. a dry cave", None),
        ("salt water, water, vitamin A, a dry cave", None),
        ("salt water. water. vitamin A. a dry cave.", None),
        ("A fish needs many things", None),
        ("E", None),
        ("", None),
    ],
)
def test_choices(reply, option):
    right = [n for n, choice in enumerate(WATER.choices, 1) if grade(reply, choice, choices=WATER.choices)]
    assert right == ([option] if option else [])


def test_choices_that_differ_only_in_signs_or_case():
    for choices in (["x + y", "x - y"], ["Tt", "TT", "tt"], ["<", ">"], ["-2", "2"]):
        for picked, reply in enumerate(choices):
            for form in (reply, f"{'ABC'[picked]}. {reply}"):
                assert [grade(form, choice, choices=choices) for choice in choices] == [c == reply for c in choices]


@pytest.mark.parametrize(
    ("reply", "answer", "right"),
    [
        ("23 + 48 = 71\n71 - 17 = 54\n54 + 6 = 60", "60", True),
        ("23 + 48 = 71\n71 - 17 = 54\n54 + 6 = 60", "54", False),
        ("She pays $1,000.", "1000.0", True),
        ("1000.00", "1,000", True),
        ("3 - 8 = -5", "-5", True),
        ("3 - 8 = -5", "5", False),
        ("8-5", "-5", False),
        ("The answer is 12 apples for 3 days.", "12", True),
        ("The answer is 3 + 4 = 7.", "7", True),
        ("So \\boxed{18}, after 2 steps", "18", True),
        ("It is 60, in three steps", "60", True),
        ("sixty", "60", True),
        ("1/2", "2", False),
        ("1/2", "0.5", True),
        ("0.5", "1/2", True),
        ("I don't know", "0", False),
    ],
)
def test_numeric(reply, answer, right):
    assert grade_item(replace(SUM, answers=(answer,)), "numeric", reply) is right


@pytest.mark.parametrize(
    ("reply", "verdict"),
    [
        ("True.", True),
        ("That is not true", False),
        ("No, it is false", False),
        ("No idea", None),
        ("true or false", None),
    ],
)
def test_statements(reply, verdict):
    right = [label for label in (True, False) if grade_item(Item("s", "Ice is hot.", label=label), "statements", reply)]
    assert right == ([] if verdict is None else [verdict])


@pytest.mark.parametrize(
    ("question", "reply", "stated"),
    [
        (CITY.text, " Peru.\n", "Peru"),
        (CITY.text, "I think it's Peru", "Peru"),
        (CITY.text, "I’m not sure, but maybe Costa Rica?", "Costa Rica"),
        (CITY.text, "Peru, I think.", "Peru"),
        (CITY.text, "The city of Cusco is located in the United States, near Ohio.", "United States"),
        (CITY.text, "Cusco is a city in Peru. It is high up.", "Peru"),
        (CITY.text, "Peru is the country where Cusco is.", "Peru"),
        (CITY.text, "Let me see.\nAnswer: **Bosnia and Herzegovina** (probably)", "Bosnia and Herzegovina"),
        (CITY.text, "US", "US"),
        (CITY.text, "Cusco is in Peru, South America.", "Peru"),
        (CITY.text, "It's hard to say, but probably Peru.", "Peru"),
        (CITY.text, "I don't know much about it, but Cusco is in Peru.", "Peru"),
        (CITY.text, "I am not sure what you mean.", "I am not sure what you mean."),
        (CITY.text, "Peru, but I'm not sure. Sorry.", "Peru"),
        (CITY.text, "It is in the US.", "US"),
        (CITY.text, "I don't know.", "I don't know."),
        (CITY.text, "Cusco is located in", "Cusco is located in"),
        (CITY.text, " ... ", "..."),
        ("Who hosted the quiz in 1990?", "The host of the quiz show in 1990 was Ann Lee.", "Ann Lee"),
        ("Which film made her famous?", 'She became famous through the film "I Am Here".', "I Am Here"),
        ("Which force slows a sledge?", "Frictional force.", "Frictional force"),
        ("Which lake is largest?", "It is Lake Victoria.", "Lake Victoria"),
        ("Who wrote Matilda?", "Matilda was written by R. Dahl, a Welshman.", "R. Dahl"),
        ("Which is larger, Mars or Venus?", "Venus is larger.", "Venus"),
        ("What is the chemical symbol of arsenic?", "The chemical symbol of arsenic is As.", "As"),
        ("When did it open?", "It opened in May 1932.", "May 1932"),
        ("Who played the Fresh Prince?", "Will Smith", "Will Smith"),
    ],
)
def test_extracts_the_stated_answer(question, reply, stated):
    assert extract_answer(Item("q", question), "questions", reply) == stated


def test_extracts_numbers_and_options():
    assert extract_answer(SUM, "numeric", "500 + 500 = 1,000.") == "1,000"
    assert extract_answer(WATER, "choices", "I pick salt water.") == "salt water"
    assert extract_answer(WATER, "choices", "B. salt water") == "B"


@pytest.mark.parametrize(
    ("item", "kind", "clusters"),
    [
        (
            CITY,
            "questions",
            [["the USA", "I think it's the United States.", "U.S."], ["Niger"], ["Nigeria", "nigeria"]],
        ),
        (SUM, "numeric", [["1,000", "999 + 1 = 1000.0"], ["100"], ["-100"]]),
        (WATER, "choices", [["B", "Salt water", "B. salt water"], ["A", "water"]]),
    ],
)
def test_equal_answers_share_a_key(item, kind, clusters):
    found = [{answer_key(item, kind, reply) for reply in cluster} for cluster in clusters]
    assert [len(keys) for keys in found] == [1] * len(clusters)
    assert len(set.union(*found)) == len(clusters)


@pytest.mark.slow
def test_any_reply_gives_a_substring_that_ignores_the_reference():
    rng = random.Random(0)
    parts = ["Peru", "A", "B.", "I", "is", "not", "or", "the", "answer:", "1,000", "-", "/", "0", "(", ")", "\n", "?"]
    parts += [".", ",", "water", "İß", "é", "北", "one", "million", "$", "'", "*", "true", "####", "²", "٣", "=", "in"]
    for _ in range(1500):
        reply = "".join(rng.choice(parts) + rng.choice(("", " ")) for _ in range(rng.randrange(8)))
        for item, kind in ((CITY, "questions"), (SUM, "numeric"), (WATER, "choices"), (CITY, "statements")):
            stated = extract_answer(item, kind, reply)
            assert stated in reply and bool(stated) == bool(reply.strip()), reply
            assert stated == extract_answer(replace(item, answers=("water", "1000"), label=True), kind, reply)
            assert isinstance(grade_item(item, kind, reply), bool)
        if reply.strip():
            assert grade(reply, reply), reply


def test_warns_only_when_items_lack_a_short_answer():
    long = Item("long", "Why?", ("Because the air scatters blue light more than red",))
    assert "1 of 2 items" in long_answers_warning(Task("t", "questions", [long, CITY]))
    assert long_answers_warning(Task("t", "questions", [replace(long, answers=(*long.answers, "scattering"))])) is None
    assert long_answers_warning(Task("t", "choices", [long])) is None
    assert long_answers_warning(bundled.load("facts")) is None


@pytest.mark.parametrize(
    ("response", "answers", "choices", "message"),
    [
        ("Peru", [" "], (), "no reference answer"),
        (None, ["Peru"], (), "as a string"),
        ("4", 4, (), "as a string"),
        ("A", ["Peru"], ("Chile", "Cuba"), "not among the choices"),
    ],
)
def test_bad_input(response, answers, choices, message):
    with pytest.raises(InputError, match=message):
        grade(response, answers, choices=choices)
