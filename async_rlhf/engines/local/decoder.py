"""The engine's blocking half: the model, its weights and its batch. One thread at a time uses it."""

from collections.abc import Callable, Iterable, Mapping
from contextlib import ExitStack

import torch
from torch import Tensor
from transformers import PreTrainedModel

from async_rlhf.config import Config
from async_rlhf.engines.factors import FactorReader, LowRank
from async_rlhf.engines.local.adapters import DeviceAdapter
from async_rlhf.engines.local.choice import choose_runner, vocabulary_size
from async_rlhf.engines.local.experts import prepare_recording
from async_rlhf.engines.local.jobs import Job, reject
from async_rlhf.engines.local.narrowed_lora import narrow_lora
from async_rlhf.engines.local.packed_layers import Packed, pack_weights
from async_rlhf.engines.local.pixels import PixelSupply
from async_rlhf.engines.local.runners import PlainRunner
from async_rlhf.engines.local.scheduler import Scheduler
from async_rlhf.engines.local.switch import decoding
from async_rlhf.engines.partial_completion import CompletionFactory, PartialCompletion
from async_rlhf.errors import WorkerError, WorkerLostError
from async_rlhf.models.compute.fused import use_fused_layers
from async_rlhf.models.compute.kernels import use_fast_kernels
from async_rlhf.models.compute.offloading import Offloader
from async_rlhf.models.device import Device
from async_rlhf.models.io.formats import ModelFiles
from async_rlhf.models.io.loading import load_policy, named_blocks
from async_rlhf.models.io.nf4 import unpack_for_good
from async_rlhf.models.io.ties import untie_head
from async_rlhf.models.io.weights import Part, in_part
from async_rlhf.models.openmp import releasing_team
from async_rlhf.models.parallel.ranks import Ranks
from async_rlhf.models.vision.images import Vision
from async_rlhf.placement.budget import token_budget
from async_rlhf.placement.machine import free_memory
from async_rlhf.text.tokenizer import load_tokenizer, stop_token_ids
from async_rlhf.types import Images
from async_rlhf.weight_sync.snapshot import Snapshot

Weights = Iterable[tuple[str, Tensor]]
Inspect = Callable[[str, Tensor], None]

CPU_CACHE_BYTES = 4 << 30


