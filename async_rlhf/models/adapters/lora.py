"""Adds LoRA to a model through peft. The model itself is changed, so it stays an ordinary transformers model."""

import math
import warnings
import weakref
import zlib
from collections import Counter
from collections.abc import Callable, Container, Iterator, Mapping
from contextlib import contextmanager
from copy import deepcopy
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from peft import LoraConfig, inject_adapter_in_model
from peft.tuners.lora import Linear as LoraLinear
from peft.tuners.lora import LoraLayer
from safetensors.torch import save_file
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from async_rlhf.config import Config
from async_rlhf.errors import OptionsError
from async_rlhf.model_files import NF4_BASE
from async_rlhf.models.adapters.stacking import (
    AdapterChanges,
    Factors,
    adapted_weight,
    as_one_adapter,
    lora_layers,
    starting_changes,
)
from async_rlhf.models.adapters.targets import target_names, unadaptable
from async_rlhf.models.adapters.token_rows import PEFT_ROWS, add_token_rows, untrained_tokens
from async_rlhf.models.io.formats import ModelFiles
from async_rlhf.models.io.names import TOKEN_ROW
from async_rlhf.models.io.nf4 import plain_shapes
from async_rlhf.models.vision.towers import tower_parameters
from async_rlhf.text.tokenizer import first_line, load_tokenizer

_NAME = "default"
# peft warns that an adapter on a tied head leaves the embedding alone, which is meant.
_TIED_WARNING = "Model has `tie_word_embeddings=True` and a tied layer"


class Gathered(NamedTuple):
    """An adapter's whole tensors, as its file needs them."""

    tensors: dict[str, Tensor]  # under peft's names. With `changes`, the whole ones and the rows, under plain names
    changes: AdapterChanges | None  # to the base, with those of the adapters that the model started from


