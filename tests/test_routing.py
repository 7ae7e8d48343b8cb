"""A sequence's routing, put together from the arrays of its replies."""

import numpy as np

from async_rlhf.routing import Routing, routing_arrays
from async_rlhf.token_arrays import cut, join


def reply(expert, reads):
    """The arrays of a reply for which the engine gave every token this expert, from the first on."""
    return len(reads), routing_arrays(np.full((reads[-1] + 1, 2, 1), expert, np.int8), np.array(reads))


def experts_of(parts, reads):
    routing = Routing.of(join(parts), np.array(reads))
    return routing and routing.whole()[:, 1, 0].tolist()


def test_a_token_that_several_turns_report_keeps_its_first_experts():
    assert experts_of([reply(5, [2, 3]), reply(7, [6, 7])], [2, 3, 6, 7]) == [5, 5, 5, 5, 7, 7, 7, 7]


def test_a_stream_that_was_left_has_no_experts_unless_a_later_turn_reports_them():
    left, greedy = (2, {}), (0, cut(reply(5, [1])[1], 0, 0))
    assert experts_of([reply(5, [1]), left], [1, 3, 4]) == [5, 5, -1, -1, -1]
    assert experts_of([left, reply(7, [4])], [1, 2, 4]) == [7] * 5
    assert experts_of([greedy, left], [3, 4]) is None
