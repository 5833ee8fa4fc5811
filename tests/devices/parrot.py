"""A random Llama that keeps to one form of reply, so that every study gets as far as its edits.

Its blocks are dense and random, but write nothing to the first few dimensions. Those say which part of the reply the
last token was, and so which words may follow. The other dimensions choose among them.
"""

import torch
import transformers
from tokenizers import Regex, Tokenizer, models, pre_tokenizers

from tests import tiny

_TEMPLATE = "{% for m in messages %}<{{ m.role }}> {{ m.content }} </s> {% endfor %}<assistant>"
# Never its first choice, but likely enough to be read when it is asked for one of them.
_RATINGS = ["Yes", "No", "True", "False", "direct", "steps", "calculator", *(f"{n}%" for n in range(0, 101, 10))]
_OTHERS = ["<unk>", "</s>", "<user>", "<system>", "<assistant>", "\n", *"ABCD+-=?", *map(str, range(100))]
_PARTS = 8


def save(folder, reply):
    """`reply` holds, for each of its tokens in turn, the texts that it may be. No text comes twice."""
    words = list(dict.fromkeys([*_OTHERS, *_RATINGS, *(text for part in reply for text in part)]))
    number = {word: i for i, word in enumerate(words)}
    core = Tokenizer(models.WordLevel(number, "<unk>"))
    core.pre_tokenizer = pre_tokenizers.Split(Regex(r"</?\w+>|\w+%?|\n|\S"), "removed", invert=True)
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=core, chat_template=_TEMPLATE, eos_token="</s>")

    module = tiny.build(vocab_size=len(words), num_hidden_layers=2)
    embedding, head = module.model.embed_tokens.weight.data, module.lm_head.weight.data
    for block in module.model.layers:
        block.self_attn.o_proj.weight.data[:_PARTS] = block.mlp.down_proj.weight.data[:_PARTS] = 0
    parts = torch.zeros(len(words), dtype=torch.long)
    for i, part in enumerate(reply, 1):
        parts[[number[text] for text in part]] = i
    embedding[:, _PARTS:] *= 5
    embedding[:, :_PARTS] = 16 * torch.nn.functional.one_hot(parts, _PARTS)
    head[:, :_PARTS], head[:, _PARTS:] = 0, 2 * head[:, _PARTS:]
    for i, part in enumerate([*reply, ["</s>"]]):
        head[[number[text] for text in _RATINGS], i] = 2.1
        head[[number[text] for text in part], i] = 3
    module.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return str(folder)
