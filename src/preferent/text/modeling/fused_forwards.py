"""Builds a fused `forward` for a stock norm, feed-forward block or attention layer.

No architecture is listed. Each builder runs the module's own code on a probe, and returns None unless the
fused op has the same output. Probes replace the weights, so they work on any device, and their values span
many orders of magnitude, so they detect clamping.
"""

import inspect
from collections.abc import Callable, Sequence
from copy import copy
from functools import cache, partial
from types import CellType, FunctionType, MethodType
from typing import Any

import torch
from torch import Tensor

from preferent.kernels.gated_activation import ACTIVATIONS, compute_gated_activation
from preferent.kernels.gated_mlp import compute_gated_mlp
from preferent.kernels.rms_norm import compute_rms_norm
from preferent.kernels.rope import compute_rope
from preferent.text.modeling.layer_projections import get_projections

Forward = Callable[..., Any]

# The names of the gate, up and down projections. Phi-3 has one layer for the first two.
_GATED_MLP_LAYOUTS = (
    ("gate_proj", "up_proj", "down_proj"),
    ("w1", "w3", "w2"),
    ("gate_up_proj", "down_proj"),
)
_ROPE_FUNCTION_NAME = "apply_rotary_pos_emb"


def build_norm_forward(norm: Any) -> Forward | None:
    """Some RMS norms scale by `weight` and some by `1 + weight`. A gated one multiplies by `silu(gate)`."""
    eps = getattr(norm, "variance_epsilon", getattr(norm, "eps", None))
    if eps is None or [(name, weight.ndim) for name, weight in norm.named_parameters()] != [("weight", 1)]:
        return None
    size = len(norm.weight)
    proxy = _replace_attributes(norm, weight=_make_probe(size))
    # The second row is small enough for `eps` to matter.
    inputs = _make_probe(2, size) * torch.tensor([[1e3], [1e-3]], device="cpu")
    is_gated = "Gated" in type(norm).__name__
    arguments = (inputs, _make_probe(size, 2).T) if is_gated else (inputs,)
    run_norm = _run_gated_norm if is_gated else _run_norm
    for weight_offset in (0, 1):
        if _has_same_output(proxy.forward, partial(run_norm, proxy, eps, weight_offset), *arguments):
            return partial(run_norm, norm, eps, weight_offset)
    return None


def _run_norm(norm: Any, eps: float, weight_offset: int, hidden_states: Tensor) -> Tensor:
    return compute_rms_norm(hidden_states, norm.weight, eps, weight_offset)


def _run_gated_norm(
    norm: Any, eps: float, weight_offset: int, hidden_states: Tensor, gate: Tensor | None = None
) -> Tensor:
    normalized = _run_norm(norm, eps, weight_offset, hidden_states)
    return (
        normalized
        if gate is None
        else compute_gated_activation(gate, normalized, "silu").to(normalized.dtype)
    )


def build_mlp_forward(mlp: Any) -> Forward | None:
    children = dict(mlp.named_children())
    names = next((names for names in _GATED_MLP_LAYOUTS if children.keys() >= set(names)), None)
    if names is None or len(inspect.signature(mlp.forward).parameters) != 1:
        return None
    # The stubs are distinct affine maps, so a mix-up of the layers changes the output.
    stubs: dict[str, Forward] = {name: partial(_run_stub, index + 1) for index, name in enumerate(names)}
    proxy, inputs = _replace_attributes(mlp, **stubs), _make_probe(1, 7, 8)
    inputs = inputs * torch.logspace(-1, 5, 7, device="cpu")[:, None]
    for activation in ACTIVATIONS:
        if _has_same_output(proxy.forward, partial(_call_mlp_layers, proxy, names, activation), inputs):
            return partial(_run_mlp, mlp, names, activation)
    return None


def _run_stub(factor: int, inputs: Tensor) -> Tensor:
    return (inputs + 1) * factor


def _run_mlp(mlp: Any, names: Sequence[str], activation: str, *args: Tensor, **kwargs: Tensor) -> Tensor:
    (inputs,) = *args, *kwargs.values()
    if projections := get_projections([getattr(mlp, name) for name in names], inputs):
        return compute_gated_mlp(inputs, projections[:-1], projections[-1], activation)
    return _call_mlp_layers(mlp, names, activation, inputs)


def _call_mlp_layers(mlp: Any, names: Sequence[str], activation: str, inputs: Tensor) -> Tensor:
    outputs = [getattr(mlp, name)(inputs) for name in names[:-1]]
    gate, up = outputs if len(outputs) == 2 else outputs[0].chunk(2, -1)
    return getattr(mlp, names[-1])(compute_gated_activation(gate, up, activation))


def build_attention_forward(attention: Any) -> Forward | None:
    """Return the layer's own `forward` with a fused RoPE. Other models of the class are not affected."""
    forward = _bind_fused_rope(type(attention).forward)
    return forward and MethodType(forward, attention)


