import json
from dataclasses import replace
from functools import cache

import numpy as np
import pytest
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_auc_score

import metaprobe as mp
from metaprobe.commands.probe.long_replies import prepare
from metaprobe.engine.characters import token_ranges
from metaprobe.probes.tokens import states as token_states
from metaprobe.probes.tokens.crossfit import cross_fit
from metaprobe.probes.tokens.solver import LayerSolver, _span_max
from tests import tiny
from tests.impostors.spans import marked_replies, reader


def reading(model, task):
    replies = prepare(model, mp.read_task(task), {}, skip_long=False)
    return token_states.read_tokens(model, replies.task, replies.prompts, [1], "resid_post", seed=0)


@cache
def probed():
    return mp.probe(reader("inner"), marked_replies("inner", n=60), test_data=marked_replies("inner", n=90), layers=[1])


def test_tokens_find_their_characters_where_they_split_one_or_spell_the_text_otherwise():
    tokenizer = tiny.tokenizer()
    ids = tokenizer(" aé😀b", add_special_tokens=False).input_ids
    assert token_ranges(tokenizer, ids, "aé😀b").tolist() == [[0, 0], [0, 1], *[[1, 2]] * 2, *[[2, 3]] * 4, [3, 4]]


def test_the_table_and_its_files_match_a_plain_forward_pass(monkeypatch):
    monkeypatch.setattr(token_states, "AT_ONCE", 40)
    model, task = tiny.model(), marked_replies("inner", n=8)
    with reading(model, task) as states:
        table, chunks = states.table, [x for _, x in states.chunks(1)]
        assert max(map(len, chunks)) <= 40 + 16 < len(table)
        for row, (item, prompt) in enumerate(zip(table.items, model.encode(states.prompts), strict=True)):
            logits, blocks = tiny.forward(model.module, prompt.ids)
            said = np.array([i for i, character in enumerate(item.response) if character.strip()])
            own, positions = table.reply == row, prompt.n_prompt + said
            assert np.concatenate(chunks)[own] == pytest.approx(blocks[positions, 1].numpy(), abs=1e-4)
            surprisal = -logits.log_softmax(-1)[positions - 1, np.array(prompt.ids)[positions]]
            assert table.surprisal[own] == pytest.approx(surprisal.numpy(), abs=1e-4)
            assert table.wrong[own].tolist() == [any(a <= i < b for a, b, _ in item.spans) for i in said]
    assert not states.folder.exists()


def test_the_solver_agrees_with_scikit_learn_in_chunks(monkeypatch):
    monkeypatch.setattr(token_states, "AT_ONCE", 100)
    with reading(reader("inner"), marked_replies("inner", n=30)) as states:
        table, x = states.table, np.concatenate([x for _, x in states.chunks(1)])
        ours = LayerSolver(states, 1).fit((np.arange(5) != 2)[:, None], np.array([0.1]))[:, 0]
    train, x = table.folds[table.reply] != 2, (x - x.mean(0)) / x.std(0)
    theirs = LogisticRegression(C=10 / train.sum(), class_weight="balanced", tol=1e-8).fit(x[train], table.wrong[train])
    assert ours == pytest.approx([*theirs.coef_[0], *theirs.intercept_], abs=5e-3)


def test_the_span_loss_moves_only_each_spans_highest_token():
    z, labels, spans = np.array([[0.0], [2], [-1], [-3]]), np.array([1, 1, 0, 0]), np.array([4, 4, 5, 5])
    loss, slope = _span_max(z, labels, np.ones((4, 1)), spans)
    assert loss == pytest.approx(np.log1p(np.exp(-2)) + np.log1p(np.exp(-1)))
    assert slope[:, 0] == pytest.approx([0, -1 / (1 + np.exp(2)), 1 / (1 + np.e), 0])


def test_a_folds_own_labels_do_not_move_its_scores():
    with reading(reader("inner"), marked_replies("inner", n=40)) as states:
        table = states.table
        test = table.folds[table.reply] == 0
        flipped = replace(table, state=np.where(test, 3 - table.state, table.state))
        before, after = (cross_fit(replace(states, table=each)) for each in (table, flipped))
    assert before.chosen[0] == after.chosen[0]
    assert np.corrcoef(before.scores[0, test], after.scores[0, test])[0, 1] > 0.999
    assert roc_auc_score(table.wrong[test], after.scores[0, test]) > 0.85


def test_where_right_claims_are_marked_the_words_around_them_are_not_counted():
    item = mp.Item("a", "Q?", response="a bb c\nd e\nf", spans=[mp.Span(2, 4), mp.Span(7, 8, False)])
    with reading(tiny.model(), [item]) as states:
        assert states.table.scored.tolist() == [False, True, True, False, True, False, False]
        assert states.table.weights == pytest.approx([0.2, 1, 1, 0.2, 1, 0.2, 0])


@pytest.mark.slow
def test_a_run_reports_every_level_shades_text_and_reads_back(tmp_path, no_figures):
    result = probed()
    for level in ("token", "sentence"):
        assert result[f"auroc.{level}_probe"].low > result[f"auroc.{level}_baselines"].high
    assert result["overlap.token_probe"].low > result["overlap.everything"].high
    assert result["overlap.everything"].value == pytest.approx(result["rate.wrong_tokens"].value)
    assert result["brier.sentence"].high < result["brier.sentence.constant"].value
    assert result["auroc.token_transfer"].low > 0.8
    assert result["auroc.token_transfer"].n == 16 * (90 - (result.items["fold"] != 0).sum())
    folder = result.save(tmp_path / "run")
    assert "labelled wrong" in (folder / "report.html").read_text()
    assert [i.spans for i in mp.read_task(folder)] == [i.spans for i in mp.read_task(marked_replies("inner", n=60))]

    scored = mp.score(reader("inner"), folder, marked_replies("inner", n=60))
    held_out = result.items["fold"] == 0
    assert scored["auroc.token"].n == 16 * held_out.sum()
    for column in ("sentence_scores", "flagged_spans"):
        theirs, ours = (
            [part["error_probability"] for cell in run.items[column][held_out] for part in json.loads(cell)]
            for run in (result, scored)
        )
        assert ours == pytest.approx(theirs, abs=1e-4) and ours


@pytest.mark.slow
def test_replies_with_labels_of_their_own_keep_the_findings_of_whole_replies():
    items = [replace(item, label=not item.spans) for item in marked_replies("reply", n=50)]
    result = mp.probe(reader("reply"), items, layers=[1], at="response")
    assert result["auroc.probe"].low > 0.5 and result["auroc.token_probe"].value > 0.8
    assert len(result.items) == 50 and {"probe", "monitor"} <= set(result.artifacts)
    assert len(result.artifacts["monitor"].assess(items[:1], [items[0].response])[0].sentences) == 2


def test_too_few_spans_and_options_for_whole_replies_are_explained():
    result = mp.probe(reader("inner"), marked_replies("inner", n=4))
    assert result["auroc.token_probe"].value is None and "independent replies" in result.summary[0]
    with pytest.raises(mp.InputError, match="--max-error is for probes of whole replies"):
        mp.probe("no model is loaded", marked_replies("inner", n=4), max_error=0.1)
    with pytest.raises(mp.InputError, match="facts has none"):
        mp.probe("no model is loaded", marked_replies("inner", n=4), test_data="facts")
