"""The options of the models: actor, critic, reference, teacher and reward."""

from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import Field, field_validator

from async_rlhf.options.base import VARIABLE, Location, Locations, Range, Section, option, translated, without_effect
from async_rlhf.options.commands import OFFLINE_IN_WORDS

Beta = Annotated[float, Field(ge=0, lt=1)]
Margin = Annotated[float, Field(ge=0)]
Scheduler = Literal[
    "constant",
    "constant_with_warmup",
    "linear",
    "cosine",
    "cosine_with_min_lr",
    "cosine_with_restarts",
    "polynomial",
    "inverse_sqrt",
]


class PlacedOptions(Section):
    """The devices of a role."""

    num_nodes: int | None = option(
        None,
        "Nodes that the role runs on. Left out: as for a colocated role, or the actor, or else 1.",
        ge=1,
        le=10_000,
    )
    num_gpus_per_node: int | None = option(
        None,
        "GPUs, or CPU workers, per node. Left out: as for a colocated role, or the actor, or else as many as fit.",
        ge=1,
        le=10_000,
    )


class AdamOptions(Section):
    """The AdamW optimizer."""

    lr: float = option(1e-6, f"Peak learning rate of AdamW. With LoRA: 1e-5, or in {OFFLINE_IN_WORDS} 1e-4.", ge=0)
    betas: tuple[Beta, Beta] = option((0.9, 0.95), "Decay rates of AdamW's two moments.")
    eps: float = option(1e-8, "Added to AdamW's denominator.", gt=0)
    weight_decay: float = option(0.0, "Decoupled weight decay.", ge=0)


class CriticAdamOptions(AdamOptions):
    """AdamW with the critic's higher learning rate."""

    lr: float = option(9e-6, "Peak learning rate of AdamW. With LoRA: 9e-5.", ge=0)


class MuonOptions(Section):
    """The Muon optimizer."""

    lr: float = option(0.02, "Peak learning rate of the matrices that Muon trains.", ge=0)
    momentum: float = option(0.95, "Muon's momentum.", ge=0, lt=1)
    nesterov: bool = option(True, "Use Nesterov momentum.")
    ns_steps: int = option(5, "Newton-Schulz iterations per update.", ge=1, lt=100)


class TrainedOptions(PlacedOptions):
    """The optimizer and the schedule of a trained role."""

    optim: Literal["adam", "muon"] = option("adam", "AdamW, or Muon for hidden matrices beside AdamW for the rest.")
    adam: AdamOptions = AdamOptions()
    muon: MuonOptions = MuonOptions()
    lr_scheduler: Scheduler = option("cosine_with_min_lr", "How the learning rate moves over the run's updates.")
    lr_warmup_ratio: float = option(0.03, "Share of the updates over which the rate rises to its peak.", ge=0, le=1)
    min_lr_ratio: float = option(0.1, "Where cosine_with_min_lr ends, as a share of the peak.", ge=0, le=1)
    max_norm: float = option(1.0, "The gradient is clipped to this norm. 0 turns clipping off.", ge=0)


class ActorOptions(TrainedOptions):
    """The policy that is trained."""

    model_name_or_path: Location = option(..., "The policy's model: a folder or a hub name.")
    policy_loss_type: Literal["ppo", "gspo", "dppo", "cispo", "sapo", "custom"] = option(
        "ppo",
        "The policy loss. Async runs default to dppo, unless a clip or an IS correction is given. "
        "Your own loss sets it to custom.",
    )
    loss_agg_mode: Literal["token-mean", "seq-mean-token-mean", "prompt-mean"] = option(
        "token-mean", "Whether every token, every sample or every prompt of an update weighs the same."
    )
    eps_clip: float = option(
        0.2, "The ratio is clipped to 1 plus or minus this. In dppo a probability may move this far.", ge=0
    )
    eps_clip_low_high: tuple[Margin, Margin] | None = option(
        None, "LOW HIGH: clip to 1 - LOW and 1 + HIGH. Left out: actor.eps_clip for both, or in cispo 1 4."
    )
    dual_clip: float | None = option(None, "Largest ratio that counts where the advantage is negative.", gt=1)
    entropy_coef: float | None = option(None, "Weight of the entropy bonus.")
    aux_loss_coef: float = option(0.0, "Weight of a mixture of experts' load-balancing loss.", ge=0)
    no_routing_replay: bool = option(False, "A mixture of experts routes by itself, and not as its sampler did.")
    gradient_checkpointing_enable: bool = option(False, "Recompute activations in the backward pass to save memory.")
    gradient_checkpointing_reentrant: bool = without_effect(False, "Recomputation is always non-reentrant.")
    freeze_visual_encoder: bool = option(False, "Do not train the vision tower and its projector.")

    @property
    def clip_range(self) -> tuple[float, float]:
        """How far the ratio may fall below 1 and rise above it."""
        return self.eps_clip_low_high or (self.eps_clip, self.eps_clip)


