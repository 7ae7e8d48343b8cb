"""A step's updates, as the driver makes them."""

from testkit import runs
from tests.world import World, trainer_of


async def test_colocated_roles_do_all_their_updates_in_one_lease_and_one_span(simulate):
    world = World()
    options = {"algo.advantage.estimator": "gae", "train.colocate_all": True, "rollout.batch_size": 3}
    config = simulate(world, options | {"train.batch_size": 2, "train.max_epochs": 2})
    async with trainer_of(config, prompts=runs.prompts(3)) as trainer:
        await anext(trainer.steps())
    assert [name for name in world.log if name.endswith(".train")] == ["critic.train"] * 6 + ["actor.train"] * 6
    spans = [event["name"] for event in runs.work(config) if event["name"].endswith(".train")]
    assert spans == ["critic.train", "actor.train"]
