"""Checks a fast path against the plain one before it is used. Callers cache the result, and fall back."""

import logging
from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor

logger = logging.getLogger(__name__)

# The tests add "cpu", where they run the kernels in Triton's interpreter.
TRITON_DEVICE_TYPES = {"cuda"}
_FP32_TOLERANCE, _HALF_PRECISION_TOLERANCE = 1e-3, 0.05

Outputs = Tensor | Sequence[Tensor]


def is_on_triton_device(tensor: Tensor) -> bool:
    """Return whether a Triton kernel could read `tensor`. Subclasses such as `FakeTensor` have no data."""
    return tensor.device.type in TRITON_DEVICE_TYPES and type(tensor) in (Tensor, torch.nn.Parameter)


def verify_fast_path(
    name: str, run_fast: Callable[[], Outputs], run_plain: Callable[[], Outputs], dtype: torch.dtype
) -> bool:
    """Return whether `run_fast` succeeds and matches `run_plain` up to the rounding of `dtype`.

    Otherwise, log the cause. Import Triton, compile and capture inside `run_fast`, so that their errors are
    caught too. An out-of-memory error propagates, since a later attempt may succeed.
    """
    expected_outputs = _list_outputs(run_plain())
    try:
        pairs = zip(_list_outputs(run_fast()), expected_outputs, strict=True)
        error = float(torch.stack([_compute_relative_error(*pair) for pair in pairs]).max())
    except torch.OutOfMemoryError:
        raise
    except Exception as exception:
        # A Triton compilation error starts with source code, and ends with the cause.
        lines = str(exception).strip().splitlines() or [""]
        message = lines[-1] if type(exception).__name__ == "CompilationError" else lines[0]
        cause = f"{type(exception).__name__}: {message.rstrip('.')}"
    else:
        tolerance = _FP32_TOLERANCE if dtype.itemsize >= 4 else _HALF_PRECISION_TOLERANCE
        if error <= tolerance:
            return True
        cause = f"its relative error is {error:.2g} (tolerance={tolerance}, dtype={dtype})"
    logger.warning(f"Using a slower fallback for {name}: {cause}.")
    return False


def verify_differentiable_op(
    name: str,
    fast_op: Callable[..., Outputs],
    reference_op: Callable[..., Outputs],
    shapes: Sequence[Sequence[int]],
    device: torch.device,
    dtype: torch.dtype,
    with_gradients: bool = True,
) -> bool:
    """Call `verify_fast_path` on the outputs and any gradients, with a random argument for each of `shapes`.

    `reference_op` gets its arguments in fp32. This may be called in any autograd mode, also inside a
    checkpointed layer, and does not advance the global random number generators.
    """

    def run_op(op: Callable[..., Outputs], op_dtype: torch.dtype) -> list[Tensor]:
        generator = torch.Generator().manual_seed(0)

        def sample_tensor(shape: Sequence[int]) -> Tensor:
            return torch.randn(tuple(shape), generator=generator, device="cpu").to(device, dtype)

        inputs = [sample_tensor(shape).to(op_dtype).requires_grad_(with_gradients) for shape in shapes]
        outputs = _list_outputs(op(*inputs))
        if not with_gradients:
            return outputs
        grad_outputs = [sample_tensor(output.shape).to(output.dtype) for output in outputs]
        return [*outputs, *torch.autograd.grad(outputs, inputs, grad_outputs)]

    with (
        torch.inference_mode(False),
        torch.enable_grad(),
        torch.autograd.graph.saved_tensors_hooks(Tensor.detach, Tensor.detach),
    ):
        return verify_fast_path(
            name, partial(run_op, fast_op, dtype), partial(run_op, reference_op, torch.float32), dtype
        )


def _list_outputs(outputs: Outputs) -> list[Tensor]:
    return [outputs] if isinstance(outputs, Tensor) else list(outputs)


def _compute_relative_error(actual: Tensor, expected: Tensor) -> Tensor:
    if actual.shape != expected.shape:
        raise ValueError(f"an output has shape {tuple(actual.shape)}, expected {tuple(expected.shape)}")
    actual, expected = (tensor.detach().to("cpu", torch.float64) for tensor in (actual, expected))
    return (actual - expected).norm() / expected.norm().clamp(min=1e-30)
