import pytest
import torch

from preferent.kernels import linear
from tests.kernels.parity import DEVICES, compute_output_and_gradients, make_random_tensors

requires_onednn = pytest.mark.skipif(not linear.supports_prepacking(is_fp32=True), reason="needs oneDNN")


def assert_matches_reference(function, device):
    tensors = make_random_tensors((2, 150, 200), (170, 200), (170,), device=device)
    actual = compute_output_and_gradients(function(*tensors), tensors)
    expected = compute_output_and_gradients(linear.compute_reference_linear(*tensors), tensors)
    torch.testing.assert_close(actual, expected, rtol=1e-3, atol=2e-3)


@pytest.mark.parametrize("device", DEVICES)
def test_linear_matches_reference(device):
    assert_matches_reference(linear.compute_linear, device)


@requires_onednn
def test_onednn_linear_matches_reference():
    assert_matches_reference(linear.OneDNNLinearFunction.apply, "cpu")
