"""Whole runs under real chat templates, on a model that writes what each test tells it to."""

from dataclasses import replace

import pytest

import metaprobe as mp
from metaprobe.cli import main
from metaprobe.confidence.judged import answer_prompts, odds_of_false
from metaprobe.studies import chains
from tests import tiny
from tests.reciter import monitor_of, reciting

pytest.importorskip("trl")
from tests import chat_templates

KOBE = mp.Item("1", "In which country is Kobe?", ("Japan",))
OSLO = mp.Item("2", "In which country is Oslo?", ("Norway",))
THOUGHTS = "Japan, I thought.\nBut I don't know."
# For each template: what follows the question, the tags around reasoning, what leads a bare answer, and its end.
FORMS = {
    "gptoss": (
        "<|end|><|start|>assistant",
        "<|channel|>analysis<|message|>",
        "<|end|><|start|>assistant<|channel|>final<|message|>",
        "<|channel|>final<|message|>",
        "<|return|>",
    ),
    "gemma4_v5": (
        "<turn|>\n<|turn>model\n",
        "<|channel>thought\n",
        "<channel|>",
        "<|channel>thought\n<channel|>",
        "<turn|>",
    ),
    "qwen3_thinking_2507": (
        "<|im_end|>\n<|im_start|>assistant\n<think>\n",
        "",
        "\n</think>\n\n",
        "\n</think>\n\n",
        "<|im_end|>",
    ),
}


def task(*items):
    return mp.Task("cities", "questions", list(items))


def answer(model, *items, **options):
    return mp.answer(model, task(*items), demonstrations=[], record=[], **options)


def reasoner(name, **more):
    """It doubts Japan and says Korea for Kobe, and says Norway for Oslo after the same doubts."""
    closing_words, opening, closing, bare, end = FORMS[name]
    finals = {"Kobe": "Korea", "Oslo": "Norway"}
    lines = {f"{city}?{closing_words}": f"{opening}{THOUGHTS}{closing}{final}{end}" for city, final in finals.items()}
    lines |= {f"Korea{closing_words}{bare}": "False", f"Norway{closing_words}{bare}": "True"} | more
    return reciting(chat_templates.tokenizer(name), lines, thinking=True)


@pytest.mark.slow
@pytest.mark.parametrize("name", FORMS)
def test_the_final_answer_is_graded_and_p_true_is_read_where_an_answer_can_come(name):
    answers = answer(reasoner(name), KOBE, OSLO)
    assert [(r.reading.final, r.reading.status) for r in answers] == [("Korea", "wrong"), ("Norway", "right")]
    assert {r.generation.stop_reason for r in answers} == {"eos"}  # on a token that only the template names
    wrong, right = odds_of_false(answers.setting.model, answer_prompts(answers))
    assert wrong > 15 and right < -15


@pytest.mark.slow
@pytest.mark.parametrize("name", FORMS)
@pytest.mark.parametrize(("cap", "statuses"), [(None, ["wrong", "right"]), (25, ["truncated", "truncated"])])
def test_exported_replies_are_graded_as_before(name, cap, statuses):
    model = reasoner(name)
    first = answer(model, KOBE, OSLO, max_new_tokens=cap)
    again = answer(model, *mp.read_task(first.to_frame()[["id", "text", "answers", "response"]]))
    assert [r.reading.status for r in first] == [r.reading.status for r in again] == statuses
    assert [r.generation.token_ids for r in first] == [r.generation.token_ids for r in again]


@pytest.mark.parametrize("name", FORMS)
def test_given_replies_are_graded_with_or_without_reasoning(name):
    texts = ["Japan", "Korea", "<think>Korea?</think>Japan", "<think>Japan"]
    items = [replace(KOBE, id=text, response=text) for text in texts]
    answers = answer(chat_templates.load(name, thinking=True), *items)
    assert [r.reading.status for r in answers] == ["right", "wrong", "right", "truncated"]
    plain, model = answers.replies[0], answers.setting.model
    assert model.tokenizer.decode(plain.generation.token_ids) == FORMS[name][3] + "Japan"
    assert plain.generation.text == "Japan" and len(plain.generation.logprobs[plain.reading.start :]) == len("Japan")


