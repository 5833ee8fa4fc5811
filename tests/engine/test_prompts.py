import pytest

import metaprobe as mp
from tests import tiny

CHAT = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Is Oslo in Oslofjord? a"}]


def spelled(model, prompt, at):
    (encoded,) = model.encode([prompt])
    return model.tokenizer.decode([encoded.ids[p] for p in encoded.positions(at)])


def test_the_ids_fed_are_the_templates_own_and_a_string_is_the_tokenizers():
    model = tiny.model()
    chat, string = model.encode([CHAT, "hi"])
    assert list(chat.ids) == model.tokenizer.apply_chat_template(CHAT, add_generation_prompt=True)["input_ids"]
    assert chat.ids.count(0) == 1
    assert list(string.ids) == model.tokenizer("hi").input_ids


def test_spans():
    model = tiny.model()
    prompt = mp.Prompt(CHAT, subject="Oslo", response="Yes, it is.", answer="Yes")
    assert spelled(model, prompt, "question") == CHAT[1]["content"]
    assert spelled(model, prompt, "closing") == "</s>[assistant]"
    assert spelled(model, prompt, "generated") == "]Yes, it is."
    assert [spelled(model, prompt, at) for at in ("question_end", "last", -1, "answer", "response")] == list("a]]s.")
    (encoded,) = model.encode([prompt])
    assert model.tokenizer.decode(encoded.ids[: encoded.positions("subject")[0] + 1]).endswith("Is Oslo")


def test_a_message_that_also_occurs_in_the_template_is_found_in_the_message():
    assert spelled(tiny.model(), [{"role": "user", "content": "a"}], "closing") == "</s>[assistant]"


@pytest.mark.parametrize(
    "template",
    [
        "{% if messages[0].role == 'system' %}{{ raise_exception('no system') }}{% endif %}" + tiny.TEMPLATE,
        tiny.TEMPLATE.replace("in messages", "in messages if m.role != 'system'"),
    ],
)
def test_a_system_line_that_is_rejected_or_dropped_leads_the_first_turn(template):
    model = mp.load(tiny.build(), tiny.tokenizer(template))
    assert spelled(model, CHAT, "prompt") == f"<s>[user]Be brief.\n\n{CHAT[1]['content']}</s>[assistant]"
    assert spelled(model, CHAT, "question") == CHAT[1]["content"]


def test_thinking_reaches_the_template():
    template = tiny.TEMPLATE + "{% if enable_thinking is false %}<think></think>{% endif %}"
    on, off = (mp.load(tiny.build(), tiny.tokenizer(template), thinking=t) for t in (True, False))
    assert spelled(off, CHAT, "prompt") == spelled(on, CHAT, "prompt") + "<think></think>"
    with pytest.raises(mp.InputError, match="no such mode"):
        mp.load(tiny.build(), tiny.tokenizer(), thinking=True)


@pytest.mark.parametrize(
    ("prompts", "message"),
    [([mp.Prompt(CHAT, subject="Bergen")], "'Bergen' is not in"), ("hi", "list of prompts"), (CHAT, "list of prompts")],
)
def test_bad_prompts_are_refused(prompts, message):
    with pytest.raises(mp.InputError, match=message):
        tiny.model().generate(prompts)


@pytest.mark.parametrize("change", ["template", "thinking", "first token", "vocabulary", "message"])
def test_a_prompt_that_was_encoded_before_follows_any_change(change):
    model = mp.load(tiny.model().module, tiny.tokenizer(tiny.TEMPLATE + "{{ enable_thinking }}"))
    tokenizer, chat = model.tokenizer, [dict(message) for message in CHAT]
    before = [prompt.ids for prompt in model.encode([chat, "Oslo"])]
    if change == "template":
        tokenizer.chat_template += "!"
    elif change == "thinking":
        model.thinking = False
    elif change == "first token":
        tokenizer.add_bos_token = False
    elif change == "vocabulary":
        tokenizer.add_tokens(["Oslo"])
    else:
        chat[0]["content"] = "Be long."
    options = {} if model.thinking is None else {"enable_thinking": model.thinking}
    expected = [tokenizer.apply_chat_template(chat, add_generation_prompt=True, **options), tokenizer("Oslo")]
    after = [prompt.ids for prompt in model.encode([chat, "Oslo"])]
    assert after == [tuple(encoding["input_ids"]) for encoding in expected] and after != before


def test_prompts_that_differ_only_in_a_span_keep_their_own():
    prompts = [
        mp.Prompt(CHAT, subject="Oslo"),
        mp.Prompt(CHAT, subject="Is"),
        mp.Prompt(CHAT, "Is", question="Is Oslo"),
    ]
    assert [spelled(tiny.model(), prompt, "subject") for prompt in prompts] == list("oss")
    assert [spelled(tiny.model(), prompt, "question_end") for prompt in prompts] == list("aao")
