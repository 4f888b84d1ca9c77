import pytest
import torch

from preferent.kernels.rope import compute_reference_rope, compute_rope
from tests.kernels.parity import compute_output_and_gradients, make_random_tensors


@pytest.mark.parametrize(("head_counts", "rotary_dim", "angle_batch_size"), [((3, 1), 24, 1), ((2,), 12, 2)])
def test_rope_matches_reference(backend_device, head_counts, rotary_dim, angle_batch_size):
    angle_shape = (angle_batch_size, 3, rotary_dim)
    projected, cos, sin = make_random_tensors(
        (2, 3, sum(head_counts), 24), angle_shape, angle_shape, device=backend_device
    )
    tensors, angles = projected.transpose(1, 2).split(head_counts, 1), (cos.detach(), sin.detach())
    actual, expected = (
        compute_output_and_gradients(torch.cat(function(tensors, *angles), 1), [projected])
        for function in (compute_rope, compute_reference_rope)
    )
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-5)
    with torch.inference_mode():
        assert torch.equal(torch.cat(compute_rope(tensors, *angles), 1), actual[0])
