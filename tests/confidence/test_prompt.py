"""`ConfidencePrompt`, against a plain forward pass and against models whose replies are written out."""

import numpy as np
import pytest

import metaprobe as mp
from metaprobe.confidence.prompt import DIGIT, ConfidencePrompt
from tests import tiny
from tests.scripted import scripted

ITEMS = [mp.Item(str(i), f"Lamp {i}?", ("red",)) for i in range(3)]


def test_the_expected_digit_and_the_odds_of_failure_equal_a_plain_recompute():
    model = tiny.model()
    prompts = DIGIT.about(mp.answer(model, [mp.Item("0", "Where?", ("Peru",), response="Chile")], record=[]))
    ids = model.encode(prompts)[0].ids
    assert model.tokenizer.decode(ids).endswith("Where?\nYour answer: Chile</s>[assistant]")
    digits = model.tokenizer.convert_tokens_to_ids(list("0123456789"))
    chances = tiny.forward(model.module, ids)[0][-1].softmax(-1)[digits].detach().numpy()
    expected = np.average(np.arange(10) / 9, weights=chances)
    assert np.ravel(DIGIT.read(model, prompts)) == pytest.approx([expected, chances.sum()], rel=1e-3)
    assert DIGIT.doubt(model, prompts, [()])[0, 0] == pytest.approx(np.log(1 / expected - 1), abs=1e-3)


@pytest.mark.parametrize("sampled", [False, True])
@pytest.mark.parametrize(("scale", "replies"), [("numbers", ["30%", "90%"]), ("words", ["Doubtful", "Certain"])])
def test_a_reply_off_the_scale_is_no_confidence(scale, replies, sampled):
    model = scripted(lambda chat: [*replies, "Peru"][int(chat.last[5])])
    answers = mp.answer(model, ITEMS, behavior=None, record=[])
    confidence = ConfidencePrompt.of("before", scale).ask(answers, sampled)
    assert confidence == pytest.approx([0.3, 0.9, np.nan], abs=1e-3, nan_ok=True)