class CriticOptions(TrainedOptions):
    """The value model. Only the gae estimator has one."""

    adam: CriticAdamOptions = CriticAdamOptions()
    model_name_or_path: Location | None = option(
        None, "Where the critic starts. Left out: the reward model if it has the actor's tokenizer, else the actor."
    )
    value_clip: float = option(0.5, "How far a value may move in a step before its loss is clipped.", ge=0)
    freezing_steps: int = option(
        -1, "Do not update the actor in the first N + 1 steps, while the critic warms up.", ge=-1
    )
    save_value_network: bool = option(False, "Export the critic as well as the actor.")


class RefOptions(PlacedOptions):
    """The frozen policy that KL is measured against. A KL coefficient of 0 needs none."""

    model_name_or_path: Location | None = option(
        None, "A causal model with the actor's vocabulary. Left out: the actor as it starts."
    )
    offload: bool = translated(False, "Keep the model in host memory while another role uses its devices.")


class TeacherOptions(PlacedOptions):
    """The model that the actor learns to imitate, in on-policy distillation."""

    model_name_or_path: Location | None = option(None, "A causal model with the actor's vocabulary.")
    coef: float = option(1.0, "Weight of the teacher's advantage, which is added to the reward's.", gt=0)
    offload: bool = option(False, "Keep the model in host memory while another role uses its devices.")


class RewardOptions(PlacedOptions):
    """Where rewards come from, and how they are shaped."""

    model_name_or_path: Location | None = option(None, "A reward model: OpenRLHF's format or a sequence classifier.")
    class_label: str | None = option(None, "For a classifier: the reward is the probability of this label.")
    normalize_enable: bool = option(False, "Scale rewards and values by the mean and std in the model's config.json.")
    offload: bool = translated(False, "Keep the model in host memory while another role uses its devices.")
    remote_url: Locations | None = option(
        None,
        "Reward files (.py) and replicas of a reward server (http), between commas. Overrides the reward model. "
        "${NAME} in a URL is read from the environment, and never saved.",
    )
    checker: Literal["math"] | None = option(
        None, "A built-in reward: math compares the final answer with the label. Overrides the reward model."
    )
    weights: dict[str, float] = option({}, "Add up several graders with these weights, as in model=1 math=0.5.")
    timeout: float = option(180.0, "Seconds that one call of a reward may take.", gt=0)
    retries: int = option(4, "How often a failed request to a reward server is sent again.", ge=0)
    workers: int = option(2, "Processes per reward file.", ge=1)
    max_concurrency: int = option(64, "Calls of a reward that may be under way at once.", ge=1)
    max_failure_rate: float = option(0.25, "Stop when more than this share of recent rewards failed.", ge=0, le=1)
    clip_range: Range | None = option(
        None, "Clip rewards to this range, after the baseline, and do not rescale them. Left out: no clip."
    )
    overlong_buffer_len: float | None = option(
        None, "Penalise responses that reach into the last N tokens of their budget.", gt=0
    )
    overlong_penalty_factor: float = option(1.0, "The penalty for a response that uses its whole budget.", ge=0)
    stop_properly_penalty_coef: float | None = option(
        None, "Multiply a cut-off response's reward by this. A negative value replaces the reward.", le=1
    )

    @field_validator("weights", mode="before")
    @classmethod
    def _read_pairs(cls, value: Any) -> Any:
        if isinstance(value, Mapping):
            return value
        words = value if isinstance(value, list | tuple) else [value]
        pairs = [pair.split("=") for word in words for pair in str(word).replace(",", " ").split()]
        if any(len(pair) != 2 or not pair[0] for pair in pairs) or len(dict(pairs)) < len(pairs):
            raise ValueError("must be NAME=WEIGHT pairs that name each grader once, as in model=1 math=0.5")
        return dict(pairs)

    @property
    def remotes(self) -> tuple[str, ...]:
        return tuple(self.remote_url.split(",")) if self.remote_url else ()

    @property
    def urls(self) -> tuple[str, ...]:
        """The reward servers' URLs, with any ${NAME} still in them."""
        return tuple(
            entry
            for entry in self.remotes
            if entry.lower().startswith(("http://", "https://"))
            or (VARIABLE.match(entry) and not entry.endswith(".py"))
        )

    @property
    def files(self) -> tuple[str, ...]:
        return tuple(entry for entry in self.remotes if entry.endswith(".py") and entry not in self.urls)

    @property
    def file_names(self) -> tuple[str, ...]:
        """What `files` are called in the logs and in `weights`."""
        return ("file",) if len(self.files) == 1 else tuple(Path(file).stem for file in self.files)
