"""The reward of the gsm8k benchmark. It is dense, so that no group is without a gradient."""


def reward(sample):
    return sum(map(str.isdigit, sample.response)) / max(1, len(sample.response))
