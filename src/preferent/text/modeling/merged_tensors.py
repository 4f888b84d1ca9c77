"""Merges an adapter in training into a copy of the model's tensors. peft merges only in place."""

import re
from typing import Any

from peft.tuners import lora
from peft.tuners.trainable_tokens import TrainableTokensLayer
from torch import Tensor

_ADAPTER_KEY = re.compile(r"\.(lora_[AB]|trainable_tokens_\w+)\.default\b")
_WRAPPER_KEY = re.compile(r"\.(base_layer|token_adapter)(?=\.)")


def find_unmergeable_parameter(model: Any) -> str | None:
    """Return the name of a trained parameter that is neither a plain LoRA factor nor embedding rows."""
    for name, parameter in model.named_parameters():
        if parameter.requires_grad:
            match = _ADAPTER_KEY.search(name)
            layer = model.get_submodule(name[: match.start()]) if match else None
            if type(layer) not in (lora.Linear, TrainableTokensLayer) or name.endswith(".bias"):
                return name
    return None


def merge_adapter_tensors(model: Any, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """Map the state dict of `model` to that of the base class, in host memory."""
    merged = {key: tensor for key, tensor in tensors.items() if not _ADAPTER_KEY.search(key)}
    for name, layer in model.named_modules():
        if not isinstance(layer, lora.Linear | TrainableTokensLayer):
            continue
        base_weight = merged[key := f"{name}.base_layer.weight"]
        if isinstance(layer, lora.Linear):
            down, up = (tensors[f"{name}.lora_{factor}.default.weight"].float() for factor in "AB")
            update = layer.scaling["default"] * (up @ down)
            weight = base_weight + (update.T if layer.fan_in_fan_out else update)
        else:
            weight, rows = base_weight.clone(), tensors[f"{name}.trainable_tokens_delta.default"]
            weight[layer.token_indices["default"]] = rows.to(weight.dtype)
        merged[key] = weight.to("cpu", base_weight.dtype)
    return {_WRAPPER_KEY.sub("", key): tensor.cpu() for key, tensor in merged.items()}
