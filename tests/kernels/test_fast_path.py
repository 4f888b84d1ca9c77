import pytest
import torch
from torch.utils.checkpoint import checkpoint

from preferent.kernels.fast_path import verify_differentiable_op


def verify_against_sine(fast_op, dtype=torch.float32):
    return verify_differentiable_op("sine", fast_op, torch.sin, [(3, 4)], torch.device("cpu"), dtype)


def import_missing_compiler(_):
    raise ModuleNotFoundError("No module named 'triton'")


@pytest.mark.parametrize(
    ("fast_op", "expected_cause"),
    [
        (import_missing_compiler, "ModuleNotFoundError: No module named 'triton'"),
        (lambda inputs: 1.01 * inputs.sin(), "relative error is 0.01"),
        (lambda inputs: inputs.sin() * torch.nan, "relative error is nan"),
        (lambda inputs: inputs.sin().detach() + 0 * inputs, "relative error is 1"),
        (lambda inputs: inputs.sin()[None], "shape (1, 3, 4), expected (3, 4)"),
    ],
)
def test_failing_op_is_rejected_with_its_cause(fallback_messages, fast_op, expected_cause):
    assert not verify_against_sine(fast_op)
    (message,) = fallback_messages
    assert "sine" in message and expected_cause in message


def test_rounding_is_accepted_in_inference_mode(fallback_messages):
    with torch.inference_mode():
        assert verify_against_sine(torch.sin, torch.bfloat16)
    assert not fallback_messages


def test_out_of_memory_error_propagates():
    def exhaust_memory(_):
        raise torch.OutOfMemoryError

    with pytest.raises(torch.OutOfMemoryError):
        verify_against_sine(exhaust_memory)


def test_check_inside_checkpointed_layer_leaves_recomputation_and_rng_intact():
    results = []

    def run_layer(inputs):
        if not results:
            results.append(verify_against_sine(torch.sin))
        return inputs.square()

    inputs, rng_state = torch.ones(2, requires_grad=True), torch.get_rng_state()
    checkpoint(run_layer, inputs, use_reentrant=False).sum().backward()
    assert results == [True] and inputs.grad.tolist() == [2, 2]
    assert torch.equal(torch.get_rng_state(), rng_state)
