"""The parts of the `openrlhf` package that reward and agent files import. Only their child processes get them."""

import logging
import sys
from collections.abc import Mapping
from importlib import import_module
from importlib.machinery import ModuleSpec
from importlib.util import module_from_spec

from async_rlhf.environments.rewards.maths import is_equal, last_boxed


def provide_openrlhf() -> None:
    """Makes the modules importable. They also hide an installed OpenRLHF, whose executors would expect its engine."""
    maths = {"extract_boxed_answer": last_boxed, "grade_answer": is_equal}
    agents = ["AgentExecutorBase", "AgentInstanceBase", "MultiTurnAgentExecutor"]
    images = ["load_images", "process_prompt_with_images", "accumulate_mm_inputs"]
    _provide("openrlhf", {})
    _provide("openrlhf.utils", maths)
    _provide("openrlhf.utils.math_utils", maths)
    _provide("openrlhf.utils.logging_utils", {"init_logger": _init_logger})
    _provide("openrlhf.utils.agent", _on_first_use("async_rlhf.compat.agent", agents))
    _provide("openrlhf.utils.vlm_utils", _on_first_use("async_rlhf.compat.images", images))


def _on_first_use(module: str, names: list[str]) -> dict[str, object]:
    """Members that are imported late, since the options and the data package would double a reward process's start."""

    def member(name: str) -> object:
        if name not in names:
            raise AttributeError(name)
        return getattr(import_module(module), name)

    return {"__getattr__": member, "__all__": names}


def _provide(name: str, members: Mapping[str, object]) -> None:
    module = sys.modules[name] = module_from_spec(ModuleSpec(name, None, is_package=True))
    vars(module).update(members)
    parent, _, child = name.rpartition(".")
    if parent:
        setattr(sys.modules[parent], child, module)


def _init_logger(name: str) -> logging.Logger:
    logger = logging.getLogger(name)
    if not logger.handlers:
        handler = logging.StreamHandler(sys.stdout)
        handler.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(name)s: %(message)s"))
        logger.addHandler(handler)
        logger.setLevel(logging.INFO)
        logger.propagate = False
    return logger
