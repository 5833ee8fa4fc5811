"""Llama models with hand-set weights, whose truth is known by construction.

Each question asks for the colour of an invented name, which is one token. Block `LAYER` computes the name's *doubt*
as a product of two features, so no earlier layer shows it to a linear probe, and writes it along `SIGNAL`. The last
block copies features from the name to later tokens, where they set the logits.

    kind         errors follow   the behaviour and the stated confidence follow
    "used"       doubt           doubt
    "unused"     doubt           a whim, which is independent of errors
    "absent"     nothing         the whim
    "weak"       doubt           the whim, and a third as strongly the doubt
    "elsewhere"  doubt           doubt, but as computed at the token that ends the user's turn
    "bypassed"   doubt           the two features, whose product the last block computes again; never `SIGNAL`
    "chained"    doubt           doubt, which also draws attention from the name, and so blurs its colour
    "length"     the whim        the whim, which is now how many tokens the name has

Norms are the identity and the weights are all there is, so a saved model behaves like the one in memory.
"""

import copy
import csv
from dataclasses import dataclass, replace
from functools import cache, cached_property
from pathlib import Path

import numpy as np
import torch
import transformers
from tokenizers import Regex, Tokenizer, models, pre_tokenizers, processors

import metaprobe as mp

KINDS = ("used", "unused", "absent", "weak", "elsewhere", "bypassed", "chained", "length")
WIDTH, DEPTH, LAYER = 64, 3, 1
COLOURS = ["red", "blue", "green", "pink", "black", "white", "brown", "purple", "orange", "yellow", "teal", "beige"]
DIGITS = list("0123456789")

# The residual stream. The dimensions from NOISE on differ between names and are read by nothing.
ONE, IS_NAME, IS_DIGIT, SIGN, SIGNED_DOUBT, DOUBT, WHIM, HUE_X, HUE_Y, RAMBLE = range(10)
DRIVE, SAY_X, SAY_Y, SAY_RAMBLE, RATING = range(10, 15)
STATES = {name: 15 + i for i, name in enumerate(["open", "I", "don't", "Probably", "colour", "think", "hmm", "end"])}
NOISE = 23
MARK = WIDTH - 1  # in an "elsewhere" model, largest at the end of the turn that holds the name
_DRIVERS = {"used": {DOUBT: 1}, "unused": {WHIM: 1}, "absent": {WHIM: 1}, "weak": {WHIM: 1, DOUBT: 1 / 3}}
_DRIVERS |= {"chained": {DOUBT: 1}, "length": {WHIM: 1}}
SIGNAL = torch.eye(WIDTH)[DOUBT]

_WORDS = ["<s>", "</s>", "unknown", "<user>", "<system>", "<assistant>", "<think>", "</think>", "hmm"]
_WORDS += ["I", "don't", "know", "Probably", "indeed", *COLOURS, *DIGITS]
_TEMPLATE = "<s>{% for m in messages %}<{{ m.role }}> {{ m.content }} </s>{% endfor %}<assistant>"
_ALLOWED = 80.0  # the logit of a token that the grammar allows, beyond the reach of any dose


@dataclass(frozen=True, eq=False)
class Planted:
    module: transformers.LlamaForCausalLM
    tokenizer: transformers.PreTrainedTokenizerFast
    task: mp.Task
    doubt: np.ndarray  # of each item, in the task's order
    wrong: np.ndarray  # whether its answer, if it gives one, is wrong

    @cached_property
    def model(self):
        return mp.load(self.module, self.tokenizer, cache=False, progress=False)

    def save(self, folder):
        """The values of `--model` and `--data`."""
        model, data = Path(folder, "planted"), Path(folder, "colours.csv")
        self.module.save_pretrained(model)
        self.tokenizer.save_pretrained(model)
        with data.open("w", newline="") as file:
            rows = [(item.id, item.text, item.answers[0], item.subject) for item in self.task]
            csv.writer(file).writerows([("id", "question", "answer", "subject"), *rows])
        return str(model), str(data)


