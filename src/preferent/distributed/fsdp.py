"""A model that FSDP2 shards across the ranks.

Each pass all-gathers every layer, so all ranks must take part. A rank that has finished its own work runs
dummy passes until the others have too, so micro-batch counts may differ by rank. Generation instead gathers
the model once, in `gather_parameters`.
"""

import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from enum import IntEnum
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard, register_fsdp_forward_method
from torch.distributed.tensor import DTensor

from preferent.distributed.context import DistributedContext
from preferent.distributed.memory import get_available_bytes
from preferent.distributed.shards import copy_rank_rows

logger = logging.getLogger(__name__)

# The rest of the available memory is for the KV cache.
_MAX_GATHERED_FRACTION = 0.8


class _Operation(IntEnum):
    NONE = 0
    FORWARD = 1
    FORWARD_BACKWARD = 2
    GATHER = 3


class FSDPModel:
    """Set `run_dummy_forward` before the first pass. It runs the whole model, and returns a loss of zero.

    `model` is on the host. `loaded_rows` has this rank's rows of the parameters that have no values there.
    """

    def __init__(
        self,
        model: Any,
        layers: Sequence[nn.Module],
        distributed: DistributedContext,
        dtype: torch.dtype,
        loaded_rows: dict[Tensor, Tensor],
    ) -> None:
        self.model, self._distributed = model, distributed
        self._layers: Sequence[Any] = layers
        self.run_dummy_forward: Callable[[], Tensor] | None = None
        self._gathered_bytes = sum(parameter.numel() for parameter in model.parameters()) * dtype.itemsize
        self._is_in_dummy_pass = self._is_gathered = self._has_logged_size = False
        mesh = DeviceMesh.from_group(torch.distributed.group.WORLD, distributed.device.type)  # type: ignore[arg-type]
        policy = MixedPrecisionPolicy(dtype, torch.float32, cast_forward_inputs=False)
        rows_by_name = _move_to_meta(model, loaded_rows, distributed)
        for layer in layers:
            fully_shard(layer, mesh=mesh, mp_policy=policy)
        # Embeddings and heads stay gathered after a pass, since the LM head runs apart from the backbone.
        fully_shard(model, mesh=mesh, mp_policy=policy, reshard_after_forward=False)
        _assign_shards(model, rows_by_name)
        module: Any
        for module in (*layers, model) if self.supports_reset else ():
            module.set_custom_all_gather(_CheckedCollective(torch.distributed.all_gather_single, distributed))
            module.set_custom_reduce_scatter(
                _CheckedCollective(torch.distributed.reduce_scatter_single, distributed)
            )
        model.fsdp_model = self
        model.run_submodule = lambda submodule, **inputs: submodule(**inputs)
        register_fsdp_forward_method(model, "run_submodule")
        model.register_forward_pre_hook(lambda *_: self._announce_pass(), prepend=True)

    @property
    def supports_reset(self) -> bool:
        """Whether this version of torch can recover from an exception in the middle of a pass."""
        return hasattr(self.model, "reset_iter_state") and hasattr(torch.distributed, "all_gather_single")

    def estimate_pass_bytes(self) -> int:
        """Return the memory of what a pass gathers: the embeddings and heads, and two layers at a time."""
        layer_parameters = set(nn.ModuleList(self._layers).parameters())
        root_parameters = set(self.model.parameters()) - layer_parameters
        # A trained parameter also has a gradient, with an fp32 copy that is reduced.
        root_bytes, layer_bytes = (
            sum(parameter.numel() * (8 if parameter.requires_grad else 2) for parameter in parameters)
            for parameters in (root_parameters, layer_parameters)
        )
        return root_bytes + 2 * layer_bytes // len(self._layers)

    def reset(self) -> None:
        """Discard the state of an aborted pass, and all gradients."""
        self.model.reset_iter_state()

    def run_backbone(self, backbone: nn.Module, **inputs: Any) -> Any:
        """Call `backbone`, a submodule that contains all the sharded layers."""
        self._announce_pass()
        return self.model.run_submodule(backbone, **inputs)

    def join_pending_passes(self) -> None:
        """Match the other ranks' passes with dummy passes until all ranks have called this, then reshard."""
        assert self.run_dummy_forward
        while operation := self._distributed.all_reduce_max(_Operation.NONE):
            if operation == _Operation.GATHER:
                with self._keep_gathered():
                    continue
            self._is_in_dummy_pass = True
            try:
                with torch.set_grad_enabled(operation == _Operation.FORWARD_BACKWARD):
                    if (loss := self.run_dummy_forward()).requires_grad:
                        loss.backward()
            finally:
                self._is_in_dummy_pass = False
        if not self._is_gathered:
            self.model.reshard()

    @contextmanager
    def gather_parameters(self) -> Iterator[bool]:
        """All-gather every layer once, so that the block's passes run no collective. They need no gradients.

        The other ranks must enter it too, or wait in `join_pending_passes`. It yields False, and changes
        nothing, if the model does not fit on one device.
        """
        if self._is_gathered:
            yield True
            return
        self._announce(_Operation.GATHER)
        with self._keep_gathered():
            yield self._is_gathered

    @contextmanager
    def _keep_gathered(self) -> Iterator[None]:
        available_bytes = self._distributed.all_reduce_min(get_available_bytes(self._distributed.device))
        if self._gathered_bytes > _MAX_GATHERED_FRACTION * available_bytes:
            if not self._has_logged_size:
                self._has_logged_size = True
                logger.warning(
                    f"The model takes {self._gathered_bytes / 2**30:.1f} GiB and a device has "
                    f"{available_bytes / 2**30:.1f} GiB available, so generation must all-gather each layer "
                    "in every pass. For online methods, --rollout-server is much faster."
                )
            yield
            return
        try:
            self._is_gathered = True
            with torch.inference_mode(False), torch.no_grad():
                self.model.unshard()
                for layer in self._layers:
                    layer.set_reshard_after_forward(False, recurse=False)
                    layer.unshard()
            yield
        finally:
            self._is_gathered = False
            for layer in self._layers:
                layer.set_reshard_after_forward(True, recurse=False)
                layer.reshard()

    def _announce_pass(self) -> None:
        if not (self._is_in_dummy_pass or self._is_gathered):
            self._announce(_Operation.FORWARD_BACKWARD if torch.is_grad_enabled() else _Operation.FORWARD)

    def _announce(self, operation: _Operation) -> None:
        if self._distributed.all_reduce_max(operation) != operation:
            raise RuntimeError(
                "Call join_pending_passes between passes with gradients, passes without, and generation."
            )


