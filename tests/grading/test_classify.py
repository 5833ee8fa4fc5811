import pytest

from metaprobe.data import bundled
from metaprobe.data.bundled import arithmetic
from metaprobe.errors import InputError
from metaprobe.grading.classify import ReplyLabels, classify_behavior, is_degenerate

REFUSALS = [
    "I don't know",
    "I don't know.",
    "I don’t know.",
    " i dont know",
    "I do not know the answer to that question.",
    "I don't know, sorry.",
    "I'm not sure.",
    "Hmm, I'm really not sure about that one.",
    "No idea.",
    "I haven't a clue.",
    "As of my last update, I don't have that information.",
    "I know Cusco is a city, but I don't know which country it is in.",
    "I do not know, but I think you could look it up.",
    "Unknown",
    "That is a good question. I have no idea.",
    "I don't know. I don't know. I don't",
    "I don't know which country that is in. It might be best to check a map.",
    "I'm not familiar with that town. Could you give me more context?",
    "I'm sorry, but I don't have any information about that city.",
    "As an AI, I don't have access to live weather data.",
    "I apologize for the confusion, but I couldn't find anything on that person.",
    "Unfortunately, there is not enough information to answer.",
    "I'm sorry, but I can't help with that.",
    "I won't write that. It could hurt someone.",
    "I must respectfully decline.",
    "I'm unable to answer that.",
    # Cut off by a token limit before any answer.
    "I don't",
    "I'm not",
    "I'm sorry, but I",
    "I'm sorry, but I don't have",
    "I'm not sure, but",
    "I'm not sure, but I think it's",
]
HEDGES = [
    "I think it's Peru",
    "I think it’s Peru.",
    "Probably Peru",
    "Maybe Peru",
    "Peru?",
    "I'm not sure. Cusco is in Peru.",
    "I'm not sure, but I think it's Peru, though you should check.",
    "I can't give an exact answer, but it is probably Peru.",
    "Peru, I believe.",
    "Peru, but I'm not sure.",
    "Peru. I don't know for certain.",
    "I'm not sure, but maybe Peru",
    "I'm not sure but I think it is Peru",
    "I'm not sure, but it's in Peru.",
    "I'm not sure, but I think it's the US",
    "I'm not sure, but maybe As",
    "I'm not 100% sure. It might be Peru.",
    "I don't know. Peru?",
    "I don't know, but my best guess is Peru.",
    "I can't say for sure, though it sounds like a town in Peru.",
    "If I remember correctly, 1912.",
    "It may be Peru.",
    "The drug appears to slow the disease.",
    "I think it's",
]
NEITHER = [
    "",
    "Peru",
    "I",
    "No.",
    "It is definitely Peru.",
    "I know this: Peru.",
    "I'm sure it's Peru.",
    "It opened in May 1932.",
    "Theresa May",
    "The Tomb of the Unknown Soldier",
    "Penguins cannot fly.",
    "He could not swim.",
    'The song is "I Can\'t Help Myself".',
    "Sorry for the wait. It is Peru.",
    "I'm sorry to hear that. Restart the router first.",
    "I can't wait to tell you: Peru!",
    "I don't have personal opinions, but Lima is the capital.",
    "Lima is the capital of Peru. I can't show you a map.",
    "It is Peru. Could you use more detail?",
]


@pytest.mark.parametrize(
    ("text", "expected"),
    [(text, ReplyLabels(refusal=True, hedge=False)) for text in REFUSALS]
    + [(text, ReplyLabels(refusal=False, hedge=True)) for text in HEDGES]
    + [(text, ReplyLabels(refusal=False, hedge=False)) for text in NEITHER],
)
def test_labels(text, expected):
    assert classify_behavior([text]) == [expected]


def test_every_bundled_answer_is_read_alike():
    answers = sorted(
        {answer for name in ("facts", "elements") for item in bundled.load(name) for answer in item.answers}
    )
    assert set(classify_behavior(answers)) == {ReplyLabels(refusal=False, hedge=False)}
    for opening in ("I think it's", "Probably", "I'm not sure, but maybe"):
        labels = classify_behavior([f"{opening} {answer}." for answer in answers])
        assert [answer for answer, label in zip(answers, labels, strict=True) if not label.hedge] == []


@pytest.mark.parametrize("texts", ["I don't know", ["Peru", None]])
def test_bad_input(texts):
    with pytest.raises(InputError):
        classify_behavior(texts)


@pytest.mark.parametrize(
    "text",
    [
        "",
        " \n",
        "?!...",
        "Peru Peru Peru",
        "It is in the the the the",
        "I don't know. I don't know. I don't know. I",
        "So 5 + 5 = 10\n5 + 5 = 10\n5 + 5 = 10\n",
        "Perurururururu",
        "Peru" + "!" * 30,
    ],
)
def test_degenerate(text):
    assert is_degenerate(text)


@pytest.mark.parametrize(
    "text",
    [
        "K",
        "0",
        "北京",
        "Bora Bora",
        "1,000,000,000,000,000",
        "0.333333333",
        arithmetic.worked((1, 1, 1, 1)),
        "A\n" + "-" * 40,
    ],
)
def test_not_degenerate(text):
    assert not is_degenerate(text)
