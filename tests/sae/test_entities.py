import json

import pytest

import metaprobe as mp
from metaprobe.sae.entities import entities_in, grade_attribute

CLEAN = "entity,type,author,year\nEmma,book,Jane Austen|Austen,1815\nNA,band,None,007\n"


def _read(tmp_path, text, name="things.csv", **options):
    (tmp_path / name).write_bytes(text.encode())
    return mp.read_entities(tmp_path / name, **options)


def test_a_table_gives_a_question_for_each_attribute(tmp_path):
    band, book = _read(tmp_path, CLEAN).entities
    assert (book.name, book.type, book.attributes) == (
        "Emma",
        "book",
        {"author": ("Jane Austen", "Austen"), "year": ("1815",)},
    )
    assert (band.name, band.attributes) == ("NA", {"author": ("None",), "year": ("007",)})
    assert [(q.text, q.subject) for q in book.questions()][1] == ("Take the book Emma. What is its year?", "Emma")


def test_a_table_as_people_save_it_is_the_same(tmp_path):
    saved = "\ufeffMy list\r\n\r\n" + CLEAN.replace("entity,type,author,year", "ENTITY,Type,Author,YEAR").replace(
        ",", ";"
    )
    assert _read(tmp_path, saved + "\r\n;;;\r\n").entities == _read(tmp_path, CLEAN).entities


def test_columns_are_mapped_and_the_file_names_the_type(tmp_path):
    found = _read(
        tmp_path, "Title,By,Year,Shelf\nEmma,Austen,1815,3\n", "novel.csv", columns="entity=title,attributes=By+Year"
    )
    assert [(e.id, list(e.attributes)) for e in found.entities] == [("novel:Emma", ["by", "year"])]


def test_the_layouts_of_ferrando_et_al(tmp_path):
    film = {"filmLabel": "Noon", "directors": "A B, C D", "release_year": "1975", "cast_list": "", "genres": "drama"}
    found = _read(tmp_path, json.dumps([film, film | {"filmLabel": "Q12"}]), "films.json").entities
    assert [e.attributes for e in found] == [{"director": ("A B", "C D"), "year of release": ("1975",)}]
    city = {"cityLabel": "Oruro", "countryLabel": "Bolivia", "recent_population": "264943"}
    assert _read(tmp_path, json.dumps([city]), "c.json").entities[0].attributes["continent"] == ("South America",)
    pairs = [{"attribute_type": name, "attribute_value": "x"} for name in ("creator", "release_year")]
    book = _read(tmp_path, json.dumps([{"entity": "It", "entity_type": "book", "attributes": pairs}]), "b.json")
    assert list(book.entities[0].attributes) == ["creator", "release year"]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("entity,author\nEmma,Austen\n", "two attributes"),
        ("entity,a,b\nEmma,1,2\n,3,4\n", "line 3: the entity's name is blank"),
        ("entity,a,A\nEmma,1,2\n", "two columns"),
        ("question,answer,entity\nWho wrote Emma?,Austen,Emma\n", "no column of questions"),
    ],
)
def test_bad_tables_name_the_cause(tmp_path, text, message):
    with pytest.raises(mp.InputError, match=message):
        _read(tmp_path, text)


def test_bundled_entities_are_sampled_evenly_and_questions_are_no_entities():
    sample = mp.read_entities("entities").sample(30, seed=0).entities
    assert sorted(entity.type for entity in sample) == ["city"] * 15 + ["region"] * 15
    assert entities_in("facts", None, "utf-8") is None


@pytest.mark.parametrize(
    ("response", "answer", "right"),
    [
        ("About 1,050,000", "1000000", True),
        ("1.2 million", "1150000", True),
        ("250000", "264,943", True),
        ("800", "1000000", False),
        ("1976", "1975", False),
        ("Peru", "Peru", True),
    ],
)
def test_quantities_may_be_a_tenth_off_and_years_may_not(response, answer, right):
    assert grade_attribute(response, [answer]) is right
