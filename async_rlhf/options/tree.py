"""The whole tree of options, and a flat list of its leaves by dotted name."""

import contextlib
import operator
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from operator import attrgetter
from pathlib import Path
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, Union, cast, get_args, get_origin

from pydantic.fields import FieldInfo

from async_rlhf.options.base import Section, Support, is_on
from async_rlhf.options.commands import DEFAULTS, LORA_RATES, PAIRED, WITH_REFERENCE, scope_of
from async_rlhf.options.kind import Kind
from async_rlhf.options.live import LiveKind
from async_rlhf.options.offline import OfflineKind
from async_rlhf.options.sections import Sections

KINDS: tuple[type[Kind], ...] = (OfflineKind, LiveKind)  # besides the usual one, which is `Kind` itself


def choose_kind(value_of: Callable[[str], Any]) -> type[Kind]:
    """The kind of run that the options ask for, given a way to read them by name. Nothing else decides that."""
    return next((kind for kind in KINDS if kind.is_asked_for(value_of(kind.switch))), Kind)


class Options(Sections):
    """All sections, and what follows from several of them together."""

    @property
    def kind(self) -> Kind:
        """The values that depend on the kind of run. Internal."""
        return choose_kind(lambda name: attrgetter(name)(self))(self)

    @property
    def paired(self) -> bool:
        """Whether its rows are pairs of a chosen and a rejected sample."""
        return self.algo.name in PAIRED

    @property
    def staleness(self) -> int:
        """How many steps old a trained token's weights may be."""
        return self.kind.staleness

    @property
    def has_critic(self) -> bool:
        return self.kind.estimator == "gae"

    @property
    def has_reference(self) -> bool:
        return self.algo.name in WITH_REFERENCE or self.kind.kl_coef > 0

    @property
    def has_reward_model(self) -> bool:
        reward = self.reward
        overridden = reward.remote_url or reward.checker or self.train.agent_func_path
        return reward.model_name_or_path is not None and (not overridden or "model" in reward.weights)

    @property
    def uses_lora(self) -> bool:
        return self.ds.lora.rank > 0

    @property
    def freezes_tower(self) -> bool:
        return self.data.max_images_per_prompt > 0 and self.actor.freeze_visual_encoder

    @property
    def reference_is_adapter_off(self) -> bool:
        """With LoRA the actor can stand in for its own reference."""
        return self.uses_lora and not self.ref.model_name_or_path

    @property
    def kl_in_reward(self) -> bool:
        return self.kind.kl_coef > 0 and not self.algo.kl.use_loss

    @property
    def kl_in_loss(self) -> bool:
        return self.has_reference and self.algo.kl.use_loss

    @property
    def replays_routing(self) -> bool:
        """Whether a mixture of experts is sampled with a record of its experts, and trained with those."""
        return self.kind.replays_routing and not self.actor.no_routing_replay

    @property
    def has_user_loss(self) -> bool:
        return self.actor.policy_loss_type == "custom"

    @property
    def gates_in_place_of_clip(self) -> bool:
        """With score centering, ppo weighs each token by its ratio, gated as the correction's options say."""
        return self.actor.policy_loss_type == "ppo" and self.algo.score_centering > 0

    @property
    def weighs_by_correction(self) -> bool:
        """Whether each token's loss is multiplied by an importance weight. The other losses correct in their ratio."""
        in_ratio = self.actor.policy_loss_type == "gspo" or self._needs_sampler
        return self.algo.advantage.is_correction_level != "off" and not in_ratio

    @property
    def ratio_against_sampler(self) -> bool:
        """Whether the loss's ratio is against the weights that sampled a token, or else the step's first weights."""
        corrects = self.algo.advantage.is_correction_level != "off" or self.kind.off_policy or self._needs_sampler
        return corrects and not self.weighs_by_correction

    @property
    def _needs_sampler(self) -> bool:
        return self.actor.policy_loss_type == "dppo" or (self.algo.score_centering > 0 and not self.has_user_loss)

    @property
    def loss_reads_reference(self) -> bool:
        return self.kl_in_loss or (self.has_reference and self.has_user_loss)

    def model_section(self, role: str) -> str:
        """The section whose model_name_or_path names a role's weights. A role that names none starts as the actor."""
        return role if getattr(getattr(self, role, None), "model_name_or_path", None) else "actor"

    @property
    def checkpoint_dir(self) -> Path:
        return Path(self.ckpt.path) if self.ckpt.path else Path(self.ckpt.output_dir) / "checkpoints"


