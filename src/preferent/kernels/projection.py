"""Linear layers that share an input, with their LoRA adapters (Hu et al. 2021), as one op.

Weights that are adjacent in memory take one matmul. Every matmul accumulates into its destination, so there
are no separate kernels to scale or add, and a parameter with a `.grad` gets its gradient added in place.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from preferent.kernels.linear import add_product, compute_linear


class Adapter(NamedTuple):
    """Adds `scale * inputs @ down.T @ up.T`. peft calls the matrices `lora_A` and `lora_B`."""

    down: Tensor  # (rank, in_features)
    up: Tensor  # (out_features, rank)
    scale: float


class Projection(NamedTuple):
    """`weight` is (out_features, in_features), or a function that dequantizes it for each use."""

    weight: Tensor | Callable[[], Tensor]
    out_features: int
    bias: Tensor | None = None
    adapter: Adapter | None = None

    def get_dense_weight(self) -> Tensor:
        return self.weight if isinstance(self.weight, Tensor) else self.weight()


def compute_reference_projections(inputs: Tensor, projections: Sequence[Projection]) -> tuple[Tensor, ...]:
    outputs = []
    for projection in projections:
        output = F.linear(inputs, projection.get_dense_weight(), projection.bias)
        if adapter := projection.adapter:
            output = output + adapter.scale * inputs @ adapter.down.T @ adapter.up.T
        outputs.append(output)
    return tuple(outputs)


def compute_projections(inputs: Tensor, projections: Sequence[Projection]) -> tuple[Tensor, ...]:
    """Map `inputs` (..., in_features) to one (..., out_features) tensor per projection, as views of one."""
    group = ProjectionGroup(projections)
    if torch.is_grad_enabled():
        return ProjectionFunction.apply(inputs, group, *group.list_trainable_parameters())
    output, _ = group.project(inputs.reshape(-1, inputs.shape[-1]))
    return output.view(*inputs.shape[:-1], -1).split_with_sizes(group.sizes, -1)


class ProjectionGroup:
    """The matmuls of both passes, outside autograd. Activations are (num_rows, num_features).

    The outputs of the projections are concatenated, and so are the `bottlenecks` of their adapters.
    """

    def __init__(self, projections: Sequence[Projection]) -> None:
        self._projections = projections
        self.sizes = [projection.out_features for projection in projections]
        self._adapters = [projection.adapter for projection in projections if projection.adapter]
        self._ranks = [adapter.up.shape[1] for adapter in self._adapters]

    def list_trainable_parameters(self) -> list[Tensor]:
        """Return the parameters in the order of `compute_parameter_grads`."""
        candidates: list[Any] = [
            *(projection.weight for projection in self._projections),
            *(projection.bias for projection in self._projections),
            *(adapter.down for adapter in self._adapters),
            *(adapter.up for adapter in self._adapters),
        ]
        return [candidate for candidate in candidates if _is_trainable(candidate)]

    def project(self, inputs: Tensor) -> tuple[Tensor, Tensor | None]:
        """Return the outputs and the bottlenecks."""
        projections = self._projections
        weight = view_concatenated([projection.weight for projection in projections])
        biases = [projection.bias for projection in projections if projection.bias is not None]
        if weight is not None and not self._adapters and len(biases) in (0, len(projections)):
            return compute_linear(inputs, weight, _concatenate(biases) if biases else None), None

        output = inputs.new_empty(inputs.shape[0], sum(self.sizes))
        parts = output.split_with_sizes(self.sizes, 1)
        # The low-rank terms come first, so that a compute-bound matmul hides the cost of reading them back.
        bottlenecks, is_initialized = None, bool(self._adapters or biases)
        if self._adapters:
            bottlenecks = F.linear(inputs, _concatenate([adapter.down for adapter in self._adapters]))
        bottleneck_parts = iter(() if bottlenecks is None else bottlenecks.split_with_sizes(self._ranks, 1))
        for (_, _, bias, adapter), part in zip(projections, parts, strict=True):
            if bias is not None:
                part.copy_(bias)
            if adapter:
                part.addmm_(
                    next(bottleneck_parts), adapter.up.T, beta=int(bias is not None), alpha=adapter.scale
                )
            elif bias is None and is_initialized:
                part.zero_()
        if weight is not None:
            add_product(output, inputs, weight.T, is_initialized)
        else:
            for projection, part in zip(projections, parts, strict=True):
                add_product(part, inputs, projection.get_dense_weight().T, is_initialized)
        return output, bottlenecks

    def compute_grad_bottlenecks(self, grad_output: Tensor) -> Tensor | None:
        if not self._adapters:
            return None
        grad_bottlenecks = grad_output.new_empty(grad_output.shape[0], sum(self._ranks))
        parts = grad_bottlenecks.split_with_sizes(self._ranks, 1)
        for adapter, part, grad in zip(self._adapters, parts, self._split_adapted(grad_output), strict=True):
            part.addmm_(grad, adapter.up, beta=0, alpha=adapter.scale)
        return grad_bottlenecks

    def compute_grad_input(self, grad_output: Tensor, grad_bottlenecks: Tensor | None) -> Tensor:
        grad_input = None
        if grad_bottlenecks is not None:
            grad_input = grad_bottlenecks @ _concatenate([adapter.down for adapter in self._adapters])
        weight = view_concatenated([projection.weight for projection in self._projections])
        if weight is not None:
            return _accumulate_product(grad_input, grad_output, weight)
        for projection, grad in zip(self._projections, grad_output.split(self.sizes, 1), strict=True):
            grad_input = _accumulate_product(grad_input, grad, projection.get_dense_weight())
        assert grad_input is not None
        return grad_input

    def compute_parameter_grads(
        self, inputs: Tensor, bottlenecks: Tensor | None, grad_output: Tensor, grad_bottlenecks: Tensor | None
    ) -> list[Tensor | None]:
        """Return an entry for each trainable parameter: its gradient, or None if it was added to `.grad`."""
        weights = [projection.weight for projection in self._projections]
        grads = _compute_weight_grads(weights, self.sizes, grad_output, inputs)
        biases = [projection.bias for projection in self._projections]
        if any(map(_is_trainable, biases)):
            grad_biases = grad_output.sum(0).split_with_sizes(self.sizes)
            grads += [grad for bias, grad in zip(biases, grad_biases, strict=True) if _is_trainable(bias)]
        if bottlenecks is not None and grad_bottlenecks is not None:
            down_weights = [adapter.down for adapter in self._adapters]
            grads += _compute_weight_grads(down_weights, self._ranks, grad_bottlenecks, inputs)
            parts = bottlenecks.split_with_sizes(self._ranks, 1)
            for adapter, part, grad in zip(
                self._adapters, parts, self._split_adapted(grad_output), strict=True
            ):
                if adapter.up.requires_grad:
                    grads.append(accumulate_weight_grad(adapter.up, grad, part, adapter.scale))
        return grads

    def _split_adapted(self, output: Tensor) -> list[Tensor]:
        parts = zip(self._projections, output.split_with_sizes(self.sizes, 1), strict=True)
        return [part for projection, part in parts if projection.adapter]


class ProjectionFunction(torch.autograd.Function):
    """Saves the input once, and the bottlenecks."""

    @staticmethod
    def forward(ctx: Any, inputs: Tensor, group: ProjectionGroup, *parameters: Tensor) -> tuple[Tensor, ...]:
        rows = inputs.reshape(-1, inputs.shape[-1])
        output, bottlenecks = group.project(rows)
        ctx.save_for_backward(rows if parameters else None, bottlenecks)
        ctx.group, ctx.input_shape = group, inputs.shape
        # Autograd would forbid in-place updates of outputs that it knows to be views.
        return output.view(*inputs.shape[:-1], -1).unsafe_split_with_sizes(group.sizes, -1)

    @staticmethod
    def backward(ctx: Any, *grad_outputs: Tensor) -> tuple[Tensor | None, ...]:
        inputs, bottlenecks = ctx.saved_tensors
        group = ctx.group
        grad_output = torch.cat(grad_outputs, -1) if len(grad_outputs) > 1 else grad_outputs[0]
        grad_output = grad_output.reshape(-1, grad_output.shape[-1])
        grad_bottlenecks = group.compute_grad_bottlenecks(grad_output)
        grad_input = None
        if ctx.needs_input_grad[0]:
            grad_input = group.compute_grad_input(grad_output, grad_bottlenecks).view(ctx.input_shape)
        return (
            grad_input,
            None,
            *group.compute_parameter_grads(inputs, bottlenecks, grad_output, grad_bottlenecks),
        )


def view_concatenated(candidates: Sequence[Any]) -> Tensor | None:
    """Return `torch.cat(candidates)` as a view, or None unless they are adjacent tensors in one storage."""
    first = candidates[0]
    if not isinstance(first, Tensor):
        return None
    if len(candidates) == 1:
        return first
    storage, offset, row_count = first.untyped_storage(), first.storage_offset(), 0
    for tensor in candidates:
        is_in_storage = isinstance(tensor, Tensor) and tensor.untyped_storage() is storage
        if not (is_in_storage and tensor.storage_offset() == offset and tensor.is_contiguous()):
            return None
        offset, row_count = offset + tensor.numel(), row_count + tensor.shape[0]
    shape = first.shape[1:]
    return first.as_strided((row_count, *shape), (*shape, 1))


def get_dense_grad(parameter: Any) -> Tensor | None:
    """Return the `.grad` that a backward pass can add to, if there is one."""
    grad = parameter.grad if _is_trainable(parameter) and parameter.is_leaf else None
    return grad if grad is not None and not grad.is_sparse and grad.dtype == parameter.dtype else None


def accumulate_weight_grad(
    weight: Tensor, grad_output: Tensor, inputs: Tensor, scale: float = 1
) -> Tensor | None:
    """Add the gradient of a linear layer's `weight` to its `.grad`, or return it if there is none."""
    if (grad := get_dense_grad(weight)) is None:
        return add_product(weight.new_empty(weight.shape), grad_output.T, inputs, False, scale)
    add_product(grad, grad_output.T, inputs, True, scale)
    return None


def _compute_weight_grads(
    weights: Sequence[Any], sizes: list[int], grad_output: Tensor, inputs: Tensor
) -> list[Tensor | None]:
    if (grad := view_concatenated([get_dense_grad(weight) for weight in weights])) is not None:
        add_product(grad, grad_output.T, inputs, True)
        return [None] * len(weights)
    parts = zip(weights, grad_output.split_with_sizes(sizes, 1), strict=True)
    return [accumulate_weight_grad(weight, part, inputs) for weight, part in parts if _is_trainable(weight)]


def _accumulate_product(total: Tensor | None, left: Tensor, right: Tensor) -> Tensor:
    return compute_linear(left, right.T) if total is None else add_product(total, left, right, True)


def _concatenate(tensors: list[Tensor]) -> Tensor:
    view = view_concatenated(tensors)
    return torch.cat(tensors) if view is None else view


def _is_trainable(candidate: Any) -> bool:
    return isinstance(candidate, Tensor) and candidate.requires_grad