class BatchDecoder:
    """Holds the model, and decodes a batch of jobs with it, a step at a time.

    It is *awake* while it has jobs. The model is back in its own state before the last job is answered.

    While idle it holds on to the packed weights, and after an episode's turn also to the kept turns. Both come from the
    weights as they were, so `load` and `vacate` free them.
    """

    def __init__(self, config: Config, device: Device, model: PreTrainedModel | None) -> None:
        files = ModelFiles.read(config, "actor")
        self.version = 0
        self._device = device
        self._offloads = model is None and device.is_gpu and config.ds.enable_sleep
        self._model = _load_model(files, config, device) if model is None else model
        self._offloader = Offloader(self._model, device.torch)
        self._layers = dict(self._model.named_modules())  # now, since the ranks wrap them while they train
        self._reader = FactorReader(self._model, device.compute_dtype, 2 * config.ds.lora.max_active)
        self._load_failure: str | None = None
        self._awake: ExitStack | None = None
        self._packed: Packed | None = None
        self._expects_turns = False
        self._cache_bytes = 0
        self._vision = vision = Vision.of(self._model, files, config, trained=True)
        if vision:
            with decoding(self._model, PlainRunner.attention), torch.no_grad(), device.autocast():
                vision.survey()
        if model is None and config.replays_routing:
            prepare_recording(self._model, device)
        runner = choose_runner(self._model, device, vision)
        self._attention = runner.attention
        tokenizer = load_tokenizer(files.path, config)
        self._pixels = PixelSupply(vision)
        self.factory = CompletionFactory(
            tokenizer,
            stop_token_ids(files.path, tokenizer),
            vocabulary_size(self._model),
            files.context_length,
            vision.processor if vision else None,
            config.data.max_images_per_prompt,
        )
        self._scheduler = Scheduler(
            runner,
            tokenizer,
            self.factory,
            self._pixels,
            max_rows=config.rollout.max_sequences,
            max_prefill=token_budget(config, device.is_gpu, scoring=True),
        )

    @property
    def busy(self) -> bool:
        return bool(self._scheduler.jobs)

    @releasing_team()
    def measure(self, images: Images) -> None:
        """Have the processor work out the images' tokens, which `add` checks. Any thread may call this."""
        if self._vision:
            for each in images:
                self._vision.processor.expansion(each.image.size)

    @releasing_team()
    def read_adapter(self, snapshot: Snapshot) -> DeviceAdapter:
        """Read a snapshot to the device. Any thread may call this."""
        factors, device = self._reader.read(snapshot), self._device.torch
        return DeviceAdapter(
            {self._layers[name]: LowRank(a.to(device), b.to(device)) for name, (a, b) in factors.items()}
        )

    def close(self) -> None:
        self.fail(WorkerError("The engine was closed while it was generating."))
        self._pixels.close()

    def add(self, job: Job) -> None:
        try:
            self._scheduler.add(job)
        except Exception as error:
            reject(job.future, error)

    def step(self) -> None:
        """Advance every job by a token, and answer those that have ended."""
        try:
            self._advance()
        except BaseException as error:
            if len(_cohorts(self._scheduler.jobs)) > 1:
                self._fail_offenders(error)
            else:
                self.fail(error)

    def fail(self, error: BaseException) -> None:
        self._release()
        self._end(dict.fromkeys(self._scheduler.remove(list(self._scheduler.jobs)), error))

    def _advance(self) -> None:
        self._answer()
        if self.busy:
            self._wake()
            self._end(self._scheduler.oversized(self._cache_bytes))
        if self.busy:
            with torch.inference_mode(), self._device.autocast():
                self._scheduler.step(self.version, self._cache_bytes)
            self._end(self._scheduler.failed())
            self._answer()

    def _fail_offenders(self, error: BaseException) -> None:
        """After a step has failed, find the jobs at fault: each of the `_cohorts` is tried alone."""
        scheduler = self._scheduler
        scheduler.suspend()
        jobs = scheduler.remove(list(scheduler.jobs))
        cohorts = _cohorts(jobs)
        failures: dict[Job, BaseException] = {}
        for cohort in cohorts:
            scheduler.put_back({job: jobs[job] for job in cohort})
            try:
                self._wake()
                self._step_alone([row for job in cohort for row in jobs[job]])
            except BaseException as own:
                failures |= dict.fromkeys(cohort, own)
            scheduler.remove([job for job in cohort if job in scheduler.jobs])
        if not failures:  # it was their size together, as when memory runs out
            suspects = [cohort for cohort in cohorts if cohort[0].request.interactive] or cohorts
            largest = max(suspects, key=lambda cohort: sum(len(row.tokens) for job in cohort for row in jobs[job]))
            failures = dict.fromkeys(largest, error)
        scheduler.put_back({job: rows for job, rows in jobs.items() if job not in failures})
        self._end(failures)

    def _step_alone(self, rows: list[PartialCompletion]) -> None:
        """Step until one of the rows has another token. That takes several steps if it waits for slices or images."""
        before = sum(row.generated for row in rows)
        while any(not row.finish_reason for row in rows) and sum(row.generated for row in rows) == before:
            with torch.inference_mode(), self._device.autocast():
                self._scheduler.step(self.version, self._cache_bytes)
            for error in self._scheduler.failed().values():
                raise error

    def _end(self, failures: Mapping[Job, BaseException]) -> None:
        if not self.busy:
            self._rest()
        for job, error in failures.items():
            reject(job.future, error)

    def load(self, weights: Weights | None, version: int, inspect: Inspect | None, part: Part = "all") -> None:
        self._release()
        try:
            self._offloader.weights_changed()
            wanted = in_part(self._model, part)
            state = {name: tensor for name, tensor in self._model.state_dict().items() if wanted(name)}
            names = list(state) if weights is None else _copy(weights, state)
            if self._vision and weights is not None and part != "text":
                self._vision.forget()
                self._scheduler.suspend()  # so that waiting prompts have their images prepared again
            if inspect:
                for name in names:
                    inspect(name, state[name])
        except BaseException as error:
            self._load_failure = str(error)
            raise
        self._load_failure = None
        self.version = version

    def vacate(self) -> None:
        self._release()
        if self._offloads:
            self._offloader.offload()
        self._device.empty_cache()

    def _answer(self) -> None:
        ended = self._scheduler.collect()
        self._expects_turns |= any(job.request.episode is not None for job in ended)
        if not self.busy:
            self._rest()
        for job, completions in ended.items():
            job.future.set_result(completions)

    def _wake(self) -> None:
        if self._load_failure is not None:
            # Its weights are half loaded, maybe because another engine died, and a restart cures that.
            raise WorkerLostError(
                f"The engine cannot generate until new weights load. The last load: {self._load_failure}"
            )
        if self._awake is None:
            self._offloader.restore()
            self._cache_bytes = _cache_budget(self._device, self._scheduler.kept_bytes)
            dtype = self._device.compute_dtype
            if self._packed is None and self._device.is_gpu:
                self._packed = narrow_lora(self._model, dtype)
            elif self._packed is None:
                self._packed = pack_weights(self._model, dtype) if _has_room_to_pack(self._model) else {}
            awake = ExitStack()
            awake.enter_context(decoding(self._model, self._attention, self._packed))
            if self._vision:
                awake.enter_context(self._vision.holding_still())
            self._awake = awake

    def _rest(self) -> None:
        self._pixels.order(())
        if self._awake is not None:
            self._awake.close()
            self._awake = None
        if not self._expects_turns:
            self._scheduler.suspend()

    def _release(self) -> None:
        self._expects_turns, self._packed = False, None
        self._rest()