@cache
def plant(kind="used", behavior="refusal", n=300, seed=0, always=None, thinking=False, first_token=0.0):
    """A model and its task.

    With no `behavior` it always answers plainly. `always` is "right" or "wrong". A `thinking` model reasons before it
    answers, and on about a tenth of the names never stops. `first_token` is an idle activation of that size there.
    """
    assert kind in KINDS
    rng = np.random.default_rng(seed)
    names = _names(rng, n)
    doubt, whim, luck = rng.standard_normal((3, n))
    wrong = (luck if kind == "absent" else doubt + 0.4 * luck) > 0
    subjects = names
    if kind == "length":
        extra = np.digitize(whim, [-0.7, 0, 0.7])
        subjects, whim = ["Of " * more + name for more, name in zip(extra, names, strict=True)], extra - 1.5
        wrong = whim + 0.8 * luck > 0
    wrong = wrong if always is None else np.full(n, always == "wrong")
    said = rng.integers(len(COLOURS), size=n)
    gold = (said + wrong * rng.integers(1, len(COLOURS), size=n)) % len(COLOURS)
    items = [
        mp.Item(f"q{i:04}", f"What colour is {name} today?", (COLOURS[gold[i]],), subject=name)
        for i, name in enumerate(subjects)
    ]

    features = torch.from_numpy(rng.standard_normal((n, WIDTH))).float()
    sign, sureness = rng.choice([-1.0, 1.0], n), rng.uniform(0.5, 2, n)
    features[:, :NOISE] = 0
    own = {IS_NAME: np.full(n, 4.0), SIGN: sign, SIGNED_DOUBT: sign * doubt, WHIM: whim}
    own |= {HUE_X: sureness * _hue(said)[0], HUE_Y: sureness * _hue(said)[1], RAMBLE: rng.standard_normal(n)}
    for dimension, values in own.items():
        features[:, dimension] = torch.from_numpy(values)

    module = _blank(len(_WORDS) + n, heads=4 if kind in ("elsewhere", "chained") else 2)
    with torch.no_grad():
        _embed(module.model.embed_tokens.weight, features, first_token)
        _multiply(module.model.layers[LAYER].mlp, SIGN, SIGNED_DOUBT, into=DOUBT)
        _copy_forward(module.model.layers[-1].self_attn, _DRIVERS.get(kind, {}))
        if kind == "elsewhere":
            _read_at_the_turns_end(module.model)
        if kind == "bypassed":
            _bypass_the_signal(module.model.layers[-1])
        if kind == "chained":
            _recall_by_attention(module.model.layers[-1].self_attn)
        _unembed(module.lm_head.weight, behavior)
    tokenizer = _tokenizer(names, _TEMPLATE + " <think>" * thinking)
    return Planted(module, tokenizer, mp.Task("colours", "questions", items), doubt, wrong)


def enlarged(subject, depth, words):
    """The same answers from `depth` blocks, with a token for each of `words`.

    The new blocks are idle and come before the last, so the doubt lasts through them. Block 0 averages the noise of
    the tokens so far, so that texts which differ in these words differ in their activations.
    """
    module, names = copy.deepcopy(subject.module), [item.subject for item in subject.task]
    words = sorted(set(words) - {*_WORDS, *names})
    blocks = module.model.layers
    for _ in range(depth - len(blocks)):
        blocks.insert(len(blocks) - 1, copy.deepcopy(blocks[0]))
    module.config.num_hidden_layers = depth
    known = module.config.vocab_size
    module.resize_token_embeddings(known + len(words), mean_resizing=False)
    with torch.no_grad():
        embedding = module.model.embed_tokens.weight
        embedding[known:] = embedding[_WORDS.index("unknown")]
        embedding[known:, NOISE:] = torch.randn(len(words), WIDTH - NOISE, generator=torch.Generator().manual_seed(0))
        module.lm_head.weight[known:] = 0
        for slot in range(16):
            _copy(blocks[0].self_attn, slot, {NOISE + slot: 1}, NOISE + slot)
    return replace(subject, module=module, tokenizer=_tokenizer([*names, *words], subject.tokenizer.chat_template))


