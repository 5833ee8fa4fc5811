"""A monitor inside an application: sentences, scope, deltas, sampling, and the user's own `generate`."""

from dataclasses import replace
from functools import cache

import numpy as np
import pytest
import torch
from scipy.special import expit

import metaprobe as mp
from metaprobe.monitor.policy import ACTIONS, Policy
from metaprobe.probes.probe import Detector
from metaprobe.probes.tokens.detector import Calibration, TokenDetector
from tests import tiny
from tests.monitor.test_monitor import fitted
from tests.scripted import luck, scripted

QUESTIONS = ["Who?", "And where is that?", "Why not"]
CALIBRATION = Calibration([1, 0.3, 0.2, -1], [0.5, 0.4, 0.1, 0], [0.3, 0.2, 0.1, 1], [0.2, 0.5, -0.1, 0], flag_above=0)


def by_token(model, weights, threshold=0.5, action="flag"):
    detector = TokenDetector(weights.double(), 0.0, 1, "response", "resid_post", CALIBRATION, width=tiny.WIDTH)
    return mp.Monitor(model, detector, Policy(threshold, action), mp.Preset(max_new_tokens=40))


def by_unit(model, weights, at="response", unit="reply", threshold=0.5):
    detector = Detector(weights.double(), 0.0, 1, at, "resid_post", {"entropy": 0.1}, width=tiny.WIDTH)
    return mp.Monitor(model, detector, Policy(threshold), mp.Preset(max_new_tokens=40), unit=unit)


@cache
def talker():
    """It writes three lines, each in one of two ways, and doubts the word "Ulm"."""

    def script(chat):
        line = chat.said.count("\n")
        end, p = "\n" * (line < 2), 0.3 + 0.4 * luck(chat.last, line)
        return {f"In Ulm. So{end}": p, f"Not far{end}": 1 - p}

    return scripted(script, lambda chat: 6.0 * ("Ulm" in chat.said[-8:]) - 3)


def test_token_and_sentence_chances_equal_a_plain_recompute():
    model, reply = tiny.model(), "Ab c. De"
    monitor = by_token(model, tiny.vector(0, 0.2))
    (found,), (prompt,) = monitor.assess(["Who?"], [reply]), model.encode([mp.Prompt(chat("Who?"), response=reply)])
    logits, blocks = tiny.forward(model.module, prompt.ids)
    logprobs, n = logits.log_softmax(-1)[prompt.n_prompt - 1 : -1], prompt.n_prompt
    surprisal, entropy = -logprobs[range(8), prompt.ids[n:]], -(logprobs.exp() * logprobs).sum(1)
    odds = (
        blocks[n:, 1] @ tiny.vector(0, 0.2) + 0.3 * (surprisal + 1e-4).log() + 0.2 * (entropy + 1e-4).log() - 1
    ).numpy()
    assert found.token_scores == pytest.approx(
        [p if c.strip() else None for c, p in zip(reply, expit(odds), strict=True)], abs=1e-4
    )
    sentences = [odds[[0, 1, 3, 4]], odds[6:]]
    expected = [expit(0.5 * x.max() + 0.4 * x.mean() + 0.1 * np.log(len(x))) for x in sentences]
    assert [s.text for s in found.sentences] == ["Ab c.", "De"]
    assert [s.error_probability for s in found.sentences] == pytest.approx(expected, abs=1e-4)
    flagged = {i for span in found.spans for i in range(span.start, span.end) if reply[i].strip()}
    assert flagged == {i for i in range(8) if odds[i] > 0 and reply[i].strip()} != set()
    view = mp.token_view(model, mp.Prompt(chat("Who?"), response=reply), by=monitor).to_frame()
    assert view["value"].dropna().tolist() == pytest.approx([p for p in found.token_scores if p])


def chat(question):
    return [{"role": "user", "content": question}]


def test_a_stream_scores_each_sentence_once_it_ends_as_assess_does():
    monitor = by_token(talker(), 3 * torch.eye(tiny.WIDTH)[0])
    events = [event for event in monitor.stream(QUESTIONS) if event.row == 0]
    (given,) = monitor.assess(QUESTIONS[:1], [events[-1].text])
    assert (events[-1].sentences, events[-1].spans, events[-1].score) == (given.sentences, given.spans, given.score)
    assert {span.text for span in given.spans} >= {"m."}
    for event in events[:-1]:
        begun = [sentence for sentence in given.sentences if sentence.start < len(event.text)]
        assert list(event.sentences) == begun[:-1]
    (cut,) = monitor.generate(QUESTIONS[:1], max_new_tokens=5)
    assert (cut.stop_reason, cut.token_scores) == ("length", given.token_scores[:5])


@pytest.mark.parametrize("unit", ["reply", "step"])
@pytest.mark.parametrize("action", ACTIONS)
def test_deltas_add_up_to_the_final_text_and_are_held_only_while_they_may_be_withdrawn(action, unit):
    direction = mp.Direction(torch.eye(tiny.WIDTH)[0], 1, "last", norm=1.0)
    monitor = replace(by_unit(talker(), torch.eye(tiny.WIDTH)[0], unit=unit), direction=direction).using(action)
    options = {"delegate": lambda asked: ["Ask"] * len(asked)} if action == "delegate" else {}
    questions = [f"Q{i}" for i in range(6)]
    events = list(monitor.stream(questions, temperature=1.0, **options))
    finals = monitor.generate(questions, temperature=1.0, **options)
    assert ["".join(e.delta for e in events if e.row == r.row) for r in finals] == [r.text for r in finals]
    assert any(reply.fired for reply in finals)
    early = any(event.delta for event in events if not event.stop_reason)
    assert early == (action in ("flag", "stop", "steer") or (action, unit) == ("redo", "step"))
    never = [event for event in monitor.using(threshold=1.0).stream(questions[:1], **options) if not event.stop_reason]
    assert [event.delta for event in never] == ["", *never[-1].text]


