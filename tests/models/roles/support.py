"""Episodes of several sequences to train on."""

import numpy as np

from testkit import tiny

BUDGET = 20


def make_episodes():
    rng = np.random.default_rng(0)

    def tokens(count):
        return rng.integers(4, 64, count).tolist()

    prompt, first, second = [1, *tokens(4)], tokens(7), tokens(6)
    history = [*prompt, *first[4:], *tokens(2)]  # the thought is dropped
    return [
        tiny.episode(
            (prompt, first),
            ([1, 30], tokens(9), [1, 1, 0, 0, 1, 1, 1, 0, 0]),  # a sub-agent, whose last reply is greedy
            (history, second),
            ([*history, *second[3:]], tokens(5)),
            temperatures=[0.3] * 7 + [1.0] * 5 + [1.4] * 11,
        ),
        tiny.trajectory(prompt, tokens(4)),
        tiny.episode((prompt, tokens(2)), ([1, 31], tokens(3))),  # it fits the budget
        tiny.episode((prompt, tokens(3), [0] * 3), ([1, 32], tokens(2), [0] * 2)),  # all greedy
        tiny.episode((prompt, tokens(12), [0, 0] + [1] * 10), (tokens(9), tokens(8)), (prompt, tokens(2), [0, 0])),
        tiny.episode((tokens(8), tokens(8)), (tokens(7), tokens(9)), temperatures=[0.7] * 17),
    ]
