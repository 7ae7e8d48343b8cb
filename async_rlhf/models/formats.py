"""What kind of model a folder or a hub name holds, judged from its config and tokenizer alone."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from async_rlhf.errors import OptionsError
from async_rlhf.models.tokenizer import first_line, load_tokenizer

if TYPE_CHECKING:
    from async_rlhf.config import Config

# transformers lists these as language models, but their classifiers are no linear head on a causal backbone.
_OWN_POOLING = ("ctrl", "modernbert-decoder", "xlnet")


@dataclass(frozen=True, slots=True)
class Source:
    """A model on disk or on the hub."""

    path: str
    flag: str  # the option that named it
    settings: Any  # its transformers config

    @classmethod
    def read(cls, config: Config, role: str) -> Source:
        path, flag = getattr(config, role).model_name_or_path, f"--{role}.model_name_or_path"
        folder = Path(path)
        if (folder.exists() or path.startswith(("/", ".", "~"))) and not (folder / "config.json").is_file():
            raise OptionsError(
                f"{flag}: {path!r} is not a folder with a config.json. Name a model folder or a hub model."
            )
        if folder.is_dir() and not any(file.suffix in (".safetensors", ".bin") for file in folder.iterdir()):
            raise OptionsError(f"{flag}: {path!r} holds no weights. Copy the model's .safetensors files there.")

        from transformers import AutoConfig

        try:
            return cls(path, flag, AutoConfig.from_pretrained(path, trust_remote_code=False))
        except (OSError, ValueError) as error:
            raise OptionsError(
                f"{flag}: {path!r} cannot be loaded: {first_line(error)} "
                "Name a folder or a hub model whose architecture the installed transformers knows."
            ) from error

    def refuse(self, problem: str) -> OptionsError:
        return OptionsError(f"{self.flag}: {self.path!r} {problem}")

    def _built_as(self, *suffixes: str) -> bool:
        return any(name.endswith(suffixes) for name in self.settings.architectures or ())

    @property
    def is_causal(self) -> bool:
        """Whether each token sees only those before it."""
        from transformers.models.auto import modeling_auto as known

        kind = self.settings.model_type
        if kind not in known.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES or self.settings.is_encoder_decoder or kind == "xlnet":
            return False
        return kind not in known.MODEL_FOR_MASKED_LM_MAPPING_NAMES or getattr(self.settings, "is_decoder", False)

    @property
    def is_openrlhf(self) -> bool:
        return hasattr(self.settings, "value_head_prefix")

    @property
    def is_classifier(self) -> bool:
        return not self.is_openrlhf and self._built_as("ForSequenceClassification")

    @property
    def is_language_model(self) -> bool:
        return not self.is_openrlhf and self._built_as("ForCausalLM", "LMHeadModel", "ForConditionalGeneration")

    @property
    def outputs(self) -> int:
        return self.settings.num_labels if self.is_classifier else 1

    @property
    def context_length(self) -> int | None:
        text = self.settings.get_text_config()
        length = getattr(text, "max_position_embeddings", None) or getattr(text, "max_seq_len", None)
        return length if length and length > 0 else None

    def head_name(self, config: Config) -> str | None:
        """The name of the linear head on its causal backbone, if it is such a model."""
        if not self.is_causal or self.is_language_model or self.settings.model_type in _OWN_POOLING:
            return None
        if self.is_classifier:
            return "score"
        return getattr(self.settings, "value_head_prefix", config.ds.value_head_prefix)

    def normalisation(self, config: Config) -> tuple[float, float]:
        """The mean and the standard deviation that its outputs are normalised with."""
        if not config.reward.normalize_enable:
            return 0.0, 1.0
        return getattr(self.settings, "mean", 0.0), getattr(self.settings, "std", 1.0)


def reads_same_ids(tokenizer: Any, policy_tokenizer: Any) -> bool:
    """Whether every token of the policy has the same id here. Extra tokens, such as a pad token, do no harm."""
    return policy_tokenizer.get_vocab().items() <= tokenizer.get_vocab().items()


def reward_label(source: Source, config: Config) -> int | None:
    """The output whose probability is the reward, or None if the only output itself is."""
    if not source.is_classifier and source.head_name(config) is None:
        raise source.refuse(
            "has no trained reward head. Name a sequence classifier or a reward model in OpenRLHF's format."
        )
    wanted = config.reward.class_label
    labels = {str(name): int(index) for index, name in source.settings.id2label.items()} if source.is_classifier else {}
    if wanted in labels:
        return labels[wanted]
    if source.outputs == 1:
        if wanted is None:
            return None
        raise source.refuse(f"has one output, and no label {wanted!r}. Leave out --reward.class_label.")
    problem = f"has {source.outputs} labels" if wanted is None else f"has no label {wanted!r}"
    raise source.refuse(f"{problem}. Set --reward.class_label to one of {', '.join(map(repr, list(labels)[:20]))}.")


def critic_source(config: Config) -> Source:
    """The model that the critic starts from."""
    if config.critic.model_name_or_path:
        return Source.read(config, "critic")
    actor = Source.read(config, "actor")
    if not config.has_reward_model:
        return actor
    reward = Source.read(config, "reward")
    longest = min(config.data.max_len, actor.context_length or config.data.max_len)
    suits = (
        reward.head_name(config) is not None
        and reward.outputs == 1
        and (reward.context_length or longest) >= longest
        and reads_same_ids(load_tokenizer(reward.path, config), load_tokenizer(actor.path, config))
    )
    return reward if suits else actor
