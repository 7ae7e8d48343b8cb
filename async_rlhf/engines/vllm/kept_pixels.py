"""Makes vLLM's workers keep the pixels of every running request.

Its scheduler leaves out the pixels of an image that the prefix cache covers. A sync then drops that cache, the
request is computed again, and the core dies for want of them. No setting stops this, so the function is replaced in
the core's own process, which gets it in the way that parent_watchdog.py describes.
"""

from collections.abc import Callable
from multiprocessing.context import get_spawning_popen
from typing import Any


class KeptPixels:
    """A core that is spawned with one of these among its arguments gives its workers all pixels."""

    def __reduce__(self) -> tuple[Callable[[], "KeptPixels"], tuple[()]]:
        return (_keep if get_spawning_popen() else KeptPixels), ()


def _keep() -> KeptPixels:
    from vllm.v1.core.sched import output

    def unstripped(features: Any, *_: Any, **__: Any) -> Any:
        return features

    output.strip_covered_mm_data = unstripped
    return KeptPixels()
