"""Options that decide how a run is carried out: back ends, the cluster, checkpoints and logs."""

import math
from typing import Any, Literal

from pydantic import SecretStr, field_validator

from async_rlhf.options.base import (
    Interval,
    JsonObject,
    Limit,
    Location,
    Section,
    option,
    translated,
    without_effect,
)


class LoraOptions(Section):
    """Training adapters instead of all weights."""

    rank: int = translated(0, "Train LoRA adapters of this rank, through peft. 0 trains all weights.", ge=0)
    alpha: int = translated(16, "Adapters are scaled by alpha / rank.", ge=1)
    dropout: float = translated(0.0, "Dropout on the adapters' input.", ge=0, lt=1)
    target_modules: Literal["all-linear"] | tuple[str, ...] = translated(
        "all-linear", "Layers that get adapters: names, lm_head, all-attention, all-mlp or all-linear."
    )
    text_only: bool = option(False, "Adapt no tower, fused experts or embedding of the actor. A pool never does.")
    max_rank: int = option(128, "The largest rank of a pool's policies. vLLM reserves memory for it.", ge=1, le=512)
    max_active: int = option(8, "Adapters of a pool that one engine holds, and decodes together.", ge=1, le=256)

    @field_validator("target_modules", mode="before")
    @classmethod
    def _read_names(cls, value: Any) -> Any:
        words = value if isinstance(value, list | tuple) else [value]
        names = tuple(name for word in words for name in str(word).replace(",", " ").split())
        return "all-linear" if names in ((), ("all-linear",)) else names


class DsOptions(Section):
    """The training back end. The names are DeepSpeed's, and FSDP2 does the work."""

    zero_stage: int | None = translated(
        None,
        "3, the default, frees gathered weights after a forward pass. 0 to 2 keep them. State is always sharded.",
        ge=0,
        le=3,
    )
    param_dtype: Literal["bf16", "fp16"] = translated(
        "bf16", "Compute type on GPUs, over float32 master weights. fp16 scales the loss."
    )
    tensor_parallel_size: int = translated(1, "Devices that split each layer between them.", ge=1)
    expert_parallel_size: int = option(1, "Devices that split each layer's experts between them.", ge=1)
    ring_attn_size: int = translated(1, "Devices that split each sequence between them.")
    adam_offload: bool = translated(False, "Keep optimizer state in host memory.")
    enable_sleep: bool = translated(False, "Keep a role in host memory while another uses its devices.")
    lora: LoraOptions = LoraOptions()
    value_head_prefix: str = option("score", "Name of the linear head of a critic or an OpenRLHF reward model.")
    experts_implementation: Literal["eager", "batched_mm", "grouped_mm", "deepgemm"] | None = option(
        None, "How a mixture of experts is computed. Left out: transformers chooses."
    )
    attn_implementation: str | None = without_effect(None, "The attention kernel is chosen by device.")
    packing_samples: bool = without_effect(False, "Samples are always packed.")
    ring_attn_head_stride: int = without_effect(1, "Sequences are split by an all-to-all of heads, not by a ring.")
    use_liger_kernel: bool = without_effect(False, "The output head is always computed in chunks.")
    grad_accum_dtype: str | None = without_effect(None, "Gradients add up in float32.")
    use_universal_ckpt: bool = without_effect(False, "Every checkpoint loads on any number of devices.")
    overlap_comm: bool = without_effect(False, "FSDP2 always overlaps communication.")
    deepcompile: bool = without_effect(False, "DeepSpeed is not used.")
    zpg: int = without_effect(1, "DeepSpeed is not used.")
    load_in_4bit: bool = option(False, "With LoRA: hold every model's frozen matrices in 4 bits (NF4).")


class VllmOptions(Section):
    """The rollout engines."""

    num_engines: int | None = option(
        None, "Engines, vLLM or transformers. Left out: as many devices as the actor.", ge=1, le=100_000
    )
    tensor_parallel_size: int = option(1, "Devices per vLLM engine.", ge=1)
    gpu_memory_utilization: float | None = option(
        None, "Share of a GPU that vLLM takes. Left out: 0.5 if it shares the GPU, else 0.85.", gt=0, le=1
    )
    enable_prefix_caching: bool = option(False, "Let vLLM reuse the cache of prompts that start alike.")
    enforce_eager: bool = option(False, "Run vLLM without CUDA graphs.")
    engine_kwargs: JsonObject = option({}, 'Further arguments of vLLM\'s engine, as in {"kv_cache_dtype": "fp8"}.')
    enable_sleep: bool = without_effect(False, "vLLM always sleeps while another role uses its devices.")
    sync_backend: str = without_effect("nccl", "The placement decides how weights travel.")
    sync_with_ray: bool = without_effect(False, "The placement decides how weights travel.")


