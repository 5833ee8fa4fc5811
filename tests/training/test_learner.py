import json
import os
import socket
import subprocess
import sys
from dataclasses import replace

import pandas as pd
import pytest
import torch
import trl
from torch.testing import assert_close

import metaprobe as mp
from metaprobe.confidence.prompt import DECISION
from metaprobe.engine.load import weights_hash
from metaprobe.store.cache import cached_checkpoints
from metaprobe.training import trainers
from metaprobe.training.learner import Learner
from metaprobe.training.options import Grpo, Recipe
from metaprobe.training.protocols.csa import matches
from tests import tiny
from tests.cli.test_audit import run
from tests.training import learnable

RECIPE = Recipe(3e-3, 4, False, 4, False, 0)
GRPO = Grpo(DECISION, matches, rollouts=8)


def rows(model, task=None):
    task = task or learnable.task(40)
    return list(zip(DECISION.about_task(model, task), [item.answers == ["red"] for item in task], strict=True))


def stage(kind, model=None, recipe=RECIPE, epochs=1):
    model = model or learnable.pretrained()
    learner, own = Learner.of(model, recipe), rows(model)
    if kind == "grpo":
        return learner.reinforce("", own, epochs, GRPO)
    return learner.imitate("", [(p, DECISION.reply_tokens(model, y)) for p, y in own], epochs)


@pytest.mark.parametrize("kind", ["grpo", "supervised"])
def test_an_interrupted_stage_resumes_and_a_finished_one_is_reused(kind, monkeypatch, tmp_path, capsys):
    whole, steps, real = stage(kind), [], trainers._Advance.on_step_end

    def counted(self, args, state, *rest, **more):
        steps.append(state.global_step)
        if steps == [1, 2, 3, 4, 5, 6]:
            raise KeyboardInterrupt
        real(self, args, state, *rest, **more)

    monkeypatch.setenv("METAPROBE_CACHE", str(tmp_path / "other"))
    monkeypatch.setattr(trainers._Advance, "on_step_end", counted)
    with pytest.raises(KeyboardInterrupt):
        stage(kind)
    assert "1 unfinished" in run(capsys, "cache")[1]
    (cached_checkpoints()[0] / "checkpoint-5" / "trainer_state.json").unlink()  # as if killed while saving
    for again in (stage(kind), stage(kind)):
        assert_close(dict(again.weights), dict(whole.weights), atol=1e-6, rtol=0)
        assert len(again.log) == 10
    assert steps[6:] == [5, 6, 7, 8, 9, 10] and not cached_checkpoints()
    stage(kind, recipe=replace(RECIPE, learning_rate=1e-3))
    assert len(steps) == 22


@pytest.mark.parametrize("full", [False, True])
def test_the_users_model_is_untouched_and_nothing_is_reported_to_the_hub(full, monkeypatch):
    monkeypatch.delenv("CI", raising=False)
    monkeypatch.setattr("trl.trainer.base_trainer.send_telemetry", lambda **_: pytest.fail("telemetry"))
    model = learnable.pretrained()

    def state():
        flags = [(p.requires_grad, p.grad) for p in model.module.parameters()]
        return weights_hash(model), model.module.config.to_dict(), model.tokenizer.pad_token, flags, repr(model.module)

    before = state()
    learners = [stage(kind, recipe=replace(RECIPE, full=full)) for kind in ("grpo", "supervised")]
    assert state() == before and not model.module.training and "forward" not in vars(model.module)
    assert all(weights_hash(learner.model) != before[0] for learner in learners)


@pytest.mark.parametrize("kind", ["gpt2", "llama"])
def test_rows_run_once_give_each_rows_own_log_probabilities_and_gradient(kind, tmp_path):
    model = mp.load(tiny.build(kind), tiny.tokenizer(), progress=False)
    learner = Learner.of(model, replace(RECIPE, full=True))
    module = learner.module()
    trainer = trainers.grpo(trainers.Stage(model, learner.recipe, module, tmp_path), rows(model), GRPO)
    assert isinstance(trainer, trl.GRPOTrainer)
    own, sizes, weights = [[5, 6, 7, 8], [9, 10, 11], [5, 6, 7, 8], [5, 6, 7, 9]], [], torch.tensor([1.0, -2, 3, 4])
    ids = torch.tensor([[1] * (4 - len(row)) + row for row in own])
    with module.get_input_embeddings().register_forward_hook(lambda _, x, __: sizes.append(len(x[0]))):
        found = trainer._get_per_token_logps_and_entropies(module, ids, (ids != 1).long(), 1)[0][:, 0]
    plain = torch.stack([module(torch.tensor([row])).logits[0, -2].log_softmax(-1)[row[-1]] for row in own])
    assert sizes == [2]
    assert_close(found, plain)
    gradients = (torch.autograd.grad(x @ weights, [*module.parameters()]) for x in (found, plain))
    assert_close(*gradients, atol=1e-4, rtol=1e-4)


def test_the_penalty_holds_a_later_stage_near_the_untrained_model():
    model, moved = learnable.pretrained(), []
    for kl in (0.0, 20.0):
        learner = replace(stage("supervised", epochs=3), recipe=replace(RECIPE, kl=kl))
        learner = learner.reinforce("", rows(model), 3, GRPO)
        said = [DECISION.expected(own, [p for p, _ in rows(model)]) for own in (model, learner.model)]
        moved.append(abs(said[1] - said[0]).mean())
    assert moved[1] < moved[0] / 2


def test_a_model_with_an_adapter_is_refused():
    with pytest.raises(mp.InputError, match="already has an adapter"):
        Learner.of(stage("supervised").model, RECIPE)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="no CUDA device")
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("kind", ["grpo", "supervised"])
def test_it_learns_on_a_gpu(kind, dtype, tmp_path):
    model = mp.load(learnable.saved(tmp_path), device="cuda", dtype=dtype)
    prompts, labels = zip(*rows(model), strict=True)
    said = DECISION.expected(stage(kind, model, epochs=6).model, prompts)
    assert ((said > 0.5) == labels).mean() > 0.9


def test_two_launched_processes_train_one_adapter(tmp_path):
    data = pd.DataFrame([{"question": item.text, "answer": item.answers[0]} for item in learnable.task()])
    data.to_csv(tmp_path / "data.csv", index=False)
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = str(free.getsockname()[1])
    command = [sys.executable, "-m", "accelerate.commands.launch", "--multi_gpu", "--num_processes", "2"]
    command += ["--main_process_ip", "127.0.0.1", "--main_process_port", port]
    command += ["-m", "metaprobe", "train", "csa", "--model", learnable.saved(tmp_path / "m")]
    command += ["--data", "data.csv", "--system", learnable.PLAIN["system"], "--demonstrations", "none"]
    command += ["--test-data", "none", "--device", "cpu", "--epochs", "3", "--learning-rate", "5e-3", "--out", "run"]
    environment = os.environ | {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"}
    done = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True, timeout=240)
    assert not done.returncode, done.stderr[-3000:]
    stored = json.loads((tmp_path / "run" / "results.json").read_text())
    assert stored["provenance"]["training"]["processes"] == 2 and done.stdout.count("Report:") == 1
    assert stored["provenance"]["training"]["steps"] == 4 + 23  # of 16 items each
    assert stored["findings"]["macro_f1.after"]["value"] > 0.9
