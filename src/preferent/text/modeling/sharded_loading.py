"""Loads and exports a sharded model without ever holding its transformer layers in one process's memory.

transformers builds the model on the meta device and reads one tensor at a time, with its usual conversions.
A hook takes each matrix of a transformer layer as it arrives. Embeddings, heads and vectors load as usual.
"""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import count
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.module import (
    register_module_module_registration_hook,
    register_module_parameter_registration_hook,
)
from transformers.modeling_layers import GradientCheckpointingLayer

from preferent.distributed.context import DistributedContext
from preferent.distributed.shards import copy_rank_rows
from preferent.text.model_source import ModelSource

# Without it, threads would read and convert the whole checkpoint ahead of the hook.
_SEQUENTIAL_LOAD_VARIABLE = "HF_DEACTIVATE_ASYNC_LOAD"


def needs_base_weights(source: ModelSource) -> bool:
    """Return whether loading the adapter of `source` may read, copy or change the base model's matrices."""
    if not (config := source.adapter_config):
        return False
    return (
        config["peft_type"] != "LORA"
        or config.get("init_lora_weights", True) not in (True, False, "gaussian")
        or any(config.get(key) for key in ("use_dora", "modules_to_save", "layer_replication"))
    )


@contextmanager
def load_rank_rows(distributed: DistributedContext) -> Iterator[dict[Tensor, Tensor]]:
    """Yield this rank's rows of each layer matrix, by parameter. The parameters are left without values."""
    rows_by_parameter: dict[Tensor, Tensor] = {}

    def keep_rows(parameter: Tensor) -> Tensor:
        rows_by_parameter[parameter] = copy_rank_rows(parameter, distributed)
        return _build_placeholder(parameter)

    with _replace_layer_matrices(keep_rows):
        yield rows_by_parameter


@contextmanager
def skip_layer_matrices() -> Iterator[None]:
    with _replace_layer_matrices(_build_placeholder):
        yield


@contextmanager
def map_layer_matrices(parent_directory: Path) -> Iterator[None]:
    """Back each layer matrix by a temporary file, so that the operating system can evict it from memory."""
    file_indices = count()
    with TemporaryDirectory(dir=parent_directory, ignore_cleanup_errors=True) as directory:

        def map_matrix(parameter: Tensor) -> Tensor:
            path = Path(directory, str(next(file_indices)))
            # A full disk raises here. Through the mapping, it would be a SIGBUS.
            path.write_bytes(parameter.detach().contiguous().view(torch.uint8).numpy().data)
            values = torch.from_file(str(path), shared=True, size=parameter.numel(), dtype=parameter.dtype)
            return values.view(parameter.shape)

        with _replace_layer_matrices(map_matrix):
            yield


def _build_placeholder(parameter: Tensor) -> Tensor:
    """It takes no memory, like a meta tensor. But peft would move an adapter to the meta device too."""
    return parameter.new_zeros(()).expand(parameter.shape)


@contextmanager
def _replace_layer_matrices(replace_values: Callable[[Tensor], Tensor]) -> Iterator[None]:
    layer_modules: set[nn.Module] = set()

    def record_layer(parent: nn.Module, name: str, module: Any) -> None:
        if isinstance(module, GradientCheckpointingLayer):
            layer_modules.update(module.modules())

    def replace_matrix(module: nn.Module, name: str, parameter: Any) -> None:
        is_loaded = type(parameter) is nn.Parameter and parameter.is_cpu
        if is_loaded and module in layer_modules and parameter.ndim > 1 and parameter not in replaced:
            replaced.add(parameter)
            parameter.data = replace_values(parameter)

    replaced: set[Tensor] = set()  # A tied parameter is registered twice.
    previous_setting = os.environ.get(_SEQUENTIAL_LOAD_VARIABLE, "0")
    os.environ[_SEQUENTIAL_LOAD_VARIABLE] = "1"
    try:
        with (
            register_module_module_registration_hook(record_layer),
            register_module_parameter_registration_hook(replace_matrix),
        ):
            yield
    finally:
        os.environ[_SEQUENTIAL_LOAD_VARIABLE] = previous_setting
