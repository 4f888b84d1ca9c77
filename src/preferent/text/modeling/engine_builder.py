"""Places a model on this rank's device, whole or sharded, patches it, and wraps it in an engine."""

import gc
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pprint import pformat
from typing import Any
from weakref import WeakKeyDictionary

import torch

from preferent.distributed.device import DeviceConfig
from preferent.distributed.runtime import Runtime
from preferent.errors import ModelError
from preferent.text.model_source import ModelSource
from preferent.text.modeling import patching
from preferent.text.modeling.activation_checkpointing import list_transformer_layers
from preferent.text.modeling.engine import Engine, get_backbone
from preferent.text.modeling.packing_support import PackingSupport
from preferent.text.modeling.sharded_loading import (
    load_rank_rows,
)

# It takes the device to load onto where possible, or None for the host.
ModelLoader = Callable[[torch.device | None], Any]

# A run loads one architecture up to three times, and checks it once.
_packing_support: WeakKeyDictionary[Runtime, dict[str, PackingSupport | None]] = WeakKeyDictionary()


def build_engine(
    load_model: ModelLoader, source: ModelSource, runtime: Runtime, dtype: torch.dtype
) -> Engine:
    model = load_on_device(load_model, runtime.device_config)
    settings = model.config.to_dict() | dict.fromkeys(("_name_or_path", "dtype"))
    key, known_support = f"{model} {pformat(settings)} {dtype}", _packing_support.setdefault(runtime, {})
    with _round_trainable_parameters(model, dtype):
        engine = Engine(model, source.is_causal, packing_support=known_support.get(key))
    known_support[key] = engine.packing_support
    return engine


def build_sharded_engine(
    load_model: ModelLoader,
    source: ModelSource,
    runtime: Runtime,
    dtype: torch.dtype,
    needs_whole_model: bool,
) -> Engine:
    """With `needs_whole_model`, the ranks of a node load it into host memory one at a time."""
    from preferent.distributed.fsdp import FSDPModel  # It is slow to import.

    runtime.join_pending_passes()
    runtime.fsdp_model = None
    gc.collect()
    distributed = runtime.distributed
    with (
        distributed.serialize_local_ranks() if needs_whole_model else load_rank_rows(distributed)
    ) as loaded_rows:
        model = load_model(None)
        if not (layers := list_transformer_layers(model)):
            raise ModelError(f"{source.display_name} has no transformer layers to shard. Omit --shard.")
        patching.patch_layers(model, on_cpu=False)  # The CPU patches retain references to the weights.
        fsdp_model = FSDPModel(model, layers, distributed, dtype, loaded_rows or {})
        runtime.device_config.release_memory()
    engine = Engine(model, source.is_causal, partial(fsdp_model.run_backbone, get_backbone(model)))
    fsdp_model.run_dummy_forward, runtime.fsdp_model = engine.run_dummy_forward, fsdp_model
    # FSDP allocates its buffers in the first pass, which therefore must not run in inference mode.
    with torch.no_grad():
        engine.run_dummy_forward()
    runtime.join_pending_passes()
    return engine


def load_on_device(load_model: ModelLoader, device_config: DeviceConfig) -> Any:
    if not device_config.is_cpu:
        gc.collect()  # Patched layers hold reference cycles, so an earlier model may still be on the device.
    model = load_model(device_config.device)
    patching.patch_layers(model, device_config.is_cpu)
    return model.to(device_config.device)


@contextmanager
def _round_trainable_parameters(model: Any, dtype: torch.dtype) -> Iterator[None]:
    """Temporarily cast the trainable parameters to `dtype`, as the optimizer later does."""
    originals = {parameter: parameter.data for parameter in model.parameters() if parameter.requires_grad}
    for parameter, values in originals.items():
        parameter.data = values.to(dtype)
    yield
    for parameter, values in originals.items():
        parameter.data = values
