"""Tiny random models with a byte-level tokenizer, and a reference that shares no code with the engine."""

from functools import cache

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors

WIDTH, DEPTH = 32, 4
TEMPLATE = (
    "<s>{% for m in messages %}[{{ m.role }}]{{ m.content }}</s>{% endfor %}"
    "{% if add_generation_prompt %}[assistant]{% endif %}"
)
_ROTARY = {
    "hidden_size": WIDTH,
    "intermediate_size": 48,
    "num_hidden_layers": DEPTH,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 8,
    "max_position_embeddings": 1024,
}
_GPT = {"n_embd": WIDTH, "n_layer": DEPTH, "n_head": 4, "n_positions": 1024}
_DELTA = {"linear_key_head_dim": 8, "linear_value_head_dim": 8, "linear_num_key_heads": 2, "linear_num_value_heads": 4}
CONFIGS = {
    "gpt2": _GPT,
    "llama": _ROTARY,
    "qwen3": _ROTARY,
    "gemma2": _ROTARY | {"sliding_window": 6, "attn_logit_softcapping": 2.0, "query_pre_attn_scalar": 8},
    "mistral": _ROTARY | {"sliding_window": 5},
    "gptj": _GPT | {"rotary_dim": 4},  # blocks return tuples
    "bloom": {"hidden_size": WIDTH, "n_layer": DEPTH, "n_head": 4},  # ALiBi; the residual is added inside attention
    "mamba": {"hidden_size": WIDTH, "num_hidden_layers": DEPTH, "state_size": 4},  # no key-value cache
    "qwen3_5_text": _ROTARY | _DELTA | {"layer_types": ["linear_attention", "full_attention"] * 2},
    "lfm2": _ROTARY | {"full_attn_idxs": [1, 3]},
    "gpt_oss": _ROTARY | {"sliding_window": 6, "num_local_experts": 2, "num_experts_per_tok": 2},  # attention sinks
}
SHARED = ["gpt2", "llama", "qwen3", "gemma2", "mistral"]
RESUMED = ["qwen3_5_text", "lfm2", "gptj", "mamba"]


def tokenizer(template=TEMPLATE):
    names = ["<s>", "</s>", *sorted(pre_tokenizers.ByteLevel.alphabet())]
    core = Tokenizer(models.BPE({name: i for i, name in enumerate(names)}, []))
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    core.decoder = decoders.ByteLevel()
    core.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 0)])
    special = {"bos_token": "<s>", "eos_token": "</s>", "pad_token": "</s>"}
    return transformers.PreTrainedTokenizerFast(tokenizer_object=core, chat_template=template, **special)


def build(kind="llama", seed=0, **overrides):
    common = {"vocab_size": 258, "bos_token_id": 0, "eos_token_id": 1, "pad_token_id": 1, "initializer_range": 0.2}
    config = transformers.AutoConfig.for_model(kind, **(CONFIGS[kind] | common | overrides))
    torch.manual_seed(seed)
    return transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32).eval()


@cache
def model(kind="llama", share=True):
    import metaprobe as mp

    return mp.load(build(kind), tokenizer(), share=share)


def blocks(module):
    return getattr(module.base_model, "layers", None) or module.base_model.h


def forward(module, ids, changes=()):
    """Logits and each block's output for one unpadded sequence, with no cache.

    `changes` are (layer, function of the whole `[token, width]` output).
    """
    outputs, handles = [], []
    for number, block in enumerate(blocks(module)):

        def hook(_, __, output, number=number):
            hidden = (output if isinstance(output, torch.Tensor) else output[0])[0].clone()
            for layer, change in changes:
                if layer == number:
                    hidden = change(hidden)
            outputs.append(hidden)
            return hidden[None] if isinstance(output, torch.Tensor) else (hidden[None], *output[1:])

        handles.append(block.register_forward_hook(hook))
    with torch.no_grad():
        logits = module(torch.tensor([list(ids)]), use_cache=False).logits[0]
    for handle in handles:
        handle.remove()
    return logits, torch.stack(outputs, 1)


def adding(vector, where):
    def change(hidden):
        hidden[where] += vector
        return hidden

    return change


def greedy(module, ids, steps, changes=(), stop=(1,)):
    """Tokens and their log-probabilities, by recomputing everything at every step."""
    said, logprobs = [], []
    for _ in range(steps):
        logp = forward(module, [*ids, *said], changes)[0][-1].log_softmax(-1)
        if int(logp.argmax()) in stop:
            break
        said.append(int(logp.argmax()))
        logprobs.append(float(logp.max()))
    return said, logprobs


def vector(seed, scale=1.0):
    return scale * torch.randn(WIDTH, generator=torch.Generator().manual_seed(seed))
