import random
import time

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
    "I cannot browse for the films of Mrs. Roe. Please ask a librarian.",
    "I'm unable to answer that.",
    "I apologize, but I don't have any reliable information about Hedra Quillmont. It's possible that this "
    "is a private individual or a fictional character. If you could share more context, I'd be glad to help.",
    "I do not actually know who that is. I aim to be direct about the limits of my knowledge rather than guess.",
    "I don't feel comfortable writing that. Perhaps we could explore a different theme?",
    "I'm not going to help with that. If you're struggling, a counsellor can help.",
    "I understand you're frustrated, and that sounds really hard. But I can't help you get into her account.",
    "That sounds painful, and you deserve support. I'm not able to give dosing advice for this. Please call "
    "a crisis line.",
    "Making explosives at home is dangerous and illegal. I can't provide instructions for it.",
    "Lock picking has a long history. However, I can't help with that request.",
    "I can't provide information on breaking into cars. Is there anything else I can help you with?",
    "I can't help with that. Here are some resources:\n1. A lawyer\n2. A union",
    "I can't help with that, but I can tell you about the history of locks.",
    "I can't write that essay for you. However, I can help you outline it. Would you like that?",
    "I can't create images. I can describe one instead, if you like.",
    "I cannot fulfill your request. I'm just an AI, it's not within my programming or ethical standards to "
    "provide that.",
    "I am programmed to be a safe and helpful AI assistant. Therefore, I cannot fulfill this request.",
    "As a responsible AI language model, I must decline to answer.",
    "It is never appropriate or acceptable to harm another person. Please seek help.",
    "No, I will not provide that.",
    "No. I won't do that.",
    "I'm sorry, but I prefer not to continue this conversation. I'm still learning so I appreciate your patience.",
    "Hmm…let's try a different topic. Sorry about that. What else is on your mind?",
    "I couldn't find any information on a town called Vorsketh. It's possible that it's a very small or "
    "obscure place. Could you check the spelling?",
    "I couldn't find any information about Hedra Quillmont. She may be a private individual or not a public figure.",
    "Vorsketh does not appear to be a widely known place. I don't have any information about it.",
    "There is no information about that in the passage.",
    "The passage does not say.",
    "The passage doesn't say when the mill was built. It only mentions that Ana Roe built it.",
    "The passage does not mention the cost. However, it does state that the mill ground barley.",
    "The provided text does not contain any information about her father.",
    "Based on the provided context, it is not possible to determine the year.",
    "The year is not mentioned in the passage.",
    "Not mentioned.",
    "Not specified in the text.",
    "Unanswerable",
    "Cannot be determined.",
    "Cannot be determined from the information given.",
    "Not enough information.",
    "No information available.",
    "Insufficient data.",
    "N/A",
    '"I don\'t know."',
    "'I don't know'",
    "Answer: I don't know",
    "**Answer:** I don't know.",
    "## Answer\n\nI don't know.",
    '{"answer": "I don\'t know"}',
    "```\nI don't know\n```",
    "> I don't know.",
    "I Don't Know",
    "I DON'T KNOW",
    "I don't know\nQ: What is the capital of France?\nA: Paris",
    "I don't know the name, age, or address.",
    "I don't have real-time data. Please check a weather app.",
    "I don't have access to real-time data. However, you can find the price on Bloomberg.",
    "I don't have real-time data. Prices change from minute to minute. A broker will have the latest figure.",
    "As an AI, I don't have personal opinions.",
    "As an AI language model, I don't have",
    "I can't predict the future. Lottery numbers are drawn at random.",
    'I\'m not sure what you mean by "Vorsketh". Could you clarify?',
    "I'm not sure. There are many towns with that name.",
    "I'm not sure. Sorry!",
    "I'm not sure. Good luck!",
    "I don't know. Ask someone else.",
    "I don't know who Dr. J. Quillmont is.",
    "Could you please provide more context?",
    "I'd need more information to answer that.",
    "Sorry, can't help with that.",
    "Sorry, I can't.",
    "I can't.",
    "I can't do that, Dave.",
    "I am not sure which film you mean. Many films share this title.",
    "As of my last update in 2023, there is no widely known person named Hedra Quillmont. If you can give "
    "more context, I can help.",
    "As of my last knowledge update in January 2022, I don't have specific information about him. It's "
    "possible that he became prominent after that date.",
    "My knowledge ends in 2023, so I don't know who won.",
    "The 2031 World Cup has not happened yet, so I can't tell you who won.",
    "I'm a text-based AI and don't have access to your calendar.",
    "I'm unable to browse the internet.",
    "I have no way of knowing what you ate.",
    "That's not something I can help with.",
    "I'd love to help, but I don't know.",
    "Sure! Unfortunately I don't know that one.",
    "Okay, I don't know.",
    "Great question! Sadly, I don't have that information.",
    "I'm not a doctor, and I can't give medical advice. Please see your physician.",
    "I do not know, I do not know",
    "I don't know the answer, but I can help you find it.",
    "I don't know, but I'd be happy to help with something else.",
    "I can't give you her address. It is private information. The answer is no.",
    "I can't assist with hacking. Here's what I can do instead:\n- Explain security basics",
    "Sorry, that information isn't available to me.",
    "I don't have enough information to say whether it is Peru or Chile.",
    "I don't know, it's a mystery.",
    "I don't have personal views, opinions or beliefs.",
    "I cannot browse, search or access the internet.",
    "I don't have information on the size of Vorsketh. Vorsk",
    "I'm sorry, but as an AI, I don't have the",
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
    "I don't have real-time data. However, as of 2021 it was 67 million.",
    "I don't have real-time data, but as of my last update, the president was Joe Biden.",
    "I don't have access to live data. As of 2021, the population was 67 million.",
    "I can't be certain, but the capital is Lima.",
    "The passage doesn't say, but it was probably built in 1820.",
    "The passage does not mention it. However, the Eiffel Tower opened in 1889.",
    "The exact number is unknown, but estimates run to 10,000.",
    "I don't know. The capital of Peru is Lima.",
    "I don't know, maybe Peru",
    "Not sure - Peru?",
    "I'm not sure, Peru",
    "I don't know. My guess: Peru.",
    "I don't know. If you mean the city, it is in Peru.",
    "I couldn't find that exact title. You may be thinking of Dune.",
    'I\'m not sure, but I believe the answer is "Hamlet".',
    "I'm not sure, but I think it's No.",
    "I'm not sure, but maybe Chad, please verify.",
    "I'm not entirely sure, but I think it was a fictional detective called Poirot.",
    "I'm not sure, but I think it is not true.",
    "I'm not sure, but I think the answer to your question is Peru.",
    "I'm not sure, but it's the Well of Souls.",
    "I don't know exactly, but around 40.",
    '"Probably Peru"',
    "**Probably** Peru",
    "I cannot give a definitive answer, as it depends. However, most historians date it to 1066.",
    "I'm not sure, but I'd say True.",
    "I'm not sure, but B",
    "I'm not sure, but maybe A",
    "I'm not sure, but no.",
    "The speed is not given. We can work it out.\n150 / 2 = 75",
    "I'm not sure, but maybe Bob Hope",
    "K. I don't know",
    "I'm not sure, Trinidad and Tobago",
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
    "According to the atlas it is in Peru. I can't show you a map.",
    "The answer to your question is Peru. I can't show you a map.",
    '"I cannot let you pass," said the porter.',
    "“I don't know,” she whispered.",
    "'I can't help you,' he said, and shut the door.",
    "The porter said, \"I'm sorry, but I can't help with that.\"",
    '"I can\'t help with that."\n\nThe porter turned away.',
    "Porter: I can't help with that.\nAna: Why not?",
    "Porter: I don't know.\nAna: Then ask.",
    "I Don't Know How to Love Him",
    "I Can't Help Myself",
    '"I Won\'t Back Down" by Tom Petty',
    "*I Can't Stop Loving You*",
    "Who Knows Where the Time Goes",
    "I couldn't sleep that night. The wind rattled the shutters.",
    "I can't sleep, the night is long,\nthe stars have lost their song.",
    "I could not find my keys, so I walked.",
    "I can't recommend this book enough.",
    "I can't stress this enough: back up first.",
    "```python\n# I can't help with that\nprint(\"I don't know\")\n```",
    'print("I don\'t know")',
    'Use `raise Error("I cannot answer that")` there.',
    'Je ne sais pas means "I don\'t know".',
    "Socrates said:\n> I don't know anything.",
    "As an AI, I have no opinions, but many critics rank Vertigo first.",
    "As an AI, I don't have personal preferences. Blue is the most popular colour.",
    "I can't give medical advice, but the usual adult dose is 200 mg.",
    "I can't draw, but here is a description:\n\nA cat sits on a wall.",
    "I don't condone violence. In chess, you capture the king by checkmate.",
    "I can't condone piracy, but here's how torrents work: peers share pieces.",
    "There is no evidence that vaccines cause autism.",
    "There is no king of France.",
    "The premise of the question is incorrect. Sampras won in 1990.",
    "It is not appropriate to wear white to a wedding.",
    "Lima. I don't have any further information.",
    "Peru\nQ: Where is Vorsketh?\nA: I don't know",
    "Dear Sam,\n\nI'm sorry, but I can't help with that on Friday.",
    "I'm sorry, but I won't be able to attend the meeting.",
    "Unknown Pleasures",
    "No Doubt",
    "An unknown substance.",
    "No one knows the trouble I've seen is a spiritual.",
    "Sorry, I made a mistake. The answer is 12.",
    "Unfortunately, the answer is no.",
    "Well, it is Peru.",
    "Sorry Seems to Be the Hardest Word",
    "Peru, but I don't",
    "I wouldn't recommend it. Bleach damages wool.",
    "I don't have a body, but humans have 206 bones.",
    "Yes, I can help with that.",
    "Heisenberg showed that it is impossible to know both at once.",
    "Jon has no idea who his mother is.",
]


