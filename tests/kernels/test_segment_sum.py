import pytest
import torch

from preferent.kernels.segment_sum import compute_reference_segment_sums, compute_segment_sums
from tests.kernels.parity import DEVICES, compute_output_and_gradients, make_random_tensors


@pytest.mark.parametrize("device", DEVICES)
def test_segment_sums_match_reference(device):
    tensors = make_random_tensors((9,), device=device)
    actual, expected = (
        compute_output_and_gradients(function(*tensors, [2, 0, 6, 1]), tensors)
        for function in (compute_segment_sums, compute_reference_segment_sums)
    )
    torch.testing.assert_close(actual, expected)
