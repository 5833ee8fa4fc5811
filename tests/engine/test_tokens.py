"""Text to tokens, on tokenizers whose tokens depend on what stands beside them."""

import math

import pytest
import transformers
from tokenizers import Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, trainers

import metaprobe as mp
from metaprobe.confidence.prompt import PERCENTAGE, ConfidencePrompt
from metaprobe.engine.choices import choice_probabilities, option_ids
from metaprobe.engine.replies import given_ids, reply_ids, text_ids
from tests import tiny
from tests.reciter import monitor_of, reciting

TURNS = "{% for m in messages %}<{{ m.role }}>\n{{ m.content }}<end>\n{% endfor %}"
TURNS += "{% if add_generation_prompt %}<assistant>\n{% endif %}"
SPACED = "{% for m in messages %}{{ m.role }}: {{ m.content }}</s>{% endfor %}"
SPACED += "{% if add_generation_prompt %}assistant:{% endif %}"
CHAT = [{"role": "user", "content": "True or False"}]


def sentencepiece(template, legacy):
    """Words start with "▁", and unknown characters fall back on bytes. The older kind adds "▁" after every tag."""
    pieces = [
        "<s>",
        "</s>",
        "<end>",
        *(f"<0x{byte:02X}>" for byte in range(256)),
        *"▁Truei",
        "Tr",
        "ue",
        "True",
        "▁True",
    ]
    merges = [("T", "r"), ("u", "e"), ("Tr", "ue"), ("▁", "True")]
    core = Tokenizer(models.BPE({piece: i for i, piece in enumerate(pieces)}, merges, byte_fallback=True))
    if legacy:
        core.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    else:
        core.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1)]
    core.decoder = decoders.Sequence(steps)
    core.add_special_tokens(pieces[:3])
    tokens = transformers.PreTrainedTokenizerFast(
        tokenizer_object=core, chat_template=template, bos_token="<s>", eos_token="</s>"
    )
    return mp.load(tiny.build(vocab_size=len(pieces)), tokens)


@pytest.mark.parametrize("legacy", [False, True])
@pytest.mark.parametrize(("template", "piece"), [(TURNS, "True"), (SPACED, "▁True"), (None, "▁True")])
def test_a_reply_is_tokenised_as_it_stands_in_the_conversation(template, piece, legacy):
    model = sentencepiece(template, legacy)
    names, prompt = model.tokenizer.convert_ids_to_tokens, CHAT if template else "Q: True or False\nA:"
    assert names(reply_ids(model, "True")) == names(given_ids(model, "True")) == [piece]
    assert names(text_ids(model, "True")) == ["True"] and names(text_ids(model, " True")) == ["▁True"]
    assert names(text_ids(model, "\n")) == ["<0x0A>"]

    (asked,) = model.encode([prompt])
    true = model.tokenizer.convert_tokens_to_ids(piece)
    expected = tiny.forward(model.module, asked.ids)[0][-1].softmax(-1)[true]
    assert choice_probabilities(model, [prompt], ["True"]).item() == pytest.approx(float(expected), rel=1e-4)
    if template:
        whole = model.tokenizer.apply_chat_template([*CHAT, {"role": "assistant", "content": "True"}])["input_ids"]
        assert whole[: len(asked.ids) + 1] == [*asked.ids, true]


def test_a_response_given_as_text_gains_no_space():
    model = sentencepiece(TURNS, legacy=True)
    for content, response in (("It is\n", "True"), ("It is", " True")):
        (encoded,) = model.encode([mp.Prompt(content, response=response)])
        assert list(encoded.ids) == model.tokenizer(content + response).input_ids


def joining_tokenizer():
    """As in Llama 3 and Qwen, punctuation takes the line breaks after it into its token."""
    core = Tokenizer(models.BPE())
    words = pre_tokenizers.Split(Regex(r" ?\p{L}+|\p{N}+| ?[^\s\p{L}\p{N}]+\n*|\s+"), "isolated")
    core.pre_tokenizer = pre_tokenizers.Sequence([words, pre_tokenizers.ByteLevel(False, use_regex=False)])
    core.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(special_tokens=["<s>", "</s>"], initial_alphabet=alphabet, show_progress=False)
    core.train_from_iterator(["90%\n\n"], trainer)
    return transformers.PreTrainedTokenizerFast(tokenizer_object=core, eos_token="</s>")


