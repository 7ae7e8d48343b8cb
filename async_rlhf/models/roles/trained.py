"""What all trained models have in common: gradients, the optimizer's step, their state, and their export."""

import logging
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from pathlib import Path
from time import monotonic
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from async_rlhf.algorithms.actions import Totals
from async_rlhf.algorithms.outputs import Output
from async_rlhf.algorithms.updates import LOGGED
from async_rlhf.config import Config
from async_rlhf.errors import DivergedError
from async_rlhf.models.compute.decoders import Decoder
from async_rlhf.models.compute.flops import peak_flops, training_flops
from async_rlhf.models.compute.packing import ModelInput
from async_rlhf.models.io.export import ExportLayout, export_adapter, export_model
from async_rlhf.models.io.formats import ModelFiles
from async_rlhf.models.parallel.ranks import local
from async_rlhf.models.roles.episodes import Share, score_episodes, share_episodes
from async_rlhf.models.roles.objective import Objective
from async_rlhf.models.roles.optimizer import Optimizer
from async_rlhf.options.roles import TrainedOptions
from async_rlhf.types import Experience, Floats, TokenSequence, Trajectory

if TYPE_CHECKING:
    from async_rlhf.models.adapters.lora import Adapter

logger = logging.getLogger(__name__)

MOST_FAILED_UPDATES = 3

Measure = Callable[[Sequence[Experience], Output], Tensor]  # gives the loss, and notes the metrics


def prepare_for_training(model: PreTrainedModel, config: Config, files: ModelFiles) -> "Adapter | None":
    """Add the LoRA adapter, if the run has one. Call it before the model is sharded."""
    if not config.uses_lora:
        return None
    from async_rlhf.models.adapters.lora import Adapter  # peft takes a while to import

    return Adapter(model, config, files)


def _sequences_of(experiences: Iterable[Experience]) -> Iterator[TokenSequence]:
    """The sequences of these experiences that have actions."""
    return (sequence for each in experiences for sequence in each.trajectory.sequences if sequence.actions)


@dataclass
class _Pending:
    """What has gone into the gradients since the optimizer's last step."""

    started: float
    learnt_from: list[Experience] = field(default_factory=list)
    load: dict[str, Tensor] = field(default_factory=dict)  # the tokens of each layer's experts
    finite: bool = True  # every loss was


