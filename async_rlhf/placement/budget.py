"""How much of a device's memory the work may take, where the options leave it open."""

from async_rlhf.options.tree import Options


def token_budget(config: Options, gpu: bool, *, scoring: bool = False) -> int:
    """Tokens per micro-batch. A CPU is no faster with more than 1,024, and only needs more memory.

    RL's samples share prompts and need that many to do so. A data set's rows lose little speed in smaller passes.
    """
    given = (scoring and config.rollout.max_tokens_per_gpu) or config.train.max_tokens_per_gpu
    return given or (16192 if gpu else 256 if config.offline else 1024)


def engine_share(config: Options, colocated: bool) -> float:
    """The share of a GPU that vLLM takes. Beside it must fit the weight buckets, and whatever stays of other roles."""
    return config.vllm.gpu_memory_utilization or (0.5 if colocated else 0.85)
