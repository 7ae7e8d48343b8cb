"""The checks for combinations of options that cannot work. None of them looks at the machine or at files."""

import math
from collections.abc import Iterator
from operator import attrgetter
from urllib.parse import urlsplit

from async_rlhf.config.vllm_arguments import refused_arguments
from async_rlhf.errors import OptionsError
from async_rlhf.options.base import HIDDEN, URL_OPTIONS, VARIABLE, Support
from async_rlhf.options.commands import command_of
from async_rlhf.options.learning import GROUP_ESTIMATORS
from async_rlhf.options.tree import KINDS, OPTIONS, Options
from async_rlhf.placement.groups import arrange, check_inline, smallest_actor


def find_conflicts(options: Options) -> list[str]:
    if foreign := list(_foreign(options)):
        return foreign
    checks = (
        _unavailable,
        _sampling,
        _teacher,
        _correction,
        _asynchrony,
        _kind,
        _placement,
        _four_bits,
        _data,
        _rewards,
        refused_arguments,
    )
    return [problem for check in checks for problem in check(options)]


def _foreign(options: Options) -> Iterator[str]:
    for name, option in OPTIONS.items():
        if options.algo.name not in option.scope and option.is_changed(options):
            owners = " and ".join(map(command_of, option.scope))
            yield f"--{name} is an option of {owners}, and not of {command_of(options.algo.name)}. Leave it out."


def _unavailable(options: Options) -> Iterator[str]:
    for name, option in OPTIONS.items():
        if option.support is Support.NOT_BUILT and option.is_changed(options):
            yield f"--{name}: {option.doc.rstrip('.')} is not built yet. Leave the option out."
        value = option.value(options)
        if name.endswith(URL_OPTIONS) and value and (f"://{HIDDEN}@" in value or f"?{HIDDEN}" in value):
            yield f"--{name} was saved with {HIDDEN} in place of its credentials. Give the full URL with --{name}."


def _sampling(options: Options) -> Iterator[str]:
    rollout, estimator = options.rollout, options.algo.advantage.estimator
    if rollout.temperature == 0:
        yield (
            "--rollout.temperature must be above 0, because greedy responses have no probabilities to learn from. "
            "--eval.temperature may be 0."
        )
    elif rollout.temperature < 1e-4:
        yield (
            f"--rollout.temperature {rollout.temperature:g} is as good as greedy, which leaves no probabilities to "
            "learn from. Set it to 0.0001 or more."
        )
    if rollout.top_k == 1:
        yield "--rollout.top_k 1 is greedy, which leaves no probabilities to learn from. Raise it, or leave it out."
    if rollout.n_samples_per_prompt == 1:
        if estimator in GROUP_ESTIMATORS:
            yield options.kind.lack_of_groups(estimator)
        elif estimator == "flash_reinforce" and rollout.batch_size == 1:
            yield (
                "--algo.advantage.estimator flash_reinforce compares the samples of a step, so with one sample "
                "every advantage is 0. Set --rollout.batch_size to 2 or more."
            )
        if options.algo.dynamic_filtering_enable:
            yield (
                "--algo.dynamic_filtering_enable judges a prompt by several responses. "
                "Set --rollout.n_samples_per_prompt to 2 or more."
            )
    if rollout.max_new_tokens is not None and rollout.max_new_tokens >= options.data.max_len:
        yield (
            f"--rollout.max_new_tokens {rollout.max_new_tokens} leaves no room for a prompt within "
            f"--data.max_len {options.data.max_len}, which counts both. Raise --data.max_len."
        )


def _teacher(options: Options) -> Iterator[str]:
    if options.algo.advantage.estimator == "none" and not options.teacher.model_name_or_path:
        yield "--algo.advantage.estimator none learns from a teacher alone. Give --teacher.model_name_or_path."


def _correction(options: Options) -> Iterator[str]:
    advantage, flag = options.algo.advantage, "--algo.advantage.is_correction_"
    if options.algo.score_centering and options.actor.policy_loss_type == "gspo":
        yield "--algo.score_centering needs a loss for each token, and gspo has one for each sample. Leave out one."
    if options.gates_in_place_of_clip and advantage.is_correction_level == "seq":
        yield f"--algo.score_centering needs a gate for each token, and {flag}level is seq. Leave out one."
    if advantage.is_correction_level == "off" and not options.gates_in_place_of_clip:
        return
    by_ratio = advantage.is_correction_gating == "ratio"
    if advantage.is_correction_mode == "clip" and (advantage.is_correction_level == "seq" or not by_ratio):
        yield f"{flag}mode clip needs {flag}level token and {flag}gating ratio. The other forms can only mask."
    if not by_ratio and advantage.is_correction_threshold[0] > 0:
        yield (
            f"{flag}gating {advantage.is_correction_gating} is 0 where the policies agree, so a lower bound would "
            f"drop the best tokens. Give {flag}threshold one value, the upper bound."
        )


