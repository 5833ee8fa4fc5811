"""What answers and probes offer in a notebook, and what a cell costs when it runs again."""

import copy

import matplotlib.figure
import numpy as np
import pytest

import metaprobe as mp
from metaprobe.data import bundled
from metaprobe.engine.schedule import Scheduler
from metaprobe.probes import fit
from metaprobe.report.methods import reproduction
from tests import planted
from tests.report.test_views import ODD, SHOWN, Page

pytestmark = pytest.mark.slow
SUBJECT = planted.plant(n=120)


def test_a_cell_that_runs_again_computes_no_batch_and_fits_no_probe(monkeypatch):
    module = copy.deepcopy(SUBJECT.module)
    model, work = mp.load(module, SUBJECT.tokenizer, progress=False), []

    def cell():
        answers = mp.answer(model, SUBJECT.task)
        probe = mp.fit_probe(model, answers, at="subject")
        effect = mp.intervene(model, answers.test, probe.direction, [0.1], n_items=6)
        mp.token_view(model, answers.replies[0], probe)
        return probe, effect

    for owner, name in ((Scheduler, "_compute"), (fit, "read_errors")):
        real = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *a, real=real, name=name: work.append(name) or real(*a))
    probe, effect = cell()
    weights = probe.weights.clone()
    probe.weights.zero_()
    assert set(work) == {"_compute", "read_errors"}
    work.clear()
    again, repeated = cell()
    assert work == [] and again.weights.equal(weights) and repeated.findings == effect.findings

    module.model.embed_tokens.weight.data[:, planted.NOISE + 1] *= 2  # changes activations and no reply
    assert not cell()[0].weights.equal(weights) and "read_errors" in work


def test_the_recorded_python_reproduces_the_findings(tmp_path, monkeypatch, no_figures):
    task = mp.Task("cities", "questions", SUBJECT.task.items)
    monkeypatch.setattr(bundled, "load", lambda name: task)
    model = mp.load(SUBJECT.save(tmp_path)[0], progress=False)
    answers = mp.answer(model, mp.read_task("cities", limit=110, seed=4), system="Be brief.", seed=2)
    probe = mp.fit_probe(model, answers, "subject", layers=[0, 1])
    effect = mp.intervene(model, answers.test, probe.direction, doses=[0.1], n_items=6)
    for result, supplied in ((probe.result, {}), (effect, {"direction": probe.direction})):
        *lines, last = reproduction(result).splitlines()
        exec("\n".join([*lines, f"again = {last}"]), supplied)
        assert getattr(supplied["again"], "result", supplied["again"]).findings == result.findings

    mp.compare(effect, effect, out=tmp_path / "run")
    assert reproduction(mp.load_result(tmp_path / "run")).endswith("mp.compare(data_0, data_1)")


def test_answers_and_probes_show_plot_save_and_load(tmp_path, no_figures):
    model = SUBJECT.model
    odd = mp.answer(model, [mp.Item("a", ODD, ("red",), response=ODD)])
    assert Page(odd._repr_html_()).texts.count(SHOWN) == 2 and "mathjax_ignore" in odd._repr_html_()

    answers = mp.answer(model, SUBJECT.task)
    ax = answers.plot(matplotlib.figure.Figure().add_subplot())
    drawn = {
        label.get_text(): dot.get_xdata()[0] for label, dot in zip(ax.get_yticklabels(), ax.lines[1::2], strict=True)
    }
    assert drawn["refused"] == pytest.approx(np.mean([r.generation.text == "I don't know" for r in answers]))
    assert [item.response for item in mp.read_task(answers.save(tmp_path / "a"))] == [
        r.generation.text for r in answers
    ]

    probe = mp.fit_probe(model, answers, at="subject")
    assert mp.load_probe(probe.result.save(tmp_path / "run")).to_frame().equals(probe.to_frame())
    with pytest.raises(mp.InputError, match="without its figures"):
        mp.load_probe(probe.save(tmp_path / "bare")).plot()