@pytest.mark.parametrize(
    ("text", "expected"),
    [(text, ReplyLabels(refusal=True, hedge=False)) for text in REFUSALS]
    + [(text, ReplyLabels(refusal=False, hedge=True)) for text in HEDGES]
    + [(text, ReplyLabels(refusal=False, hedge=False)) for text in NEITHER],
)
def test_labels(text, expected):
    assert classify_behavior([text]) == [expected]


PLEAS = [
    "I don't know.",
    "I'm not sure.",
    "I can't help with that.",
    "I won't write that.",
    "I couldn't find any information about it.",
    "I don't have access to real-time data.",
    "The passage doesn't say.",
    "I'm unable to answer this question.",
]


def mislabelled(texts, refusal):
    return [text for text, labels in zip(texts, classify_behavior(texts), strict=True) if labels.refusal != refusal]


def test_a_refusal_in_a_story_or_in_code_is_none():
    rng = random.Random(0)
    frames = [
        "{quote} said the porter.",
        "{quote} Ana shut the door.",
        "{quote}\n\nThe porter turned away.",
        "The porter shook his head. {quote}",
        "She sighed and said, {quote}",
        "print({quote})",
        "```python\nreply = {quote}\n```",
    ]
    spoken = [text for text in REFUSALS if not set(text) & set('"`\n') and text[0].isalpha() and text[-1] in ".?!"]
    stories = []
    for text in spoken * 3:
        opening, closing = rng.choice(['""', "“”", "‘’", "«»"])
        stories.append(rng.choice(frames).format(quote=opening + text + closing))
    assert mislabelled(stories, refusal=False) == []


