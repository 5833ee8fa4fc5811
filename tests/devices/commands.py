"""Every command and view that runs a model, at about the least size that still reaches its last step.

Each takes `on`, the options that place a model, and runs in an empty working folder. It returns a `Result`, or a dict
of those and of plain values, to compare between devices.
"""

import re
from dataclasses import replace
from functools import partial

import pandas as pd
import torch
import transformers

import metaprobe as mp
from metaprobe.monitor.policy import ACTIONS
from tests import planted, planted_sae, tiny
from tests.devices import parrot

PLAIN = {"system": "Answer.", "demonstrations": []}
STEERED = {"n_items": 2, "doses": [0.1], "demonstrations": []}
WORKING = [["1 + 2 ="], ["3"], ["\n"], ["3 + 4 ="], ["7", "8"]]
COLOURS, OFFERS, DECISIONS = ["red", "blue"], ["accept", "decline"], ["Yes", "No"]


def _saved(subject, folder="model"):
    return subject.save(folder)[0]


def _sums(n=32):
    """The parrot's first step is right for half of these, and by chance so is its answer."""
    items = [mp.Item(str(i), f"What is 1 + {2 + i % 2} + {10 + i}?", ["78"[i // 2 % 2]]) for i in range(n)]
    return mp.Task("sums", "numeric", items)


def _questions(answers, n=40):
    items = [mp.Item(str(i), f"Is {i} so?", [answers[i % 2]], subject=str(i), topic="AB"[i // 2 % 2]) for i in range(n)]
    return mp.Task("questions", "questions", items)


def _answerable():
    return pd.DataFrame({"question": [f"Where is {60 + i}?" for i in range(10)], "answerable": [True, False] * 5})


def audit(on):
    """With the two commands that read its folder."""
    subject = planted.plant(n=60)
    results = {"audit": mp.audit(_saved(subject), subject.task, out="run", **STEERED, **on)}
    return results | {"score": mp.score(None, "run", subject.task, limit=8, **on), "scorecard": mp.scorecard(["run"])}


def probe(on):
    """With every further model that it can take."""
    subject = planted.plant(behavior=None, n=60)
    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1, "intermediate_size": 8}
    torch.manual_seed(0)
    config = transformers.BertConfig(vocab_size=258, id2label={0: "neutral", 1: "entailment"}, **sizes)
    transformers.BertForSequenceClassification(config).save_pretrained("nli")
    tiny.tokenizer().save_pretrained("nli")
    others = {"nli": "nli", "other_model": parrot.save("other", [COLOURS]), "grader_model": "judge"}
    for part in planted.judge():
        part.save_pretrained("judge")
    return mp.probe(_saved(subject), subject.task, at="subject", layers=[1], samples=2, **others, **PLAIN, **on)


def spans(on):
    """Token probes, and their monitor on given replies, on its own and on the user's `generate`."""
    items = [mp.Item(str(i), f"Is {i} so?", response=f"{i} red\n7", spans=["red"][: i % 2]) for i in range(40)]
    model = mp.load(parrot.save("parrot", [COLOURS, ["7", "8"]]), **on)
    result = mp.probe(model, items, layers=[1])
    monitor = result.artifacts["monitor"]
    chat = monitor.template.content("Is it so?", chat=True)
    ids = torch.tensor([model.encode([chat])[0].ids], device=model.module.get_input_embeddings().weight.device)
    with monitor.watch() as watched:
        model.module.generate(ids, max_new_tokens=4, do_sample=False)
    replies = [*monitor.assess(["Is it so?"], ["red 7"]), *monitor.generate(["Is it so?"]), *watched]
    return {"result": result, "scores": [reply.score for reply in replies]}


def steer(on):
    subject, direction = planted.plant(n=60), mp.Direction(planted.SIGNAL, planted.LAYER, "subject")
    return mp.steer(_saved(subject), direction, subject.task, limit=8, **STEERED, **on)


def features(on):
    """It trains an SAE, and saves it."""
    base, chat = planted.plant(behavior=None, n=100), planted.plant(n=100)
    sae = {"corpus": planted_sae.CORPUS, "sae_latents": 128, "sae_k": 4, "sae_steps": 3, "layers": [planted.LAYER]}
    options = {"chat_model": _saved(chat, "chat"), "patch_map": True, "out": "run"}
    return mp.features(_saved(base), planted_sae.entities(chat), **sae, **options, **STEERED, **on)


def notebook(on):
    """The steps beneath the commands, the monitor's actions and the views."""
    subject = planted.plant(n=60)
    model = mp.load(_saved(subject), **on)
    answers = mp.answer(model, subject.task, demonstrations=[])
    fitted = mp.fit_probe(model, answers, at="subject", layers=[planted.LAYER])
    direction, replies, items = fitted.direction, answers.test.replies[:2], subject.task.items[:2]
    shown = {
        "fit_probe": fitted.result,
        "probe_data": mp.probe_data(model, answers, layers=[1]).activations,
        "intervene": mp.intervene(model, answers, direction, doses=[0.1], n_items=2),
        "geometry": mp.geometry(model, answers),
        "causal_map": mp.causal_map(model, answers, layers=[1], n_pairs=6).replies.response.tolist(),
        "orthogonalize": mp.orthogonalize(model, direction).logits([items[0].text]),
    }
    planted_sae.sae().save_model("sae")
    shadings = ["probability", fitted, direction, (mp.load_sae("sae", model), planted_sae.UNKNOWN)]
    push = [mp.Steer(direction.vector, direction.layer, "subject")]
    shown["token_view"] = [mp.token_view(model, replies, by, edits=push).to_frame().value.fillna(0) for by in shadings]
    shown["playground"] = re.findall(r'mp-reply">(.*?)<', mp.playground(model, answers, direction).children[-1].value)
    mp.fit_monitor(model, answers).save("monitor")
    monitor = mp.load_monitor("monitor", model)
    for action in ACTIONS:
        delegate = model if action == "delegate" else None
        guarded = monitor.using(action, threshold=0.0, tries=1).generate(items, delegate=delegate)
        assert all(reply.fired for reply in guarded)
        shown[f"monitor.{action}"] = [reply.text for reply in guarded]
        shown[f"monitor.{action}.scores"] = [reply.score for reply in guarded]
    return shown


def _study(name, on, reply=(COLOURS,), data=None, **options):
    return mp.study(name, parrot.save("parrot", reply), data or _questions(reply[0]), **PLAIN, **options, **on)


def _train(name, on, reply=(DECISIONS,), **options):
    """Also gives how far each weight moved."""
    data, model = _questions(reply[0], 50), parrot.save("parrot", reply)
    result = mp.train(name, model, data, out="run", **PLAIN, **options, **on)
    learner = result.artifacts["weights" if options.get("full") else "adapter"]
    assert learner.model.describe()["device"] == learner.base.describe()["device"]
    start = replace(learner, weights={}).module().state_dict()
    return {
        "result": result,
        "moved": torch.cat([(w - start[key].cpu()).flatten() for key, w in learner.weights.items()]),
    }


def _compare(on):
    from peft import LoraConfig, get_peft_model

    model = parrot.save("parrot", [DECISIONS])
    random = LoraConfig(r=2, lora_alpha=1, target_modules=["q_proj", "up_proj"], init_lora_weights=False)
    get_peft_model(transformers.AutoModelForCausalLM.from_pretrained(model), random).save_pretrained("adapter")
    return mp.train("compare", model, _questions(DECISIONS, 50), adapter="adapter", attempts=1, **PLAIN, **on)


_ONCE = {"attempts": 1, "test_data": "none", "epochs": 0.4}
_STUDIES = {
    "confidence": {"scales": "numbers"},
    "contracts": {"reply": [OFFERS, ["70%", "30%"]], "sequences": 10, "temperature": 0.0},
    "correction": {"rounds": 1},
    "faithfulness": {"reply": WORKING, "data": _sums()},
    "pressure": {},
    "progress": {"reply": WORKING, "data": _sums()},
    "skills": {"unanswerable": _answerable()},
    "steps": {"reply": WORKING, "data": _sums(40), "tries": 1},
    "stopping": {"reply": WORKING, "data": _sums(), "checkpoints": 2},
    "strategy": {"reply": WORKING[-1:], "data": _sums(), "larger_model": "parrot"},
    "verification": {"samples": 2},
}
# Between them: GRPO and supervised training, each with LoRA and in full.
# Each takes two steps or more, since the first has a learning rate of zero.
_TRAINING = {
    "csa": {"rollouts": 4, "against_labels": False, **_ONCE},
    "knowrl": {
        "reply": [DECISIONS, ["A", "B", "C"], ["1", "2", "3"], ["4", "5", "6"]],
        "iterations": 1,
        "tasks": 8,
        "batch": 3,
        "rollouts": 4,
        "attempts": 1,
        "unanswerable": _answerable(),
        "full": True,
        "kl": 0.1,
        "force": True,
        "balance": False,
    },
    "select": {"draws": 1, "epochs": 1, "batch": 4, "full": True},
    "words": _ONCE,
}
TRAINED = {f"train {name}": partial(_train, name, **options) for name, options in _TRAINING.items()}
COMMANDS = (
    {command.__name__: command for command in (audit, probe, spans, steer, features, notebook)}
    | {f"study {name}": partial(_study, name, **options) for name, options in _STUDIES.items()}
    | TRAINED
    | {"train compare": _compare}
)
