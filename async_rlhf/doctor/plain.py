"""The tiny models, and what plain transformers computes with them in float32 on a CPU."""

import math
import string
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from tokenizers import Tokenizer, decoders, models
from torch import Tensor
from transformers import (
    AutoModelForCausalLM,
    LlamaConfig,
    LlamaForCausalLM,
    LlamaForSequenceClassification,
    PreTrainedModel,
    PreTrainedTokenizerFast,
    Qwen3MoeConfig,
    Qwen3MoeForCausalLM,
)

from async_rlhf.config import Config
from async_rlhf.doctor.checks import MismatchError
from async_rlhf.models.io.formats import require_nf4
from async_rlhf.models.io.nf4 import PackedWeight, pack
from async_rlhf.types import Experience, Floats, Ints, TokenSequence, Trajectory

TOKENS = ["<pad>", "</s>", "<unk>", *string.ascii_letters, *string.digits, *" .:"]
HEAD_WIDTH = 64


def save_models(folder: Path, config: Config) -> None:
    """Save a Llama policy whose grouped heads split over the tensor-parallel ranks, and a reward model like it.

    For a run that splits experts, the policy is a mixture of them.
    """
    keys = math.lcm(2, config.ds.tensor_parallel_size, config.vllm.tensor_parallel_size)
    settings: dict[str, Any] = {
        "vocab_size": len(TOKENS),
        "hidden_size": 64 * keys,
        "intermediate_size": 128 * keys,
        "num_hidden_layers": 2,
        "num_attention_heads": 2 * keys,
        "num_key_value_heads": keys,
        "head_dim": HEAD_WIDTH,
        "initializer_range": 0.7 / math.sqrt(64 * keys),  # enough for attention to matter
        "pad_token_id": 0,
        "bos_token_id": None,
        "eos_token_id": 1,
    }
    core = Tokenizer(models.BPE({token: index for index, token in enumerate(TOKENS)}, [], unk_token="<unk>"))
    core.decoder = decoders.Fuse()
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=core, pad_token="<pad>", eos_token="</s>", unk_token="<unk>")
    torch.manual_seed(0)
    split = config.ds.expert_parallel_size
    policy = _mixture(settings, 4 * split) if split > 1 else LlamaForCausalLM(LlamaConfig(**settings))
    reward = LlamaForSequenceClassification(LlamaConfig(**settings, id2label={0: "reward"}))
    for name, model in (("policy", policy), ("reward", reward)):
        if config.ds.load_in_4bit:
            _round_to_nf4(model.model.layers)
        model.save_pretrained(folder / name)
        tokenizer.save_pretrained(folder / name)


def _mixture(settings: dict[str, Any], experts: int) -> Qwen3MoeForCausalLM:
    """Its routers give a token's last expert little weight, so that a near tie in 16 bits is not taken for a fault."""
    routing: dict[str, Any] = {"num_experts": experts, "num_experts_per_tok": 6, "norm_topk_prob": True}
    model = Qwen3MoeForCausalLM(Qwen3MoeConfig(**settings, **routing, moe_intermediate_size=settings["hidden_size"]))
    for name, weight in model.named_parameters():
        if name.endswith("mlp.gate.weight"):
            torch.nn.init.normal_(weight, std=2 / math.sqrt(settings["hidden_size"]))
    return model


def _round_to_nf4(blocks: torch.nn.Module) -> None:
    """Packing these values changes nothing, so the plain model stays the one to compare with."""
    require_nf4("--ds.load_in_4bit")
    for layer in blocks.modules():
        if isinstance(layer, torch.nn.Linear):
            weight = PackedWeight(layer, "weight", layer.weight.shape, torch.float32)
            weight.replace(weight.unpack(pack(layer.weight)))


def load(folder: str | Path) -> PreTrainedModel:
    plainest = {"attn_implementation": "eager", "experts_implementation": "eager"}
    return AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, **plainest)


def prompts(count: int) -> list[Ints]:
    random = np.random.default_rng(0)
    return [random.integers(3, len(TOKENS), random.integers(20, 40), np.int32) for _ in range(count)]


def experiences() -> list[Experience]:
    """A batch to train on: four groups of four samples, of uneven lengths."""
    random = np.random.default_rng(1)
    made = []
    for prompt in prompts(4):
        for advantage in (-1.0, -0.5, 0.5, 1.0):
            size = random.integers(4, 20)
            response, zeros = random.integers(3, len(TOKENS), size, np.int32), np.zeros(size, np.float32)
            trajectory = Trajectory([TokenSequence.of_reply(prompt, response, {"log_probs": zeros})])
            made.append(Experience(trajectory, np.full(size, advantage, np.float32)))
    return made


def log_probs(model: PreTrainedModel, prompt: Ints, response: Ints) -> Tensor:
    tokens = torch.from_numpy(np.concatenate([prompt, response], dtype=np.int64))
    logits = model(tokens[None]).logits[0, len(prompt) - 1 : -1]
    return logits.log_softmax(-1).gather(1, tokens[len(prompt) :, None])[:, 0]


@torch.no_grad()
def score(model: PreTrainedModel, samples: Iterable[tuple[Ints, Ints]]) -> Floats:
    return torch.cat([log_probs(model, *sample) for sample in samples]).numpy()


def updates(config: Config, batch: Sequence[Experience]) -> Iterator[tuple[float, Floats]]:
    """Policy-gradient updates with AdamW. Yields the gradient's norm and the new log-probs, first without an update."""
    model, adam = load(config.actor.model_name_or_path), config.actor.adam
    optimizer = torch.optim.AdamW(model.parameters(), adam.lr, adam.betas, adam.eps, adam.weight_decay)
    samples = [(each.trajectory.last.prompt_ids, each.trajectory.last.response_ids) for each in batch]
    advantages = torch.from_numpy(np.concatenate([each.advantages for each in batch]))
    yield 0.0, score(model, samples)
    while True:
        optimizer.zero_grad()
        (-advantages * torch.cat([log_probs(model, *sample) for sample in samples])).mean().backward()
        norm = torch.nn.utils.clip_grad_norm_(model.parameters(), math.inf)
        optimizer.step()
        yield float(norm), score(model, samples)


def tolerance(dtype: torch.dtype) -> float:
    """The limit on the mean error of a log-prob, and on the relative error of an update."""
    return 1e-3 if dtype == torch.float32 else 0.04


def gap(actual: Floats, expected: Floats) -> float:
    return float(np.abs(actual - expected).mean())


def require(error: float, limit: float, what: str) -> float:
    """Returns the error if it is within the limit. NaN is not."""
    if not error <= limit:
        raise MismatchError(f"{what} off by {error:.2g}, where {limit:.2g} is allowed.")
    return error
