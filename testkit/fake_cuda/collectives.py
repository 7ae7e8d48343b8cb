"""The bytes that a rank sends in a collective, if nothing travels twice."""

import torch.distributed as dist
from torch.distributed.distributed_c10d import _resolve_process_group
from torch.utils._pytree import tree_leaves

NAMESPACES = ("c10d", "_c10d_functional")
_QUIET = ("wait_tensor", "barrier", "_wrap_tensor_autograd")


def sent(func, args):
    """The collective's kind and its bytes, or None for an operator that sends nothing. An unknown one raises."""
    name = func.overloadpacket.__name__
    if name in _QUIET:
        return None
    given = dict(zip((argument.name for argument in func._schema.arguments), args, strict=False))
    group = given.get("group_name") or dist.ProcessGroup.unbox(given["process_group"])
    size = (_resolve_process_group(group) if isinstance(group, str) else group).size()
    source = next(given[key] for key in ("input", "input_tensor", "input_tensors", "tensors") if key in given)
    own, others = sum(tensor.nbytes for tensor in tree_leaves(source)), (size - 1) / size
    plain = name.replace("_", "")
    if plain.startswith("alltoall"):  # a rank's own part stays
        parts = given.get("input_split_sizes")
        return "all-to-all", own * (1 - parts[0] / sum(parts) if parts else others)
    for kind, share in (("all-gather", size - 1), ("reduce-scatter", others), ("all-reduce", 2 * others)):
        if plain.startswith(kind.replace("-", "")):
            return kind, own * share
    return {"broadcast": ("broadcast", own * (size > 1)), "scatter": ("scatter", own * others)}[plain]