class ClusterOptions(Section):
    """Where the workers run."""

    address: str | None = option(
        None, "A Ray cluster to join, or inline for one device in this process. Left out: RAY_ADDRESS, or a local Ray."
    )
    device: Literal["auto", "cpu", "cuda"] = option("auto", "auto takes GPUs if there are any.")
    cpu_dtype: Literal["fp32", "bf16"] = option(
        "fp32", "Compute type on CPUs. bf16 is the mixed precision of a GPU, over float32 master weights."
    )
    placement_timeout: float = option(60.0, "Seconds to wait for the devices.", gt=0)
    call_timeout: float = option(3600.0, "Seconds after which a worker that has not answered counts as hung.", gt=0)
    liveness_timeout: float = option(
        15.0, "Seconds without a sign of life after which a worker counts as frozen. Busy workers give signs.", gt=0
    )
    max_restarts: int = option(
        10, "The run ends once dead or hung workers need more restarts than this within 10 steps.", ge=0
    )


class ServeOptions(Section):
    """Where `async-rlhf serve` listens, and what it serves."""

    host: str = option("127.0.0.1", "The address to listen on. 0.0.0.0 lets other machines in.")
    port: int = option(8000, "The port. 0 picks a free one.", ge=0, le=65535)
    tinker: bool = option(False, "Also serve Tinker's API under /api/v1, whose clients train adapters on the model.")
    model_name: str | None = option(
        None, "The name by which Tinker's clients load the tokenizer. Left out: the hub name, or the folder's path."
    )


class LiveOptions(Section):
    """Learning from feedback on served replies."""

    enable: bool = option(False, "Record served replies, and train on the rated ones.")
    max_age_days: float = option(30.0, "Days after which a reply leaves the journal, and cannot be rated.", gt=0)
    max_gib: float = option(10.0, "Most GiB in the journal. Beyond that the oldest replies are deleted.", gt=0)
    unrated_reward: float | None = option(
        None, "The reward of a reply that nobody rates. Left out: it is not trained.", ge=-1e6, le=1e6
    )
    unrated_after: float = option(600.0, "Seconds after which a reply counts as unrated.", gt=0)
    corrections_per_day: int = option(100, "Most corrections that one named user may send within 24 hours.", ge=1)
    prompts_per_step: int | None = option(
        None, "Prompts of the run's own data in each step. Left out: as many samples as there are rated replies.", ge=1
    )
    kept_versions: int = option(3, "Served versions that stay on disk, besides the best and a pinned one.", ge=1)
    gate_patience: int = option(3, "Failed evaluations in a row before training returns to the served version.", ge=1)


class CkptOptions(Section):
    """The output folder and checkpoints."""

    output_dir: Location = option("./ckpt", "Folder for the final model, metrics, samples and trace.")
    path: Location | None = option(None, "Folder for checkpoints. Left out: checkpoints/ in the output folder.")
    save_steps: Interval = option(
        -1,
        "Save a checkpoint every N steps. Left out: a rolling one, on a timer. -1 saves none, even when the run fails.",
    )
    load_enable: bool = option(False, "Resume from the last checkpoint, or start afresh if there is none.")
    overwrite: bool = option(False, "Allow the run to replace another run, or a model or files that it did not write.")
    max_num: int = option(3, "Checkpoints to keep, besides the best and the rolling one.", ge=1)
    max_mem: Limit = option(math.inf, "Remove old checkpoints once they take more than this many GiB.", gt=0)
    save_hf: bool = option(False, "Export a model with each checkpoint but the rolling one. All are kept.")
    adapter_only: bool = option(False, "With LoRA, export the adapter alone, without a merged copy of the model.")
    disable_ds: bool = option(False, "Leave out the training state, so that checkpoints cannot be resumed.")
    best_metric_key: str = option(
        "",
        "The metric that picks the best checkpoint: its highest value, or the lowest of a KL or a loss. "
        "Left out: the first pass@1 by name, or else eval_teacher_kl or eval_loss. none turns this off.",
    )


class WandbOptions(Section):
    """Logging to Weights & Biases."""

    key: SecretStr | None = option(
        None, "Log to Weights & Biases with this API key, which is never saved. true uses the saved login."
    )
    org: str | None = option(None, "The W&B entity.")
    project: str = option("openrlhf_train_ppo", "The W&B project.")
    group: str | None = option(None, "The W&B group.")
    run_name: str | None = option(None, "The run's name in dashboards.")


class LoggerOptions(Section):
    """What is recorded."""

    logging_steps: int = option(1, "Report to dashboards, and to redirected output, every N steps.", ge=1)
    samples_per_step: int | None = option(
        None,
        "Samples to write to samples.jsonl, the worst and the best first, or -1 for all. Left out: the worst and the "
        "best group whole, with more groups up to 8 samples, or 0 for a stream or a live run.",
        ge=-1,
    )
    tensorboard_dir: Location | None = option(None, "Log to TensorBoard in this folder.")
    wandb: WandbOptions = WandbOptions()
