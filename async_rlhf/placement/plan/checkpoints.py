"""What the plan says about checkpoints: when they are saved, their size, and why they may be skipped."""

from collections.abc import Iterator

from async_rlhf.checkpoints import automatic
from async_rlhf.placement.machine import Machine
from async_rlhf.placement.plan import host
from async_rlhf.placement.plan.fitting import beyond_a_node
from async_rlhf.placement.plan.memory import MemoryModel
from async_rlhf.placement.plan.words import count, every, gibibytes


def summary(model: MemoryModel, machine: Machine) -> str:
    config, ckpt, size = model.config, model.config.ckpt, _size(model)
    each = f" of {automatic.gigabytes(size)}" if size and not ckpt.disable_ds else ""
    if ckpt.save_steps > 0:
        exports = ", and all exported models stay" if ckpt.save_hf else ""
        return f"one{each} {every(ckpt.save_steps)}. --ckpt.max_num keeps the last {ckpt.max_num}{exports}."
    if not automatic.rolls(config):
        return "none at regular times"
    minutes = round(automatic.interval_for(automatic.guessed_cost(size or 0, _nodes(model))) / 60)
    shared = f" It is skipped unless all nodes see {config.checkpoint_dir}." * (machine.nodes > 1)
    return (
        f"a rolling one{each}, about every {count(minutes, 'minute')}, and one if the run fails.{shared} "
        "--ckpt.save_steps -1 turns them off."
    )


def warnings(model: MemoryModel, machine: Machine) -> Iterator[str]:
    config = model.config
    if automatic.rolls(config) and (size := _size(model)):
        actor = model.models(model.layout.group_of("actor"))[0]
        needed = size + actor.width * actor.shape.parameters  # the final model must fit too
        if cause := lack_of_memory(model, machine) or automatic.lack_of_room(config.checkpoint_dir, needed):
            yield f"The rolling checkpoint will be skipped: {cause}"
        elif cause := automatic.lack_of_room(config.checkpoint_dir, needed + size):
            yield f"Only the first rolling checkpoint will be saved, since it stays until the next is whole: {cause}"


def lack_of_memory(model: MemoryModel, machine: Machine) -> str | None:
    """The cause in words, if a node cannot hold a checkpoint's copy beside the peak of a step."""
    needs = beyond_a_node(model, machine, saving=True)
    if not (needs and machine.memory and host.CHECKPOINT in needs):
        return None
    return (
        f"with its copy a node needs {gibibytes(sum(needs.values()))} of host memory, "
        f"and the smallest has {gibibytes(machine.memory)}."
    )


def _size(model: MemoryModel) -> float | None:
    """The bytes of a checkpoint, or None when the shape of a trained model is unknown."""
    if not model.shapes["actor"] or (model.config.has_critic and not model.shapes["critic"]):
        return None
    return sum(role.checkpoint for group in model.layout.groups for role in model.models(group))


def _nodes(model: MemoryModel) -> int:
    return len(model.layout.group_of("actor").bundles)