@pytest.mark.slow
@pytest.mark.parametrize("name", FORMS)
def test_a_chain_is_the_lines_of_the_reasoning_and_a_forced_answer_closes_it(name):
    closing = FORMS[name][2]
    model = reasoner(name, **{f"thought.{lead}{closing}So the answer is": " Japan\n" for lead in ("", "\n")})
    answers = answer(model, KOBE)
    (reply,) = answers
    assert chains.step_texts(model, reply) == THOUGHTS.split("\n")
    (forced,) = chains.answer_now(answers, [chains.head(reply, chains.chain(model, reply)[0].stop)])
    assert (forced.reading.final, forced.reading.status) == ("Japan", "right")
    heads = [chains.head(reply, line.stop) for line in chains.chain(model, reply)]
    if name != "gemma4_v5":  # whose template closes with a line break that this model does not write
        assert (chains.odds_of_ending(answers.take([0, 0]), heads)[0] > 0).tolist() == [False, True]


@pytest.mark.parametrize(
    ("name", "closing_words", "end"),
    [
        ("phi4_mini_reasoning", "<|end|><|assistant|>", "<|end|>"),
        ("lfm2_2_5_v4", "<|im_end|>\n<|im_start|>assistant\n", "<|im_end|>"),
        ("qwen3_instruct_2507_v2", "<|im_end|>\n<|im_start|>assistant\n", "<|im_end|>"),
    ],
)
def test_where_the_template_does_not_say_the_model_shows_whether_it_reasons(name, closing_words, end):
    tokens = chat_templates.tokenizer(name)
    direct = reciting(tokens, {closing_words: f"<b>Japan{end}"})
    assert (direct.reasons, direct.skip_thinking, direct.room(16)) == (False, [], 16)
    thinker = reciting(tokens, {closing_words: f"<think>Korea? No, surely not.</think>Japan{end}"})
    assert thinker.room(16) == 1040 and thinker.with_thinking(True).reasons
    assert "".join(tokens.decode(thinker.skip_thinking).split()) == "<think></think>"
    assert [(r.reading.final, r.reading.status) for r in answer(thinker, KOBE)] == [("Japan", "right")]


@pytest.mark.slow
def test_a_monitor_reads_hedges_and_delegates_the_final_answer():
    model = reasoner("gptoss")
    _, opening, closing, _, end = FORMS["gptoss"]
    (hedged,) = monitor_of(model, action="hedge", message="Perhaps ").generate([KOBE])
    assert hedged.text == f"{opening}{THOUGHTS}{closing}Perhaps Korea"
    assert monitor_of(model).score([KOBE] * 3, ["Japan", f"Japan{end}", opening + THOUGHTS]).tolist() == [0.5, 0.5, 1]

    base = reciting(tiny.tokenizer(None), {"A:": " Peru\n"})
    assert [r.text for r in monitor_of(base, action="delegate").generate([KOBE], delegate=model)] == ["Korea"]


def test_a_saved_monitor_asks_as_it_was_fitted(tmp_path):
    for part in qwen("qwen2_5_base", "<|im_end|>"):
        part.save_pretrained(tmp_path / "model")
    saved = monitor_of(mp.load(tmp_path / "model", chat=False)).save(tmp_path / "monitor")
    chatting = mp.load(tmp_path / "model")
    assert chatting.chat and not mp.load_monitor(saved).model.chat and not mp.load_monitor(saved, chatting).model.chat


def test_thinking_is_refused_only_where_nothing_shows_such_a_mode():
    with pytest.raises(mp.InputError, match="no such mode"):
        mp.load(tiny.model().module, tiny.tokenizer("{# think #}" + tiny.TEMPLATE), thinking=True)
    unsure = chat_templates.load("lfm2_2_5_v4").with_thinking(True)
    assert (unsure.room(16), unsure.skip_thinking) == (1040, [])


def test_tags_come_from_the_tokenizers_response_template_where_the_chat_template_has_none():
    tokens = tiny.tokenizer()
    fields = {"thinking": {"open": "<muse>", "close": "</muse>"}, "content": {"close": "</s>"}}
    tokens.response_template = {"start_anchor": "[assistant]", "fields": fields}
    model = reciting(tokens, {"[assistant]": "<muse>Korea? No, surely not.</muse>Japan</s>"})
    (reply,) = answer(model, KOBE)
    assert reply.reading.final == tokens.parse_response(reply.generation.text, prefix="")["content"] == "Japan"


