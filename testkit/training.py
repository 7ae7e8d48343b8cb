"""A whole training step on a model in this process, for tests and benchmarks that have no driver."""

from async_rlhf.algorithms import algorithm_of
from async_rlhf.algorithms.updates import LossSpec, step_metrics, update_slices
from async_rlhf.models.roles.objective import objective_of


def train_step(role, experiences, kl_coef=0.0, functions=None):
    objective = objective_of(algorithm_of(role.config, functions), role.name, LossSpec(kl_coef))
    history = []
    for part in update_slices(role.config, len(experiences)):
        metrics = role.forward_backward(experiences[part], objective, just_scored=not history)
        history.append(metrics | role.optim_step())
    return step_metrics(history)
