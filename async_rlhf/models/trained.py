"""What the actor and the critic have in common: the updates of a step, their state, and their export."""

import logging
import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from copy import deepcopy
from functools import partial
from pathlib import Path
from statistics import fmean
from typing import TYPE_CHECKING, Any

import torch
from safetensors import SafetensorError
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint
from transformers import PreTrainedConfig, PreTrainedModel

from async_rlhf.algorithms.objectives import Totals
from async_rlhf.config import Config, TrainedOptions
from async_rlhf.errors import CheckpointError
from async_rlhf.models.decoders import Decoder, Output
from async_rlhf.models.export import with_checkpoint_names, write_weights
from async_rlhf.models.formats import Source
from async_rlhf.models.loading import named_blocks
from async_rlhf.models.optimizer import Optimizer
from async_rlhf.models.packing import Row, share_of
from async_rlhf.models.ranks import local, whole
from async_rlhf.models.tokenizer import load_tokenizer
from async_rlhf.samples import Experience, Floats, Trajectory

if TYPE_CHECKING:
    from async_rlhf.models.lora import Adapter

logger = logging.getLogger(__name__)

# A micro-batch's share of the update's loss and of its metrics.
Objective = Callable[[Sequence[Experience], Output, Totals], tuple[Tensor, dict[str, Tensor]]]


def prepare_for_training(model: PreTrainedModel, config: Config, source: Source) -> "Adapter | None":
    """Add what has to be there before the model is sharded."""
    if config.actor.gradient_checkpointing_enable:
        # transformers' own switch needs training mode, which would turn dropout on.
        for _, block in named_blocks(model):
            block.forward = partial(_checkpointed, block.forward)
    if not config.uses_lora:
        return None
    from async_rlhf.models.lora import Adapter  # peft takes a while to import

    return Adapter(model, config, base_path=source.path)