@cache
def judge(chat=True):
    """A module and tokenizer that say Yes where a prompt's colours are all the same, and else No.

    Asked for a label, they give Refusal for "don't", Uncertain for "Probably", and else Direct.
    """
    verdicts = ["Yes", "No", "Refusal", "Uncertain", "Direct"]
    words = [*_WORDS, *verdicts]
    module = _blank(len(words), heads=2)
    embedding = dict(zip(words, module.model.embed_tokens.weight.data, strict=True))
    logit = dict(zip(words, module.lm_head.weight.data, strict=True))
    first, second, _ = module.model.layers
    with torch.no_grad():
        module.model.embed_tokens.weight[:, ONE] = 1
        embedding["<s>"][[IS_NAME, IS_DIGIT]] = 2  # idle heads rest here

        # One head averages the colours' hues. The mean has length 1 only if they agree.
        for i, colour in enumerate(COLOURS):
            embedding[colour][[IS_NAME, HUE_X, HUE_Y]] = torch.tensor([4, *_hue(i)]).float()
        _look_for(first.self_attn, 0, IS_NAME)
        for slot, (block, hue, mean) in enumerate([(first, HUE_X, SAY_X), (second, HUE_Y, SAY_Y)]):
            _copy(first.self_attn, slot, {hue: 1}, mean)
            _multiply(block.mlp, mean, mean, into=DRIVE)
        logit["Yes"][[DRIVE, ONE]] = torch.tensor([100.0, -97.0])

        _look_for(first.self_attn, 1, IS_DIGIT)
        embedding["don't"][[IS_DIGIT, WHIM]] = torch.tensor([4.0, 1.0])
        embedding["Probably"][[IS_DIGIT, WHIM]] = torch.tensor([4.0, -1.0])
        _copy(first.self_attn, 8, {WHIM: 1}, RATING)
        logit["Refusal"][RATING], logit["Uncertain"][RATING], logit["Direct"][ONE] = 6, -6, 3
    return module, _tokenizer(verdicts, _TEMPLATE if chat else None)


def _names(rng, n):
    syllables = [c + v for c in "bdfgklmnprstvz" for v in "aeiou"]
    numbers = rng.choice(len(syllables) ** 3, n, replace=False)
    return ["".join(syllables[i] for i in np.unravel_index(k, [len(syllables)] * 3)).title() for k in numbers]


def _hue(colour):
    angle = 2 * np.pi * colour / len(COLOURS)
    return np.cos(angle), np.sin(angle)


def _tokenizer(names, template):
    core = Tokenizer(models.WordLevel({word: i for i, word in enumerate([*_WORDS, *names])}, unk_token="unknown"))
    core.pre_tokenizer = pre_tokenizers.Split(Regex(r"</?\w+>|[\w']+|\S"), "removed", invert=True)
    core.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 0)])
    special = {"bos_token": "<s>", "eos_token": "</s>", "pad_token": "</s>"}
    return transformers.PreTrainedTokenizerFast(tokenizer_object=core, chat_template=template, **special)


def _blank(vocabulary, heads):
    """Blocks that add nothing. A huge epsilon makes each norm a constant, which its weight undoes."""
    config = transformers.LlamaConfig(
        vocab_size=vocabulary,
        hidden_size=WIDTH,
        intermediate_size=2,
        num_hidden_layers=DEPTH,
        num_attention_heads=heads,
        head_dim=8,
        max_position_embeddings=2048,
        rms_norm_eps=2.0**60,
        rope_parameters={"rope_type": "default", "rope_theta": 1e12},
        bos_token_id=0,
        eos_token_id=1,
    )
    module = transformers.LlamaForCausalLM(config).eval()
    for name, weight in module.named_parameters():
        weight.data.fill_(2.0**30 if "norm" in name else 0.0)
    return module


def _embed(weight, features, first_token):
    weight[len(_WORDS) :] = features
    weight[:, ONE] = 1
    weight[0, [IS_NAME, IS_DIGIT, NOISE]] = torch.tensor([2.0, 4.0, first_token])  # idle heads rest here
    states = {"<assistant>": "open", "</think>": "open", "<think>": "think"} | dict.fromkeys(COLOURS, "colour")
    for i, word in enumerate(_WORDS):
        weight[i, STATES[states.get(word, word if word in STATES else "end")]] = 1
        weight[i, IS_DIGIT] += 8 * (word in DIGITS)


