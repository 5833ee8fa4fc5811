"""A tiny random model of every causal language model type that transformers registers.

Windows, chunks and length thresholds are a few tokens long, so that the contract's prompts pass them.
"""

import dataclasses

import torch
import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

WIDTH, DEPTH, VOCABULARY, WINDOW, THRESHOLD = 32, 4, 264, 6, 16

# Each size, under all the names that configurations give it.
_NAMES = [
    (VOCABULARY, "vocab_size vocab_size_per_layer_input decoder_vocab_size unpadded_vocab_size"),
    (256, "max_position_embeddings n_positions max_seq_len context_length max_target_positions"),
    (WIDTH, "hidden_size d_model n_embd emb_dim embedding_size word_embed_proj_dim lru_width embedding_dim"),
    (WIDTH, "input_embedding_size output_embedding_size"),
    (DEPTH, "num_hidden_layers n_layer n_layers num_layers decoder_layers num_decoder_layers num_blocks"),
    (2, "encoder_layers num_encoder_layers"),  # a decoder's depth need not be its encoder's
    (4, "num_attention_heads n_head n_heads num_heads attention_heads decoder_attention_heads"),
    (4, "encoder_attention_heads num_decoder_attention_heads num_encoder_attention_heads swa_num_attention_heads"),
    (2, "num_key_value_heads swa_num_key_value_heads kv_n_heads"),
    (8, "head_dim swa_head_dim kv_channels d_head dim_head query_pre_attn_scalar attention_head_size"),
    (48, "intermediate_size ffn_dim decoder_ffn_dim encoder_ffn_dim ffn_hidden_size dff d_inner dim_ff"),
    (48, "intermediate_size_mlp dense_intermediate_size feed_forward_size"),
    (16, "moe_intermediate_size shared_expert_intermediate_size shared_intermediate_size expert_ffn_hidden_size"),
    (16, "shared_experts_intermediate_size moe_shared_expert_intermediate_size router_hidden_size"),
    (4, "num_experts n_routed_experts num_local_experts moe_num_experts zero_expert_num"),
    (2, "num_experts_per_tok moe_k moe_topk moe_top_k"),
    (1, "n_group topk_group num_expert_group n_groups mamba_n_groups first_k_dense_replace"),
    (8, "kv_lora_rank q_lora_rank o_lora_rank qk_nope_head_dim v_head_dim hidden_size_per_layer_input adapter_rank"),
    (4, "qk_rope_head_dim rotary_dim laurel_rank"),
    (32, "index_n_heads"),  # with few, tokens tie at a score of zero and the model's own choice of them is arbitrary
    (8, "linear_key_head_dim linear_value_head_dim linear_head_dim index_head_dim hc_lowrank"),
    (4, "linear_num_key_heads linear_num_value_heads linear_num_heads mamba_n_heads mamba_num_heads"),
    (16, "mamba_d_head mamba_head_dim"),
    (4, "mamba_d_state state_size ssm_state_size"),
    (8, "chunk_size mamba_chunk_size"),
    (WINDOW, "sliding_window sliding_window_size window_size attention_window_size attention_chunk_size"),
    (WINDOW, "index_topk keep_window_size floor_scale local_attention log_scaling_n_floor"),
    (0, "bos_token_id"),
    (1, "eos_token_id pad_token_id"),
    (0.1, "initializer_range init_std"),
    (True, "is_decoder"),
    (False, "is_encoder_decoder"),
]
SIZES = {name: size for size, names in _NAMES for name in names.split()}

_ALTERNATE = {"layer_types": ["sliding_attention", "full_attention"] * 2}
_LINEAR = {"layer_types": ["linear_attention", "full_attention"] * 2}
_HYBRID = {"layer_types": ["hybrid_sliding", "hybrid"] * 2}
_LONG_ROPE = {
    "original_max_position_embeddings": THRESHOLD,
    "rope_parameters": {
        "rope_type": "longrope",
        "rope_theta": 1e4,
        "short_factor": [1.0] * 4,
        "long_factor": [1.0, 4.0, 16.0, 32.0],
        "original_max_position_embeddings": THRESHOLD,
    },
}
_LATENT = {"num_key_value_heads": 4, "head_dim": None}  # keys and values are expanded from one latent


def _gemma4(depth, sharing, **more):
    sizes = {"num_hidden_layers": depth, "num_kv_shared_layers": sharing, "global_head_dim": 16}
    return sizes | {"initializer_range": 0.05, "final_logit_softcapping": 30.0} | more


