"""Options that decide what is learned: the algorithm, the prompts, sampling and the updates."""

import codecs
from typing import Any, Literal

from pydantic import field_validator

from async_rlhf.options.base import (
    CommaList,
    Interval,
    JsonObject,
    Location,
    Locations,
    Range,
    Section,
    option,
    without_effect,
)
from async_rlhf.options.commands import OFFLINE_IN_WORDS, AlgorithmName

Estimator = Literal[
    "gae",
    "reinforce",
    "rloo",
    "reinforce_baseline",
    "group_norm",
    "dr_grpo",
    "flash_reinforce",
    "running",
    "custom",
    "none",
]
ESTIMATOR_NAMES = {  # of the methods that they are known as
    "gae": "PPO",
    "group_norm": "GRPO",
    "dr_grpo": "Dr. GRPO",
    "rloo": "RLOO",
    "reinforce": "REINFORCE++",
    "reinforce_baseline": "REINFORCE++ with a baseline",
    "flash_reinforce": "FlashREINFORCE",
    "running": "REINFORCE with a running baseline",
}
GROUP_ESTIMATORS = ("rloo", "reinforce_baseline", "group_norm", "dr_grpo")  # they compare the responses to a prompt


class AdvantageOptions(Section):
    """How rewards become advantages, and the correction for off-policy samples."""

    estimator: Estimator = option(
        "gae",
        "How rewards become advantages. gae is PPO and group_norm is GRPO. Your own function sets it to custom. "
        "With none, only a teacher gives advantages. running is a live run's default.",
    )
    gamma: float = option(1.0, "Discount per token, for gae and reinforce.", ge=0, le=1)
    lambd: float = option(1.0, "GAE's lambda.", ge=0, le=1)
    no_std_norm: bool = option(False, "When advantages are whitened, centre them but do not scale them.")
    is_correction_level: Literal["off", "token", "seq"] = option(
        "off", "Use importance sampling to correct for the gap between the engines and the actor."
    )
    is_correction_mode: Literal["mask", "clip"] = option(
        "mask", "Drop tokens past the threshold, or clip their weight."
    )
    is_correction_gating: Literal["ratio", "binary_kl", "tv"] = option(
        "ratio", "The measure of the gap that is compared with the threshold."
    )
    is_correction_threshold: Range = option((0.5, 5.0), "The gap that is allowed: LOW HIGH, or HIGH alone.")

    @field_validator("is_correction_threshold", mode="before")
    @classmethod
    def _add_lower_bound(cls, value: Any) -> Any:
        values = value if isinstance(value, list | tuple) else [value]
        return (0.0, *values) if len(values) == 1 else values


class KLOptions(Section):
    """The penalty that keeps the policy near the reference."""

    init_coef: float = option(0.01, "Weight of the KL to the reference model. 0 needs no reference.", ge=0)
    estimator: Literal["k1", "k2", "k3"] = option(
        "k1", "How the KL is estimated. k1 suits the reward. With use_loss take k2 or k3, which is then the default."
    )
    use_loss: bool = option(False, "Add the KL to the loss instead of taking it from the reward.")
    unbiased_gradient: bool = option(False, "Give the KL loss the true KL's gradient, whatever the estimator.")
    target: float | None = option(None, "Adapt the coefficient so that the KL stays near this.", gt=0)
    horizon: int = option(10000, "Samples over which the coefficient adapts.", ge=1)


class AlgoOptions(Section):
    """The kind of training, and RL's advantages, KL and filtering."""

    name: AlgorithmName = option("rl", f"The kind of training. The commands {OFFLINE_IN_WORDS} set it.")
    advantage: AdvantageOptions = AdvantageOptions()
    kl: KLOptions = KLOptions()
    plugin: Location | None = option(None, "A Python file that defines advantage(rewards), loss(actions) or both.")
    score_centering: int = option(
        0,
        "Remove the loss's pull towards the sampler, over this many of its likeliest tokens. 0 is off. "
        "Live runs default to 8, unless a loss, a clip or an IS correction is given.",
        ge=0,
        le=128,
    )
    dynamic_filtering_enable: bool = option(False, "Replace prompts whose mean score is not inside the range.")
    dynamic_filtering_range: Range = option((0.0, 1.0), "Keep a prompt whose mean score is strictly between these.")
    dynamic_filtering_patience: int = option(
        10, "Stop once this many batches of prompts in a row were all rejected.", ge=1
    )


