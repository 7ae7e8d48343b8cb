"""Tiny real models and tokenizers, built from a config, so that tests download nothing."""

import dataclasses

import numpy as np

from async_rlhf.token_arrays import cut
from async_rlhf.types import TokenSequence, Trajectory

KINDS = ("gpt2", "llama", "qwen", "gemma2", "moe")  # gemma2 has a sliding window and capped logits
PAD, BOS, EOS = 0, 1, 2
CHAT_TEMPLATE = (
    "{% for m in messages %}<s>{{ m.role }}:{{ m.content }}\n{% endfor %}"
    "{% if add_generation_prompt %}<s>assistant:{% endif %}"
)


def make_tokenizer(*, add_bos=False, reverse=False, pad_is_eos=False):
    """One token per character, plus "ab", 64 in all. `reverse` gives the same text other ids."""
    from tokenizers import Tokenizer, decoders, models, processors
    from transformers import PreTrainedTokenizerFast

    pieces = [*"abcdefghijklmnopqrstuvwxyz0123456789 \n.,:?!+-*=<>/()[]{}\\$'", "ab"]
    tokens = ["<pad>", "<s>", "</s>", "<unk>", *(reversed(pieces) if reverse else pieces)]
    core = Tokenizer(models.BPE({t: i for i, t in enumerate(tokens)}, [("a", "b")], unk_token="<unk>"))
    core.decoder = decoders.Fuse()
    if add_bos:
        core.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", BOS)])
    special = {"pad_token": "<pad>", "bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"}
    special |= {"pad_token": "</s>"} if pad_is_eos else {}
    return PreTrainedTokenizerFast(tokenizer_object=core, chat_template=CHAT_TEMPLATE, **special)


def make_sentencepiece_tokenizer():
    """Llama 2's kind, with 64 tokens. A text begins with a space that decoding drops, and it has no pad token.

    A newline, "é" and "€" are one, two and three byte tokens.
    """
    from transformers import LlamaTokenizer

    letters, words = "abcdefghijklmnopqrstuvwxyz", "abcdfgqtw"
    pieces = ["▁", *letters, *"0123456789.,:?<>/", *(f"▁{letter}" for letter in words)]
    tokens = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in "\né€".encode()), *pieces, "!", "-"]
    vocabulary, merges = {t: i for i, t in enumerate(tokens)}, [("▁", letter) for letter in words]
    return LlamaTokenizer(vocabulary, merges, add_bos_token=True, chat_template=CHAT_TEMPLATE)


def make_config(kind="llama", **overrides):
    import transformers

    common = {"vocab_size": 64, "pad_token_id": PAD, "bos_token_id": BOS, "eos_token_id": EOS}
    if kind == "gpt2":  # with its default dropout of 0.1
        sizes = {"n_embd": 64, "n_layer": 2, "n_head": 2, "n_positions": 256}
        return transformers.GPT2Config(**{**common, **sizes, **overrides})
    sizes = {
        "hidden_size": 64,
        "intermediate_size": 96,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "head_dim": 32,  # the smallest that vLLM takes
        "max_position_embeddings": 256,
    }
    cls, own = {
        "llama": (transformers.LlamaConfig, {}),
        "qwen": (transformers.Qwen3Config, {"tie_word_embeddings": True}),
        "gemma2": (
            transformers.Gemma2Config,
            {"sliding_window": 6, "final_logit_softcapping": 2.0, "attn_logit_softcapping": 5.0},
        ),
        "moe": (transformers.MixtralConfig, {"num_local_experts": 4, "num_experts_per_tok": 2}),
    }[kind]
    return cls(**{**common, **sizes, **own, **overrides})


def save_model(folder, kind="llama", *, seed=0, classifier=False, tokenizer=None, **overrides):
    """Write a causal model, or a sequence classifier, with its tokenizer, and return the folder's path."""
    import torch
    from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification

    torch.manual_seed(seed)
    auto = AutoModelForSequenceClassification if classifier else AutoModelForCausalLM
    if tokenizer is not None and tokenizer.pad_token_id in (None, tokenizer.eos_token_id):
        overrides.setdefault("pad_token_id", tokenizer.pad_token_id)
    auto.from_config(make_config(kind, **overrides)).save_pretrained(folder)
    (tokenizer or make_tokenizer()).save_pretrained(folder)
    return str(folder)


def sequence(prompt, response, mask=None, log_probs=None, version=0, images=()):
    mask = np.array([True] * len(response) if mask is None else mask, dtype=bool)
    actions = int(mask.sum())
    arrays = {
        "log_probs": np.array([-1.0] * actions if log_probs is None else log_probs, dtype=np.float32),
        "versions": np.full(actions, version, dtype=np.int32),
    }
    return TokenSequence(np.array(prompt, dtype=np.int32), np.array(response, dtype=np.int32), mask, arrays, images)


def trajectory(*arguments, **more):
    """A trajectory of one `sequence`."""
    return Trajectory([sequence(*arguments, **more)])


def changed(trajectory, **fields):
    """A trajectory of one sequence, with other values in these fields."""
    [only] = trajectory.sequences
    return Trajectory([dataclasses.replace(only, **fields)])


def episode(*sequences, version=0, **per_action):
    """A trajectory of several sequences. Each is a prompt, a response and maybe a mask."""
    arrays, made, start = {name: np.array(values, np.float32) for name, values in per_action.items()}, [], 0
    for each in (sequence(*arguments, version=version) for arguments in sequences):
        made.append(dataclasses.replace(each, arrays=each.arrays | cut(arrays, start, start + each.actions)))
        start += each.actions
    return Trajectory(made)