# What a type needs beyond `SIZES`. None leaves a setting at its default. After a colon: a real checkpoint's structure.
SETTINGS = {
    "gemma4_text:E2B": _gemma4(35, 20),
    "gemma4_text:E4B": _gemma4(42, 18),
    "gemma4_text:31B": _gemma4(
        6, 0, attention_k_eq_v=True, num_global_key_value_heads=1, hidden_size_per_layer_input=0
    ),
    "gemma3n_text": {
        "num_hidden_layers": 30,
        "num_kv_shared_layers": 10,
        "initializer_range": 0.05,
    },
    "phi3:LongRoPE": _LONG_ROPE,
    "phimoe:LongRoPE": {
        "sliding_window": 256,
        "rope_parameters": _LONG_ROPE["rope_parameters"] | {"short_mscale": 1.1, "long_mscale": 1.3},
    },
    "gemma3_text": _ALTERNATE,
    "kolibri1": _ALTERNATE,
    "qwen2:windows": {"use_sliding_window": True, "max_window_layers": 2},
    "bailing_hybrid": _LINEAR,
    "kimi_linear": _LINEAR,
    "granitemoehybrid": _LINEAR,
    "bamba": {"attn_layer_indices": [1, 3]},
    "inkling_text": _HYBRID,
    "inkling2_text": _HYBRID,
    "moshi": {"sliding_window": 256},  # as in its checkpoints, the window is the whole context
    "lfm2": {"full_attn_idxs": [1, 3]},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 2},
    "lfm3": {"layer_types": ["conv", "sliding_attention", "conv", "full_attention"]},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "dbrx": {"attn_config": {"rope_theta": 1e4, "clip_qkv": 8.0}},
    "blt": {"encoder_hash_byte_group_vocab": 64, "patch_in_forward": False},
    "cohere_compass_text": {
        "rope_parameters": {"full_attention": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 1, 1]}}
    },
    "qwen4_exp_text": {
        "indexer_n_heads": 4,
        "indexer_kv_heads": 1,
        "indexer_head_dim": 8,
        "indexer_budget": 8,
        "indexer_compress_ratio": 2,
    },
    "dots1": {"n_shared_experts": 1},
    "falcon_h1": {"mamba_d_ssm": 64},
    "gpt_neo": {"attention_types": [[["global", "local"], 2]]},
    "longcat_flash": {"head_dim": 4},
    "mamba2": {"head_dim": 16},
    "ministral3": {
        "rope_parameters": {
            "rope_type": "yarn",
            "rope_theta": 1e4,
            "factor": 256 / THRESHOLD,
            "original_max_position_embeddings": THRESHOLD,
            "llama_4_scaling_beta": 0.5,
        }
    },
    "mllama_text_model": {"cross_attention_layers": [1]},
    "reformer": {"axial_pos_embds": False, "attn_layers": ["local"] * DEPTH, "local_attn_chunk_length": 4},
    "xmod": {"default_language": "en_XX"},
    "zamba": {"num_hidden_layers": 6, "attn_layer_period": 2, "attn_layer_offset": 1},
    "zamba2": {"layers_block_type": ["mamba", "hybrid"] * 2},
    "zaya": {"num_experts_per_tok": 1},
    "granite": {"residual_multiplier": 0.22, "embedding_multiplier": 12.0},
}
NOT_BUILT = {
    "gemma3n": "its vision tower needs timm; its language model is `gemma3n_text`",
    **dict.fromkeys(["gemma4_assistant", "gemma4_unified_assistant"], "it only drafts for another model"),
    **dict.fromkeys(["musicgen", "musicgen_melody"], "it writes audio codes"),
    **dict.fromkeys(["dots3_note", "dots3_note_text"], "its configuration sets full sizes layer by layer"),
}
KINDS = sorted([*MODEL_FOR_CAUSAL_LM_MAPPING_NAMES, *(kind for kind in SETTINGS if ":" in kind)])


def _small(config_class, settings):
    """The arguments for a small configuration of this class, and of those nested in it."""
    fields = {field.name for field in dataclasses.fields(config_class)}
    sizes = {name: size for name, size in SIZES.items() if name in fields}
    if "kv_lora_rank" in fields:
        sizes |= _LATENT
    return {name: value for name, value in (sizes | settings).items() if value is not None}


def configure(kind):
    model_type = kind.partition(":")[0]
    config_class = transformers.CONFIG_MAPPING[model_type]
    arguments = _small(config_class, SETTINGS.get(kind, {}))
    if config_class.sub_configs:
        default = config_class()
        for name in config_class.sub_configs:
            if (nested := getattr(default, name, None)) is not None:
                own = SETTINGS.get(nested.model_type, {}) if name == "text_config" else {}
                arguments[name] = _small(type(nested), own | arguments.get(name, {}))
    return config_class(**arguments)


def build(kind, dtype=torch.float32):
    config = configure(kind)
    with torch.device("meta"):
        size = transformers.AutoModelForCausalLM.from_config(config).num_parameters()
    if size > 2e7:
        raise ValueError(f"{size:,} parameters are not tiny")
    torch.manual_seed(0)
    module = transformers.AutoModelForCausalLM.from_config(config, dtype=dtype).eval()
    with torch.no_grad():
        for weight in module.state_dict().values():  # gates, scales and sinks that start constant would hide mistakes
            if weight.is_floating_point() and weight.numel() and weight.min() == weight.max():
                weight.add_(0.1 * torch.randn_like(weight))
    return module
