"""Put a model into its decoding state for a while. It may be the actor's own, so every change is undone."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from transformers import PreTrainedConfig, PreTrainedModel

from async_rlhf.engines.local.attention import IMPLEMENTATION
from async_rlhf.engines.local.lean_blocks import lean_blocks
from async_rlhf.engines.local.packed_layers import Packed
from async_rlhf.models.transformers_private import OWN_ATTENTION


@contextmanager
def decoding(model: PreTrainedModel, attention: str, packed: Packed | None = None) -> Iterator[None]:
    """No dropout, this attention implementation, and maybe packed weights. The weights must not change meanwhile.

    The towers keep their own attention.
    """
    settings, text = model.config, model.config.get_text_config()
    towers = {type(getattr(settings, key, None)) for key in settings.sub_configs} if text is not settings else set()
    towers.discard(type(text))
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
            if isinstance(config := vars(module).get("config"), PreTrainedConfig) and type(config) not in towers:
                # The public setter also overwrites nested configs, whose own choices would be lost.
                override(config, OWN_ATTENTION, attention)
            if packed and (forward := packed.get(module)):
                override(module, "forward", forward)
        if attention == IMPLEMENTATION:
            for block, lean in lean_blocks(model):
                override(block, "forward", lean)
        yield
