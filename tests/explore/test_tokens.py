import pytest
import torch

import metaprobe as mp
from tests import planted, planted_sae, tiny
from tests.report.test_views import Page

REPLY = "<b>$x_1$ 😀 שלום"


def test_values_under_an_edit_equal_a_plain_forward_pass_and_text_stays_whole(tmp_path, no_figures):
    model, vector = tiny.model(), tiny.vector(0, 3)
    prompt = mp.Prompt([{"role": "user", "content": "Who is Al?"}], subject="Al", response=REPLY)
    encoded, edit = model.encode([prompt])[0], mp.Steer(vector, 1, "subject")
    (place,), start = encoded.positions("subject"), encoded.spans["question"].start
    logits, states = tiny.forward(model.module, encoded.ids, [(1, tiny.adding(vector, place))])
    chances = logits.softmax(-1)[range(start - 1, len(encoded.ids) - 1), encoded.ids[start:]]

    view = mp.token_view(model, prompt, edits=[edit])
    frame = view.to_frame()
    assert frame.value.tolist() == pytest.approx(chances.tolist(), rel=1e-3)
    assert frame[frame.edited][["position", "token"]].values.tolist() == [[place, "l"]]
    assert "".join(frame[frame.in_reply].token) == REPLY and "😀" in frame.token.tolist()
    marks = [attrs for tag, attrs in Page(view._repr_html_()).tags if "mp-token" in attrs.get("class", "").split()]
    assert [float(mark["title"].removesuffix(", edited")) for mark in marks] == pytest.approx(
        chances.tolist(), rel=0.01
    )
    assert ["mp-edited" in mark["class"] for mark in marks] == frame.edited.tolist()
    assert mp.load_result(view.save(tmp_path)).sections[0].highlights == view.sections[0].highlights

    direction = mp.Direction(tiny.vector(1), 2, mean=0.5)
    projected = mp.token_view(model, [prompt], direction, edits=[edit]).to_frame().value
    assert projected.tolist() == pytest.approx((states[start:, 2] @ direction.vector - 0.5).tolist(), abs=1e-3)


def test_a_missing_reply_is_written_under_the_edit():
    model, vector = tiny.model(), tiny.vector(2, 5)
    ids = model.encode(["abc"])[0].ids
    said, logprobs = tiny.greedy(model.module, ids, 4, [(1, tiny.adding(vector, slice(len(ids) - 1, None)))])
    frame = mp.token_view(model, "abc", edits=[mp.Steer(vector, 1, "generated")], max_new_tokens=4).to_frame()
    assert frame[frame.in_reply].value.tolist() == pytest.approx(torch.tensor(logprobs).exp().tolist(), rel=1e-3)
    assert frame.edited.tolist() == [False, False, *[True] * (1 + len(said))]


@pytest.mark.slow
def test_a_latent_and_a_probe_light_up_the_name_that_is_doubted():
    subject = planted.plant(n=120)
    model, answers = subject.model, mp.answer(subject.model, subject.task)
    reply, doubt = answers.replies[subject.doubt.argmax()], subject.doubt.max()
    sae = mp.load_sae(planted_sae.sae(), model)
    frame = mp.token_view(model, reply, (sae, planted_sae.UNKNOWN)).to_frame()
    assert frame[frame.value > 0].token.str.strip().tolist() == [reply.item.subject]
    assert frame.value.max() == pytest.approx(doubt - 0.01, abs=1e-4)
    probe = mp.fit_probe(model, answers, at="subject")
    frame = mp.token_view(model, reply, probe).to_frame()
    assert frame[frame.token.str.strip() == reply.item.subject].value.item() == pytest.approx(
        probe.score(model, [reply.prompt])[0]
    )
    for prompts, by, message in [
        (answers, "probability", "1 to 50"),
        (reply, (sae, 999), "latents 0 to"),
        (reply, "entropy", "Shade by"),
        (reply, mp.Direction([1.0, 0.0], 0), "width"),
    ]:
        with pytest.raises(mp.InputError, match=message):
            mp.token_view(model, prompts, by)
