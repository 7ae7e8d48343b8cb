"""The plan: what a run will do and what it will need, worked out before it starts."""

from async_rlhf.placement.plan.advice import memory_advice
from async_rlhf.placement.plan.experts import check_known_experts
from async_rlhf.placement.plan.finding import models_at_hand
from async_rlhf.placement.plan.fitting import longest_in_memory
from async_rlhf.placement.plan.passes import with_fitting_budget
from async_rlhf.placement.plan.text import cautions, describe, lack_of_memory_to_save

__all__ = [
    "cautions",
    "check_known_experts",
    "describe",
    "lack_of_memory_to_save",
    "longest_in_memory",
    "memory_advice",
    "models_at_hand",
    "with_fitting_budget",
]
