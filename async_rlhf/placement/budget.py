"""How much of a device's memory the work may take, where the options leave it open."""

from async_rlhf.options.tree import Options


def token_budget(config: Options, gpu: bool, *, scoring: bool = False) -> int:
    """Tokens per micro-batch."""
    given = (scoring and config.rollout.max_tokens_per_gpu) or config.train.max_tokens_per_gpu
    narrow = config.cluster.cpu_dtype == "bf16"  # in which twice as many take the same memory
    return given or (16192 if gpu else config.kind.cpu_token_budget * (2 if narrow else 1))


def engine_share(config: Options, colocated: bool) -> float:
    """The share of a GPU that vLLM takes. Beside it must fit the weight buckets, and whatever stays of other roles."""
    return config.vllm.gpu_memory_utilization or (0.5 if colocated else 0.85)
