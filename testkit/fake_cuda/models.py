"""The sizes of published models, and the runs that are simulated with them. A simulation needs no weights."""

from dataclasses import replace

from async_rlhf.placement.plan.activations import BUSIEST
from testkit.fake_cuda.cases import Case
from testkit.model_sizes import LLAMA_8B, LLAMA_70B, QWEN3_30B

UNTIED = {"tie_word_embeddings": False}
MODELS = {
    "Llama-3-8B": LLAMA_8B,
    "Llama-3.3-70B": LLAMA_70B,
    "Qwen2.5-7B": UNTIED
    | {"model_type": "qwen2", "vocab_size": 152064, "num_hidden_layers": 28, "hidden_size": 3584}
    | {"intermediate_size": 18944, "num_attention_heads": 28, "num_key_value_heads": 4},
    "Qwen3-30B-A3B": QWEN3_30B,
    "gpt-oss-20b": UNTIED
    | {"model_type": "gpt_oss", "vocab_size": 201088, "num_hidden_layers": 24, "hidden_size": 2880}
    | {"num_attention_heads": 64, "num_key_value_heads": 8, "head_dim": 64, "sliding_window": 128}
    | {"num_local_experts": 32, "num_experts_per_tok": 4, "intermediate_size": 2880},
    "Moonlight-16B-A3B": UNTIED
    | {"model_type": "deepseek_v3", "vocab_size": 163840, "num_hidden_layers": 27, "hidden_size": 2048}
    | {"num_attention_heads": 16, "num_key_value_heads": 16, "kv_lora_rank": 512, "q_lora_rank": None}
    | {"qk_rope_head_dim": 64, "qk_nope_head_dim": 128, "v_head_dim": 128, "intermediate_size": 11264}
    | {"n_routed_experts": 64, "n_shared_experts": 2, "num_experts_per_tok": 6, "moe_intermediate_size": 1408}
    | {"first_k_dense_replace": 1, "n_group": 1, "topk_group": 1},
    "Qwen3.5-9B": UNTIED
    | {"model_type": "qwen3_5_text", "vocab_size": 248320, "num_hidden_layers": 32, "hidden_size": 4096}
    | {"num_attention_heads": 16, "num_key_value_heads": 4, "head_dim": 256, "intermediate_size": 12288}
    | {"linear_num_key_heads": 16, "linear_num_value_heads": 32, "linear_key_head_dim": 128}
    | {"linear_value_head_dim": 128},
    "Gemma-2-9B": {"model_type": "gemma2", "vocab_size": 256000, "num_hidden_layers": 42, "hidden_size": 3584}
    | {"num_attention_heads": 16, "num_key_value_heads": 8, "head_dim": 256, "intermediate_size": 14336}
    | {"attn_logit_softcapping": 50.0, "final_logit_softcapping": 30.0, "sliding_window": 4096},
    "Gemma-4-31B": {"model_type": "gemma4_text", "vocab_size": 262144, "num_hidden_layers": 60, "hidden_size": 5376}
    | {"num_attention_heads": 32, "num_key_value_heads": 16, "head_dim": 256, "intermediate_size": 21504}
    | {"global_head_dim": 512, "num_global_key_value_heads": 4, "attention_k_eq_v": True, "sliding_window": 1024}
    | {"hidden_size_per_layer_input": 0, "layer_types": (["sliding_attention"] * 5 + ["full_attention"]) * 10},
}
# No simulated sample is cut short by a context.
MODELS = {name: sizes | {"max_position_embeddings": 131_072} for name, sizes in MODELS.items()}


def shallow(name, layers=2, **changes):
    """The model at its real width. A simulation takes as long whatever the width."""
    return MODELS[name] | {"num_hidden_layers": layers} | changes


SHORT = {"data.max_len": 512, "rollout.max_new_tokens": 256, "train.max_tokens_per_gpu": 2048}
LONG = {"data.max_len": 768, "rollout.max_new_tokens": 384, "train.max_tokens_per_gpu": 4096}
# So many short branches of a long trunk that attention takes them in several parts.
BRANCHING = {"data.max_len": 8192, "rollout.max_new_tokens": 256, "rollout.n_samples_per_prompt": 32}
BRANCHING |= {"reward.overlong_buffer_len": None}
ALONE = {"actor.num_gpus_per_node": 1}


def shallow_ppo(options, layers=1):
    return Case(shallow("Llama-3-8B", layers), options, "ppo-8b")


def tokens(length):
    return {"data.max_len": length, "rollout.max_new_tokens": length - 1024}


KEEPING = {"actor.gradient_checkpointing_enable": False}
RECIPES = {
    "ppo-8b": Case(MODELS["Llama-3-8B"], recipe="ppo-8b"),
    "dapo": Case(MODELS["Qwen2.5-7B"], recipe="dapo"),
    "grpo-70b": Case(MODELS["Llama-3.3-70B"], recipe="grpo-70b", nodes=6),
    "grpo-30b-a3b": Case(MODELS["Qwen3-30B-A3B"], recipe="grpo-30b-a3b", load=BUSIEST),
}


