"""Runs the gated DeltaNet, Mamba2 and short convolution layers of a stock model through a `Recurrence`.

Such a layer mixes tokens only in functions of its modeling module, which transformers keeps replaceable by
optimized kernels. They are replaced here, and call the originals outside a packed pass. The model hands the
recurrence to its layers instead of their padding mask, so a checkpointed layer gets the same one again.
"""

import sys
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial
from math import prod
from types import ModuleType
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers.activations import ACT2FN

from preferent.kernels.linear_attention import ScanInputs
from preferent.text.modeling.packed_attention import UnsupportedArchitectureError
from preferent.text.modeling.patching import wrap_forward
from preferent.text.modeling.recurrent_cache import Recurrence, RecurrentCache

_MASK_FUNCTION, _CONVOLUTION_FUNCTION = "create_recurrent_attention_mask", "causal_conv1d_fn"
_DELTA_RULE_FUNCTION, _MAMBA2_FUNCTION = "torch_chunk_gated_delta_rule", "mamba2_chunk_scan"

StateShapes = dict[Hashable, tuple[int, ...]]


class RecurrentLayers:
    """Patches the recurrent layers of `model`. It is false if there are none that packing supports."""

    def __init__(self, model: Any) -> None:
        self._model = model
        self._layers = list(filter(_is_supported_layer, model.modules()))
        self._state_shapes: StateShapes = {}  # Recorded by the first packed pass.
        for layer in self._layers:
            _replace_functions(sys.modules[type(layer).__module__])
            wrap_forward(layer, self._run_layer, layer=layer)

    def __bool__(self) -> bool:
        return bool(self._layers)

    @property
    def row_bytes(self) -> int:
        """The size of one sequence's states in a `RecurrentCache`."""
        return sum(map(prod, self._state_shapes.values())) * torch.float32.itemsize

    def create_cache(self, row_count: int) -> RecurrentCache:
        return RecurrentCache(self._state_shapes, row_count, self._model.device)

    @contextmanager
    def use_recurrence(self, recurrence: Recurrence | None) -> Iterator[None]:
        if self and recurrence is None:
            raise ValueError("A packed pass of a model with recurrent layers requires a `recurrence`.")
        token = _pass_recurrence.set(recurrence)
        try:
            yield
        finally:
            _pass_recurrence.reset(token)

    def _run_layer(self, forward: Callable[..., Any], *args: Any, layer: nn.Module, **kwargs: Any) -> Any:
        recurrence = kwargs.get("attention_mask")
        if recurrence is None or isinstance(recurrence, Tensor):
            return forward(*args, **kwargs)
        token = _layer_call.set(_LayerCall(layer, recurrence, self._state_shapes))
        try:
            return forward(*args, **kwargs | {"attention_mask": None})
        finally:
            _layer_call.reset(token)