class TrainedRole:
    """One rank of a model that learns. An update is one or more `forward_backward`, and then `optim_step`."""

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
        self._failures = 0  # updates in a row whose gradient was not finite
        self._has_learnt = False
        self._pending: _Pending | None = None
        self.probe: TokenSequence | None = None  # a short sequence of the last update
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
            logger.warning("--actor.aux_loss_coef does nothing for the %s: it reports no expert routers.", self.name)

    @property
    def optimizer(self) -> Optimizer:
        return self._optimizer

    def forward(self, trajectories: Sequence[Trajectory]) -> list[Floats]:
        """Collective: the output per action, for this rank's share of the samples."""
        return score_episodes(self.network.score, trajectories, self._input)

    def evaluate(self, experiences: Sequence[Experience], objective: Objective) -> dict[str, float]:
        """Collective: the loss's metrics on these samples, for the weights that are exported. Nothing is trained."""
        with self.averaged():
            return self._accumulate(experiences, objective)

    def use_average(self, wanted: bool) -> None:
        """Put the moving average into the model, if there is one, or the trained weights back."""
        self.network.restore()
        self._optimizer.use_average(wanted)

    @contextmanager
    def averaged(self) -> Iterator[None]:
        """Inside, the model holds the weights that are exported."""
        self.use_average(True)
        try:
            yield
        finally:
            self.use_average(False)

    def forward_backward(
        self, experiences: Sequence[Experience], objective: Objective, *, just_scored: bool = False, share: float = 1.0
    ) -> dict[str, float]:
        """Collective: add the loss's gradient to the parameters. Every rank gets all samples, and the same metrics.

        `just_scored` says that the samples' old log-probs come from the current weights, which can save a forward.
        `share` scales the gradient, where several passes make one update.
        """
        pending = self._pending = self._pending or _Pending(monotonic())
        self._wake()
        if replay := self.network.replay:
            replay.start_counting()
        try:
            metrics = self._accumulate(experiences, objective, just_scored=just_scored, share=share)
        finally:  # a pool's policies share the network
            load = self.network.load.take()
        metrics |= replay.metrics() if replay else {}
        pending.load |= {layer: counts + pending.load.get(layer, 0) for layer, counts in load.items()}
        pending.learnt_from += filter(objective.has_gradient, experiences)
        pending.finite &= all(math.isfinite(value) for name, value in metrics.items() if not name.startswith(LOGGED))
        self.probe = min(_sequences_of(experiences), key=len, default=self.probe)
        return metrics

    def optim_step(self, options: TrainedOptions | None = None) -> dict[str, float]:
        """Collective: apply the gradients and clear them. If they are not finite, the update is skipped.

        `options` replace the role's own for this step, and then there is no schedule.
        """
        pending, self._pending = self._pending or _Pending(monotonic()), None
        self._wake()
        if self.network.sharding:
            self.network.sharding.finish_gradients()
        # float16 finds its loss scale by overflowing, which is no failure as long as the forward was finite.
        searching = self._optimizer.loss_scale > 1 and pending.finite
        rate, norm = self._optimizer.step(options)
        if skipped := not math.isfinite(norm):
            self._failures += not searching
        elif norm > 0:  # an update without a gradient, as from rewards without variance, shows nothing
            self._failures, self._has_learnt = 0, True
        if self._failures >= MOST_FAILED_UPDATES:
            raise self._broken(f"had a gradient that is not finite in {self._failures} updates in a row")
        own = {
            "grad_norm": norm,
            "lr": rate,
            "skipped_updates": float(skipped),
            "update_size": self._optimizer.update_size,
        }
        if peaks := self.network.load.peaks(pending.load, self._ranks):
            own |= {"expert_load": max(peaks.values())} | {f"expert_load/{n}": peak for n, peak in peaks.items()}
        return {f"{self.name}_{name}": value for name, value in own.items()} | self._utilisation(pending)

    def _wake(self) -> None:
        self.network.restore()
        self._optimizer.restore()

    def _utilisation(self, update: _Pending) -> dict[str, float]:
        if self.name != "actor" or not (peak := peak_flops(self.network.device.torch)):
            return {}
        seconds = monotonic() - update.started
        flops = training_flops(self.network.model, list(map(self._input, _sequences_of(update.learnt_from))))
        return {"mfu": flops / (seconds * peak * self._ranks.size), "update_seconds": seconds}

    def check_finite(self) -> None:
        """Collective: raise if the last update has ruined the weights, before they replace good ones on disk.

        Training needs no such check, since the next step's forwards would show it.
        """
        if self.probe is None:
            return
        [outputs] = self.forward([Trajectory([self.probe])])
        sums = torch.stack([local(parameter).sum() for parameter in self._optimizer.parameters().values()])
        if self._ranks.max(int(not (np.isfinite(outputs).all() and sums.isfinite().all()))):
            raise self._broken("has weights that give outputs that are not finite")

    def _broken(self, symptom: str) -> DivergedError:
        rate = f"--{self.name}.{getattr(self.config, self.name).optim}.lr"
        narrow = ", or use --ds.param_dtype bf16" if self.network.device.compute_dtype == torch.float16 else ""
        remedy = f"{self.config.kind.if_diverged} {rate}{narrow}."
        return DivergedError(f"Training has diverged: the {self.name} {symptom}. {remedy}")

    def _accumulate(
        self, update: Sequence[Experience], objective: Objective, *, just_scored: bool = False, share: float = 0.0
    ) -> dict[str, float]:
        """Return the update's metrics. This `share` of its gradient is left on the parameters."""
        ranks, device = self._ranks, self.network.device.torch
        totals, nothing = Totals.of(update), torch.zeros(0, device=device)
        sums = dict(objective([], Output(nothing, nothing), totals)[1])
        if self._aux_coef:
            sums[f"{self.name}_aux_loss"] = nothing.sum()

        def measure(batch: Sequence[Experience], output: Output) -> Tensor:
            if not batch:
                return output.values.sum() * 0
            loss, metrics = objective(batch, output, totals)
            if output.imbalance is not None:
                weights = output.imbalance.new_tensor([len(each.advantages) / each.sample_actions for each in batch])
                imbalance = (weights * output.imbalance).sum() / totals.samples
                loss = loss + self._aux_coef * imbalance
                metrics = {**metrics, f"{self.name}_aux_loss": imbalance.detach()}
            for name, value in metrics.items():
                sums[name] = sums.get(name, 0) + value
            return share * loss

        learning: list[Experience] = []
        idle: list[Experience] = []
        for experience in update:
            if len(experience.advantages):
                has_gradient = self._aux_coef or objective.has_gradient(experience)
                (learning if share and has_gradient else idle).append(experience)

        with self.network.computing():
            with torch.enable_grad():
                self._learn(learning, objective, measure)
            with torch.no_grad():  # idle samples count only in the metrics
                if idle and just_scored and (known := self._known_output(idle)) is not None:
                    measure(idle if ranks.data_rank == 0 else [], known)
                elif idle:
                    self._observe(idle, objective, measure)
        if self.config.has_user_loss:  # it may log other metrics on each rank, and none on an idle one
            sums = {name: sums.get(name, nothing.sum()) for name in ranks.union(list(sums))}
        values = ranks.sum(torch.stack([value.double() for value in sums.values()])) / ranks.grid.width
        return objective.metrics(dict(zip(sums, values.tolist(), strict=True)))

    def _learn(self, episodes: Sequence[Experience], objective: Objective, measure: Measure) -> None:
        # FSDP averages over the ranks, whose shares of the samples and of their tokens must add up instead.
        grid = self._ranks.grid
        scale = (grid.shards if self.network.split else grid.data) * self._optimizer.loss_scale
        direct, spanning = share_episodes(self.network, episodes, self._input, coupled=objective.couples_actions)
        with self._dropping_out():
            for batch, output in self._outputs(direct, objective):
                (measure(batch, output) * scale).backward()
        if not spanning.batches:
            return

        # The loss needs more outputs at once than there is memory to keep activations for. So it is differentiated by
        # outputs that have no graph. Then each micro-batch is computed again, with the same dropout, to pass that on.
        with torch.no_grad(), self._dropping_out(spanning=True):
            leaves = [output.as_leaves() for _, output in self._outputs(spanning, objective)]
        if spanning.sequences:
            (measure(spanning.sequences, spanning.join(leaves)) * scale).backward()
        with self._dropping_out(spanning=True):
            for (_, output), own in zip(self._outputs(spanning, objective), leaves, strict=True):
                output.backward_from(own)

    def _observe(self, episodes: Sequence[Experience], objective: Objective, measure: Measure) -> None:
        direct, spanning = share_episodes(self.network, episodes, self._input, coupled=objective.couples_actions)
        for batch, output in self._outputs(direct, objective):
            measure(batch, output)
        outputs = [output for _, output in self._outputs(spanning, objective)]
        if spanning.sequences:
            measure(spanning.sequences, spanning.join(outputs))

    def _outputs(self, share: Share, objective: Objective) -> Iterator[tuple[list[Experience], Output]]:
        """Collective: compute a share, a micro-batch at a time."""
        wanted = replace(objective.wanted, imbalance=bool(self._aux_coef))
        for batch in share.batches:
            rows = [share.rows[index] for index in batch]
            output = self.network.compute(rows, wanted, unit_size=2 if self.config.paired else 1)
            yield [share.sequences[index] for index in batch], output

    def _dropping_out(self, *, spanning: bool = False) -> AbstractContextManager[None]:
        if self.adapter is None or not self.config.ds.lora.dropout:
            return nullcontext()
        seed = hash((self.config.train.seed, self._optimizer.updates, self._ranks.rank // self._ranks.grid.tensor))
        return self.adapter.dropping_out(seed + spanning, self.network.device.torch)

    def _input(self, sequence: TokenSequence) -> ModelInput:
        return self.network.input_of(sequence)

    def _known_output(self, experiences: Sequence[Experience]) -> Output | None:
        """What the model gave when it scored these samples, if they carry that."""
        return None

    def vacate(self) -> None:
        if self.config.ds.enable_sleep and not self._lent:
            self.network.offload()
        self.keep_only_weights()

    def keep_only_weights(self) -> None:
        """Give back what an update has left on the device, as far as the options allow."""
        if self.config.ds.enable_sleep:
            self._optimizer.offload()
        self.network.device.empty_cache()

    def restore(self) -> None:
        """Bring the weights back. The optimizer's state follows only for an update, since scoring has no use for it."""
        self.network.restore()

    def state_dict(self) -> dict[str, Any]:
        """The trained weights and the optimizer's state. The tensors are the model's own, not copies."""
        self.restore()
        weights = {name: parameter.detach() for name, parameter in self._optimizer.parameters().items()}
        return {"model": weights, "optimizer": self._optimizer.state_dict()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for name, parameter in self._optimizer.parameters().items():
            local(parameter).copy_(local(state["model"][name]))
        self._optimizer.load_state_dict(state["optimizer"])
        self._has_learnt = self._optimizer.applied > 0

    def extend_schedule(self, updates_left: int) -> None:
        self._optimizer.extend_schedule(updates_left)

    def export(self, folder: str | Path, *, rounds: bool = False, adapter_only: bool = False) -> None:
        """Collective: write the model, or its moving average, in the dtype that it computes in.

        Tensors that the original stores in float32 stay so. With `rounds` they do only if they are a minority.
        """
        if self._failures and not self._has_learnt:
            raise self._broken("has never had a finite gradient, so it is still the model that it started as")
        self.check_finite()
        averages, layout = self._optimizer.averages(), self._export_layout()
        if adapter_only and self.adapter:
            self.network.restore()
            export_adapter(self.network, self.adapter, averages, Path(folder), layout)
        else:
            export_model(self.name, self.network, self.adapter, averages, Path(folder), layout, rounds)

    def _export_layout(self) -> ExportLayout:
        return ExportLayout(self.network.model, ModelFiles.read(self.config, "actor"))
