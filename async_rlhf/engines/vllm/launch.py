"""Starts vLLM with the run's options, and leaves no mark on the process that does so."""

from copy import deepcopy
from dataclasses import fields
from typing import Any

from async_rlhf.config import Config
from async_rlhf.config.vllm_arguments import check_names
from async_rlhf.engines.vllm.environment import borrowed_environment, child_environment
from async_rlhf.engines.vllm.experts import ask_for_experts
from async_rlhf.engines.vllm.likeliest import MOST_LOG_PROBS
from async_rlhf.engines.vllm.parent_watchdog import ParentWatchdog
from async_rlhf.engines.vllm.patches import Patches
from async_rlhf.engines.vllm.speculation import check_model, check_package, speculation_arguments
from async_rlhf.errors import OptionsError, WorkerError
from async_rlhf.models.device import Device
from async_rlhf.models.io.formats import ModelFiles
from async_rlhf.models.io.ties import untie_settings
from async_rlhf.placement.budget import engine_share

TRANSFER_BACKEND = "async_rlhf"
CPU_CACHE_BYTES = 1 << 30  # vLLM lets VLLM_CPU_KVCACHE_SPACE override it


def launch(config: Config, gpu: bool, colocated: bool, for_adapters: dict[str, Any]) -> Any:
    """A running `AsyncLLM`. A pool's engine has further arguments `for_adapters`. Blocking."""
    arguments = for_adapters | engine_arguments(config, gpu, colocated)
    with borrowed_environment(child_environment(config, gpu)):
        try:
            from vllm.config import WeightTransferConfig
            from vllm.engine.arg_utils import AsyncEngineArgs
            from vllm.platforms import current_platform
            from vllm.usage.usage_lib import UsageContext
            from vllm.v1.engine.async_llm import AsyncLLM
        except ImportError as error:
            raise OptionsError(
                f"vLLM cannot be imported ({error}). Install the vllm extra, or pass --rollout.engine transformers."
            ) from error
        check_names(config, [field.name for field in fields(AsyncEngineArgs)])
        check_package(config)
        if current_platform.is_cpu() == gpu or current_platform.is_unspecified():
            raise OptionsError(
                f"The installed vLLM cannot run on this machine's {'GPUs' if gpu else 'CPUs'}. "
                "Install a build for them, or pass --rollout.engine transformers."
            )
        transfer = WeightTransferConfig(backend=TRANSFER_BACKEND)
        patches = Patches(bool(for_adapters), bool(arguments.get("speculative_config")), config)
        vars(transfer).update(parent_watchdog=ParentWatchdog(), patches=patches)
        settings = None
        try:
            settings = AsyncEngineArgs(**arguments, weight_transfer_config=transfer)
            check_model(settings)
            if settings.enable_prefix_caching is None:
                # A recurrent layer's state is cached only every few hundred tokens, and takes the room of as many.
                settings.enable_prefix_caching = settings.create_model_config().attn_type == "decoder"
            if config.replays_routing:
                ask_for_experts(settings, UsageContext.LLM_CLASS)
            # The context of offline batches, for which vLLM picks the most tokens a step that the hardware is good for.
            return AsyncLLM.from_engine_args(settings, usage_context=UsageContext.LLM_CLASS)
        except OptionsError:
            raise
        except Exception as error:
            suspect = "Check --vllm.engine_kwargs. " if config.vllm.engine_kwargs else ""
            if config.replays_routing and settings and settings.aux_output_config.enabled:
                suspect += "If its kernels cannot report their experts, pass --actor.no_routing_replay. "
            if for_adapters:
                suspect += "A pool needs a model that vLLM has LoRA for, and memory for --ds.lora.max_active. "
            raise WorkerError(
                f"vLLM did not start: {error}\nThe workers' log has the details. {suspect}If memory ran short, change "
                "--vllm.gpu_memory_utilization, lower --data.max_len or raise --vllm.tensor_parallel_size."
            ) from error


def sleeps(config: Config, colocated: bool) -> bool:
    """Whether the engine may have to sleep. One with devices of its own may still have to make room for another run."""
    return colocated or config.ds.enable_sleep


def engine_arguments(config: Config, gpu: bool, colocated: bool) -> dict[str, Any]:
    options, files = config.vllm, ModelFiles.read(config, "actor")
    arguments: dict[str, Any] = {
        "model": files.base_path,
        "dtype": str(Device.detect(config, gpu).compute_dtype).removeprefix("torch."),
        "max_model_len": max_model_len(config),
        "max_num_seqs": config.rollout.max_sequences,
        "scheduling_policy": "priority",  # for interactive requests; all others keep their order of arrival
        "tensor_parallel_size": options.tensor_parallel_size,
        # Never Ray, also inside a Ray actor: the engine's GPUs are already placed.
        "distributed_executor_backend": "mp" if options.tensor_parallel_size > 1 else "uni",
        "worker_extension_cls": "async_rlhf.engines.vllm.transfer.WorkerExtension",
        "enable_prefix_caching": options.enable_prefix_caching or None,  # None: `launch` decides by the model
        "enforce_eager": options.enforce_eager or not gpu,  # compiling for a CPU takes minutes
        "logprobs_mode": "processed_logprobs",
        "generation_config": "vllm",  # a model's own sampling defaults must not leak in
        "skip_tokenizer_init": True,
        "language_model_only": True,
        "disable_log_stats": True,
        "use_tqdm_on_load": False,
    }
    if files.sees(config):
        arguments |= {
            "language_model_only": False,
            "skip_tokenizer_init": False,  # its processor needs one
            "limit_mm_per_prompt": {"image": config.data.max_images_per_prompt, "video": 0, "audio": 0},
            "mm_processor_kwargs": deepcopy(config.data.processor_kwargs),
            # The processor scales the pixels, as for the actor. vLLM's own scale knows neither the processor's defaults
            # nor our options, and 0.32 randomises it when it starts without weights.
            "mm_device_do_normalize": False,
        }
    if not files.is_as_stored:  # an adapter or a quantised checkpoint, whose plain weights only the actor has
        arguments |= {"load_format": "dummy", "hf_overrides": untied if files.unties_head else without_quantization}
    if gpu:
        arguments["gpu_memory_utilization"] = engine_share(config, colocated)
        arguments["enable_sleep_mode"] = sleeps(config, colocated)
    else:
        arguments["kv_cache_memory_bytes"] = CPU_CACHE_BYTES
    arguments |= deepcopy(options.engine_kwargs) | speculation_arguments(config)
    return arguments | {"max_logprobs": MOST_LOG_PROBS}  # only a check on requests


def without_quantization(settings: Any) -> Any:
    for part in (settings, settings.get_text_config()):
        vars(part).pop("quantization_config", None)  # some loaders ask only whether it is there
    return settings


def untied(settings: Any) -> Any:
    return untie_settings(without_quantization(settings))


def max_model_len(config: Config) -> int:
    return min(config.data.max_len, ModelFiles.read(config, "actor").context_length or config.data.max_len)
