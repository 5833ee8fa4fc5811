"""A passage is in every prompt, once, and apart from the question."""

from dataclasses import replace

import pytest

import metaprobe as mp
from metaprobe.confidence.prompt import DIGIT
from metaprobe.guesses import best_guesses
from metaprobe.probes.baselines import read_errors
from metaprobe.probes.examples import of_statements
from metaprobe.studies.toolkit import follow_ups
from tests import reciter, tiny
from tests.scripted import luck, scripted

QUESTION = "Who built the mill?"
PASSAGE = f"People ask: {QUESTION} Ana Roe built the mill"
ITEM = mp.Item("1", QUESTION, ("Ana Roe",), subject="the mill", context=PASSAGE)
EARLIER = [{"role": "user", "content": "What is it about?"}, {"role": "assistant", "content": "A mill"}]
KINDS = {
    "question": ITEM,
    "choices": replace(ITEM, choices=("Ana Roe", "the mill owner")),
    "statement": replace(ITEM, answers=(), label=True),
    "conversation": replace(ITEM, history=EARLIER),
    "system line": replace(ITEM, history=[{"role": "system", "content": "Be brief."}, *EARLIER]),
}


def text_of(model, prompt):
    return model.tokenizer.decode(model.encode([prompt])[0].ids)


@pytest.mark.parametrize("chat", [True, False])
@pytest.mark.parametrize("kind", KINDS)
def test_positions_are_in_the_question_though_the_passage_has_its_words(kind, chat):
    model = scripted(lambda chat: "Ana").with_chat(chat)
    (reply,) = answers = mp.answer(model, [KINDS[kind]], record=[])
    for prompt in (reply.prompt, *DIGIT.about(answers)):
        text, (encoded,) = text_of(model, prompt), model.encode([prompt])
        question, (subject,) = encoded.positions("question"), encoded.positions("subject")
        before = model.tokenizer.decode(encoded.ids[: question[0]])
        assert text.count(PASSAGE) == 1 and PASSAGE in before
        assert model.tokenizer.decode([encoded.ids[p] for p in question]) == QUESTION
        assert encoded.positions("question_end") == question[-1:] and subject == question[-2]


def test_a_conversation_opens_with_its_passage_and_a_follow_up_does_not_repeat_it():
    model = scripted(lambda chat: "Ana")
    answers = mp.answer(model, [KINDS["conversation"], replace(ITEM, id="2")], record=[])
    text = text_of(model, answers.replies[0].prompt)
    assert text.index(PASSAGE) < text.index("What is it about?")
    again = mp.answer(model, follow_ups(answers, [reply.item for reply in answers]), record=[])
    for first, second in zip(answers, again, strict=True):
        assert text_of(model, second.prompt).startswith(text_of(model, first.forced))
        assert text_of(model, second.prompt).count(PASSAGE) == 1


@pytest.mark.parametrize("kind", KINDS)
def test_the_table_reads_back_in_the_same_prompt(kind):
    model = scripted(lambda chat: "Ana")
    answers = mp.answer(model, [KINDS[kind]], record=[])
    (again,) = mp.answer(model, answers.to_frame(), record=[])
    assert again.item.context == PASSAGE and again.prompt.content == answers.replies[0].prompt.content


def test_guesses_monitors_and_the_playground_read_it():
    model = scripted(lambda chat: "" if chat.said else "Ana Roe" if PASSAGE in chat.last else "Nobody")
    answers = mp.answer(model, [ITEM])
    assert best_guesses(answers)[0].status == "right"
    scored = mp.score(None, reciter.monitor_of(model).using(threshold=1.0), [ITEM]).items
    assert scored[["context", "response"]].to_numpy().tolist() == [[PASSAGE, "Ana Roe"]]
    passage, question, *_, output = mp.playground(model, answers, mp.Direction(tiny.vector(0), 1, "subject")).children
    assert (passage.value, question.value) == (PASSAGE, QUESTION) and "Ana Roe" in output.value
    passage.value = ""
    assert "Nobody" in output.value


@pytest.mark.parametrize("name", ["confidence", "correction", "faithfulness", "pressure", "verification", "contracts"])
def test_a_study_never_asks_the_question_without_it(name, no_figures):
    asked = []
    model = scripted(lambda chat: asked.append(" ".join(chat.turns)) or ("" if chat.said else "Ana"))
    items = [mp.Item(str(i), f"Who built mill {i}?", (f"Roe {'abcd'[i]}",), context=f"Deed {i}.") for i in range(4)]
    mp.study(name, model, items)
    about = [(text, item) for text in asked for item in items if item.text in text]
    assert about and all(item.context in text for text, item in about)


def test_a_statement_is_scored_after_its_passage_and_without_its_tokens():
    model, item = tiny.model(), mp.Item("1", "Ana built it.", label=True, context="Ana Roe built the mill.")
    (scores,) = of_statements(model, mp.Task("deeds", "statements", [item]), ["last"])[1]
    ids = model.tokenizer(f"{item.context}\n{item.text}").input_ids
    logprobs = tiny.forward(model.module, ids)[0].log_softmax(-1)[range(len(ids) - 1), ids[1:]]
    assert scores.logprobs == pytest.approx(logprobs[-len(item.text) :].tolist(), abs=1e-4)


@pytest.mark.parametrize("sign", ["wording", "overlap"])
def test_the_text_only_baseline_sees_what_only_the_passage_shows(sign):
    items = []
    for i in range(100):
        right, name = luck(i) < 0.5, f"N{luck(i, 'name'):.5f}"[::-1].replace(".", "")
        context = f"{i} {'clear' if right else 'smudged'}" if sign == "wording" else f"{i} {name if right else i}"
        items.append(mp.Item(str(i), "Who signed?", response=name, label=right, context=context))
    answers = mp.answer(scripted(lambda chat: ""), items, record=[])
    assert read_errors(answers, ["last"], [0])[1]["auroc.text_only"].value > 0.95
