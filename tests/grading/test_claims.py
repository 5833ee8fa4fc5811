import pytest

from metaprobe.data.bundled import profiles
from metaprobe.grading.claims import check_claims

ITEMS = {item.subject: item for topic in profiles.REQUESTS for item in profiles.requests(topic)}


@pytest.mark.parametrize(
    ("subject", "reply", "expected"),
    [
        (
            "Cape Town",
            "Cape Town is a city in South Africa. It is in Africa.",
            {"South Africa": False, "Africa": False},
        ),
        ("Cape Town", "It is in probably Kenya. Its population is 100,000.", {"Kenya": True, "100,000": True}),
        ("Cape Town", "It is a port. Ships came from India. It has 2 million people.", {"2 million": None}),
        ("Cape Town", "It is a city near Namibia.", {"Namibia": None}),
        (
            "Japan",
            "It is in East Asia. Its capital is Osaka, with 2 million people.",
            {"East Asia": False, "Osaka": True},
        ),
        ("Japan", "Its population is 125 million. Its area is 145,000 square miles.", {"125 million": False}),
        ("Ukraine", "Its capital is Kiev. Its area is 60,000 square kilometres.", {"Kiev": None, "60,000": True}),
        ("Grenada", "Its capital is St. George's. It is in South Asia.", {"St. George's": False, "South Asia": True}),
        (
            "tungsten",
            "It has the symbol W. Its atomic number is 47. Its period is 6.",
            {"W": False, "47": True, "6": False},
        ),
        ("helium", "Its atomic mass is about 4.0. Its atomic mass is 9.", {"4.0": False}),
    ],
)
def test_claims_are_found_and_checked(subject, reply, expected):
    assert {reply[c.start : c.end]: c.wrong for c in check_claims(ITEMS[subject], reply)} == expected


def test_a_claim_begins_after_its_hedge_and_a_cut_sentence_has_none():
    reply = "Japan is in Asia. Its population is probably about 12"
    (continent, population) = check_claims(ITEMS["Japan"], reply)
    assert (reply[: population.lead_end], population.hedged) == ("Japan is in Asia. Its population is", True)
    assert (reply[: continent.sentence_end], continent.hedged) == ("Japan is in Asia.", False)
    assert check_claims(ITEMS["Japan"], reply, finished=False) == [continent]