def expert_packs(split, load=1, layers=48):
    """The recipe for Qwen3-30B-A3B, with packs of 4,096 tokens."""
    options = tokens(4096) | {"train.max_tokens_per_gpu": 4096, "ds.expert_parallel_size": split, "ckpt.save_steps": -1}
    return Case(shallow("Qwen3-30B-A3B", layers), options, "grpo-30b-a3b", load=load)


def long_samples(length, split):
    """GRPO on eight GPUs, with one sample in a micro-batch."""
    sizes = {"ds.ring_attn_size": split, "train.max_tokens_per_gpu": length // split, "ckpt.save_steps": -1}
    return Case(MODELS["Llama-3-8B"], tokens(length) | sizes | {"reward.overlong_buffer_len": None}, "dapo")


NF4 = {"ds.lora.rank": 16, "ds.load_in_4bit": True}
# The transformers engine cannot be simulated, so the engine is vLLM, on GPUs of its own.
ENGINE_APART = {"train.colocate_all": False, "vllm.num_engines": 1, "vllm.tensor_parallel_size": 4}
NF4_70B = "Llama-3.3-70B in 4 bits on one GPU, 8,192 tokens"
FULL_SIZE = RECIPES | {
    NF4_70B: Case(
        MODELS["Llama-3.3-70B"],
        NF4
        | ALONE
        | ENGINE_APART
        | tokens(8192)
        | {"train.max_tokens_per_gpu": 8192, "reward.overlong_buffer_len": None},
        "dapo",
    ),
    "128,000 tokens split over 4": long_samples(128_000, 4),
    "dapo with Qwen3-30B-A3B": Case(MODELS["Qwen3-30B-A3B"], {"vllm.gpu_memory_utilization": 0.8}, "dapo"),
    "dapo with gpt-oss-20b, 8,192 tokens": Case(MODELS["gpt-oss-20b"], tokens(8192), "dapo"),
    "dapo without recomputation, 8,192 tokens": Case(
        MODELS["Qwen2.5-7B"], tokens(8192) | KEEPING | {"train.max_tokens_per_gpu": 8192}, "dapo"
    ),
}


def variant(name, options, layers=2, **changes):
    """A small vocabulary, unless another is given, so that the blocks decide the peak as they do at full depth."""
    return Case(shallow(name, layers, **{"vocab_size": 8192} | changes), options, "dapo")


def split_experts(name, split, options):
    return replace(variant(name, options | {"ds.expert_parallel_size": split}), load=BUSIEST)


QWEN, LORA, KL = "Qwen2.5-7B", {"ds.lora.rank": 16}, {"algo.kl.init_coef": 0.01}
TIED = {"vocab_size": 152064, "tie_word_embeddings": True}
VARIANTS = {
    "one GPU": variant(QWEN, ALONE | KL, vocab_size=152064),
    "no sleep, and parameters kept whole": variant(QWEN, KL | {"ds.enable_sleep": False, "ds.zero_stage": 2}, 3),
    "engines apart": variant(QWEN, {"train.async_enable": True, "actor.num_gpus_per_node": 4}),
    "tensor parallelism": variant(QWEN, {"ds.tensor_parallel_size": 2}),
    "offloaded optimizer": variant(QWEN, ALONE | {"ds.adam_offload": True, "actor.entropy_coef": 0.01}, **TIED),
    "Muon with a moving average": variant(QWEN, {"actor.optim": "muon", "train.enable_ema": True}),
    "tied head": variant(QWEN, tokens(3072) | {"train.max_tokens_per_gpu": 3072}, **TIED),
    "fp16": variant(QWEN, {"ds.param_dtype": "fp16"}),
    "many branches": variant(QWEN, BRANCHING),
    "many branches without recomputation": variant("Llama-3-8B", BRANCHING | KEEPING),
    "LoRA on one GPU": variant(QWEN, LORA | ALONE | KEEPING | KL),
    "LoRA on experts": variant("Qwen3-30B-A3B", LORA),
    "4 bits beside vLLM": variant(QWEN, NF4 | KEEPING | KL),
    "experts in 4 bits": variant("Qwen3-30B-A3B", NF4 | ALONE),
    "experts without recomputation": variant("Qwen3-30B-A3B", KEEPING | {"actor.aux_loss_coef": 0.001}),
    "split experts without recomputation": split_experts("Qwen3-30B-A3B", 4, KEEPING | KL),
    "LoRA on split experts": split_experts("Moonlight-16B-A3B", 8, LORA),
    "sinks without recomputation": variant("gpt-oss-20b", KEEPING | tokens(4096)),
    "latent attention": variant("Moonlight-16B-A3B", KEEPING),
    "recurrent layers": variant(
        "Qwen3.5-9B", KEEPING | tokens(3072), layer_types=["linear_attention", "full_attention"]
    ),
    "split sequences": variant(QWEN, KEEPING | tokens(32768) | {"ds.ring_attn_size": 8}),
    "split recurrent layers": variant(
        "Qwen3.5-9B",
        tokens(8192) | {"ds.ring_attn_size": 4, "train.max_tokens_per_gpu": 2048},
        layer_types=["linear_attention", "full_attention"],
    ),
    "capped scores": variant("Gemma-2-9B", tokens(8192) | {"train.max_tokens_per_gpu": 8192}),
    "wide heads": variant("Gemma-4-31B", {}, layer_types=["sliding_attention", "full_attention"]),
}