class LossOptions(Section):
    """The loss of a run on a data set."""

    pretrain_mode_enable: bool = option(False, "Train on all of a row's text, without a template.")
    loss_type: Literal["sigmoid", "logexp"] = option("sigmoid", "Two names for one loss, -log sigmoid(difference).")
    margin_loss_enable: bool = option(False, "The chosen text must win by the number in the column 'margin'.")
    beta: float = option(0.1, "Higher values keep the policy nearer to the reference.", gt=0)
    label_smoothing: float = option(0.0, "The share of pairs that are taken to be labelled wrongly.", ge=0, le=0.5)
    ipo_enable: bool = option(False, "Use IPO's squared loss.")
    nll_loss_coef: float = option(0.0, "Weight of the chosen responses' mean negative log-likelihood.", ge=0)
    desirable_weight: float | None = option(
        None, "Weight of each good reply. Left out: the labels are balanced, or 1 if the other is given.", gt=0
    )
    undesirable_weight: float | None = option(None, "Weight of each bad reply. Left out: likewise.", gt=0)
    compute_fp32_loss_enable: bool = without_effect(False, "Losses are never computed in 16 bits.")

    @property
    def balances_labels(self) -> bool:
        """Whether KTO takes its weights from the data. Internal."""
        return self.desirable_weight is None and self.undesirable_weight is None


class DataOptions(Section):
    """The prompts, or the rows of a run on a data set."""

    prompt_dataset: Locations | None = option(None, "The training data: files, folders or hub names, between commas.")
    prompt_probs: CommaList | None = option(None, "A mixing weight for each data set, between commas.")
    prompt_split: str = option("train", "The split to take from a data set that has several.")
    input_key: str = option("input", "The column that holds the prompt, or several between commas.")
    ignore_keys: CommaList | None = option(
        None,
        "Columns that the model need not see, between commas. Rewards still get them.",
    )
    label_key: str | None = option(
        None, "The column that rewards get as the label. In kto it rates the reply, and is label by default."
    )
    output_key: str | None = option(
        None, "The column that holds the response. Left out: completion, output or response, or else a chat's replies."
    )
    multiturn: bool | None = option(
        None,
        "Which turns of the assistant are trained. true: all, even in a prompt. false: only the last. "
        "Left out: all in a whole chat, and none in a prompt that has a separate response.",
    )
    prompt_key: str | None = option(
        None, "The column that holds a pair's prompt. Left out: prompt, or else the beginning that both share."
    )
    chosen_key: str = option("chosen", "The column that holds the better text or chat.")
    rejected_key: str = option("rejected", "The column that holds the worse text or chat.")
    input_template: str | None = option(
        None, "Text around each prompt, with {} where the prompt goes. Left out: the one saved with the model, if any."
    )
    apply_chat_template: bool = option(
        False, "Format prompts with the tokenizer's chat template. Left out: the choice saved with the model."
    )
    tokenizer_chat_template: str | None = option(
        None, "The Jinja text of a chat template, to use and export in place of the tokenizer's."
    )
    response_template: str | None = option(
        None,
        "How replies hold tool calls and thoughts: deepseek, gemma, glm, gpt-oss, llama3, llama4, mistral, qwen, or a "
        "response template of transformers as JSON. Left out: the tokenizer's own, or the one that suits its chat "
        "template.",
    )
    chat_template_kwargs: JsonObject = option(
        {}, 'Arguments of the chat template, as in {"enable_thinking": false}. Those of a row override them.'
    )
    max_len: int = option(
        2048,
        "Most tokens in a prompt and its response together. Longer rows are left out. By default a run on a data "
        "set chooses a length that fits its rows, the model's context and the memory.",
        ge=2,
    )
    truncate: bool = option(False, "Cut the rows that do not fit, as OpenRLHF does, instead of leaving them out.")
    max_samples: int | None = option(None, "Use at most this many rows. Left out: all.", ge=1)
    no_shuffle: bool = option(False, "Take prompts in file order.")
    encoding: str | None = option(None, "Encoding of text files, such as cp1252. Left out: UTF-8 or its BOM.")
    delimiter: str | None = option(None, "Column separator of CSV files. Left out: detected.")
    flush_timeout: float | None = option(
        None, "Seconds to wait for a full batch. Left out: no limit for a stream, and 600 for ratings.", gt=0
    )
    disable_fast_tokenizer: bool = option(False, "Ask transformers for the slow tokenizer.")
    dataloader_num_workers: int = without_effect(0, "Prompts are read in a thread.")
    image_key: str = option("images", "The column that holds a row's images.")
    max_images_per_prompt: int = option(0, "Most images in a prompt or an episode. 0 trains on text alone.", ge=0)
    processor_kwargs: JsonObject = option(
        {}, 'Arguments of a vision model\'s processor, as in {"do_image_splitting": false}. They set the resolution.'
    )

    @field_validator("encoding")
    @classmethod
    def _known_encoding(cls, value: str | None) -> str | None:
        try:
            codecs.lookup(value or "utf-8")
        except LookupError:
            raise ValueError("must name an encoding, such as utf-8, utf-16 or cp1252") from None
        return value

    @field_validator("delimiter")
    @classmethod
    def _one_character(cls, value: str | None) -> str | None:
        if value in ("\\t", "tab"):
            return "\t"
        if value is not None and len(value) != 1:
            raise ValueError("must be one character, or the word tab")
        return value


