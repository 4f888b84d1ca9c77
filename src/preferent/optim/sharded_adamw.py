"""AdamW on the fp32 shards of an FSDP model. No method gathers a parameter."""

from collections.abc import Mapping

import torch
from torch import Tensor, nn

from preferent.distributed.context import DistributedContext
from preferent.distributed.fsdp import FSDPModel
from preferent.distributed.sharded_checkpoint import ShardedCheckpoint
from preferent.distributed.shards import get_local_rows, get_local_shard, is_shard
from preferent.kernels.adamw import AdamWSettings, AdamWState, apply_adamw_update
from preferent.optim.adamw import (
    EXP_AVG_KEY,
    EXP_AVG_SQ_KEY,
    get_parameter_group,
    get_stored_tensor,
    read_master_weight,
)


class ShardedAdamW:
    """An `Optimizer`. Parameters outside `fsdp_model`, such as a value head's, are replicated."""

    def __init__(
        self,
        parameters: Mapping[str, nn.Parameter],
        fsdp_model: FSDPModel,
        distributed: DistributedContext,
        lr_multipliers: Mapping[str, float],
    ) -> None:
        self._fsdp_model, self._distributed, self._lr_multipliers = fsdp_model, distributed, lr_multipliers
        self._parameters = {
            name: parameter for name, parameter in parameters.items() if parameter.requires_grad
        }
        self._moments = {
            name: {key: torch.zeros_like(parameter) for key in (EXP_AVG_KEY, EXP_AVG_SQ_KEY)}
            for name, parameter in self._parameters.items()
        }

    def backward(self, loss: Tensor, is_last: bool = False) -> None:
        # FSDP averages gradients over the ranks, and the ranks' losses are terms of a sum.
        (loss * self._distributed.world_size).backward()

    def start_reduction(self) -> None:
        """FSDP reduces the sharded gradients during every backward pass."""

    @torch.no_grad()
    def reduce_gradients(self) -> None:
        for parameter in self._parameters.values():
            if parameter.grad is None:
                parameter.grad = torch.zeros_like(parameter)
            if not is_shard(parameter):
                self._distributed.all_reduce_sum(parameter.grad).div_(self._distributed.world_size)

    def discard_gradients(self) -> None:
        self._fsdp_model.reset()
        for parameter in self._parameters.values():
            parameter.grad = None

    @torch.no_grad()
    def compute_grad_norm(self) -> float:
        """Each rank has only its shards, so this all-reduces one scalar."""
        squared_norms = []
        for parameter in self._parameters.values():
            assert parameter.grad is not None
            grad = get_local_shard(parameter.grad).flatten()
            squared_norms.append(grad @ grad / (1 if is_shard(parameter) else self._distributed.world_size))
        return float(self._distributed.all_reduce_sum(torch.stack(squared_norms).sum()).sqrt())

    @torch.no_grad()
    def step(self, step: int, lr: float, weight_decay: float, grad_clip_divisor: float) -> None:
        settings = AdamWSettings(step, lr, weight_decay, grad_clip_divisor)
        for name, parameter in self._parameters.items():
            assert parameter.grad is not None
            tensors = (parameter, parameter.grad, *self._moments[name].values())
            weight, grad, exp_avg, exp_avg_sq = (get_local_shard(tensor).view(-1) for tensor in tensors)
            if len(weight):
                group = get_parameter_group(name, parameter, self._lr_multipliers)
                state = AdamWState(weight, None, grad, exp_avg, exp_avg_sq)
                apply_adamw_update(state, group.adjust_settings(settings))
            parameter.grad = None

    def state_dict(self) -> dict[str, Tensor]:
        return {
            f"{prefix}/{name}": tensor
            for name, parameter in self._parameters.items()
            for prefix, tensor in {"weight": parameter.detach(), **self._moments[name]}.items()
        }

    @torch.no_grad()
    def load_state_dict(self, state: Mapping[str, Tensor]) -> None:
        if isinstance(state, ShardedCheckpoint):
            state.load_into(self.state_dict())
            return
        # The tensors of a safetensors file are memory-mapped, so each rank reads only its own rows.
        for name, parameter in self._parameters.items():
            size, rows = parameter.numel(), get_local_rows(parameter)
            row_size = size // len(parameter)
            span = slice(rows.start * row_size, rows.stop * row_size)
            if (values := read_master_weight(state, name, size, span)) is not None:
                get_local_shard(parameter).view(-1)[: len(values)] = values
            for key, moment in self._moments[name].items():
                if (stored := get_stored_tensor(state, f"{key}/{name}", size)) is not None:
                    get_local_shard(moment).view(-1)[: len(stored[span])] = stored[span]

    def release(self) -> None:
        """The parameters stay sharded, so an export reads them from the last checkpoint."""
        del self._moments
