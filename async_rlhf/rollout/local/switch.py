"""Put a model into its decoding state for a while. It may be the actor's own, so every change is undone."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from transformers import PreTrainedConfig, PreTrainedModel

from async_rlhf.rollout.local.kernels import faster_forward


@contextmanager
def decoding(model: PreTrainedModel, attention: str, *, pack: bool = False) -> Iterator[None]:
    """No dropout, this attention implementation, and faster layers. The weights must not change meanwhile."""
    with ExitStack() as undo:

        def override(owner: object, name: str, value: object) -> None:
            attributes = vars(owner)
            if name in attributes:
                undo.callback(attributes.__setitem__, name, attributes[name])
            else:
                undo.callback(attributes.pop, name)
            attributes[name] = value

        for module in model.modules():
            override(module, "training", False)
            if isinstance(config := vars(module).get("config"), PreTrainedConfig):
                # The public setter also overwrites nested configs, whose own choices would be lost.
                override(config, "_attn_implementation_internal", attention)
            if forward := faster_forward(module, pack=pack):
                override(module, "forward", forward)
        yield
