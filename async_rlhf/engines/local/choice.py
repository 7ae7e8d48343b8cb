"""Choose the fastest runner that is right for a model, by its config and then by trying it."""

import logging

import numpy as np
import torch
from torch import Tensor
from transformers import PreTrainedModel

from async_rlhf.engines.engine import Request, Sampling
from async_rlhf.engines.local.cuda_graphs import CudaGraphs
from async_rlhf.engines.local.graphed_runner import EAGER_STEPS, GraphedRunner
from async_rlhf.engines.local.runners import PackedRunner, PlainRunner, Runner
from async_rlhf.engines.local.switch import decoding
from async_rlhf.engines.partial_completion import PartialCompletion
from async_rlhf.models.device import Device
from async_rlhf.models.transformers_private import uses_attention_interface
from async_rlhf.models.vision.images import Vision

logger = logging.getLogger(__name__)


def choose_runner(model: PreTrainedModel, device: Device, vision: Vision | None) -> Runner:
    plainest = PlainRunner(model, device.torch, vision, cached=False)
    expected = _trial(plainest, model, device)
    packed = PackedRunner(model, device.torch, vision)
    obstacle = _known_obstacle(model) or _disagreement(packed, model, device, expected)
    if obstacle is None:
        return _with_graphs(packed, model, device, vision) if device.is_gpu else packed
    cached = PlainRunner(model, device.torch, vision, cached=True)
    runner = plainest if _disagreement(cached, model, device, expected) else cached
    if runner is cached and not _has_longrope(model):
        _allow_slices(cached, model, device)
    logger.warning(
        "Generation will be slow: the transformers engine runs %s one prompt at a time%s, because %s. "
        "On GPUs, try --rollout.engine vllm.",
        type(model).__name__,
        "" if runner is cached else " and without a cache",
        obstacle,
    )
    return runner


def _with_graphs(packed: PackedRunner, model: PreTrainedModel, device: Device, vision: Vision | None) -> Runner:
    graphed = GraphedRunner(model, device.torch, vision, CudaGraphs(device.torch))
    steps = EAGER_STEPS + 3  # so that a graph is replayed on other tokens and positions than its first
    graphed.on_trial = True
    obstacle = _disagreement(graphed, model, device, _trial(packed, model, device, steps), steps)
    graphed.on_trial = False
    if obstacle is None:
        return graphed
    logger.warning(
        "Generation will be slow: the transformers engine runs %s without CUDA graphs, because %s. "
        "Try --rollout.engine vllm.",
        type(model).__name__,
        obstacle,
    )
    return packed


def _known_obstacle(model: PreTrainedModel) -> str | None:
    """Why the model needs the plain runner, for reasons that show too faintly or too late for a short trial."""
    config = model.config.get_text_config()
    layer_types = getattr(config, "layer_types", None) or getattr(config, "layers_block_type", None) or ()
    if others := set(layer_types) - {"full_attention", "sliding_attention"}:
        return f"it has layers of type {', '.join(sorted(others))}"
    if not uses_attention_interface(model):
        return "it does not use the attention interface"
    if _has_longrope(model):
        return "its rotary frequencies depend on the longest sequence in the batch"
    return None


def _has_longrope(model: PreTrainedModel) -> bool:
    return (getattr(model.config.get_text_config(), "rope_parameters", None) or {}).get("rope_type") == "longrope"


def _allow_slices(runner: PlainRunner, model: PreTrainedModel, device: Device) -> None:
    """Let the runner compute prompts in slices, if a trial shows that this is right for the model.

    Some recurrent layers forget their state when they get several tokens, which may show only faintly. So the tolerance
    is float32's for every dtype. A model that misses it by rounding has its prompts computed whole.
    """
    whole, sliced = (_trial_row(model, (3, 1, 4, 5, 9, 2, 6, 8), limit=9) for _ in range(2))
    runner.continues = True
    try:
        with decoding(model, runner.attention), torch.inference_mode(), device.autocast():
            cache = runner.prompt_cache(len(sliced.tokens), ())
            assert cache
            for start in (0, 3):
                runner.extend(sliced.tokens, (), cache, start, start + 3, None)
            expected, logits = runner.step([[whole], [sliced]], cache_tokens=0, prefixes={sliced: cache}).float()
        runner.continues = bool((logits - expected).norm() <= 1e-4 * (expected - expected.mean()).norm())
    except torch.OutOfMemoryError:
        raise
    except Exception:  # an architecture can reject a shortcut in any way at all
        runner.continues = False
    finally:
        runner.drop({whole, sliced})


def _disagreement(
    runner: Runner, model: PreTrainedModel, device: Device, expected: Tensor, steps: int = 1
) -> str | None:
    try:
        logits = _trial(runner, model, device, steps)
    except torch.OutOfMemoryError:
        raise
    except Exception as error:  # an architecture can reject a shortcut in any way at all
        return f"a trial of batched decoding raised {error!r}"
    tolerance = 1e-3 if device.compute_dtype == torch.float32 else 0.1
    if not (logits - expected).norm() <= tolerance * expected.norm():
        return "a trial of batched decoding gave other logits than a plain forward pass"
    return None


def _trial(runner: Runner, model: PreTrainedModel, device: Device, steps: int = 1) -> Tensor:
    """The centred logits of two rows that have parted ways after a shared prompt, and of a row that joins them.

    The last `steps` admit nothing, as most steps do.
    """
    prompts = (3, 1, 4, 5), (3, 1, 4, 5), (2, 7, 6)
    *pair, late = rows = [_trial_row(model, tenths, limit=7 + steps) for tenths in prompts]
    with decoding(model, runner.attention), torch.inference_mode(), device.autocast():
        runner.step([pair], cache_tokens=0, prefixes={})
        for row, token in zip(pair, late.tokens, strict=False):
            row.tokens.append(token)
        found = [runner.step([[late]], cache_tokens=0, prefixes={})]
        for step in range(steps):
            for row in rows:
                row.tokens.append(row.tokens[step])
            found.append(runner.step([], cache_tokens=0, prefixes={}))
        logits = torch.cat(found).float()
        runner.drop(set(rows))
    return logits - logits.mean(dim=1, keepdim=True)


def _trial_row(model: PreTrainedModel, tenths: tuple[int, ...], limit: int) -> PartialCompletion:
    """A row whose tokens lie so many tenths of the way through the vocabulary."""
    tokens = [vocabulary_size(model) * tenth // 10 for tenth in tenths]
    return PartialCompletion(Request(np.array(tokens), (0,), Sampling(1)), 0, frozenset(), tokens, limit, arrival=0)


def vocabulary_size(model: PreTrainedModel) -> int:
    return int(model.config.get_text_config().vocab_size)
