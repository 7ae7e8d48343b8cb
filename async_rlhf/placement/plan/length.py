"""What the plan says about how long a run lasts."""

from async_rlhf.algorithms.schedules import planned_steps, planned_updates
from async_rlhf.config import Config
from async_rlhf.placement.plan.words import count


def run_length(config: Config, rows: int | None, *, with_updates: bool = False) -> str:
    steps, updates = planned_steps(config, rows), planned_updates(config, rows)
    epochs, batch, row = config.kind.epochs, config.kind.rows_per_step, config.kind.row
    if steps is None or updates is None:
        return f"The number of {row}s is not known yet, so the run lasts until they run out."
    total = count(steps, "step") + f" and {count(updates, 'update')}" * with_updates
    if rows is None:
        return f"--train.max_steps ends the run after {total}, if the {row}s last."

    full, rest = divmod(rows, batch)
    per_epoch = full + bool(rest)
    epoch = f"An epoch of {count(rows, row)} is {count(per_epoch, 'step')}"
    if full and rest:
        epoch += f", the last with {count(rest, row)}"
    if steps < per_epoch * epochs:
        return f"{epoch}. --train.max_steps ends the run after {total}."
    return f"{epoch}. The run is {count(epochs, 'epoch')}: {total}."
