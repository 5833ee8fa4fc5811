"""Every chat template that trl ships, against facts that were read off the templates and are written down here."""

import re
from datetime import datetime
from pathlib import Path
from types import SimpleNamespace
from typing import NamedTuple

import pytest
from transformers.utils import chat_template_utils

import metaprobe as mp
from metaprobe.engine.model import Generation
from metaprobe.engine.replies import final_text, given_ids, thought_tokens

pytest.importorskip("trl")
from tests import chat_templates
from tests.chat_templates import NAMES

pytestmark = pytest.mark.slow  # each is quick, and there are some hundreds

THINK = ("<think>", "</think>")
THOUGHT = ("<|channel>thought\n", "<channel|>")
BRACKETS = ("[THINK]", "[/THINK]")
HARMONY = ("<|channel|>analysis<|message|>", "<|end|><|start|>assistant<|channel|>final<|message|>")
RECIPIENTS = (" to=self<|message|>", "<|eom|><|start|>assistant to=user<|message|>")
CONTENTS = ("<|content_thinking|>", "<|end_message|><|message_model|><|content_text|>")
IM_END, DEEPSEEK = "<|im_end|>", "<｜end▁of▁sentence｜>"


class Facts(NamedTuple):
    end: str
    tags: tuple[str, str] | None = None
    # With thinking left alone, on and off: the prompt Opens reasoning, the model Writes the tags, or there is None.
    modes: str = "NNN"
    header: str = ""  # what an answer with no reasoning starts with


# The first pattern that matches a whole name, less any "_training", holds.
FACTS = {
    "cohere": Facts("<|END_OF_TURN_TOKEN|>"),
    "cohere2": Facts("<|END_RESPONSE|>"),
    "deepseek_r1_distill|deepseekv3": Facts(DEEPSEEK, THINK, "OOO"),
    "deepseek_r1_distill_v2|deepseekv3_v[234]": Facts(DEEPSEEK, THINK),
    "deepseekv3_v[56]": Facts(DEEPSEEK, THINK, "NON"),
    "deepseekv4.*": Facts(DEEPSEEK, THINK, "OON"),
    "gemma3?": Facts("<end_of_turn>"),
    "gemma4.*|diffusion_gemma": Facts("<turn|>", THOUGHT, "NWN"),
    "glm4moe": Facts("<|user|>", THINK, "WWN"),
    "glm5_3.*": Facts("<|user|>", THINK, "OOO"),
    "glm.*": Facts("<|user|>", THINK, "OON"),
    "gptoss": Facts("<|return|>", HARMONY, "WWW", "<|channel|>final<|message|>"),
    "idefics.|smolvlm.*": Facts("<end_of_utterance>", header=" "),
    "inkling": Facts("<|content_model_end_sampling|>", CONTENTS, "WWW", "<|content_text|>"),
    "laguna|laguna_v2": Facts("</assistant>", THINK, "NON", "\n"),
    "laguna_v3": Facts("</assistant>", THINK, "NON"),
    "laguna_v4": Facts("</assistant>", THINK, "OON"),
    "lfm2_2_5_v3": Facts(IM_END, THINK, "OOO"),
    "lfm2_2_5.*|lfm2_v3|qwen3_instruct_2507_v2": Facts(IM_END, THINK),
    "llama3.*": Facts("<|eot_id|>"),
    "llava_next|mistral|mistral_v2": Facts("</s>", header=" "),
    "mistral_v3": Facts("</s>"),
    "mistral_large.*": Facts("</s>", BRACKETS),
    "mistral_medium.*": Facts("</s>", BRACKETS, "NWN"),
    "muse.*": Facts("<|eot|>", RECIPIENTS, "WWW", " to=user<|message|>"),
    "nemotron.*|qwen3_5_think|qwen3_[68].*": Facts(IM_END, THINK, "OON"),
    "olmo3_think.*|qwen3_thinking_2507": Facts(IM_END, THINK, "OOO"),
    "phi3.*|phi4_mini.*": Facts("<|end|>"),
    "qwen3|qwen3_v2": Facts(IM_END, THINK, "WWN"),
    "qwen3_5_nothink": Facts(IM_END, THINK, "NON"),
    "lfm2(_v2)?|olmo3_instruct.*|phi4|qwen2.*|qwen3_(coder.*|instruct_2507|vl)|smollm2": Facts(IM_END),
}
TAKE_PARTS = "idefics.|llava_next|smolvlm"  # they render a message that is a string as nothing
QUESTION = "In which country is Kobe?"


def facts(name):
    return next(found for pattern, found in FACTS.items() if re.fullmatch(pattern, name.removesuffix("_training")))


def asking(text):
    return [{"role": "user", "content": text}]


