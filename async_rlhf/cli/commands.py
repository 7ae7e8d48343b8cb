"""The table of commands: what each is for, and what it takes. `--help` and the reference page are made from it."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from fnmatch import fnmatch

from async_rlhf.options.commands import OFFLINE
from async_rlhf.options.tree import OPTIONS, Option


@dataclass(frozen=True)
class Command:
    """One subcommand, as its user sees it. Its code is the module of the same name in this package."""

    summary: str  # its line in the list of commands
    arguments: str
    description: str
    example: str
    flags: Mapping[str, str] = field(default_factory=dict)  # those that are no options of a run, with their help
    common: str = ""  # the options of a run that its short help shows
    takes: str = ""  # patterns for all the options of a run that apply to it; a leading ! excludes
    algorithm: str = "rl"

    @property
    def options(self) -> list[Option]:
        """The options of a run that apply to it."""

        def applies(name: str) -> bool:
            matches = [each for each in self.takes.split() if fnmatch(name, each.removeprefix("!"))]
            return bool(matches) and not matches[-1].startswith("!")

        return [option for name, option in OPTIONS.items() if self.algorithm in option.scope and applies(name)]

    def has_flag(self, flag: str) -> bool:
        return any(usage.split()[0] == flag for usage in self.flags)


_RUN = "[--recipe NAME] [--config FILE] [OPTIONS]"
_FILES = {
    "--recipe NAME": "Start from a recipe that `async-rlhf recipes` lists.",
    "--config FILE": "Read options from a YAML file. Flags override it.",
}
_TRAINING = _FILES | {"--dry-run": "Check the options and print the plan, without Ray, downloads or a GPU."}
_RESULTS = "ds.lora.rank eval.dataset ckpt.output_dir ckpt.load_enable"


def _offline(name: str, summary: str, description: str, rows: str, common: str) -> Command:
    return Command(
        summary,
        _RUN,
        description,
        f"--model.model_name_or_path MODEL --data.dataset {rows} --ckpt.output_dir runs/{name}",
        _TRAINING,
        f"actor.model_name_or_path data.prompt_dataset {common} train.batch_size train.max_epochs actor.adam.lr "
        + _RESULTS,
        takes="*",
        algorithm=name,
    )


COMMANDS = {
    "train": Command(
        "train a model against a reward, with PPO or the GRPO family",
        _RUN,
        "Trains a model with reinforcement learning. A run needs a model, prompts and a reward.",
        "--actor.model_name_or_path MODEL --data.prompt_dataset prompts.jsonl --reward.remote_url reward.py",
        _TRAINING,
        "actor.model_name_or_path data.prompt_dataset data.input_key data.label_key data.apply_chat_template "
        "reward.remote_url reward.checker reward.model_name_or_path algo.advantage.estimator rollout.batch_size "
        f"rollout.n_samples_per_prompt rollout.max_new_tokens actor.adam.lr {_RESULTS}",
        takes="* !serve.* !live.*",
    ),
    "sft": _offline(
        "sft",
        "fine-tune a model on responses, chats or text",
        "Fine-tunes a language model on responses, chats or plain text.",
        "chats.jsonl",
        "data.input_key data.output_key data.apply_chat_template",
    ),
    "rm": _offline(
        "rm",
        "train a reward model on pairs",
        "Trains a reward model on pairs of a chosen and a rejected response.",
        "pairs.jsonl",
        "data.chosen_key data.rejected_key",
    ),
    "dpo": _offline(
        "dpo",
        "train a model on pairs, with DPO",
        "Fine-tunes a language model on pairs of a chosen and a rejected response, with DPO.",
        "pairs.jsonl",
        "data.chosen_key data.rejected_key model.beta",
    ),
    "kto": _offline(
        "kto",
        "train a model on thumbs up and down, with KTO",
        "Fine-tunes a language model on single replies that are labelled good or bad, with KTO.",
        "thumbs.jsonl",
        "data.input_key data.output_key data.label_key model.beta",
    ),
    "preview": Command(
        "show the first rows as a run would see them",
        f"train|{'|'.join(OFFLINE)} [--rows N] [OPTIONS]",
        "Shows the first rows as that command would see them with these options: the rendering, which tokens are "
        "trained, the lengths, and what each column is used for. It reads and checks all rows, but loads no weights, "
        "needs no reward and writes nothing.",
        "sft --model.model_name_or_path MODEL --data.dataset chats.jsonl",
        {"--rows N": "How many rows to show. Default: 3"},
    ),
    "eval": Command(
        "score a model, an adapter or a checkpoint",
        _RUN,
        "Scores the replies of a model, an adapter, a checkpoint or a run's folder with a reward. It ignores options "
        "that concern only training, so a run's own options score its result as the run would. The scores go to "
        "--ckpt.output_dir, or to a new folder in it if that is in use.",
        "--config runs/first/run.yaml --actor.model_name_or_path runs/first",
        _FILES,
        "actor.model_name_or_path eval.dataset data.label_key reward.remote_url reward.checker "
        "reward.model_name_or_path eval.n_samples_per_prompt eval.temperature ckpt.output_dir",
        takes="actor.model_name_or_path data.* !data.prompt_* !data.no_shuffle !data.flush_timeout reward.* "
        "!reward.clip_range !reward.overlong_* !reward.stop_* rollout.* !rollout.n_samples_per_prompt teacher.* "
        "!rollout.temperature !rollout.sync_bucket_mb "
        "!teacher.coef agent.* train.agent_func_path train.seed eval.* !eval.steps ckpt.output_dir cluster.* "
        "ds.param_dtype vllm.* environments",
    ),
    "export": Command(
        "turn a run into a model, and upload it",
        "FOLDER [OUT] [OPTIONS]",
        "Turns FOLDER, which is a checkpoint, an adapter or a run's folder, into a model in OUT that from_pretrained "
        "loads, with a model card and any adapter. It runs on the CPU, and needs memory for the model in float32. "
        "Without OUT, --push-to-hub uploads a model that is exported already.",
        "runs/first/checkpoints/global_step10 my-model",
        {
            "--dtype fp32|bf16|fp16": "Round the weights, but not those that a 16-bit original stores in float32.",
            "--base MODEL": "The model that it was trained from, if that has moved, or its name on the hub.",
            "--adapter-only": "Write the LoRA adapter alone, without a merged copy of the model.",
            "--push-to-hub NAME": "Upload it to this private repository, with HF_TOKEN or the saved login.",
            "--public": "Make a new repository public, or allow one that is.",
            "--overwrite": "Replace a model that is in OUT, or in the repository.",
        },
    ),
    "report": Command(
        "write a run's report, or a comparison of runs, as one HTML page",
        "RUN [RUN ...] [--output FILE]",
        "Writes report.html into RUN, which is the output folder of a run that has ended or is in progress. Given "
        "several runs, it writes comparison.html into the current folder, and scores them against the first.",
        "runs/first runs/second",
        {"--output FILE": "Write this .html file instead. A live run's prompts and replies are then left out."},
    ),
    "serve": Command(
        "serve a model with OpenAI's API, alone or while it learns",
        _RUN,
        "Answers OpenAI's Chat Completions and Completions. Clients need the key in ASYNC_RLHF_API_KEY. Given only a "
        "model, an adapter, a checkpoint or a run's folder, it serves that. Given prompts, it also trains as `train` "
        "does, and answers with the latest weights. With --live.enable it learns from its users' ratings.",
        "--actor.model_name_or_path runs/first",
        _FILES,
        "actor.model_name_or_path serve.host serve.port serve.tinker data.max_len rollout.max_new_tokens "
        "rollout.engine "
        "vllm.num_engines live.enable",
        takes="*",
    ),
    "serve-rm": Command(
        "serve a reward model over HTTP",
        "--reward.model_name_or_path MODEL [OPTIONS]",
        "Answers POST /get_reward as --reward.remote_url expects, on one device and without Ray.",
        "--reward.model_name_or_path runs/rm --reward.normalize_enable",
        {
            "--config FILE": _FILES["--config FILE"],
            "--host ADDRESS": "The default is 127.0.0.1. Any but loopback needs a key in ASYNC_RLHF_REWARD_KEY.",
            "--port N": "The port. 0 picks a free one. Default: 5000",
            "--batch_size N": "Most texts that are scored together. Default: 256",
        },
        "reward.model_name_or_path reward.normalize_enable reward.class_label",
        takes="reward.model_name_or_path reward.normalize_enable reward.class_label data.max_len data.truncate "
        "data.disable_fast_tokenizer ds.param_dtype ds.value_head_prefix ds.experts_implementation "
        "rollout.max_tokens_per_gpu cluster.device cluster.cpu_dtype",
    ),
    "recipes": Command(
        "list the recipes, or print one",
        "[NAME]",
        "Lists the recipes that --recipe takes. Given a name, it prints that recipe as YAML to edit for --config.",
        "sentiment > mine.yaml",
    ),
    "doctor": Command(
        "check this machine or cluster",
        _RUN,
        "Tries each path that a run would take on this machine or cluster, on a tiny model, and compares the results "
        "with plain transformers. It prints a line for each check, and downloads nothing. It needs no options. Given "
        "those of a run, it checks that run's layout, engine, precision and storage.",
        "--recipe ppo-8b",
        _FILES,
        "cluster.address cluster.device cluster.call_timeout ckpt.output_dir",
        takes="cluster.* ckpt.output_dir ckpt.path *.num_nodes *.num_gpus_per_node train.colocate_* train.compile "
        "train.async_enable actor.no_routing_replay rollout.engine ds.* vllm.* !vllm.engine_kwargs",
    ),
}
