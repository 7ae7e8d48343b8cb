"""Tiny models of today's architectures, with sizes that both transformers and vLLM accept."""

from pathlib import Path

from testkit import tiny

SIZES = {
    "vocab_size": 64,
    "pad_token_id": tiny.PAD,
    "bos_token_id": tiny.BOS,
    "eos_token_id": tiny.EOS,
    "hidden_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 256,
}
DENSE = SIZES | {"intermediate_size": 128, "head_dim": 32}
ROUTED = {"num_experts_per_tok": 2, "moe_intermediate_size": 64}
QWEN_EXPERTS = ROUTED | {"num_experts": 4}
SHARED_EXPERT = {"shared_expert_intermediate_size": 64}
SLIDING = {"sliding_window": 6, "layer_types": ["sliding_attention", "full_attention"]}
RECURRENT = {
    "layer_types": ["linear_attention", "full_attention"],
    "linear_key_head_dim": 32,
    "linear_value_head_dim": 32,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
}
LATENT = {  # vLLM has kernels for DeepSeek's own widths alone
    "num_key_value_heads": 4,
    "q_lora_rank": 32,
    "kv_lora_rank": 512,
    "qk_rope_head_dim": 64,
    "qk_nope_head_dim": 128,
    "v_head_dim": 128,
}
TOWER = {
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "image_size": 28,
    "patch_size": 14,
}
GEMMA4 = DENSE | SLIDING | {"global_head_dim": 64, "final_logit_softcapping": 30.0, "vocab_size_per_layer_input": 64}


def qwen3_5(text):
    rope = {"rope_type": "default", "rope_theta": 1e4, "partial_rotary_factor": 0.25}
    rope |= {"mrope_section": [2, 1, 1], "mrope_interleaved": True}
    tower = {"depth": 1, "hidden_size": 32, "intermediate_size": 32, "num_heads": 2}
    return {
        "text_config": text | RECURRENT | {"rope_parameters": rope},
        "vision_config": tower | {"out_hidden_size": 128, "num_position_embeddings": 16},
        "image_token_id": 60,
        "video_token_id": 61,
        "vision_start_token_id": 62,
        "vision_end_token_id": 63,
    }


# By transformers' model type.
ARCHITECTURES = {
    "llama": DENSE,
    "llama4": {
        "text_config": DENSE | {"num_local_experts": 4, "intermediate_size_mlp": 128},
        "vision_config": TOWER | {"vision_output_dim": 32, "projector_input_dim": 32, "projector_output_dim": 32},
        "image_token_index": 63,
    },
    "qwen2": SIZES | {"intermediate_size": 128},
    "qwen2_moe": SIZES | {"intermediate_size": 128} | QWEN_EXPERTS | SHARED_EXPERT,
    "qwen3": DENSE,
    "qwen3_moe": DENSE | QWEN_EXPERTS,
    "qwen3_next": DENSE | QWEN_EXPERTS | SHARED_EXPERT | RECURRENT,
    "qwen3_5": qwen3_5(DENSE),
    "qwen3_5_moe": qwen3_5(SIZES | {"head_dim": 32} | QWEN_EXPERTS | SHARED_EXPERT),
    "gemma3_text": DENSE | SLIDING,
    "gemma3": {
        "text_config": DENSE | SLIDING,
        "vision_config": TOWER,
        "mm_tokens_per_image": 4,
        "boi_token_index": 61,
        "eoi_token_index": 62,
        "image_token_index": 63,
    },
    # Like the small models: the last layers reuse earlier keys and values, and each layer has an embedding.
    "gemma4_text": GEMMA4
    | {"num_hidden_layers": 4, "layer_types": SLIDING["layer_types"] * 2, "num_kv_shared_layers": 2}
    | {"hidden_size_per_layer_input": 8, "use_double_wide_mlp": True},
    # Like the large ones: experts, and global layers whose keys are their values.
    "gemma4": {
        "text_config": GEMMA4
        | {"enable_moe_block": True, "num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 64}
        | {"hidden_size_per_layer_input": 0, "attention_k_eq_v": True, "num_global_key_value_heads": 1}
        | {"use_bidirectional_attention": "vision"},
        "vision_config": {name: size for name, size in TOWER.items() if name != "image_size"}
        | {"num_key_value_heads": 2, "head_dim": 16, "position_embedding_size": 16},
        "image_token_id": 61,
        "video_token_id": 62,
        "audio_token_id": 63,
    },
    "mistral": DENSE | {"sliding_window": 6},
    "ministral3": DENSE,
    "mistral3": {
        "text_config": DENSE | {"model_type": "mistral"},
        "vision_config": TOWER | {"model_type": "pixtral", "head_dim": 16},
        "image_token_index": 63,
    },
    "gpt_oss": DENSE | {"num_local_experts": 4, "num_experts_per_tok": 2},
    "deepseek_v3": SIZES
    | ROUTED
    | LATENT
    | {"intermediate_size": 128, "n_routed_experts": 4, "n_group": 1, "topk_group": 1, "first_k_dense_replace": 1}
    | {"topk_method": "noaux_tc", "scoring_func": "sigmoid"},
    "glm4": DENSE,
    "glm4_moe": DENSE | ROUTED | {"n_routed_experts": 4},
}


def save(folder, kind, **changes):
    """Write a model of this type with the tiny tokenizer, and return the folder's path."""
    import copy

    import torch
    import transformers

    settings = copy.deepcopy(ARCHITECTURES[kind]) | changes
    sees = "vision_config" in settings
    auto = transformers.AutoModelForImageTextToText if sees else transformers.AutoModelForCausalLM
    torch.manual_seed(0)
    auto.from_config(transformers.AutoConfig.for_model(kind, **settings)).save_pretrained(folder)
    tiny.make_tokenizer().save_pretrained(folder)
    return str(Path(folder))
