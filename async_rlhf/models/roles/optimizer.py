"""From gradients to new weights: loss scaling, clipping, the schedule, AdamW or Muon, and the moving average.

Every rank updates its own shards, one parameter at a time. That works for any mix of FSDP and tensor
parallelism, and offloaded state visits the device only for the moment of its update.
"""

import math
import re
from collections.abc import Collection, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.adamw import adamw

from async_rlhf.algorithms.schedules import learning_rate_factor
from async_rlhf.models.parallel.ranks import Ranks, count_parts, local, spread_like, whole
from async_rlhf.options.roles import TrainedOptions

FIRST_LOSS_SCALE = 2.0**14
UPDATES_PER_DOUBLING = 1000
MEASURED_WEIGHTS = 2**14  # of each shard, about: the sample that an update's size is measured on
_NOT_HIDDEN = (nn.Embedding, nn.Conv2d, nn.Conv3d)  # a tower's convolution embeds its patches
_TABLE = re.compile(r"pos\w*_embed\w*$")  # a tower may keep its positions in a bare parameter

Gradients = dict[str, Tensor]  # by the parameter's name, and times the loss scale


class Optimizer:
    """One rank's optimizer for one model, with the schedule, the loss scale and the moving average."""

    def __init__(
        self,
        model: nn.Module,
        options: TrainedOptions,
        ranks: Ranks,
        total_updates: int | None,
        *,
        heads: Collection[nn.Module],
        ema_beta: float | None,
        offload: bool,
    ) -> None:
        self._model, self._options, self._ranks, self._total = model, options, ranks, total_updates
        self._ema_beta = ema_beta
        self._swapped = False  # the model holds the moving average, and the state holds the trained weights
        self._home = torch.device("cpu") if offload else ranks.device.torch
        self._scales_loss = ranks.device.compute_dtype == torch.float16
        self.loss_scale = FIRST_LOSS_SCALE if self._scales_loss else 1.0
        self.updates = 0  # the position in the schedule
        self.applied = 0  # without those that were skipped
        self.latest: Gradients = {}  # a gradient that is kept apart from the parameters', so that it can be taken back
        self.update_size = math.nan  # the norm of the last update over that of the trained weights; NaN if skipped

        # Muon takes the hidden matrices. Embeddings, heads and vectors stay with AdamW.
        tables = [*heads, *(module for module in model.modules() if isinstance(module, _NOT_HIDDEN))]
        not_hidden = {id(parameter) for module in tables for parameter in module.parameters()}
        self._state: dict[str, dict[str, Tensor]] = {}
        for name, parameter in self.parameters().items():
            hidden = parameter.dim() >= 2 and id(parameter) not in not_hidden and not _TABLE.search(name)
            kinds = ["momentum"] if options.optim == "muon" and hidden else ["exp_avg", "exp_avg_sq"]
            if total_updates == 0:  # the model is only evaluated or exported
                kinds = []
            self._state[name] = {kind: torch.zeros_like(parameter).to(self._home) for kind in kinds}
            if ema_beta is not None:
                self._state[name]["average"] = parameter.detach().to(self._home, copy=True)

    def parameters(self) -> dict[str, nn.Parameter]:
        return {name: parameter for name, parameter in self._model.named_parameters() if parameter.requires_grad}

    def averages(self) -> dict[int, Tensor]:
        """The moving averages, by the id of their parameter."""
        if self._ema_beta is None:
            return {}
        assert not self._swapped
        return {id(parameter): self._state[name]["average"] for name, parameter in self.parameters().items()}

    @torch.no_grad()
    def use_average(self, wanted: bool) -> None:
        """Swap the weights and their averages. That is exact, and needs memory for only one shard."""
        if self._ema_beta is None or wanted == self._swapped:
            return
        self._swapped = wanted
        for name, parameter in self.parameters().items():
            weight, other = local(parameter), local(self._state[name]["average"])
            held = weight.clone()
            weight.copy_(other)
            other.copy_(held)

    def take_gradients(self) -> Gradients:
        """Remove the gradients from the parameters."""
        taken = {}
        for name, parameter in self.parameters().items():
            if parameter.grad is not None:
                taken[name], parameter.grad = parameter.grad, None
        return taken

    def add_gradients(self, gradients: Gradients) -> None:
        """Move these onto the parameters, which empties the dict."""
        parameters = self.parameters()
        while gradients:
            name, gradient = gradients.popitem()
            parameter = parameters[name]
            gradient = gradient.to(parameter.device)
            parameter.grad = gradient if parameter.grad is None else parameter.grad.add_(gradient)

    @torch.no_grad()
    def step(self, options: TrainedOptions | None = None) -> tuple[float, float]:
        """Apply and clear the gradients. Returns the rate and their norm before clipping; if not finite, skips them.

        `options` replace its own for this step, and then there is no schedule.
        """
        assert not self._swapped
        factor = 1.0 if options else learning_rate_factor(self._options, self.updates, self._total)
        options, parameters = options or self._options, self.parameters()
        for parameter in parameters.values():
            if parameter.grad is None:  # the samples that were skipped have a gradient of zero
                parameter.grad = torch.zeros_like(parameter)
        grads = {name: parameter.grad for name, parameter in parameters.items() if parameter.grad is not None}
        self._model.zero_grad()
        norm = self.norm(grads.values()) / self.loss_scale
        self.updates += 1
        self.update_size = math.nan

        if math.isfinite(norm):
            clip = min(1.0, options.max_norm / (norm + 1e-6)) if options.max_norm > 0 else 1.0
            before = [_sample(parameter).clone() for parameter in parameters.values()]
            for name, parameter in parameters.items():
                grad = grads.pop(name)
                if clip != self.loss_scale:
                    local(grad).mul_(clip / self.loss_scale)
                self._update(parameter, grad, self._state[name], options, factor)
            self.update_size = self._relative_change(parameters.values(), before)
            self.applied += 1
            if self._scales_loss and self.applied % UPDATES_PER_DOUBLING == 0:
                self.loss_scale *= 2
        elif self._scales_loss:
            self.loss_scale = max(self.loss_scale / 2, 1.0)
        return factor * base_rate(options), norm

    def extend_schedule(self, updates_left: int) -> None:
        """Lengthen the schedule, since a run that resumes with other sizes may outlast it and end at a rate of 0."""
        if self._total:
            self._total = max(self._total, self.updates + updates_left)

    def norm(self, grads: Collection[Tensor]) -> float:
        # Row by row, because one float32 sum over a whole embedding loses digits.
        squares = [local(grad).norm(dim=-1).double().square().sum() * count_parts(grad) for grad in grads]
        return math.sqrt(self._ranks.sum(torch.stack(squares).sum()).item() / self._ranks.size)

    def _relative_change(self, parameters: Collection[Tensor], before: Sequence[Tensor]) -> float:
        """Collective: how far the weights have really moved from their samples, so after any rounding."""
        norms, counts = [], []
        for parameter, old in zip(parameters, before, strict=True):
            norms.append(torch.stack([_sample(parameter) - old, old]).norm(dim=1))
            counts.append(count_parts(parameter) * local(parameter).numel() / max(len(old), 1))
        squares = torch.stack(norms).double().square()
        change, size = self._ranks.sum((squares * squares.new_tensor(counts)[:, None]).sum(0)).tolist()
        return math.sqrt(change / size) if size else math.nan

    def _update(
        self, parameter: Tensor, grad: Tensor, stored: dict[str, Tensor], options: TrainedOptions, factor: float
    ) -> None:
        adam, muon, weight = options.adam, options.muon, local(parameter)
        state = {kind: tensor.to(weight.device) for kind, tensor in stored.items()}
        decay = adam.weight_decay if parameter.dim() >= 2 else 0.0  # biases and norms are exempt
        if "momentum" in state:
            momentum = state["momentum"].lerp_(grad, 1 - muon.momentum)
            direction = grad.lerp(momentum, muon.momentum) if muon.nesterov else momentum
            how = muon.ns_steps, self._ranks.device.compute_dtype
            if parameter.dim() == 3 and weight.shape[1:] == parameter.shape[1:]:  # a rank has whole experts
                direction = orthogonalise(local(direction), *how)
            else:
                direction = local(spread_like(orthogonalise(whole(direction), *how), parameter))
            rate = factor * muon.lr
            weight.mul_(1 - rate * decay).sub_(direction, alpha=rate)
        elif weight.numel():
            adamw(
                [weight],
                [local(grad)],
                [local(state["exp_avg"])],
                [local(state["exp_avg_sq"])],
                [],
                [torch.full((), float(self.applied), device=weight.device)],
                fused=True,
                amsgrad=False,
                beta1=adam.betas[0],
                beta2=adam.betas[1],
                lr=factor * adam.lr,
                weight_decay=decay,
                eps=adam.eps,
                maximize=False,
            )
        if self._ema_beta is not None:
            local(state["average"]).lerp_(weight, 1 - self._ema_beta)
        for kind, tensor in stored.items():
            if tensor.device != weight.device:
                local(tensor).copy_(local(state[kind]))

    def offload(self) -> None:
        self._move(torch.device("cpu"))
        self.latest = {name: gradient.cpu() for name, gradient in self.latest.items()}

    def restore(self) -> None:
        self._move(self._home)

    def _move(self, device: torch.device) -> None:
        for state in self._state.values():
            for kind, tensor in state.items():
                state[kind] = tensor.to(device)

    def state_dict(self) -> dict[str, Any]:
        assert not self._swapped
        return {
            "state": {name: dict(state) for name, state in self._state.items()},
            "updates": torch.tensor(self.updates),
            "applied": torch.tensor(self.applied),
            "loss_scale": torch.tensor(self.loss_scale),
        }

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        for name, state in self._state.items():
            for kind, tensor in state.items():
                local(tensor).copy_(local(saved["state"][name][kind]))
        self.updates, self.applied = int(saved["updates"]), int(saved["applied"])
        if self._scales_loss:
            self.loss_scale = float(saved["loss_scale"])


def _sample(parameter: Tensor) -> Tensor:
    """Evenly spread weights of this rank's shard. The stride is odd, so that they are not all of one column."""
    weights = local(parameter).flatten()
    return weights[:: len(weights) // MEASURED_WEIGHTS | 1]


def base_rate(options: TrainedOptions) -> float:
    return options.muon.lr if options.optim == "muon" else options.adam.lr


def orthogonalise(matrices: Tensor, steps: int, dtype: torch.dtype) -> Tensor:
    """Muon's Newton-Schulz iteration. Unlike torch.optim.Muon it takes a stack of experts, and float32."""
    rows, columns = matrices.shape[-2:]
    x = matrices.mT if rows > columns else matrices
    x = (x / x.norm(dim=(-2, -1), keepdim=True).clamp(min=1e-7)).to(dtype)
    for _ in range(steps):
        gram = x @ x.mT
        x = 3.4445 * x + (-4.7750 * gram + 2.0315 * gram @ gram) @ x
    return (x.mT if rows > columns else x).float().contiguous() * math.sqrt(max(1, rows / columns))