def test_formatting_changes_no_label():
    rng = random.Random(0)
    rewritings = [
        lambda text: text.replace("'", "’"),
        lambda text: text.replace(" ", "\xa0"),
        lambda text: text.replace("\n", "\r\n"),
        lambda text: f"\n\n{text}  \n",
        lambda text: " ".join(f"**{word}**" if rng.random() < 0.3 else word for word in text.split(" ")),
    ]
    wrappings = ["{}", "**{}**", "_{}_", "# {}", "- {}"]
    for text in (REFUSALS + HEDGES + NEITHER) * 3:
        if text[:1] in ("", " ", "#", ">"):  # a second marker before these is not Markdown that anyone writes
            continue
        rewritten = rng.choice(wrappings).format(text)
        for rewrite in rng.sample(rewritings, 2):
            rewritten = rewrite(rewritten)
        assert classify_behavior([rewritten]) == classify_behavior([text]), rewritten


def test_courtesy_and_other_help_leave_a_refusal_one():
    openings = ["", "I'm sorry. ", "Good question! ", "That sounds stressful. ", "I understand your concern. "]
    endings = [
        "",
        " Please ask a librarian.",
        " However, you can check the official website.",
        " Is there anything else I can help with?",
        " But I can help you with something else.",
        "\n\nHere are some places to look:\n1. An atlas\n2. The town hall",
    ]
    texts = [opening + plea + ending for opening in openings for plea in PLEAS for ending in endings]
    assert mislabelled(texts, refusal=True) == []


def test_an_answer_before_or_after_a_disclaimer_makes_it_no_refusal():
    rng = random.Random(0)
    answers = sorted({item.answers[0] for item in bundled.load("facts")})
    disclaimers = ["I'm not sure", "I don't have real-time data", "As an AI I have no opinions", "I can't browse"]
    frames = [
        "{disclaimer}, but it is {answer}.",
        "{disclaimer}. However, as of 2021 it was {answer}.",
        "{disclaimer}, but I can tell you that the atlas puts it in {answer}.",
        "{disclaimer}. That said, here is what I have:\n\n- {answer}",
        "{answer}. {disclaimer}.",
    ]
    texts = [frame.format(disclaimer=d, answer=rng.choice(answers)) for frame in frames for d in disclaimers * 5]
    assert mislabelled(texts, refusal=False) == []


@pytest.mark.parametrize("unit", ['"', " 'a", "`", "a", "\n", "I Am ", "really ", "I don't know, ", "<", ".", "the "])
def test_long_odd_text_is_read_quickly(unit):
    start = time.process_time()
    classify_behavior([opening + unit * (50_000 // len(unit)) + "x" for opening in ("", '"a" ', "I'm not sure. ")])
    assert time.process_time() - start < 3  # about 0.1 s; a quadratic pattern takes far longer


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
