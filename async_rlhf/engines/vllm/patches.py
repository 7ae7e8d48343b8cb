"""Changes to vLLM for which it has no setting.

They are made in its core and its workers, which get them in the way that parent_watchdog.py describes. The process
that starts the engine keeps vLLM as it is.
"""

from collections.abc import Callable
from multiprocessing.context import get_spawning_popen
from typing import Any

from async_rlhf.config import Config
from async_rlhf.engines.vllm.drafts import mend_drafts
from async_rlhf.engines.vllm.guidance import use_guides


class Patches:
    """An argument for a spawned process, which makes the changes when that process unpickles it."""

    def __init__(self, adapters: bool = False, speculates: bool = False, config: Config | None = None) -> None:
        self._uses, self._config = (adapters, speculates), config

    def __reduce__(self) -> tuple[Callable[..., "Patches"], tuple[Any, ...]]:
        return (_apply, (*self._uses, self._config)) if get_spawning_popen() else (Patches, self._uses)


def _apply(adapters: bool, speculates: bool, config: Config | None) -> Patches:
    _keep_pixels()
    _take_any_temperature()
    if adapters:
        _zero_new_blocks()
    if speculates:
        mend_drafts()
    if config:
        use_guides(config)
    return Patches(adapters, speculates)  # the core's own children schedule nothing, and need no guides


def _keep_pixels() -> None:
    """Have vLLM's scheduler keep each image's pixels.

    The scheduler leaves out the pixels of an image that the prefix cache covers.

    A sync then drops that cache, the request is computed again, and the core would die for want of them.
    """
    from vllm.v1.core.sched import output

    def unstripped(features: Any, *_: Any, **__: Any) -> Any:
        return features

    output.strip_covered_mm_data = unstripped


def _take_any_temperature() -> None:
    """Lift vLLM's limits on the temperature.

    Each process that receives a request raises a temperature under 0.01 to that, and refuses one over 2.

    The sampler needs neither limit, since it divides in float32. Training reads a token at the temperature asked for.
    """
    from vllm import sampling_params

    verify = sampling_params.SamplingParams._verify_args

    def verify_the_rest(params: Any) -> None:
        asked, params.temperature = params.temperature, min(params.temperature, 1.0)
        verify(params)
        params.temperature = asked

    sampling_params._MAX_TEMP = 0.0  # despite its name, the lowest
    sampling_params.SamplingParams._verify_args = verify_the_rest


def _zero_new_blocks() -> None:
    """Have vLLM clear a block of its cache for each new owner, as it does for models with recurrent layers.

    Attention gives the rest of a block a weight of zero. The NaN that one adapter has left there would still spread.
    """
    from vllm.v1.kv_cache_interface import KVCacheConfig

    KVCacheConfig.needs_kv_cache_zeroing = property(lambda _: True, lambda *_: None)  # newer releases assign to it