@dataclass(frozen=True)
class Option:
    """One option: a leaf of the tree."""

    name: str
    field: FieldInfo

    @property
    def doc(self) -> str:
        return self.field.description or ""

    @property
    def support(self) -> Support:
        return cast(dict[str, Support], self.field.json_schema_extra)["support"]

    @property
    def has_effect(self) -> bool:
        return self.support in (Support.HONOURED, Support.TRANSLATED)

    @property
    def optional(self) -> bool:
        return self.field.default is None

    @property
    def type(self) -> Any:
        """The value's type, without None and validators."""
        return bare(self.field.annotation)

    @property
    def choices(self) -> tuple[str, ...]:
        return get_args(self.type) if get_origin(self.type) is Literal else ()

    @property
    def is_list(self) -> bool:
        """Whether the flag takes several values."""
        return get_origin(self.type) in (tuple, dict) and not self.is_json

    @property
    def is_json(self) -> bool:
        return self.type in (dict[str, Any], list[dict[str, Any]])

    @cached_property
    def scope(self) -> tuple[str, ...]:
        """The algorithms that have it."""
        return scope_of(self.name)

    def default(self, algorithm: str) -> Any:
        return DEFAULTS[algorithm].get(self.name, self.field.default)

    def value(self, options: Options) -> Any:
        return operator.attrgetter(self.name)(options)

    def is_changed(self, options: Options) -> bool:
        defaults = other_defaults({name: OPTIONS[name].value(options) for name in _DECIDING if name != self.name})
        return bool(self.value(options) != defaults.get(self.name, self.field.default))

    def is_given(self, options: Options) -> bool:
        """Whether the user named the option, if only to give it its default."""
        return self.name.rpartition(".")[2] in self._given_beside(options)

    def is_left_open(self, options: Options) -> bool:
        """Whether the run decides it as it starts, from its model, its data or its rewards."""
        names = ["data.input_template", "data.apply_chat_template", "ckpt.save_steps", *options.kind.left_open]
        names += ["algo.kl.init_coef", "eval.temperature"] * bool(options.teacher.model_name_or_path)
        return self.name in names and not self.is_given(options)

    def mark_as_default(self, options: Options) -> None:
        self._given_beside(options).discard(self.name.rpartition(".")[2])

    def _given_beside(self, options: Options) -> set[str]:
        path = self.name.rpartition(".")[0]
        return (operator.attrgetter(path)(options) if path else options).model_fields_set


_DECIDING = (
    *("algo.name", "ds.lora.rank", "live.enable", "algo.kl.use_loss", "algo.kl.unbiased_gradient"),
    *("train.async_enable", "train.max_staleness"),
)


def other_defaults(given: Mapping[str, Any]) -> dict[str, Any]:
    """The defaults that depend on other options. `given` are the user's values, not yet validated."""
    algorithm, defaults = str(given.get("algo.name", "rl")), dict[str, Any]()
    if is_on(given.get("algo.kl.use_loss")) and not is_on(given.get("algo.kl.unbiased_gradient")):
        defaults["algo.kl.estimator"] = "k3"  # as a loss, k1 does not pull towards the reference
    with contextlib.suppress(TypeError, ValueError, OverflowError):  # validation names a rank that is no number
        if float(given.get("ds.lora.rank", 0)) > 0:
            defaults |= LORA_RATES.get(algorithm, {})
    return DEFAULTS.get(algorithm, {}) | defaults | choose_kind(given.get).defaults(given)


def bare(annotation: Any) -> Any:
    if get_origin(annotation) is Annotated:
        return bare(get_args(annotation)[0])
    if get_origin(annotation) in (Union, UnionType):
        return bare([member for member in get_args(annotation) if member is not NoneType][-1])
    return annotation


def _leaves(section: type[Section], prefix: str = "") -> Iterator[Option]:
    # A section's own options come first, because they matter more than those that it inherits.
    own = list(section.__annotations__)
    for name, field in sorted(section.model_fields.items(), key=lambda item: [*own, item[0]].index(item[0])):
        if field.description is None:
            yield from _leaves(bare(field.annotation), f"{prefix}{name}.")
        else:
            yield Option(prefix + name, field)


OPTIONS = {option.name: option for option in _leaves(Options)}
MODEL_OPTIONS = tuple(name for name in OPTIONS if name.endswith(".model_name_or_path"))
SECTIONS = frozenset(name[:end] for name in OPTIONS for end, character in enumerate(name) if character == ".")