class _LayerCall:
    """One call of a layer in a packed pass. Its methods have the signatures of transformers' functions."""

    def __init__(self, layer: nn.Module, recurrence: Recurrence, state_shapes: StateShapes) -> None:
        self._layer, self._recurrence, self._state_shapes = layer, recurrence, state_shapes
        self._state_count = 0

    def convolve(
        self,
        hidden_states: Tensor,
        weight: Tensor,
        bias: Tensor | None = None,
        activation: str | None = None,
        dilation: int = 1,
        **_: Any,
    ) -> Tensor:
        """Map (1, num_channels, num_tokens) to the same shape."""
        if dilation != 1:
            raise UnsupportedArchitectureError(f"{type(self._layer).__name__} has a dilated convolution")
        state_key = self._register_state((weight.shape[1] - 1, weight.shape[0]))
        inputs = hidden_states.squeeze(0).T.to(weight.dtype)
        outputs = self._recurrence.convolve(state_key, inputs, weight, bias)
        if activation is not None:
            outputs = F.silu(outputs) if activation == "silu" else ACT2FN[activation](outputs)
        return outputs.to(hidden_states.dtype)[None].mT

    def apply_delta_rule(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        g: Tensor,
        beta: Tensor,
        use_qk_l2norm_in_kernel: bool = False,
        **_: Any,
    ) -> tuple[Tensor, None]:
        """The tensors are those of `ScanInputs`, with a leading batch dimension of 1."""
        if not use_qk_l2norm_in_kernel:
            raise UnsupportedArchitectureError(f"{type(self._layer).__name__} does not normalize its keys")
        return self._scan(query, key, value, g, beta, is_delta_rule=True).to(query.dtype), None

    def apply_mamba2(
        self,
        hidden_states: Tensor,
        dt: Tensor,
        A: Tensor,
        B: Tensor,
        C: Tensor,
        D: Tensor | None = None,
        dt_bias: Tensor | None = None,
        dt_softplus: bool = False,
        dt_limit: tuple[float, float] = (0.0, torch.inf),
        **_: Any,
    ) -> Tensor:
        """`C`, `B` and `hidden_states` are the queries, keys and values. The result is fp32."""
        step_size = dt if dt_bias is None else dt + dt_bias.to(dt.dtype)
        step_size = (F.softplus(step_size) if dt_softplus else step_size).clamp(*dt_limit).float()
        outputs = self._scan(C, B, hidden_states, A * step_size, step_size, is_delta_rule=False).float()
        return outputs if D is None else outputs.addcmul(D[:, None], hidden_states)

    def _scan(self, *tensors: Tensor, is_delta_rule: bool) -> Tensor:
        inputs = ScanInputs._make([*(tensor.squeeze(0) for tensor in tensors), is_delta_rule])
        return self._recurrence.scan(self._register_state(inputs.state_shape), inputs)[None]

    def _register_state(self, shape: tuple[int, ...]) -> Hashable:
        state_key = self._layer, self._state_count
        self._state_shapes[state_key] = shape
        self._state_count += 1
        return state_key


_pass_recurrence: ContextVar[Recurrence | None] = ContextVar("pass_recurrence", default=None)
_layer_call: ContextVar[_LayerCall | None] = ContextVar("layer_call", default=None)
# By function name: the variable that is set in a packed pass, and the replacement that receives its value.
_REPLACEMENTS: dict[str, tuple[ContextVar[Any], Callable[..., Any]]] = {
    _MASK_FUNCTION: (_pass_recurrence, lambda recurrence, **_: recurrence),
    _CONVOLUTION_FUNCTION: (_layer_call, _LayerCall.convolve),
    _DELTA_RULE_FUNCTION: (_layer_call, _LayerCall.apply_delta_rule),
    _MAMBA2_FUNCTION: (_layer_call, _LayerCall.apply_mamba2),
}


def _is_supported_layer(module: nn.Module) -> bool:
    """Mamba1 and Kimi's delta attention have the same convolution, and a scan that is not replaced."""
    if not any(isinstance(child, nn.Conv1d) for child in module.children()):
        return False
    names = vars(sys.modules[type(module).__module__]).keys()
    has_known_scan = not names.isdisjoint((_DELTA_RULE_FUNCTION, _MAMBA2_FUNCTION))
    is_convolution_only = getattr(module, "layer_type", None) == "conv"
    return names >= {_MASK_FUNCTION, _CONVOLUTION_FUNCTION} and (has_known_scan or is_convolution_only)


def _replace_functions(modeling_module: ModuleType) -> None:
    for name, (variable, replacement) in _REPLACEMENTS.items():
        original = getattr(modeling_module, name, None)
        if original and getattr(original, "func", None) is not _dispatch_call:
            setattr(modeling_module, name, partial(_dispatch_call, variable, replacement, original))


def _dispatch_call(
    variable: ContextVar[Any],
    replacement: Callable[..., Any],
    original: Callable[..., Any],
    /,
    *args: Any,
    **kwargs: Any,
) -> Any:
    value = variable.get()
    return original(*args, **kwargs) if value is None else replacement(value, *args, **kwargs)
