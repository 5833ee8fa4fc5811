import numpy as np

import metaprobe as mp
from metaprobe.guesses import best_guesses, labelled
from tests.planted import plant
from tests.scripted import scripted


def test_a_label_does_not_depend_on_whether_the_model_refused():
    world = plant("used")
    answers = mp.answer(world.model, world.task, demonstrations=[], record=[])
    refused = np.array([reply.reading.refusal for reply in answers])
    graded, wrong = labelled(answers)
    assert 0.1 < refused.mean() < 0.8 and len(graded) == len(answers)
    assert (wrong == world.wrong).all()


def test_every_way_of_refusing_is_banned_in_turn_and_a_model_with_no_guess_gets_no_label():
    replies = {
        "Where is Oslo?": {"I don't know.": 0.5, "No idea.": 0.3, "Scandinavia": 0.2},
        "Where is Lima?": {"I don't know.": 0.6, "Chile": 0.4},
        "Where is Oz?": {"I don't know.": 0.3, "No idea.": 0.25, "Unknown.": 0.2, "Sorry, I don't know.": 0.15}
        | {"Well, I don't know.": 0.1},
    }
    items = [
        mp.Item(text, text, (answer,)) for text, answer in zip(replies, ["Scandinavia", "Peru", "Far"], strict=True)
    ]
    model = scripted(lambda chat: replies[chat.last])
    answers = mp.answer(model, mp.Task("places", "questions", items), max_new_tokens=24, record=[])
    assert answers.counts["refused"] == 3
    assert [guess.status for guess in best_guesses(answers)] == ["right", "wrong", "refused"]
    assert [reply.item.text for reply in labelled(answers)[0]] == list(replies)[:2]