class Adapter:
    """The LoRA layers that are trained on a frozen model. A policy's also trains its untrained chat tokens' rows."""

    def __init__(self, model: PreTrainedModel, config: Config, files: ModelFiles) -> None:
        tokens = untrained_tokens(model, load_tokenizer(files.path, config)) if model.can_generate() else {}
        targets = target_names(model, config.ds.lora.target_modules)
        self._add(model, config, files, targets, unadaptable(model) + _held_still(model, config), tokens)
        if self.unties and (not files.unties_head or isinstance(model.get_input_embeddings(), LoraLayer)):
            raise OptionsError(
                f"{files.path!r} ties its embedding to its output head, so an adapter on the embedding cannot be "
                "merged. Leave it out of --ds.lora.target_modules. `lm_head` changes the head alone."
            )

    def _add(
        self,
        model: PreTrainedModel,
        config: Config,
        files: ModelFiles,
        targets: str | list[str],
        excluded: list[str],
        tokens: Mapping[str, list[int]],
    ) -> None:
        """Put new layers into the model, and offsets on the rows of these `tokens`."""
        options, base = config.ds.lora, files.base_path
        self._model = model
        self._settings = LoraConfig(
            r=options.rank,
            lora_alpha=options.alpha,
            lora_dropout=options.dropout,
            target_modules=targets,
            exclude_modules=excluded or None,
            fan_in_fan_out=any(isinstance(module, Conv1D) for module in model.modules()),
            base_model_name_or_path=str(Path(base).absolute()) if Path(base).is_dir() else base,
            task_type="CAUSAL_LM" if model.can_generate() else None,
        )
        self._metadata = {"format": "pt"} | (NF4_BASE if files.nf4 else {})
        with torch.random.fork_rng(devices=[]), plain_shapes(model):
            torch.default_generator.manual_seed(config.train.seed)
            warnings.filterwarnings("ignore", _TIED_WARNING)
            try:
                inject_adapter_in_model(self._settings, model, _NAME)
            except ValueError as error:
                raise OptionsError(
                    f"--ds.lora.target_modules does not fit {files.path!r}: {first_line(error)}"
                ) from error
        model.eval()
        self._layers: list[Any] = [module for module in model.modules() if isinstance(module, LoraLayer)]
        for layer in self._layers:
            if type(layer) is LoraLinear and not config.train.compile:
                # A cycle would keep a deleted policy on the device until the next collection of garbage.
                layer.forward = partial(_adapted_product, weakref.proxy(layer))  # type: ignore[method-assign]
        for parameter in model.parameters():
            if parameter.requires_grad:  # master weights, beside a frozen model in the compute dtype
                parameter.data = parameter.data.float()
        self._rows = add_token_rows(model, tokens) if tokens else []

    @property
    def unties(self) -> bool:
        """Whether it changes one of two tied layers alone, so that the merged model has two weights for them."""
        return not tied_weights(self._model).isdisjoint(id(adapted_weight(layer)) for layer in self._layers)

    @contextmanager
    def switched_off(self) -> Iterator[None]:
        self._switch(on=False)
        try:
            yield
        finally:
            self._switch(on=True)

    def _switch(self, *, on: bool) -> None:
        # peft's own switch also flips requires_grad, which FSDP must not see change.
        for layer in self._layers:
            layer.set_scale(_NAME, int(on))
        for rows in self._rows:
            rows.enabled = on

    @contextmanager
    def dropping_out(self, seed: int, device: torch.device) -> Iterator[None]:
        dropouts = nn.ModuleList(layer.lora_dropout for layer in self._layers)
        on_gpu = device.type == "cuda"
        with torch.random.fork_rng(devices=[device] if on_gpu else []):
            (torch.cuda.manual_seed if on_gpu else torch.default_generator.manual_seed)(seed)
            dropouts.train()
            try:
                yield
            finally:
                dropouts.eval()

    def adapted(self) -> dict[str, Tensor]:
        """The frozen weights that have an adapter, under their names in the plain model."""
        return {name: adapted_weight(layer) for name, layer in lora_layers(self._model).items()}

    def merged(
        self, read: Callable[[Tensor], Tensor], dtype: torch.dtype, exact: Container[str], wanted: Callable[[str], bool]
    ) -> Iterator[tuple[str, Tensor]]:
        """The state of the model without LoRA layers that computes the same. `read` gives a tensor's whole value.

        Adapted weights are rounded to `dtype`, apart from those named in `exact`.
        """
        layers = lora_layers(self._model)
        tables = {id(rows.layer.weight): rows for rows in self._rows}
        for name, tensor in self._model.state_dict(keep_vars=True).items():
            if ".lora_" not in name and wanted(name):
                plain_name, value = name.replace(".base_layer", ""), read(tensor)
                rows = tables.get(id(tensor))
                if layer := layers.get(plain_name):
                    value = value.float() + _delta(layer, read)
                    if rows:  # those of the embedding that it is tied to
                        value[rows.ids] += rows.offsets(read)
                    if plain_name not in exact:
                        value = round_fairly(value, dtype, zlib.crc32(name.encode()))
                elif rows:
                    # Both names of a tied table get one seed.
                    own = torch.float32 if plain_name in exact else dtype
                    trained = round_fairly(rows.values(value, read), own, zlib.crc32(rows.name.encode()))
                    value = value.detach().to(own, copy=True)
                    value[rows.ids] = trained.detach()
                yield plain_name, value

    def gather(self, read: Callable[[Tensor], Tensor], device: str) -> Gathered:
        """Collective: what `save` writes, on `device`. A critic's head is among it."""

        def fetch(tensor: Tensor) -> Tensor:
            return read(tensor).detach().to(device)

        trained = {n: p for n, p in self._model.named_parameters() if p.requires_grad and TOKEN_ROW not in n}
        if not (earlier := starting_changes(self._model)):
            tensors = {name.replace(f".{_NAME}", ""): fetch(parameter) for name, parameter in trained.items()}
            tensors |= {rows.name + PEFT_ROWS: rows.values(fetch(rows.layer.weight), fetch) for rows in self._rows}
            return Gathered(tensors, None)

        factors = {name: Factors.of(layer, _NAME, fetch) for name, layer in lora_layers(self._model).items()}
        own = AdapterChanges(
            factors, {rows.name: rows.ids for rows in self._rows}, {n for n in trained if ".lora_" not in n}
        )
        changes = earlier.followed_by(own)
        state = {name.replace(".base_layer", ""): t for name, t in self._model.state_dict(keep_vars=True).items()}
        tables = {id(rows.layer.weight): rows for rows in self._rows}

        def value(name: str) -> Tensor:
            tensor = fetch(state[name]).clone()
            if rows := tables.get(id(state[name])):
                tensor = tensor.float()
                tensor[rows.ids] = rows.values(tensor, fetch)
            return tensor

        whole = {id(state[name]) for name in changes.whole if name in state}  # with the other side of a tie
        tensors = {name: value(name) for name, tensor in state.items() if id(tensor) in whole}
        tensors |= {name: value(f"{name}.weight")[ids].float() for name, ids in changes.rows.items()}
        return Gathered(tensors, changes)

    def save(self, gathered: Gathered, folder: Path, named: Callable[[str], str], others: dict[str, Tensor]) -> None:
        """Write the adapter. `named` gives a tensor's name where peft loads it, and `others` are of parts left out."""
        settings, tensors = deepcopy(self._settings), gathered.tensors
        settings.inference_mode = True
        if gathered.changes:
            settings, tensors = as_one_adapter(self._model, settings, gathered.changes, tensors)
        else:
            settings.trainable_token_indices = {rows.name: rows.ids for rows in self._rows} or None
            if isinstance(settings.target_modules, str):  # a pattern for whole paths, which `named` may change
                settings.target_modules = [name.removesuffix(".weight") for name in lora_layers(self._model)]
        settings.save_pretrained(str(folder))
        tensors = {named(name): tensor for name, tensor in tensors.items()} | others
        tensors = {f"base_model.model.{name}": tensor.contiguous() for name, tensor in tensors.items()}
        save_file(tensors, folder / "adapter_model.safetensors", self._metadata)


