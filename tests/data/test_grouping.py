import hashlib
import random
import unicodedata
from dataclasses import replace

import pytest

import metaprobe as mp
from metaprobe.data.grouping import fingerprints, folds_of_kin, group_numbers, passage_warnings, split, unseen
from metaprobe.stats.splits import assign_folds

TYPED = 'Who\'s at the "café" gate - Zoë or the fifth man...'
TYPESET = {
    "'": "’‘ʼ′´＇",
    '"': "“”„«»″",
    "-": "‐‑‒–—−",
    " ": ["\u00a0", "\u202f", "\u3000", " \u200b", "\u200e "],
    "a": ["ａ", "a\u00ad", "a\u200d", "a\ufeff", "a\u2060", "a\ufe0f"],
    "fi": ["ﬁ"],
    "...": ["…", "？"],
}


def typeset(text, rng):
    for typed, forms in TYPESET.items():
        text = text.replace(typed, rng.choice([typed, *forms]))
    return unicodedata.normalize(rng.choice(["NFC", "NFD"]), text)


def released_hash(key):
    return f"{int.from_bytes(hashlib.sha256(repr((key,)).encode()).digest()[:8]) >> 1:016x}"


def numbered(**fields):
    return [
        mp.Item(str(i), **{"text": f"Question {i}?"} | dict(zip(fields, row, strict=True)))
        for i, row in enumerate(zip(*fields.values(), strict=True))
    ]


@pytest.mark.parametrize("field", ["text", "subject", "context"])
def test_typography_parts_no_group_and_other_words_do(field):
    rng = random.Random(0)
    texts = [TYPED, *(typeset(TYPED, rng) for _ in range(200)), TYPED.replace("é", "e"), TYPED.replace("-", "+")]
    items = numbered(**{field: texts})
    assert len(set(texts)) > 190 and group_numbers(items).tolist() == [0] * 201 + [1, 2]
    assert unseen(items[1:2], fingerprints([items[2], items[-1]])) == [False]


def test_typography_in_choices_and_earlier_turns_parts_no_group():
    choices = [("'tis", "a"), ("a", "’tis")]  # the curly one sorts last
    histories = [[{"role": "user", "content": text}] for text in ("Who's there?", "Who’s there?", "Me")]
    assert group_numbers(numbered(text=["Which?"] * 2, choices=choices)).tolist() == [0, 0]
    assert group_numbers(numbered(text=["Why?"] * 3, history=histories)).tolist() == [0, 0, 1]


def test_released_hashes_still_know_their_items_with_or_without_a_passage():
    items = numbered(text=["Who’s at the gate?", "Who built it?", "Who else?"], context=[None, "Ana did.", "Bo did."])
    assert unseen(items, [released_hash("who’s at the gate"), released_hash("who built it")]) == [False, False, True]
    assert unseen(items, [released_hash("bo did. who else")]) == [True, True, False]  # text=context+question


def test_folds_are_dealt_by_the_text_as_it_is_written():
    texts = [f"Who{mark}s at gate {i}" for i in range(20) for mark in ["'’"[i % 2]]]
    folds = split(mp.Task("gates", "questions", numbered(text=texts)), 3)[1]
    assert folds.tolist() == assign_folds([text.lower() for text in texts], 3).tolist()


def test_a_passage_is_a_group_and_one_question_under_two_passages_is_no_duplicate():
    items = numbered(text=["Who?", "When?", "Who?", "Who?"], context=["Ana did.", "ana  did", "Bo did.", None])
    assert group_numbers(items).tolist() == [0, 0, 1, 2]
    fitted = [items[0], replace(items[0], context="Cy did.")]
    assert unseen(items[1:3], fingerprints(fitted)) == [False, True]
    assert unseen(items[1:2], fingerprints(fitted)) == [False]
    assert folds_of_kin(items[1:3], fitted, [3, 4]) == [3, None]


def test_a_passage_that_every_item_has_is_no_group():
    task = mp.Task("manual", "questions", numbered(context=["The manual."] * 30))
    groups, folds = split(task, 0)
    assert len(set(groups)) == 30 and len(set(folds)) == 5 and passage_warnings(task) == []
    assert unseen(task.items, fingerprints(task.items[:10])) == [False] * 10 + [True] * 20


def test_too_few_passages_for_the_folds_are_warned_of():
    few, many = (mp.Task("t", "questions", numbered(context=[f"P{i % n}" for i in range(60)])) for n in (3, 10))
    assert passage_warnings(few)[0].startswith("20 of 60 items share one passage") and passage_warnings(many) == []