def _checkpointed(forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    if not torch.is_grad_enabled():
        return forward(*args, **kwargs)
    return checkpoint(partial(forward, **kwargs), *args, use_reentrant=False)


class TrainedRole:
    name: str  # the prefix of its metrics

    def __init__(
        self,
        network: Decoder,
        adapter: "Adapter | None",
        options: TrainedOptions,
        total_updates: int | None,
        *,
        head: nn.Module,
        ema_beta: float | None = None,
    ) -> None:
        self.network, self.adapter, self.config = network, adapter, network.config
        self._ranks = network.ranks
        self._lent = False  # an engine computes with these very weights
        self._optimizer = Optimizer(
            network.model,
            options,
            network.ranks,
            total_updates,
            heads=[head],
            ema_beta=ema_beta,
            offload=self.config.ds.adam_offload,
        )
        text = network.model.config.get_text_config()
        has_routers = hasattr(text, "output_router_logits") and hasattr(text, "num_experts_per_tok")
        self._aux_coef = self.config.actor.aux_loss_coef if has_routers else 0.0
        if self.config.actor.aux_loss_coef and not has_routers and self._ranks.rank == 0:
            logger.warning("--actor.aux_loss_coef does nothing for the %s: it has no expert routers.", self.name)

    def forward(self, trajectories: Sequence[Trajectory]) -> list[Floats]:
        """Collective: the output per action, for this rank's share of the samples."""
        return self.network.score([Row.of_actions(trajectory) for trajectory in trajectories])

    def _train(self, experiences: Sequence[Experience], objective: Objective) -> dict[str, float]:
        size = self.config.train.batch_size
        updates = [experiences[start : start + size] for start in range(0, len(experiences), size)]
        history, rate, skipped = defaultdict(list), 0.0, 0
        self.network.restore()
        self._optimizer.restore()
        for number, update in enumerate(updates * self.config.train.max_epochs):
            metrics = self._accumulate(update, objective, first=number == 0)
            rate, norm = self._optimizer.step()
            skipped += not math.isfinite(norm)
            for name, value in {**metrics, f"{self.name}_grad_norm": norm}.items():
                if math.isfinite(value):
                    history[name].append(value)
        means = {name: fmean(values) for name, values in history.items()}
        return means | {f"{self.name}_lr": rate, f"{self.name}_skipped_updates": float(skipped)}

    def _accumulate(self, update: Sequence[Experience], objective: Objective, *, first: bool) -> dict[str, float]:
        """Leave the update's gradient on the parameters, and return its metrics."""
        ranks, device = self._ranks, self.network.device.torch
        totals, nothing = Totals.of(update), torch.zeros(0, device=device)
        sums = dict(objective([], Output(nothing, nothing if self._wants_entropy else None), totals)[1])
        if self._aux_coef:
            sums[f"{self.name}_aux_loss"] = nothing.sum()

        def measure(batch: Sequence[Experience], output: Output) -> Tensor:
            if not batch:
                return output.values.sum() * 0
            loss, metrics = objective(batch, output, totals)
            if output.imbalance is not None:
                loss = loss + self._aux_coef * output.imbalance / totals.samples
                metrics = {**metrics, f"{self.name}_aux_loss": output.imbalance.detach() / totals.samples}
            for name, value in metrics.items():
                sums[name] = sums[name] + value
            return loss

        learning: list[Experience] = []
        idle: list[Experience] = []
        for experience in update:
            if experience.trajectory.action_mask.any():
                (learning if self._aux_coef or self._has_gradient(experience) else idle).append(experience)

        with self.network.computing():
            with torch.enable_grad(), self._dropping_out():
                for batch, output in self._outputs(learning):
                    # FSDP averages over the data-parallel ranks, whose shares must add up instead.
                    (measure(batch, output) * (ranks.data_size * self._optimizer.loss_scale)).backward()
            with torch.no_grad():  # idle samples count only in the metrics
                if idle and first and (known := self._known_output(idle)) is not None:
                    measure(idle if ranks.data_rank == 0 else [], known)
                elif idle:
                    for batch, output in self._outputs(idle):
                        measure(batch, output)
        if self.network.sharding:
            self.network.sharding.finish_gradients()
        values = ranks.sum(torch.stack([value.double() for value in sums.values()])) / ranks.tensor_size
        return dict(zip(sums, values.tolist(), strict=True))

    def _outputs(self, experiences: Sequence[Experience]) -> Iterator[tuple[list[Experience], Output]]:
        """Compute this rank's share, a micro-batch at a time."""
        rows = [Row.of_actions(experience.trajectory) for experience in experiences]
        mine = share_of(rows, self._ranks.data_rank, self._ranks.data_size)
        for batch in self.network.batches([rows[index] for index in mine], training=True):
            indices = [mine[number] for number in batch]
            output = self.network.compute(
                [rows[index] for index in indices], entropy=self._wants_entropy, imbalance=bool(self._aux_coef)
            )
            yield [experiences[index] for index in indices], output

    def _dropping_out(self) -> AbstractContextManager[None]:
        if self.adapter is None or not self.config.ds.lora.dropout:
            return nullcontext()
        seed = hash((self.config.train.seed, self._optimizer.updates, self._ranks.data_rank))
        return self.adapter.dropping_out(seed, self.network.device.torch)

    @property
    def _wants_entropy(self) -> bool:
        return False

    def _has_gradient(self, experience: Experience) -> bool:
        return True

    def _known_output(self, experiences: Sequence[Experience]) -> Output | None:
        """What a forward would give before the step's first update, if that is known without one."""
        return None

    def vacate(self) -> None:
        if self.config.ds.enable_sleep:
            self._optimizer.offload()
            if not self._lent:
                self.network.offload()
        self.network.device.empty_cache()

    def restore(self) -> None:
        """The optimizer's state comes back only for an update, since most turns have no use for it."""
        self.network.restore()

    def state_dict(self) -> dict[str, Any]:
        """The trained weights and the optimizer's state. The tensors are the live ones, not copies."""
        self.restore()
        weights = {name: parameter.detach() for name, parameter in self._optimizer.parameters().items()}
        return {"model": weights, "optimizer": self._optimizer.state_dict()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for name, parameter in self._optimizer.parameters().items():
            local(parameter).copy_(local(state["model"][name]))
        self._optimizer.load_state_dict(state["optimizer"])

    def _weights(self, dtype: torch.dtype, read: Callable[[Tensor], Tensor]) -> Iterator[tuple[str, Tensor]]:
        """Collective: the state of the plain model, with LoRA merged. Buffers keep their dtype."""
        model = self.network.model
        buffers = dict(model.named_buffers(remove_duplicate=False))
        plain = ((name, read(tensor)) for name, tensor in model.state_dict(keep_vars=True).items())
        for name, tensor in self.adapter.merged(read, dtype) if self.adapter else plain:
            yield name, tensor if name in buffers else tensor.to(dtype)

    def export(self, folder: str | Path) -> None:
        """Collective: write the model, or its moving average, in the dtype that it computes in."""
        self.network.restore()
        folder, model, device = Path(folder), self.network.model, self.network.device
        averages = self._optimizer.averages()

        def read(tensor: Tensor) -> Tensor:
            return whole(averages.get(id(tensor), tensor).to(device.torch))

        adapter = self.adapter.tensors(read) if self.adapter else {}
        untied = (
            item for item in self._weights(device.compute_dtype, read) if item[0] not in model.all_tied_weights_keys
        )
        weights = ((self._exported_name(name), tensor) for name, tensor in with_checkpoint_names(model, untied))
        try:
            if self._ranks.rank == 0:
                folder.mkdir(parents=True, exist_ok=True)
                write_weights(weights, folder)
                self._exported_settings().save_pretrained(folder)
                if model.can_generate():  # save_pretrained would refuse settings that many published models have
                    model.generation_config.to_json_file(folder / "generation_config.json")
                load_tokenizer(self.config.actor.model_name_or_path, self.config).save_pretrained(folder)
                if self.adapter:
                    self.adapter.save(adapter, folder / "adapter")
        except (OSError, SafetensorError) as error:
            raise CheckpointError(
                f"The {self.name} cannot be written to {folder}: {error}. Free some space, or change --ckpt.output_dir."
            ) from error
        finally:
            for _ in weights:  # the other ranks, and a writer that failed, still take part in every gather
                pass

    def _exported_name(self, name: str) -> str:
        return name

    def _exported_settings(self) -> PreTrainedConfig:
        settings = deepcopy(self.network.model.config)
        settings.dtype = self.network.device.compute_dtype
        return settings