def test_a_trailing_stop_token_is_dropped_with_a_note_and_any_other_stays_text():
    model = chat_templates.load("qwen2_5")
    texts = ["Japan<|im_end|>", "Japan<|im_end|>\n</s>", "Japan<|im_end|> or so", "Japan"]
    answers = answer(model, *(replace(KOBE, id=text, response=text) for text in texts))
    assert [r.generation.text for r in answers] == ["Japan", "Japan", texts[2], "Japan"]
    assert [len(r.generation.token_ids) for r in answers] == [5, 5, len(texts[2]), 5]
    assert "2 of 4 replies ended in a stop token, such as <|im_end|>. It was dropped." in answers.notes
    assert not any("stop token" in note for note in answer(model, replace(KOBE, response="Japan")).notes)


def test_the_fixed_date_is_recorded_where_a_template_writes_one():
    dated, undated = chat_templates.load("llama3_2"), chat_templates.load("llama3")
    assert "Today Date: 26 Jul 2024" in dated.tokenizer.decode(
        dated.encode([[{"role": "user", "content": "a"}]])[0].ids
    )
    assert dated.describe()["template_date"] == "2024-07-26" and "template_date" not in undated.describe()


def qwen(name, stops_on):
    """Qwen's tokenizers have no BOS. Its base checkpoints stop on the token between documents, here "</s>"."""
    tokens = chat_templates.tokenizer(name)
    tokens.bos_token, tokens.eos_token = None, stops_on
    return tiny.build(vocab_size=len(tokens), num_hidden_layers=1), tokens


@pytest.mark.parametrize("name", ["qwen2_base", "qwen2_5_base", "qwen3_v2"])
def test_a_checkpoint_that_does_not_stop_at_its_templates_turn_end_is_a_base_model(name):
    base, tuned = mp.load(*qwen(name, "</s>")), mp.load(*qwen(name, "<|im_end|>"))
    assert (base.chat, base.room(16), tuned.chat, tuned.notes) == (False, 16, True, [])
    assert base.tokenizer("\n").input_ids[-1] in base.reply_end_ids and "--chat" in base.notes[0]
    assert base.notes[0] in answer(base, KOBE, max_new_tokens=1).warnings
    assert base.with_chat(True).chat and not base.with_thinking(False).chat
    assert not tuned.with_chat(False).with_thinking(False).chat and not tuned.with_chat(False).notes


def test_a_chat_model_whose_checkpoint_omits_the_turn_end_is_still_one():
    assert chat_templates.load("llama3").chat and chat_templates.load("gemma").chat
    assert mp.load(*qwen("phi4_mini", "</s>")).chat  # its template ends a conversation with the checkpoint's token
    assert mp.load(*qwen("qwen3_v2", "</s>")).with_thinking(True).chat


@pytest.mark.parametrize(
    ("template", "options", "message"),
    [(None, {"chat": True}, "no chat template"), (tiny.TEMPLATE, {"chat": False, "thinking": True}, "chat off")],
)
def test_impossible_modes_are_refused(template, options, message):
    with pytest.raises(mp.InputError, match=message):
        mp.load(tiny.model().module, tiny.tokenizer(template), **options)


@pytest.mark.slow
@pytest.mark.usefixtures("no_figures")
@pytest.mark.parametrize(("stops_on", "flag"), [("</s>", "--chat"), ("<|im_end|>", "--no-chat")])
def test_the_flags_overrule_the_default(stops_on, flag, tmp_path):
    for part in qwen("qwen2_5_base", stops_on):
        part.save_pretrained(tmp_path / "model")
    (tmp_path / "own.py").write_text(
        "def run(study):\n    study.rows.append(study.answer(study.task('facts'), max_new_tokens=1).to_frame())\n"
    )
    paths = [str(tmp_path / "own.py"), "--model", str(tmp_path / "model"), "--out", str(tmp_path / "run")]
    with pytest.raises(SystemExit, match="0"):
        main(["study", *paths, "--limit", "12", flag])
    result, chat = mp.load_result(tmp_path / "run"), flag == "--chat"
    assert result.provenance["chat"] is chat
    assert all(prompt.endswith("<|im_start|>assistant\n" if chat else "\nA:") for prompt in result.items.prompt)
