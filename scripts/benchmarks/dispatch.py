"""How long the four scoring forwards take, as a multiple of the busiest device group's total.

    python -m scripts.benchmarks.dispatch

Simulated: Ray actors sleep in place of the forwards. The two blocking orders are re-implementations, written from
descriptions of OpenRLHF 0.11.2's order and of the "two batches" fix that was proposed for it.
"""

import asyncio
import statistics
import sys
import time

from async_rlhf import Cluster, Config, DeviceGroup
from async_rlhf.placement.layout import plan_layout
from async_rlhf.placement.machine import Machine

TARGET = 1.05
ROLES = ("reward", "actor", "critic", "ref")
DURATIONS = [(0.4, 0.4, 0.4, 0.4), (0.2, 0.6, 0.2, 0.6), (0.6, 0.2, 0.2, 0.6), (0.2, 0.4, 0.8, 0.4)]
LAYOUTS = {
    "none": {},
    "actor+ref": {"colocate_actor_ref": True},
    "critic+reward": {"colocate_critic_reward": True},
    "both pairs": {"colocate_actor_ref": True, "colocate_critic_reward": True},
    "all": {"colocate_all": True},
}


def groups_of(flags):
    """Each role's group, from the product's own placement."""
    actor = {"model_name_or_path": "policy", "num_gpus_per_node": 1}
    layout = plan_layout(Config(actor=actor, reward={"model_name_or_path": "judge"}, train=flags), Machine((), 2))
    return {role: layout.group_of(role).name for role in ROLES}


def is_shared(role, groups):
    return list(groups.values()).count(groups[role]) > 1


async def semaphores(forward, groups):
    devices = {name: DeviceGroup(name) for name in groups.values()}
    await asyncio.gather(*(devices[groups[role]].run(role, lambda role=role: forward(role)) for role in ROLES))


async def openrlhf_order(forward, groups):
    """It blocks after each colocated role, but for a reward model beside the critic only just before the critic."""
    started = {}
    for role in ROLES:
        if role == "critic" and groups["critic"] == groups["reward"]:
            await started["reward"]
        started[role] = asyncio.ensure_future(forward(role))
        if is_shared(role, groups) and (role != "reward" or groups["reward"] == groups["actor"]):
            await started[role]
    await asyncio.gather(*started.values())


async def two_batches(forward, groups):
    """Reward and actor, a wait for whichever of them shares devices, and then critic and ref."""
    if len(set(groups.values())) == 1:
        await openrlhf_order(forward, groups)
        return
    first = {role: asyncio.ensure_future(forward(role)) for role in ("reward", "actor")}
    await asyncio.gather(*(future for role, future in first.items() if is_shared(role, groups)))
    await asyncio.gather(*first.values(), forward("critic"), forward("ref"))


class Sleeper:
    def forward(self, seconds):
        time.sleep(seconds)


async def main():
    async with Cluster():
        import ray

        workers = {role: ray.remote(num_cpus=0)(Sleeper).remote() for role in ROLES}
        await asyncio.gather(*(worker.forward.remote(0) for worker in workers.values()))
        print("Simulated. Multiples of the lower bound, median of 3. The blocking orders are re-implementations.\n")
        print("| seconds: reward, actor, critic, ref | colocated | OpenRLHF's order | two batches | async_rlhf |")
        print("|---|---|---|---|---|")
        worst = 0.0
        for durations in DURATIONS:
            seconds = dict(zip(ROLES, durations, strict=True))
            for name, flags in LAYOUTS.items():
                groups = groups_of(flags)
                bound = max(sum(seconds[role] for role in ROLES if groups[role] == group) for group in groups.values())
                ratios = []
                for order in (openrlhf_order, two_batches, semaphores):
                    times = []
                    for _ in range(3):
                        start = time.perf_counter()
                        await order(lambda role, seconds=seconds: workers[role].forward.remote(seconds[role]), groups)
                        times.append(time.perf_counter() - start)
                    ratios.append(statistics.median(times) / bound)
                worst = max(worst, ratios[-1])
                print(f"| {', '.join(map(str, durations))} | {name} | {' | '.join(f'{r:.2f}' for r in ratios)} |")
    print(f"\nWorst for async_rlhf: {worst:.3f} (target {TARGET})")
    return int(worst > TARGET)


if __name__ == "__main__":
    sys.exit(asyncio.run(main()))
