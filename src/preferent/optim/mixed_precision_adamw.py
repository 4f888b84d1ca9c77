"""AdamW on fp32 master weights, for a model that computes in bf16 or fp32.

Parameters are rounded to the compute dtype once per step. Autocast would round them in every micro-batch.
"""

from collections.abc import Mapping
from itertools import groupby

import torch
from torch import Tensor, nn

from preferent.distributed.context import DistributedContext
from preferent.distributed.device import DeviceConfig
from preferent.kernels.adamw import AdamWSettings, AdamWState, apply_adamw_update, get_chunk_size
from preferent.optim.adamw import (
    EXP_AVG_KEY,
    EXP_AVG_SQ_KEY,
    ParameterGroup,
    get_parameter_group,
    get_stored_tensor,
    read_master_weight,
)
from preferent.optim.gradient_buffer import GradientBuffer
from preferent.optim.master_weights import MasterWeights


class MixedPrecisionAdamW:
    """An `Optimizer` that takes fp32 parameters, and converts the trainable ones to the compute dtype."""

    def __init__(
        self,
        parameters: Mapping[str, nn.Parameter],
        device_config: DeviceConfig,
        distributed: DistributedContext,
        lr_multipliers: Mapping[str, float] | None = None,
    ) -> None:
        parameters = {name: parameter for name, parameter in parameters.items() if parameter.requires_grad}
        groups = {
            name: get_parameter_group(name, parameter, lr_multipliers or {})
            for name, parameter in parameters.items()
        }
        # Each group is contiguous. Vectors come last, since their odd sizes would misalign the matrices.
        names = sorted(groups, key=groups.__getitem__)
        self._master_weights = MasterWeights(
            {name: parameters[name] for name in names}, device_config.dtype, device_config.device
        )
        device_config.release_memory()
        slices, flat = self._master_weights.slices, self._master_weights.flat
        self._gradients = GradientBuffer(parameters, slices, distributed)
        self._moments = {
            key: torch.zeros_like(flat, dtype=torch.float32) for key in (EXP_AVG_KEY, EXP_AVG_SQ_KEY)
        }
        self._group_spans: dict[ParameterGroup, slice] = {}
        for group, group_names in groupby(names, groups.__getitem__):
            spans = [slices[name] for name in group_names]
            self._group_spans[group] = slice(spans[0].start, spans[-1].stop)

    def backward(self, loss: Tensor, is_last: bool = False) -> None:
        self._gradients.backward(loss, is_last)

    def start_reduction(self) -> None:
        self._gradients.start_reduction()

    def reduce_gradients(self) -> None:
        self._gradients.reduce()

    def discard_gradients(self) -> None:
        self._gradients.discard()

    def compute_grad_norm(self) -> float:
        grad = self._gradients.total
        if grad.is_cuda:  # It converts each value as it reads it, and sums pairwise.
            return float(torch.linalg.vector_norm(grad, dtype=torch.float32))
        chunks = (chunk.float() for chunk in grad.split(get_chunk_size(grad)))
        return float(torch.stack([chunk @ chunk for chunk in chunks]).sum().sqrt())

    @torch.no_grad()
    def step(self, step: int, lr: float, weight_decay: float, grad_clip_divisor: float) -> None:
        weights, settings = self._master_weights, AdamWSettings(step, lr, weight_decay, grad_clip_divisor)
        state = AdamWState(weights.flat, weights.remainder, self._gradients.total, *self._moments.values())
        for group, span in self._group_spans.items():
            apply_adamw_update(state.select(span), group.adjust_settings(settings))
        self._gradients.end_step()

    def state_dict(self) -> dict[str, Tensor]:
        state: dict[str, Tensor] = {}
        for name, span in self._master_weights.slices.items():
            tensors = self._master_weights.get_stored_tensors(name)
            tensors |= {key: moment[span] for key, moment in self._moments.items()}
            state |= {f"{prefix}/{name}": tensor for prefix, tensor in tensors.items()}
        return state

    def load_state_dict(self, state: Mapping[str, Tensor]) -> None:
        for name, span in self._master_weights.slices.items():
            size = span.stop - span.start
            if (values := read_master_weight(state, name, size)) is not None:
                self._master_weights.write_fp32(name, values.to(self._master_weights.flat.device))
            for key, moment in self._moments.items():
                if (stored := get_stored_tensor(state, f"{key}/{name}", size)) is not None:
                    moment[span][: len(stored)] = stored

    def release(self) -> None:
        del self._gradients, self._moments
        self._master_weights.release()