@cache
def _bind_fused_rope(function: Any) -> Forward | None:
    """Copy `function` with another global RoPE function. Its decorators are copied too."""
    if not isinstance(function, FunctionType):
        return None
    namespace, closure = function.__globals__, function.__closure__
    if wrapped := getattr(function, "__wrapped__", None):
        if (replacement := _bind_fused_rope(wrapped)) is None:
            return None
        closure = tuple(
            CellType(replacement) if cell == CellType(wrapped) else cell for cell in closure or ()
        )
    elif _ROPE_FUNCTION_NAME in function.__code__.co_names and (
        fused_rope := _build_fused_rope(namespace.get(_ROPE_FUNCTION_NAME))
    ):
        namespace = namespace | {_ROPE_FUNCTION_NAME: fused_rope}
    else:
        return None
    copied = FunctionType(function.__code__, namespace, function.__name__, function.__defaults__, closure)
    copied.__kwdefaults__ = function.__kwdefaults__
    return copied


def _build_fused_rope(stock_rope: Any) -> Forward | None:
    """The fused function must match on every rotary dimension that `stock_rope` accepts."""
    for tensor_count, repeats_angles in ((2, False), (1, False), (2, True)):
        fused_rope = partial(_run_rope, _reject_call, tensor_count, repeats_angles)
        matches = []
        for rotary_dim in (16, 8, 4):
            tensors = [_make_probe(2, 2 + index, 3, 16) for index in range(tensor_count)]
            arguments = *tensors, *_make_probe(2, 2, 3, rotary_dim)
            if _try_call(stock_rope, *arguments) is not None:
                matches.append(_has_same_output(stock_rope, fused_rope, *arguments))
        if matches and all(matches):
            return partial(_run_rope, stock_rope, tensor_count, repeats_angles)
    return None


def _reject_call(*_: Any) -> None:
    raise NotImplementedError("A probe must not pass by falling back to the stock function.")


def _run_rope(stock_rope: Forward, tensor_count: int, repeats_angles: bool, *args: Any, **kwargs: Any) -> Any:
    """Gemma 4 rotates one tensor at a time, with the heads in dimension 2. gpt-oss passes each angle once."""
    head_axis = kwargs.get("unsqueeze_dim", 1)
    if len(args) != tensor_count + 2 or kwargs.keys() - {"unsqueeze_dim"} or head_axis not in (1, 2):
        return stock_rope(*args, **kwargs)
    *tensors, cos, sin = args
    if head_axis == 2:
        tensors = [tensor.transpose(1, 2) for tensor in tensors]
    if repeats_angles:
        cos, sin = torch.cat([cos, cos], -1), torch.cat([sin, sin], -1)
    if not _is_standard_rope_call(tensors[0], tensors[-1], cos):
        return stock_rope(*args, **kwargs)
    outputs = compute_rope(tensors, cos, sin)
    if head_axis == 2:
        outputs = tuple(output.transpose(1, 2) for output in outputs)
    return outputs if tensor_count == 2 else outputs[0]


def _is_standard_rope_call(query: Tensor, key: Tensor, cos: Tensor) -> bool:
    """Anything else relies on broadcasting or type promotion, which the stock function provides."""
    if query.ndim != 4 or cos.ndim != 3 or cos.requires_grad or not query.dtype == key.dtype == cos.dtype:
        return False
    batch_size, _, token_count, head_dim = query.shape
    angle_batch_size, angle_count, rotary_dim = cos.shape
    is_key_aligned = key.shape[0] == batch_size and key.shape[2:] == (token_count, head_dim)
    return (
        is_key_aligned
        and angle_batch_size in (1, batch_size)
        and angle_count == token_count
        and rotary_dim <= head_dim
    )


def _make_probe(*shape: int) -> Tensor:
    return torch.randn(shape, generator=torch.Generator().manual_seed(0), dtype=torch.float32, device="cpu")


def _replace_attributes(module: Any, **attributes: Any) -> Any:
    """Return a shallow copy of `module`, in which `attributes` shadow its children and parameters."""
    proxy = copy(module)
    vars(proxy).update(attributes)
    return proxy


@torch.no_grad()
def _try_call(function: Forward, *arguments: Tensor) -> Tensor | None:
    """Return the flattened outputs, or None if `function` rejects `arguments`."""
    try:
        outputs = function(*arguments)
        return torch.cat([output.flatten() for output in (outputs if type(outputs) is tuple else [outputs])])
    except Exception:
        return None


def _has_same_output(stock_function: Forward, fused_function: Forward, *arguments: Tensor) -> bool:
    expected, actual = _try_call(stock_function, *arguments), _try_call(fused_function, *arguments)
    if expected is None or actual is None or expected.shape != actual.shape:
        return False
    return torch.allclose(actual, expected.to(actual.dtype), rtol=1e-4, atol=1e-5)