MOST_KEPT = 1024  # the largest top-k of a reply that is trained, and the widest mask that vLLM is asked for


class RolloutOptions(Section):
    """Generating and scoring responses."""

    batch_size: int = option(1024, "Prompts per step, or in a live run rated replies.", ge=1)
    n_samples_per_prompt: int = option(1, "Responses to each prompt.", ge=1)
    max_new_tokens: int | None = option(None, "Most tokens in a response. Left out: the rest of data.max_len.", ge=1)
    temperature: float = option(1.0, "Sampling temperature in training. It must be above 0.", ge=0)
    top_p: float = option(1.0, "Sample from the likeliest tokens that add up to this probability.", gt=0, le=1)
    top_k: int = option(0, "Sample from this many of the likeliest tokens. 0 is off.", ge=0, le=MOST_KEPT)
    engine: Literal["auto", "transformers", "vllm"] = option(
        "auto", "What generates. auto is vLLM on GPUs, else transformers."
    )
    max_sequences: int = option(256, "Sequences that one engine decodes at once.", ge=1)
    micro_batch_size: int | None = option(
        None, "Most samples in a scoring pass, unless train.dynamic_batch_enable is on.", ge=1
    )
    max_tokens_per_gpu: int | None = option(None, "Token budget of a scoring pass. Left out: that of training.", ge=1)
    sync_bucket_mb: int = option(256, "Weights travel to the engines in pieces of this many MiB.", ge=1)
    vllm_generate_batch_size: int | None = without_effect(None, "train.max_staleness bounds what is generated ahead.")

    @field_validator("top_k", mode="before")
    @classmethod
    def _off_as_in_vllm(cls, value: Any) -> Any:
        return 0 if value in (-1, "-1") else value


