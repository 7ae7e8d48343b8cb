"""What must hold of a simulated step. Each check returns its complaints."""

from collections import Counter
from typing import NamedTuple

from async_rlhf.placement.layout import plan_layout
from async_rlhf.placement.plan import host
from async_rlhf.placement.plan.finding import role_shapes
from async_rlhf.placement.plan.memory import MemoryModel

COMPUTING = ("compute_rewards", "forward", "forward_backward", "optim_step")
MOVING = "optimizer.py:_move"  # an update begins by fetching offloaded state, a tensor at a time
SMALL = 1 << 20  # bytes; a model's buffers


def named(calls, *names):
    return [call for call in calls if call["call"].partition("(")[0] in names]


def growing_syncs(calls, larger):
    """`larger` has more layers, samples and tokens, in as many micro-batches."""

    def by_place(calls):
        return sum((Counter(call["syncs"]) for call in named(calls, *COMPUTING)), Counter())

    return [place for place in by_place(larger) - by_place(calls) if place != MOVING]


def copies_of_frozen_weights(calls, role, trained=0):
    """Offloads after the role's first that move more than its `trained` bytes."""
    _, *later = [call for call in calls if call["call"] == f"vacate({role})"]
    assert later
    return [call for call in later if call["to_host"] > trained + SMALL]


def leftovers(calls):
    """With --ds.enable_sleep, a role that has made way leaves nothing on the GPU, not even in the cache."""
    return [call for call in named(calls, "vacate") if call["reserved"] > SMALL]


class Comparison(NamedTuple):
    """One lease's peak, in bytes. `allowance` is in both, and is for what the simulation cannot see."""

    lease: str
    simulated: float
    planned: float
    allowance: float

    @property
    def ratio(self):
        return self.planned / self.simulated


def plan_of(case, folder):
    config = case.config(folder)
    return MemoryModel(config, plan_layout(config, case.machine), role_shapes(config), case.machine.gpu_memory)


def compare(plan, calls):
    """The leases of the actor's group."""
    comparisons = []
    for lease in plan.leases(plan.layout.groups[0]):
        name = lease.work if lease.work in ("generation", "sync") else f"{lease.role} {lease.work}"
        work = [call for call in named(calls, *COMPUTING, "generate", "sync.send") if call["lease"] == name]
        # The cache of an earlier lease that nothing has emptied is reused, unless another process needs the room.
        peak = max((call["reserved_peak"] if call["engine"] else call["peak"]) + call["engine"] for call in work)
        comparisons.append(Comparison(name, peak + lease.allowance, lease.bytes, lease.allowance))
    return comparisons


def underestimates(plan, calls):
    """Leases that take more than the plan says, and any other call that takes more than the plan's peak."""
    leases = [lease.lease for lease in compare(plan, calls) if lease.planned < lease.simulated]
    most = max(lease.tensors for lease in plan.leases(plan.layout.groups[0]))
    return leases + [call["call"] for call in calls if call["reserved_peak"] + call["engine"] > most]


def compare_host(plan, calls):
    """The models' tensors in the host memory of one rank."""
    needs = host.device_needs(plan, plan.layout.groups[0])
    allowance = needs[host.WORKERS] + needs.get(host.ENGINES, 0)
    return Comparison("host", max(call["host_peak"] for call in calls) + allowance, sum(needs.values()), allowance)


def sent_in_update(calls):
    """The bytes that the actor's update sends, by kind of collective."""
    return sum(
        (Counter(call["sent"]) for call in named(calls, *COMPUTING) if call["lease"] == "actor update"), Counter()
    )


def update_of(case, calls, folder):
    return next(lease for lease in compare(plan_of(case, folder), calls) if lease.lease == "actor update")