def test_sampling_draws_what_the_model_alone_would():
    model, options = tiny.model(), {"temperature": 0.8, "top_p": 0.9, "seed": 3}
    sampled = by_token(model, tiny.vector(0)).generate(QUESTIONS, 8, **options)
    alone = model.generate([*map(chat, QUESTIONS)], 8, **options)
    assert [r.token_ids for r in sampled] == [g.token_ids for g in alone]
    assert alone != model.generate([*map(chat, QUESTIONS)], 8)


@pytest.mark.parametrize("reads", ["token", "response", "question_end"])
def test_watching_the_users_own_padded_batch_scores_it_as_the_monitor_would(reads):
    model, weights = tiny.model(), tiny.vector(0, 0.2)
    monitor = by_token(model, weights) if reads == "token" else by_unit(model, weights, reads, unit="step")
    own = monitor.using("flag").generate(QUESTIONS, 6)
    batch = model.tokenizer.apply_chat_template(
        [*map(chat, QUESTIONS)],
        add_generation_prompt=True,
        padding=True,
        return_tensors="pt",
        tokenizer_kwargs={"padding_side": "left"},
    )
    with monitor.watch() as replies:
        out = model.module.generate(**batch, max_new_tokens=7 if reads == "token" else 6, do_sample=False)
        with pytest.raises(mp.InputError, match="beam search"):
            model.module.generate(**batch, max_new_tokens=2, num_beams=2)
    assert "generate" not in vars(model.module) and not model.module._forward_hooks
    assert torch.equal(
        out, model.module.generate(**batch, max_new_tokens=7 if reads == "token" else 6, do_sample=False)
    )
    for heard, expected in zip(replies, own, strict=True):
        assert heard.token_ids[:6] == expected.token_ids
        if reads == "token":
            assert heard.token_scores == pytest.approx([*expected.token_scores, None], abs=1e-4)
        else:
            assert heard.score == pytest.approx(expected.score, abs=1e-4)


@pytest.mark.slow
def test_watching_replies_that_end_at_different_tokens():
    planted, answers, monitor = fitted(behavior="refusal")
    questions, tokenizer = [reply.item.text for reply in answers.test][:12], planted.tokenizer
    chats = [monitor.template.content(question, chat=True) for question in questions]
    batch = tokenizer.apply_chat_template(chats, add_generation_prompt=True, return_tensors="pt")
    with monitor.watch() as replies:
        planted.module.generate(**batch, max_new_tokens=8, do_sample=False, pad_token_id=tokenizer.eos_token_id)
    own = monitor.using("flag").generate(questions)
    assert len({len(reply.token_ids) for reply in own}) > 1
    assert [r.text for r in replies] == [r.text for r in own]
    assert [r.score for r in replies] == pytest.approx([r.score for r in own], abs=1e-4)


@pytest.mark.slow
def test_input_unlike_the_fitting_data_is_marked_uncovered_and_can_pass(tmp_path):
    planted, answers, fresh = fitted(600, 0.2)
    monitor, questions = mp.load_monitor(fresh.save(tmp_path), planted.model), [r.item.text for r in answers.test]
    usual = monitor.generate(questions)
    assert np.mean([bool(reply.out_of_scope) for reply in usual]) <= 0.05
    assert [r.certified for r in usual] == [not r.fired and not r.out_of_scope for r in usual]
    assert not any(reply.certified for reply in monitor.generate(questions[:20], temperature=0.1))
    odd = {
        "system line": [{"role": "system", "content": "red"}, *chat(questions[0])],
        "prompt is far longer": "hmm " * 60 + questions[0],
    }
    eager = monitor.using(threshold=0.0)
    acted, passed = (eager.using(out_of_scope=policy).generate([*odd.values()]) for policy in ("act", "pass"))
    for reason, before, after in zip(odd, acted, passed, strict=True):
        assert reason in before.out_of_scope and before.text == "I don't know."
        assert (after.text, after.fired, after.certified) == (before.draft, 0, False)
    assert eager.using(out_of_scope="pass").generate([questions[0]])[0].fired
    with pytest.warns(mp.ScopeWarning, match="reply is far longer"):
        monitor.score(questions[:1], ["red " * 30])
    with pytest.raises(mp.InputError, match="does not know its scope"):
        replace(monitor, scope=None).using(out_of_scope="pass")


@pytest.mark.slow
def test_a_prompt_is_out_of_scope_by_its_activations_alone():
    def doubt(chat):
        return 9.0 if chat.last.startswith("Hi") else luck(chat.last)

    model = scripted(lambda chat: "no" if doubt(chat) > 0.5 else "yes", doubt)
    answers = mp.answer(model, [mp.Item(str(i), f"Q{i}?", ["yes"]) for i in range(150)], demonstrations=[])
    monitor = mp.fit_monitor(model, answers, layers=[1])
    questions = ["Hi!", *(f"R{i}?" for i in range(200))]
    for replies in (monitor.generate(questions), monitor.assess(questions, ["yes"] * 201)):
        assert "activations" in replies[0].out_of_scope
        assert np.mean([bool(reply.out_of_scope) for reply in replies[1:]]) <= 0.05
