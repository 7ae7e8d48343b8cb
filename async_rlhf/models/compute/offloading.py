"""Move a model to host memory while another role uses its device."""

import torch
from torch import Tensor, nn

from async_rlhf.models.torch_private import replace_tensors


class Offloader:
    """Moves a model between its device and the host.

    Frozen weights travel to the host once. From then on an offload only drops the device's copy.
    """

    def __init__(self, module: nn.Module, device: torch.device) -> None:
        self._module, self._device = module, device
        self._offloaded = False
        self._frozen: dict[str, Tensor] = {}  # on the host, by name

    def offload(self) -> None:
        if self._offloaded or self._device.type == "cpu":
            return
        names = {id(weight): name for name, weight in self._module.named_parameters() if not weight.requires_grad}

        def to_host(tensor: Tensor) -> Tensor:
            if (name := names.get(id(tensor))) is None:
                return tensor.to("cpu")
            if name not in self._frozen:
                self._frozen[name] = tensor.detach().to("cpu")
            return self._frozen[name]

        replace_tensors(self._module, to_host)
        self._offloaded = True

    def restore(self) -> None:
        if self._offloaded:
            nn.Module.to(self._module, self._device)
            self._offloaded = False

    def weights_changed(self) -> None:
        """Frozen weights have been written to. If that was on the device, the host's copies are out of date."""
        if not self._offloaded:
            self._frozen.clear()