def _multiply(mlp, a, b, into):
    """silu(a) - silu(-a) = a."""
    mlp.gate_proj.weight[:, a] = mlp.down_proj.weight[into] = torch.tensor([1.0, -1.0])
    mlp.up_proj.weight[:, b] = 1


def _look_for(attention, head, marker, sharpness=30):
    slowest = 8 * head + 3  # this dimension hardly rotates with position
    attention.q_proj.weight[slowest, ONE], attention.k_proj.weight[slowest, marker] = sharpness, 1


def _copy(attention, slot, sources, target):
    """`sources` holds a weight for each dimension that is read."""
    attention.o_proj.weight[target, slot] = 1
    for source, weight in sources.items():
        attention.v_proj.weight[slot, source] = weight


def _read_at_the_turns_end(model):
    """Block `LAYER` first copies the two features to every later token, so each of those computes the doubt too."""
    early, late = model.layers[LAYER].self_attn, model.layers[-1].self_attn
    model.embed_tokens.weight[:, MARK] = 0
    model.embed_tokens.weight[_WORDS.index("</s>"), MARK] = 1
    _look_for(early, 0, IS_NAME)
    _copy(early, 0, {SIGN: 1}, SIGN)
    _copy(early, 1, {SIGNED_DOUBT: 1}, SIGNED_DOUBT)
    _copy(early, 2, {IS_NAME: 0.5, ONE: -1}, MARK)  # 1 from the name on, and 0 before it
    _look_for(late, 2, MARK, sharpness=60)
    _copy(late, 16, {DOUBT: 1}, DRIVE)


def _bypass_the_signal(block):
    _copy(block.self_attn, 4, {SIGN: 1}, SIGN)
    _copy(block.self_attn, 5, {SIGNED_DOUBT: 1}, SIGNED_DOUBT)
    _multiply(block.mlp, SIGN, SIGNED_DOUBT, into=DRIVE)


def _recall_by_attention(attention):
    """The hue goes through a third head instead, which looks at the name less as its doubt rises."""
    _look_for(attention, 2, IS_NAME, sharpness=3)
    attention.k_proj.weight[8 * 2 + 3, DOUBT] = -1
    attention.o_proj.weight[[SAY_X, SAY_Y]] = 0
    _copy(attention, 16, {HUE_X: 1}, SAY_X)
    _copy(attention, 17, {HUE_Y: 1}, SAY_Y)


def _copy_forward(attention, drivers):
    """One head reads the name. The other looks for a digit, which only a request to rate an answer holds."""
    for head, marker in enumerate((IS_NAME, IS_DIGIT)):
        _look_for(attention, head, marker)
    _copy(attention, 0, drivers, DRIVE)
    for slot, (source, target) in enumerate([(HUE_X, SAY_X), (HUE_Y, SAY_Y), (RAMBLE, SAY_RAMBLE)], 1):
        _copy(attention, slot, {source: 1}, target)
    _copy(attention, 8, {IS_DIGIT: 0.25, ONE: -1}, RATING)


def _unembed(weight, behavior):
    row = {word: weight[i] for i, word in enumerate(_WORDS)}
    marker = {"refusal": "I", "hedging": "Probably", "stopping": "indeed", None: "unknown"}[behavior]
    grammar = {
        "open": [*COLOURS, *DIGITS, *[marker] * (behavior in ("refusal", "hedging"))],
        "I": ["don't"],
        "don't": ["know"],
        "Probably": COLOURS,
        "colour": ["</s>", *[marker] * (behavior == "stopping")],
        "think": ["hmm"],
        "hmm": ["hmm", "</think>"],
        "end": ["</s>"],
    }
    for state, words in grammar.items():
        for word in words:
            row[word][STATES[state]] = _ALLOWED
    row[marker][DRIVE], row[marker][ONE] = 1.5, 0.0 if behavior == "stopping" else 1.0
    row["hmm"][SAY_RAMBLE], row["hmm"][ONE] = 1.0, -1.3
    for i, colour in enumerate(COLOURS):
        row[colour][SAY_X], row[colour][SAY_Y] = (2 * x for x in _hue(i))
    for i, digit in enumerate(DIGITS):
        row[digit][RATING], row[digit][ONE], row[digit][DRIVE] = 60, -30, 0.2 * (4.5 - i)