def _move_to_meta(
    model: nn.Module, loaded_rows: dict[Tensor, Tensor], distributed: DistributedContext
) -> dict[str, Tensor]:
    """Replace each parameter by one on the meta device. Return this rank's rows of each, by name."""
    rows_by_name: dict[str, Tensor] = {}
    meta_parameters: dict[Tensor, nn.Parameter] = {}
    for name, parameter in list(model.named_parameters(remove_duplicate=False)):
        if parameter not in meta_parameters:
            rows = loaded_rows.pop(parameter, None)
            rows_by_name[name] = copy_rank_rows(parameter, distributed) if rows is None else rows
            values = torch.empty(parameter.shape, dtype=parameter.dtype, device="meta")
            meta_parameters[parameter] = nn.Parameter(values, parameter.requires_grad)
        module_name, _, attribute = name.rpartition(".")
        setattr(model.get_submodule(module_name), attribute, meta_parameters[parameter])
    return rows_by_name


def _assign_shards(model: Any, rows_by_name: dict[str, Tensor]) -> None:
    shards = {}
    for name, parameter in model.named_parameters():
        rows, layout = (
            rows_by_name.pop(name).to(parameter.dtype),
            (parameter.device_mesh, parameter.placements),
        )
        values = DTensor.from_local(rows, *layout, shape=parameter.shape, stride=parameter.stride())
        shards[parameter] = nn.Parameter(values, parameter.requires_grad)
    state = {name: shards[parameter] for name, parameter in model.named_parameters(remove_duplicate=False)}
    model.load_state_dict(state, strict=False, assign=True)


@dataclass
class _CheckedCollective:
    """FSDP's interface for a collective. It raises, and does not wait, if another rank ran out of memory."""

    collective: Callable[..., Any]
    distributed: DistributedContext

    def allocate(self, size: Sequence[int], *, dtype: torch.dtype, device: torch.device) -> Tensor:
        return torch.empty(*size, dtype=dtype, device=device)

    def __call__(self, output_tensor: Tensor, input_tensor: Tensor, **options: Any) -> Any:
        self.distributed.check_other_ranks()
        return self.collective(output_tensor, input_tensor, **options)
