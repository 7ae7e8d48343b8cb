"""The parts of the `openrlhf` package that reward and agent files import. Only their child processes get them."""

import logging
import sys
from collections.abc import Mapping
from importlib.machinery import ModuleSpec
from importlib.util import module_from_spec

from async_rlhf.compat.agent import AgentExecutorBase, AgentInstanceBase, MultiTurnAgentExecutor
from async_rlhf.environments.rewards.maths import is_equal, last_boxed


def provide_openrlhf() -> None:
    """Makes the modules importable. They also hide an installed OpenRLHF, whose executors would expect its engine."""
    maths = {"extract_boxed_answer": last_boxed, "grade_answer": is_equal}
    agents = (AgentExecutorBase, AgentInstanceBase, MultiTurnAgentExecutor)
    _provide("openrlhf", {})
    _provide("openrlhf.utils", maths)
    _provide("openrlhf.utils.math_utils", maths)
    _provide("openrlhf.utils.logging_utils", {"init_logger": _init_logger})
    _provide("openrlhf.utils.agent", {cls.__name__: cls for cls in agents})
    _provide("openrlhf.utils.vlm_utils", {"__getattr__": _image_helper})


def _image_helper(name: str) -> object:
    """Imports a helper on first use, since the data package would double the start of every reward process."""
    if name not in ("load_images", "process_prompt_with_images", "accumulate_mm_inputs"):
        raise AttributeError(name)
    from async_rlhf.compat import images

    return getattr(images, name)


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