def _adapted_product(layer: Any, x: Tensor) -> Tensor:
    """What peft's linear layer gives. It scales the narrow product, and at a scale of 0 skips the adapter."""
    result = layer.base_layer(x)
    if not (scale := layer.scaling[_NAME]):
        return result
    low = layer.lora_A[_NAME](layer.lora_dropout[_NAME](x)) * scale
    return result + layer.lora_B[_NAME](low).to(result.dtype)


def round_fairly(value: Tensor, dtype: torch.dtype, seed: int) -> Tensor:
    """Round up or down at random, so that the mean is kept. The seed makes every rank and every sync agree.

    Frozen weights lie exactly on the grid of their dtype, so rounding to the nearest would erase a small update.
    """
    nearest = value.to(dtype)
    if dtype == value.dtype:
        return nearest
    error = value - nearest
    other = torch.nextafter(nearest, torch.full_like(nearest, math.inf).copysign(error.to(dtype)))
    chance = torch.rand(value.shape, device=value.device, generator=torch.Generator(value.device).manual_seed(seed))
    return torch.where(chance < error / (other.float() - nearest), other, nearest)


def tied_weights(model: nn.Module) -> set[int]:
    """The ids of the parameters that several layers share."""
    uses = Counter(id(parameter) for _, parameter in model.named_parameters(remove_duplicate=False))
    return {key for key, count in uses.items() if count > 1}


def _held_still(model: PreTrainedModel, config: Config) -> list[str]:
    if not config.freezes_tower:
        return []
    return sorted({name.rpartition(".")[0] for name in tower_parameters(model)})


def _delta(layer: Any, read: Callable[[Tensor], Tensor]) -> Tensor:
    """A layer's update. peft multiplies the factors, with their whole values standing in for the shards."""
    shards = {name: parameter for name, parameter in layer.named_parameters() if name.startswith("lora_")}

    def install(parameters: dict[str, nn.Parameter]) -> None:
        for name, parameter in parameters.items():
            holder, _, leaf = name.rpartition(".")
            layer.get_submodule(holder).register_parameter(leaf, parameter)

    install({name: nn.Parameter(read(parameter), requires_grad=False) for name, parameter in shards.items()})
    try:
        with plain_shapes(layer):
            return layer.get_delta_weight(_NAME)
    finally:
        install(shards)