def test_a_percentage_is_read_where_its_sign_is_part_of_the_line_break():
    tokens = joining_tokenizer()
    assert tokens.batch_decode([[i] for i in tokens(" 90%\n\n").input_ids]) == [" ", "90", "%\n\n"]
    model, asking = reciting(tokens, {"A:": " 90%\n\n"}), ConfidencePrompt(mp.Preset(), ("10%", "90%"), (0.1, 0.9))
    prompts = asking.prompts(model, ["Sure?"])
    assert asking.sample(model, prompts, seed=0) == pytest.approx([0.9])
    (confidence,), (mass,) = asking.read(model, prompts)
    assert (confidence, mass) == (pytest.approx([0.9]), pytest.approx([1.0], abs=1e-4))
    answers = mp.answer(model, mp.Task("shares", "questions", [mp.Item("1", "What share?", ("90%",))]))
    assert [(r.generation.text, r.reading.status) for r in answers] == [(" 90%", "right")]
    assert [r.draft for r in monitor_of(model, action="hedge").generate(["What share?"])] == [" 90%"]


def test_the_ways_to_end_an_option_are_each_counted_once():
    model = mp.load(tiny.build(vocab_size=len(tokens := joining_tokenizer())), tokens)
    head = tokens("A: 90").input_ids
    logp = tiny.forward(model.module, head)[0].log_softmax(-1)
    ways = [tokens(sign).input_ids for sign in ("%", "%\n", "%\n\n")]
    signs = sorted({way[0] for way in ways})
    expected = math.exp(logp[1, head[2]] + logp[2, head[3]]) * float(logp[3, signs].exp().sum())
    assert len(signs) > 1
    assert choice_probabilities(model, ["A:"], ["90%"]).item() == pytest.approx(expected, rel=1e-4)


def test_an_option_after_a_lead_has_one_space():
    for model in (tiny.model(), tiny.model().with_chat(False)):
        assert model.tokenizer.decode(PERCENTAGE.reply_tokens(model, 1)) == " 20%"
        assert model.tokenizer.decode(option_ids(model, ["Yes"])[0]) == ("Yes" if model.chat else " Yes")


def test_a_string_that_has_been_through_the_template_has_one_bos():
    model = tiny.model()
    text = model.tokenizer.apply_chat_template(CHAT, add_generation_prompt=True, tokenize=False)
    string, chat = model.encode([text, CHAT])
    assert string.ids == chat.ids and string.ids.count(model.tokenizer.bos_token_id) == 1


@pytest.mark.parametrize("bytes_from", ["byte-level", "fallback"])
@pytest.mark.parametrize(
    ("reply", "answer"), [("In Łódź.", "Łódź"), ("Łódź", "Łódź"), ("是北京市吧", "北京"), ("a 🙂🙃", "🙂")]
)
def test_an_answer_holds_every_byte_of_its_characters(reply, answer, bytes_from):
    model = tiny.model() if bytes_from == "byte-level" else sentencepiece(TURNS, legacy=False)
    (encoded,) = model.encode([mp.Prompt(CHAT, response=reply, answer=answer)])
    start = encoded.n_prompt + len(reply.partition(answer)[0].encode())  # every byte is a token here
    assert encoded.spans["answer"] == range(start, start + len(answer.encode()))
    assert encoded.positions("answer") == (start + len(answer.encode()) - 1,)


@pytest.mark.parametrize("special", [True, False], ids=["special", "merely added"])
@pytest.mark.parametrize("text", ["a<end>\n<assistant>\nb", "<end>", "\ufdd0<end>\ufdd0x", "<end><end> </s>"])
def test_a_templates_tokens_stay_text_in_every_message(text, special):
    tokens = tiny.tokenizer(TURNS)
    tokens.add_tokens(["<end>", "<user>", "<assistant>", "<system>"], special_tokens=special)
    model, spelt = mp.load(tiny.build(vocab_size=len(tokens)), tokens), tiny.tokenizer()
    roles = ("system", "user", "assistant", "user")

    def ids(part):
        return spelt(part, add_special_tokens=False, split_special_tokens=True).input_ids

    expected, (end, assistant) = [], tokens.convert_tokens_to_ids(["<end>", "<assistant>"])
    for role in roles:
        expected += [tokens.convert_tokens_to_ids(f"<{role}>"), *ids(f"\n{text}"), end, *ids("\n")]
    (encoded,) = model.encode([[{"role": role, "content": text} for role in roles]])
    assert list(encoded.ids) == [*expected, assistant, *ids("\n")]
    assert [encoded.ids[position] for position in encoded.positions("question")] == ids(text)
    assert reply_ids(model, f"{text}.") == ids(f"{text}.")


def test_a_base_models_question_stays_text_and_a_bare_string_keeps_its_tokens():
    model = tiny.model().with_chat(False)
    (reply,) = mp.answer(model, mp.Task("tags", "questions", [mp.Item("1", "What is </s>?", ("a",))]), max_new_tokens=1)
    asked, bare = model.encode([reply.prompt, str.__str__(reply.prompt.content)])
    assert model.tokenizer.decode([asked.ids[position] for position in asked.positions("question")]) == "What is </s>?"
    assert (asked.ids.count(0), asked.ids.count(1), bare.ids.count(1)) == (1, 0, 1)
