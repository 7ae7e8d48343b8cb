"""The scheduler alone, on real Ray actors. Order is proved with gates, never with sleeps."""

import asyncio

import anyio
import pytest
import uvloop

from async_rlhf import DeviceGroup


class Devices:
    """Logs when each piece of work begins and ends. Work named "held..." lasts until it is released."""

    def __init__(self):
        self.log = []
        self.events = {}

    def event(self, name):
        return self.events.setdefault(name, asyncio.Event())

    async def work(self, name, fail=False):
        self.log.append(f"+{name}")
        self.event(f"begun {name}").set()
        if name.startswith("held"):
            await self.event(name).wait()
        self.log.append(f"-{name}")
        if fail:
            raise ValueError(name)
        return name

    async def begun(self, name):
        await self.event(f"begun {name}").wait()

    async def release(self, name):
        self.event(name).set()

    async def read(self):
        return self.log

    async def reset(self):
        self.__init__()


@pytest.fixture(scope="module")
def actor(ray_address):
    import ray

    handle = ray.remote(num_cpus=0)(Devices).remote()
    yield handle
    ray.kill(handle)


@pytest.fixture
def devices(actor):
    import ray

    ray.get(actor.reset.remote())
    return actor


def start(group, devices, role, name=None, fail=False, **options):
    return asyncio.create_task(group.run(role, lambda: devices.work.remote(name or role, fail), **options))


async def settled(devices):
    """The log, after everything that could have been sent has arrived."""
    for _ in range(3):
        log = await devices.read.remote()
    return log


async def test_roles_take_turns_in_order_of_arrival(devices):
    group = DeviceGroup("g")
    tasks = [start(group, devices, role) for role in ("held", "b", "c")]
    await devices.begun.remote("held")
    assert await settled(devices) == ["+held"]
    await devices.release.remote("held")
    assert await asyncio.gather(*tasks) == ["held", "b", "c"]
    assert await settled(devices) == ["+held", "-held", "+b", "-b", "+c", "-c"]


async def test_a_busy_group_delays_no_other(devices):
    held = start(DeviceGroup("one"), devices, "held")
    await devices.begun.remote("held")
    assert await start(DeviceGroup("two"), devices, "free") == "free"
    await devices.release.remote("held")
    await held


@pytest.mark.parametrize("loop_factory", [asyncio.new_event_loop, uvloop.new_event_loop])
@pytest.mark.parametrize("by_anyio", [False, True])
def test_a_cancelled_turn_lasts_until_its_remote_work_ends(devices, loop_factory, by_anyio):
    async def scenario():
        group = DeviceGroup("g")
        if by_anyio:
            async with anyio.create_task_group() as tasks:
                tasks.start_soon(group.run, "held", lambda: devices.work.remote("held"))
                await devices.begun.remote("held")
                tasks.cancel_scope.cancel()
        else:
            task = start(group, devices, "held")
            await devices.begun.remote("held")
            task.cancel()
            await asyncio.wait([task])
        after = start(group, devices, "next")
        assert await settled(devices) == ["+held"]
        await devices.release.remote("held")
        await after
        assert await settled(devices) == ["+held", "-held", "+next", "-next"]

    with asyncio.Runner(loop_factory=loop_factory) as runner:
        runner.run(scenario())


async def test_one_rank_fails_at_once_and_the_turn_lasts_for_the_other(devices):
    group = DeviceGroup("g")
    with pytest.raises(ValueError, match="broken"):
        await group.run("a", lambda: [devices.work.remote("held"), devices.work.remote("broken", True)])
    after = start(group, devices, "next")
    assert "+next" not in await settled(devices)
    await devices.release.remote("held")
    await after
    assert (await settled(devices))[-3:] == ["-held", "+next", "-next"]


async def test_death_and_a_call_that_raises_both_end_the_turn(devices):
    import ray

    group, doomed = DeviceGroup("g"), ray.remote(num_cpus=0)(Devices).remote()
    held = start(group, doomed, "held")
    await doomed.begun.remote("held")
    ray.kill(doomed)
    with pytest.raises(ray.exceptions.RayActorError):
        await held
    with pytest.raises(ZeroDivisionError):
        await group.run("a", lambda: 1 / 0)
    assert await start(group, devices, "next") == "next"


async def test_a_waiter_that_is_cancelled_never_runs_and_evicts_nobody(devices):
    group = DeviceGroup("g")
    held = start(group, devices, "held", vacate=lambda: devices.work.remote("vacate"))
    waiter = start(group, devices, "waiter")
    await devices.begun.remote("held")
    waiter.cancel()
    await devices.release.remote("held")
    await held
    await start(group, devices, "held", "again")
    assert await settled(devices) == ["+held", "-held", "+again", "-again"]


async def test_a_group_changes_hands_lazily(devices):
    group = DeviceGroup("g")
    hooks = {"vacate": lambda: devices.work.remote("vacate"), "restore": lambda: devices.work.remote("restore")}
    for role in "aabbaa":
        await start(group, devices, role, **(hooks if role == "a" else {}))
    begun = [entry[1:] for entry in await settled(devices) if entry[0] == "+"]
    assert begun == ["a", "a", "vacate", "b", "b", "restore", "a", "a"]


async def test_a_cancellation_during_a_hand_over_loses_no_restore(devices):
    group = DeviceGroup("g")
    hooks = {"vacate": lambda: devices.work.remote("held"), "restore": lambda: devices.work.remote("restore")}
    await start(group, devices, "a", **hooks)
    other = start(group, devices, "b")
    await devices.begun.remote("held")
    other.cancel()
    back = start(group, devices, "a", **hooks)
    assert (await settled(devices))[-1] == "+held"
    await devices.release.remote("held")
    await back
    assert (await settled(devices))[2:] == ["+held", "-held", "+restore", "-restore", "+a", "-a"]


async def test_shared_requests_batch_but_admit_nothing_while_another_role_waits(devices):
    group = DeviceGroup("g")
    first = start(group, devices, "engine", "held", shared=True)
    await devices.begun.remote("held")
    assert await start(group, devices, "engine", "joins", shared=True) == "joins"
    rest = [start(group, devices, "actor"), start(group, devices, "engine", "late", shared=True)]
    assert await settled(devices) == ["+held", "+joins", "-joins"]
    await devices.release.remote("held")
    await asyncio.gather(first, *rest)
    assert (await settled(devices))[3:] == ["-held", "+actor", "-actor", "+late", "-late"]
