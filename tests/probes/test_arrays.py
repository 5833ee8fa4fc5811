import numpy as np
import pytest

import metaprobe as mp
from tests import planted, tiny


def test_statements_give_the_activations_of_a_plain_forward_pass():
    model = tiny.model()
    items = [mp.Item(f"s{i}", f"Item {i} is here.", label=i % 3 == 0, group=str(i // 2)) for i in range(12)]
    data = mp.probe_data(model, mp.Task("few", "statements", items), layers=[2, 0])
    assert data.activations.shape == (12, 2, model.width) and data.target == "truth"
    for row, item in enumerate(items):
        states = tiny.forward(model.module, model.tokenizer(item.text).input_ids)[1]
        np.testing.assert_allclose(data.activations[row], states[-1, list(data.layers)], atol=1e-4)
        assert (data.ids[row], data.labels[row]) == (item.id, item.label)
    assert len(set(data.groups)) == 6 and set(data.folds) == set(range(5))
    assert (data.folds[::2] == data.folds[1::2]).all()


def test_answers_give_the_graded_replies_in_their_own_split():
    subject = planted.plant(n=40)
    answers = mp.answer(subject.model, subject.task)
    data = mp.probe_data(subject.model, answers, "subject")
    rows = [row for row, reply in enumerate(answers) if not reply.generation.text.startswith("I don't")]
    assert 0 < len(rows) < 40 and data.layers == (0, 1, 2)
    assert data.ids.tolist() == [subject.task[row].id for row in rows]
    assert (data.labels == subject.wrong[rows]).all() and (data.folds == answers.folds[rows]).all()
    np.testing.assert_allclose(data.activations[:, planted.LAYER, planted.DOUBT], subject.doubt[rows], atol=1e-4)
    for model, given in ((tiny.model(), answers), (subject.model, subject.task)):
        with pytest.raises(mp.InputError, match="this model's answers"):
            mp.probe_data(model, given)