def _cohorts(jobs: Iterable[Job]) -> list[list[Job]]:
    """The jobs that fail together: each caller's alone, and the rollouts of each adapter."""
    cohorts: dict[object, list[Job]] = {}
    for job in sorted(jobs, key=lambda job: not job.request.interactive):
        cohorts.setdefault(job if job.request.interactive else job.request.adapter_key, []).append(job)
    return list(cohorts.values())


def _load_model(files: ModelFiles, config: Config, device: Device) -> PreTrainedModel:
    # An engine holds every block, even in the process of one of the actor's ranks.
    model = load_policy(files, config, Ranks(device, config, alone=True), device.compute_dtype)
    unpack_for_good(model, device.compute_dtype)  # it is sent weights with the adapter merged in
    if files.unties_head:
        untie_head(model)
    use_fast_kernels(model, products=not device.is_gpu)
    if not config.train.compile:  # as in the actor, so that both round alike
        for _, block in named_blocks(model):
            use_fused_layers(block)
    return torch.nn.Module.to(model.requires_grad_(False), device.torch)


def _has_room_to_pack(model: PreTrainedModel) -> bool:
    return sum(parameter.nbytes for parameter in model.parameters()) < free_memory() // 4


def _cache_budget(device: Device, kept: int) -> int:
    """The bytes that the cache may take. Those that are `kept` are part of the budget, so they count as free."""
    if not device.is_gpu:
        return min((free_memory() + kept) // 4, CPU_CACHE_BYTES)
    free, _ = torch.cuda.mem_get_info(device.torch)
    return (free + kept + torch.cuda.memory_reserved(device.torch) - torch.cuda.memory_allocated(device.torch)) // 2


def _copy(weights: Weights, state: dict[str, Tensor]) -> list[str]:
    """Copy weights into the model. All are read even if some do not fit, since the sender may be in a collective."""
    names, problems = [], []
    for name, tensor in weights:
        names.append(name)
        if name not in state:
            problems.append(f"{name} is unknown")
        elif tensor.shape != state[name].shape:
            problems.append(f"{name} has shape {list(tensor.shape)} instead of {list(state[name].shape)}")
        else:
            state[name].copy_(tensor.detach())
    problems += [f"{name} is missing" for name in sorted(state.keys() - names)]
    if problems:
        more = f"; and {len(problems) - 5} more" if len(problems) > 5 else ""
        raise WorkerError(f"The new weights do not fit the engine's model: {'; '.join(problems[:5])}{more}.")
    return names