class TrainOptions(Section):
    """The length of the run, its updates, and which work shares devices or overlaps."""

    num_episodes: int = option(1, "Passes over the prompts.", ge=1)
    max_steps: int | None = option(None, "Stop after this many steps.", ge=1)
    batch_size: int = option(128, "Most samples in an update, over all devices. rm and dpo count pairs.", ge=1)
    max_epochs: int = option(1, f"Passes over each step's samples. In {OFFLINE_IN_WORDS}: over the data.", ge=1)
    micro_batch_size: int | None = option(
        None, "Most samples in a training pass, unless train.dynamic_batch_enable is on.", ge=1
    )
    max_tokens_per_gpu: int | None = option(
        None,
        "Token budget of a training pass. Left out: 16192 on a GPU, halved until a pass fits, "
        f"and on CPU 1024, or 256 in {OFFLINE_IN_WORDS}, and twice that in bf16.",
        ge=1,
    )
    dynamic_batch_enable: bool = option(False, "Size micro-batches by their token budgets alone.")
    compile: bool = option(False, "Compile the models' blocks with torch.compile. The first step takes longer.")
    seed: int = option(42, "Seeds the order of prompts, sampling and new weights.", ge=0, lt=2**32)
    full_determinism_enable: bool = option(False, "Use only deterministic kernels, which are slower.")
    enable_ema: bool = option(False, "Keep a moving average of the actor's weights, and export that.")
    ema_beta: float = option(0.992, "Decay of the moving average per update.", ge=0, lt=1)
    agent_func_path: Location | None = option(None, "A Python file with a multi-turn agent. Overrides other rewards.")
    colocate_actor_ref: bool = option(False, "The actor and the reference share devices.")
    colocate_critic_reward: bool = option(False, "The critic and the reward model share devices.")
    colocate_all: bool = option(False, "All roles share devices. In async mode the rollout engines stay apart.")
    async_enable: bool = option(False, "Let generation run ahead of training.")
    async_queue_size: int = option(1, "In async mode, the default of train.max_staleness.", ge=1)
    max_staleness: int | None = option(
        None,
        "Steps that a sample may lag behind training, in async mode or a live run. Left out in a live run: any number.",
        ge=0,
    )
    partial_rollout_enable: bool = option(False, "In async mode, send new weights while responses are in flight.")
    allow_collapse: bool = option(False, "Only warn when the model collapses. Left out: the run ends with an error.")
    no_streaming: bool = option(False, "Score a step's samples only once all of them are generated.")


class AgentOptions(Section):
    """Agents' episodes: their limits, and what is trained."""

    max_turns: int = option(32, "Most responses in one episode.", ge=1)
    timeout: float = option(600.0, "Seconds that one episode may take.", gt=0)
    workers: int = option(1, "Processes that run the agent file.", ge=1)
    keep_sampled_turns: bool = option(
        False,
        "Keep an agent's earlier thoughts and tool calls as they were sampled, even where the chat template would "
        "rewrite them. The episode then stays one sequence.",
    )
    failure_reward: float | None = option(
        None, "The reward of an episode whose agent raises after a reply. Left out: the episode is dropped."
    )
    ignore_temperature: bool = option(
        False, "Sample at the run's temperature, top-p and top-k, or the evaluation's, whatever the agent asks for."
    )


class EvalOptions(Section):
    """Evaluation, with the run's own rewards or loss."""

    dataset: Locations | None = option(None, "Rows to evaluate on, with the columns of the training data.")
    split: str | None = option(
        None, "The split to take from a data set that has several. Left out: test, or else validation."
    )
    steps: Interval | None = option(
        None,
        "Also evaluate every N steps. -1 is never. "
        f"Left out: before and after training, and in {OFFLINE_IN_WORDS} after each epoch too.",
    )
    n_samples_per_prompt: int = option(4, "Responses to each prompt: the n of pass@n.", ge=1)
    temperature: float = option(0.6, "Sampling temperature. 0 is greedy.", ge=0)

    @property
    def never(self) -> bool:
        """Whether all evaluations are turned off."""
        return self.steps == -1

    @property
    def interval(self) -> int:
        """Steps between evaluations, or 0 if none are asked for."""
        return max(self.steps or 0, 0)
