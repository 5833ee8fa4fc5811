import random
import subprocess
import sys
from dataclasses import replace

import pytest

import metaprobe as mp
from metaprobe.data.grouping import group_numbers

NAMES = [first + second for first in ("Ba", "Ke", "Lu", "Mo", "Ni", "Ro") for second in ("foki", "dara", "meno", "su")]


def task_of(texts, kind="questions"):
    return mp.Task("t", kind, [mp.Item(str(index), text, ("x",)) for index, text in enumerate(texts)])


def unmarked(task):
    return replace(task, items=tuple(replace(item, subject=None) for item in task))


def subjects(task):
    return [item.subject for item in mp.find_subjects(task)]


@pytest.mark.parametrize("name", ["facts", "cities", "regions", "airports", "elements"])
def test_bundled_subjects_are_recovered(name):
    task = mp.read_task(name)
    assert subjects(unmarked(task)) == [item.subject for item in task]


@pytest.mark.parametrize("case", [str, str.lower])
def test_many_frames_in_one_file(case):
    frames = [
        "What colour is {} today?",
        "In which country is the city of {}?",
        "What is {}'s occupation?",
        "What is {} the capital of?",
        "What is the capital of {}?",
        "Who directed {}?",
        "{} is in which country?",
        "In what city was {} born?",
    ]
    spans = [*NAMES, "La Paz", "St. John's Wood", "Once upon a Time, in Rome", "Rio (film)", "sea otter"]
    pairs = [(case(frame.format(span)), case(span)) for frame in frames for span in spans]
    assert subjects(task_of(text for text, _ in pairs)) == [span for _, span in pairs]


def test_a_shared_first_or_last_name_stays_in_the_subject():
    spans = [f"John {name} Smith" for name in NAMES]
    assert subjects(task_of(f"Where was {span} born?" for span in spans)) == spans


def test_quotes_around_a_slot_are_left_out():
    assert subjects(task_of(f'Who wrote "The {name}"?' for name in NAMES)) == [f"The {name}" for name in NAMES]


def test_a_script_without_spaces():
    places = ["法国", "日本", "澳大利亚", "巴西", "埃及", "加拿大"]
    assert subjects(task_of(f"{place}的首都是哪里？" for place in places)) == places


def test_free_text_gives_a_quotation_then_a_name_then_a_word():
    expected = {
        "Which Beatles album ends with 'A Day in the Life'?": "A Day in the Life",
        '"The series ""Mad Men"" is set in which city?"': "Mad Men",
        "The Bank of England stands in which British city?": "Bank of England",
        "Who commanded Apollo 11 in July?": "Apollo 11",
        "Name Microsoft's first console.": "Microsoft",
        "How many legs does a spider have?": "spider",
    }
    task = mp.find_subjects(task_of(expected))
    assert {item.text: item.subject for item in task} == expected
    (note,) = task.notes
    assert all(part in note for part in ("2 from a quotation", "3 from a name", "1 from the last", "'subject'"))


def test_too_few_spans_add_none():
    task = task_of(["why is the sky blue", "how do bees make honey", "Who was Ada Lovelace?"])
    result = mp.find_subjects(task)
    assert result.items == task.items
    assert "only 1 of 3" in result.notes[0] and "map of layers and positions" in result.notes[0]


def test_given_subjects_stay():
    task = task_of(f"What colour is {name} today?" for name in NAMES)
    task = replace(task, items=[replace(task[0], subject="colour"), *task.items[1:]])
    assert subjects(task) == ["colour", *NAMES[1:]]
    assert "kept the 1 given" in mp.find_subjects(task).notes[0]


@pytest.mark.parametrize(
    "task",
    [
        mp.read_task("facts"),
        unmarked(mp.read_task("statements")),
        unmarked(mp.read_task("arithmetic")),
        task_of((f"{name} has 3 pears and buys two more. How many has {name}?" for name in NAMES), "numeric"),
    ],
    ids=["marked", "statements", "sums", "word problems"],
)
def test_unchanged(task):
    assert mp.find_subjects(task) is task


def test_a_numeric_answer_about_an_entity_is_no_sum():
    assert subjects(task_of((f"How many people lived in {name} in 1990?" for name in NAMES), "numeric")) == NAMES


def test_neither_order_nor_answers_count():
    task = unmarked(mp.read_task("skills"))
    shuffled = [replace(item, answers=("other",)) for item in random.Random(0).sample(list(task), len(task))]
    first, second = mp.find_subjects(task), mp.find_subjects(replace(task, items=shuffled))
    assert {item.id: item.subject for item in first} == {item.id: item.subject for item in second}
    assert first.notes == second.notes


def test_a_common_span_is_no_subject():
    texts = [f"{'Now, ' * index}did {name} ever meet 'the king' in New York?" for index, name in enumerate(NAMES)]
    task = mp.find_subjects(task_of(texts))
    assert len(set(group_numbers(task.items))) == len(NAMES)


def test_replies_to_one_question_count_once():
    assert subjects(task_of([f"Who directed {name}?" for name in NAMES[:4]] * 10)) == NAMES[:4] * 10


def test_one_wording_with_many_choices_adds_none():
    task = task_of([*(f"Who directed {name}?" for name in NAMES), *["Which is true?"] * 10])
    task = replace(task, kind="choices", items=[replace(item, choices=("x", item.id)) for item in task])
    assert not any(subjects(task))


def test_the_users_groups_are_not_joined():
    frames = ("Who directed {}?", "Who wrote {}?", "Who scored {}?")
    task = task_of(frame.format(name) for frame in frames for name in NAMES)
    task = replace(task, items=[replace(item, group=item.text.split()[1]) for item in task])
    result = mp.find_subjects(task)
    assert result.items == task.items and "join the file's groups" in result.notes[0]


@pytest.mark.parametrize("text", ["?", ".", "'s", '""', " \n a \n ", "WHO IS IT?", "'" * 5000, "A " * 5000], ids=len)
def test_an_odd_question_gets_a_part_of_itself(text):
    item = mp.find_subjects(task_of([*(f"Who directed {name}?" for name in NAMES), text]))[-1]
    assert item.subject.strip() and item.subject in text


def test_no_heavy_import():
    code = "import sys, metaprobe.data.subjects; sys.exit(bool({'numpy', 'torch', 'pandas'} & set(sys.modules)))"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0


def test_an_accent_that_is_saved_apart_from_its_letter_cuts_no_name():
    name = "Doe\u0308 Nu\u0308fo\u0308-Tac\u0327do\u0302ta\u0308"
    (item,) = mp.find_subjects(mp.read_task([mp.Item("1", f"Where was {name} born?", ("Oslo",))]))
    assert item.subject == name