def _asynchrony(options: Options) -> Iterator[str]:
    if options.train.partial_rollout_enable and not options.train.async_enable:
        yield "--train.partial_rollout_enable needs --train.async_enable."


def _kind(options: Options) -> Iterator[str]:
    asked = [f"--{kind.switch}" for kind in KINDS if kind.is_asked_for(attrgetter(kind.switch)(options))]
    if len(asked) > 1:
        yield f"{' and '.join(asked)} ask for different kinds of run. Leave one of them out."
    yield from options.kind.conflicts()


def _placement(options: Options) -> Iterator[str]:
    if options.rollout.engine == "transformers" and options.vllm.tensor_parallel_size > 1:
        yield "--rollout.engine transformers has no tensor parallelism. Leave out --vllm.tensor_parallel_size."
    try:
        if options.cluster.address == "inline":
            check_inline(options)
        arrange(options, smallest_actor(options))
    except OptionsError as error:
        yield str(error)


def _four_bits(options: Options) -> Iterator[str]:
    if options.ds.load_in_4bit and not options.uses_lora:
        yield "--ds.load_in_4bit freezes the weights, so only an adapter can learn. Set --ds.lora.rank, as to 16."
    if options.ds.load_in_4bit and options.ds.tensor_parallel_size > 1:
        yield (
            "--ds.tensor_parallel_size cannot split the packed weights of --ds.load_in_4bit. Leave it out: the model "
            "is sharded over all ranks without it."
        )
    if options.ds.load_in_4bit and options.ds.expert_parallel_size > 1:
        yield (
            "--ds.expert_parallel_size cannot split the experts of --ds.load_in_4bit, which packs all of a layer's "
            "into one weight. Leave out either: the model is sharded over all ranks without them."
        )


def _data(options: Options) -> Iterator[str]:
    data = options.data
    if data.input_template is not None and not any(slot in data.input_template for slot in ("{}", "{0}")):
        yield "--data.input_template has no {} to mark where the prompt goes."
    if data.tokenizer_chat_template and "{{" not in data.tokenizer_chat_template:
        yield '--data.tokenizer_chat_template takes the text of a template. For a file, write "$(cat FILE)".'
    if data.chosen_key == data.rejected_key:
        yield "--data.chosen_key and --data.rejected_key name the same column, so no pair would differ."
    if options.model.pretrain_mode_enable and (data.multiturn or data.apply_chat_template):
        flag = "--data.multiturn" if data.multiturn else "--data.apply_chat_template"
        yield f"--model.pretrain_mode_enable trains on plain text, which rules out {flag}. Leave out one of them."
    if data.prompt_probs is None:
        return
    try:
        weights = [float(weight) for weight in data.prompt_probs.split(",")]
    except ValueError:
        weights = []
    if min(weights, default=-1) < 0 or not 0 < sum(weights) < math.inf:
        yield "--data.prompt_probs must be weights between commas, as in 0.7,0.3: none negative and not all 0."
    elif len(weights) != (count := len(data.prompt_dataset.split(",")) if data.prompt_dataset else 0):
        yield f"--data.prompt_probs needs one weight per entry of --data.prompt_dataset: {count}, not {len(weights)}."


def _rewards(options: Options) -> Iterator[str]:
    reward = options.reward
    for number, entry in enumerate(reward.remotes, 1):
        if entry not in reward.files and not (entry in reward.urls and (VARIABLE.search(entry) or _has_host(entry))):
            yield f"Entry {number} of --reward.remote_url is neither a .py file nor a valid http:// or https:// URL."
    if reward.model_name_or_path is None:
        if reward.class_label is not None:
            yield "--reward.class_label names a label of a classifier. Give that with --reward.model_name_or_path."
        if "model" in reward.weights:
            yield "--reward.weights names the grader `model`, which needs --reward.model_name_or_path."
    if reward.weights and not any(reward.weights.values()):
        yield "--reward.weights are all 0, so there would be nothing to learn."
    budget = options.rollout.max_new_tokens or options.data.max_len
    if reward.overlong_buffer_len is not None and reward.overlong_buffer_len > budget:
        limit = "--rollout.max_new_tokens" if options.rollout.max_new_tokens else "--data.max_len"
        yield f"--reward.overlong_buffer_len {reward.overlong_buffer_len:g} must not exceed {limit} {budget}."


def _has_host(url: str) -> bool:
    try:
        parts = urlsplit(url)
        return bool(parts.hostname) and parts.port != 0
    except ValueError:
        return False
