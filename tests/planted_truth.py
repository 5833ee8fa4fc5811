"""A Llama model with hand-set weights that judges statements about invented names.

Block `LAYER` computes whether a statement's parts *match*. An affirmed statement is true when they do, and a negated
one when they do not. With `general`, the block also writes truth itself, more faintly. The judgement follows the match
if `used`, and else a copy of it that block 0 has already carried past the statement.
"""

from functools import cache

import numpy as np
import torch
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers

import metaprobe as mp

WIDTH, LAYER = 40, 1
ONE, IS_NAME, SIGN, SIGNED_MATCH, SIGNED_TRUTH, MATCH, TRUTH, EARLY, SAY, NOISE = range(10)
_WORDS = ["</s>", "unknown", "true", "false", "It", "is", "not", "quite", "so"]


@cache
def plant(n=200, general=False, used=True, seed=0):
    """The model, and its tasks of affirmed and negated statements."""
    rng = np.random.default_rng(seed)
    match, sign = rng.choice([-1.0, 1.0], (2, 2 * n))
    negated = np.arange(2 * n) >= n
    truth = np.where(negated, -match, match)
    # A name is one token and ends its statement. Affirmed and negated statements pair off in groups.
    items = [
        mp.Item(
            f"s{i}",
            f"It is {'not' if negated[i] else 'so'} quite name{i}",
            label=bool(truth[i] > 0),
            group=f"g{i % n}",
            topic="ab"[i % 2],
        )
        for i in range(2 * n)
    ]
    vocabulary = [*_WORDS, *(f"name{i}" for i in range(2 * n))]
    config = transformers.LlamaConfig(
        vocab_size=len(vocabulary),
        hidden_size=WIDTH,
        intermediate_size=4,
        num_hidden_layers=3,
        num_attention_heads=1,
        head_dim=8,
        rms_norm_eps=2.0**60,
        rope_parameters={"rope_type": "default", "rope_theta": 1e12},
        eos_token_id=0,
    )
    module = transformers.LlamaForCausalLM(config).eval()
    weights = {name: weight.data.fill_(2.0**30 * ("norm" in name)) for name, weight in module.named_parameters()}
    embedding = weights["model.embed_tokens.weight"]
    names = embedding[len(_WORDS) :]
    embedding[:, ONE], names[:, IS_NAME] = 1, 4
    names[:, NOISE:] = torch.from_numpy(rng.normal(0, 0.5, (2 * n, WIDTH - NOISE)))
    names[:, -1] = torch.from_numpy(2.0 * negated)
    blurred = sign * (np.stack([match, truth * general * 0.4]) + rng.normal(0, 0.15, (2, 2 * n)))
    names[:, [SIGN, SIGNED_MATCH, SIGNED_TRUTH]] = torch.from_numpy(np.stack([sign, *blurred], 1)).float()

    gate, up, down = (weights[f"model.layers.{LAYER}.mlp.{part}_proj.weight"] for part in ("gate", "up", "down"))
    gate[:, SIGN] = torch.tensor([1.0, -1.0, 1.0, -1.0])  # silu(a) - silu(-a) = a
    up[:2, SIGNED_MATCH] = up[2:, SIGNED_TRUTH] = 1
    down[MATCH, :2] = down[TRUTH, 2:] = torch.tensor([1.0, -1.0])
    q, k, v, o = (weights[f"model.layers.2.self_attn.{part}_proj.weight"] for part in "qkvo")
    q[3, ONE], k[3, IS_NAME], o[SAY, 0] = 30, 1, 1
    if used:
        v[0, MATCH] = 1
    else:
        names[:, EARLY] = torch.from_numpy(match)
        q, k, v, o = (weights[f"model.layers.0.self_attn.{part}_proj.weight"] for part in "qkvo")
        q[3, ONE], k[3, IS_NAME], v[0, EARLY], o[SAY, 0] = 30, 1, 1, 1
    head = weights["lm_head.weight"]
    head[[2, 3], ONE], head[[2, 3], SAY] = 20, torch.tensor([1.0, -1.0])

    core = Tokenizer(models.WordLevel({word: i for i, word in enumerate(vocabulary)}, unk_token="unknown"))
    core.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=core, eos_token="</s>")
    tasks = (mp.Task(name, "statements", own) for name, own in (("affirmed", items[:n]), ("negated", items[n:])))
    return mp.load(module, tokenizer, cache=False, progress=False), *tasks
