"""How many tokens a device takes at once."""

from async_rlhf.config.tree import Options


def token_budget(config: Options, gpu: bool, *, scoring: bool = False) -> int:
    """Tokens per micro-batch. A CPU is no faster with more than its default, and only needs more memory."""
    given = (scoring and config.rollout.max_tokens_per_gpu) or config.train.max_tokens_per_gpu
    return given or (16192 if gpu else 1024)