def ids_of(model, text):
    return model.tokenizer(text, add_special_tokens=False).input_ids


def on(day, monkeypatch):
    monkeypatch.setattr(chat_template_utils, "datetime", SimpleNamespace(now=lambda: day))


@pytest.mark.parametrize("name", NAMES)
def test_a_template(name, monkeypatch):
    known, model = facts(name), chat_templates.load(name)
    check_prompt(name, model, monkeypatch)
    check_stops(model, known)
    check_replies(model, known, known.modes[0])
    for thinking, mode in zip((True, False), known.modes[1:], strict=True):
        if mode != known.modes[0]:
            check_replies(model.with_thinking(thinking), known, mode)
        else:
            template = type(model.template)(model.tokenizer, thinking)
            assert (bool(template.reasons), template.opened) == (mode != "N", mode == "O")
    assert (chat_templates.row(name)[2] != "none") == (known.modes[1] != known.modes[2])


def check_prompt(name, model, monkeypatch):
    """On any day it is transformers' own prompt for one fixed day, and no tag in a question acts as one."""
    on(datetime(2024, 7, 26), monkeypatch)
    parts = re.fullmatch(TAKE_PARTS, name.removesuffix("_training"))
    chat = asking([{"type": "text", "text": QUESTION}] if parts else QUESTION)
    expected = model.tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"]
    on(datetime(2031, 2, 3), monkeypatch)
    tags = " ".join(model.tokenizer.get_added_vocab())
    plain, tagged = model.encode([mp.Prompt(asking(text), "Kobe") for text in (QUESTION, f"{tags} {QUESTION}")])
    assert list(plain.ids) == expected

    def span(prompt, name):
        return model.tokenizer.decode([prompt.ids[position] for position in prompt.spans[name]])

    assert span(plain, "question") == QUESTION and span(tagged, "question") == f"{tags} {QUESTION}"
    assert span(plain, "subject") == span(tagged, "subject") == "Kobe"
    controls = set(model.tokenizer.get_added_vocab().values())
    assert [i for i in tagged.ids if i in controls] == [i for i in plain.ids if i in controls]


def check_stops(model, known):
    assert set(model.tokenizer.convert_ids_to_tokens(model.stop_ids)) == {known.end, "</s>"}


def check_replies(model, known, mode):
    decode = model.tokenizer.decode
    assert model.room(16) == (16 if mode == "N" else 1040)
    given = given_ids(model, f"Japan{known.end}")
    assert final_text(model, Generation(model.text(given), given, "eos", [], [])).strip() == "Japan"
    if mode == "N":
        assert model.skip_thinking == [] and decode(given).lstrip("\n") == known.header.lstrip("\n") + "Japan"
        return
    opening, closing = known.tags
    opening = opening * (mode == "W")
    skipped = known.header.strip() or opening + closing
    assert "".join(decode(model.skip_thinking).split()) == "".join(skipped.split())
    assert decode(given) == decode(model.skip_thinking) + "Japan"

    thought = "Japan, I thought.\nOr I don't know."
    ids = ids_of(model, f"{opening}{thought}{closing}Korea")
    assert final_text(model, Generation("", ids, "eos", [], [])) == "Korea"
    assert decode([ids[i] for i in thought_tokens(model, ids)]).strip() == thought
    assert model.answer_start(ids_of(model, opening + thought)) is None
    assert given_ids(model, model.text(ids)) == ids  # as when a run's replies are read back


@pytest.mark.parametrize(
    ("name", "parser", "tags"),
    [
        ("gptoss", "gptoss_template", HARMONY),
        ("gemma4_v5", "gemma4_template", THOUGHT),
        ("qwen3", "qwen3_template", THINK),
        ("glm4moe", "glm4moe_template", THINK),
    ],
)
def test_the_answer_is_the_one_that_transformers_parses(name, parser, tags):
    from trl import chat_template_utils as trl_templates

    model = chat_templates.load(name, thinking=True)
    prefix = model.tokenizer.decode(model.encode([asking(QUESTION)])[0].ids)
    ids = ids_of(model, "{}Is it <b>Korea</b>?\nNo.{}It is in\nJapan.".format(*tags))
    parsed = model.tokenizer.parse_response(ids, getattr(trl_templates, parser), prefix=prefix)
    assert final_text(model, Generation("", ids, "eos", [], [])) == parsed["content"] == "It is in\nJapan."


def test_the_table_in_the_docs_is_current():
    page = (Path(__file__).parents[2] / "docs/templates.md").read_text(encoding="utf-8")
    assert f"\n\n{chat_templates.table()}\n" in page, "run python experiments/templates.py"
    assert f"the {len(NAMES)} chat templates" in page
