import math

from async_rlhf.algorithms.updates import step_metrics


def test_a_step_has_the_means_of_its_updates_but_the_last_rate_and_all_skips():
    updates = [
        {"loss": 1.0, "actor_grad_norm": math.nan, "actor_lr": 0.3, "actor_skipped_updates": 1.0},
        {"loss": 2.0, "actor_grad_norm": math.inf, "actor_lr": 0.2, "actor_skipped_updates": 1.0},
        {"loss": 6.0, "actor_grad_norm": 5.0, "actor_lr": 0.1, "actor_skipped_updates": 0.0},
    ]
    assert step_metrics(updates) == {"loss": 3.0, "actor_grad_norm": 5.0, "actor_lr": 0.1, "actor_skipped_updates": 2.0}
