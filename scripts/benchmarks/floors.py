"""A phase's floor: the time of its products with the models' weights, at rates that are measured on this machine.

A prompt that samples share counts once. Attention, the optimizer and everything else count as free.
"""

import time
from dataclasses import dataclass

import torch
import transformers
from transformers.pytorch_utils import Conv1D

from async_rlhf.models.torch_private import onednn_packed_linear

MANY_ROWS = {"cpu": 1024, "cuda": 16384}  # at which products run at their best rate
DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16}


@dataclass(frozen=True)
class Weights:
    """The shapes of a model's matrices, as outputs and inputs."""

    layers: list[tuple[int, int]]
    head: list[tuple[int, int]]  # which only response tokens pass
    cached: int = 0  # the keys and values of a token

    @classmethod
    def of_policy(cls, name):
        model = _without_values(transformers.AutoModelForCausalLM, name)
        settings, heads = model.config, model.config.num_attention_heads
        width = getattr(settings, "head_dim", None) or settings.hidden_size // heads
        cached = 2 * settings.num_hidden_layers * getattr(settings, "num_key_value_heads", heads) * width
        return cls(_shapes(model.base_model), _shapes(model.get_output_embeddings()), cached)

    @classmethod
    def of_classifier(cls, name):
        return cls(_shapes(_without_values(transformers.AutoModelForSequenceClassification, name).base_model), [])

    @property
    def size(self):
        return _size(self.layers + self.head)

    def operations(self, prompt_tokens, response_tokens):
        """Of a forward pass."""
        return 2 * _size(self.layers) * prompt_tokens + 2 * self.size * response_tokens


def _without_values(kind, name):
    with torch.device("meta"):
        return kind.from_config(transformers.AutoConfig.from_pretrained(name))


def _shapes(model):
    return [
        tuple((layer.weight.T if isinstance(layer, Conv1D) else layer.weight).shape)
        for layer in model.modules()
        if isinstance(layer, torch.nn.Linear | Conv1D)
    ]


def _size(shapes):
    return sum(outputs * inputs for outputs, inputs in shapes)


@dataclass(frozen=True)
class Rates:
    """What a device can do in a second."""

    many_rows: float  # operations
    decoding: float | None = None  # operations with the rows of a batch, on a CPU
    memory: float | None = None  # bytes, on a GPU

    @classmethod
    def measure(cls, weights, rows, device, precision):
        """`rows` is None if nothing is decoded."""
        many = _product_rate(weights, MANY_ROWS[device], device, DTYPES[precision])
        if device == "cpu":
            return cls(many, decoding=rows and _product_rate(weights, rows, device, DTYPES[precision]))
        source, target = torch.zeros(2, 2**28, device=device)
        return cls(many, memory=2 * source.nbytes / _best_seconds(lambda: target.copy_(source), device))


@torch.no_grad()
def _product_rate(weights, rows, device, dtype):
    """Over all the matrices in turn, so that they come from memory and not from a cache."""
    shapes, products = weights.layers + weights.head, []
    xs = {inputs: torch.randn(rows, inputs, device=device, dtype=dtype) for inputs in {shape[1] for shape in shapes}}
    drawn = {shape: 0.02 * torch.randn(shape, device=device, dtype=dtype) for shape in set(shapes)}
    for shape in shapes:
        weight = drawn[shape]
        product = onednn_packed_linear(weight, None, rows) if device == "cpu" else _linear(weight.clone())
        products.append((product, xs[shape[1]]))

    def run():
        for product, x in products:
            product(x)

    return 2 * weights.size * rows / _best_seconds(run, device)


def _linear(weight):
    return lambda x: x @ weight.T


def _best_seconds(run, device, for_seconds=1.0):
    times = []
    while len(times) < 4 or (sum(times) < for_seconds and len(times) < 30):
        torch.get_device_module(device).synchronize()
        start = time.perf_counter()
        run()
        torch.get_device_module(device).synchronize()
        times.append(time.perf_counter() - start)
    return min(times)


def operations(algorithm, policy, reward, sharing, prompt_tokens, tokens):
    """The operations of a step, by phase. `sharing` samples have one prompt, and `prompt_tokens` counts it for each."""
    forward = policy.operations(prompt_tokens / sharing, tokens)
    if algorithm == "sft":
        return {"update": 3 * forward}
    if algorithm == "dpo":
        return {"scoring": forward, "update": 3 * forward}
    if algorithm == "kto":  # both models also read each prompt with another row's reply, without a gradient
        twins = policy.operations(0, tokens)
        return {"scoring": forward + twins, "update": 3 * forward + twins}
    # A classifier looks both ways, so it shares no prompt. It is taken to have as many tokens as the policy.
    judging = reward.operations(prompt_tokens, tokens) if reward else 0
    return {"generation": forward, "scoring": forward + judging, "update": 3 * forward}


def floors(counted, rates, policy, sharing, prompt_tokens, tokens, samples):
    """The least seconds of each phase whose operations were `counted`."""
    seconds = {phase: count / rates.many_rows for phase, count in counted.items()}
    if rates.memory:  # scoring reads the weights once and the update three times, at two bytes each
        passes = {"generation": 1, "scoring": 1, "update": 3}
        seconds = {phase: max(s, passes[phase] * 2 * policy.size / rates.memory) for phase, s in seconds.items()}
    if "generation" in counted:
        prompts, turns = prompt_tokens / sharing, tokens / samples
        decoded = policy.operations(0, tokens)
        if rates.memory:  # each turn reads the weights, and the keys and values so far
            read = 2 * turns * (policy.size + policy.cached * (prompts + tokens / 2))
            decoding = max(decoded / rates.many_rows, read / rates.memory)
        else:
            decoding = decoded / rates.decoding
        seconds["generation"] = policy.operations(prompts, 0) / rates.many_rows + decoding
    return seconds
