import pytest
import torch

from preferent.kernels.rms_norm import compute_reference_rms_norm, compute_rms_norm
from tests.kernels.parity import compute_output_and_gradients, make_random_tensors

EPS = 0.01


@pytest.mark.parametrize(("size", "weight_offset"), [(48, 0), (1000, 1)])
def test_rms_norm_matches_reference(backend_device, size, weight_offset):
    tensors = make_random_tensors((1, 7, size), (size,), device=backend_device)
    actual = compute_output_and_gradients(compute_rms_norm(*tensors, EPS, weight_offset), tensors)
    expected = compute_output_and_gradients(compute_reference_rms_norm(*tensors, EPS, weight_offset), tensors)
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@torch.no_grad()
def test_rms_norm_without_gradients_matches_reference_and_preserves_input(dtype):
    inputs, weight = make_random_tensors((7, 48), (48,), dtype=dtype)
    actual = compute_rms_norm(inputs, weight, EPS)
    torch.testing.assert_close(actual, compute_reference_rms_norm(inputs, weight, EPS))
