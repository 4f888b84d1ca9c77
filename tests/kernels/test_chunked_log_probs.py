import pytest
import torch

from preferent.kernels import chunked_log_probs
from preferent.kernels.chunked_log_probs import LogitTransform
from tests.kernels.parity import compute_output_and_gradients, make_random_tensors

VOCAB_SIZE = 700


@pytest.fixture(autouse=True)
def use_small_chunks(monkeypatch):
    """Each chunk has two rows, and the backward pass recomputes all but the first."""
    settings = {"_CHUNK_BYTES": 1, "_CUDA_CHUNK_FRACTION": 1e-9, "_ROW_ALIGNMENT": 2, "_MAX_SAVED_CHUNKS": 1}
    for name, value in settings.items():
        monkeypatch.setattr(chunked_log_probs, name, value)


def make_inputs(device="cpu"):
    """Repeated rows, an unused row, the first and the last token, and a row of padding."""
    tensors = make_random_tensors((5, 8), (VOCAB_SIZE, 8), (VOCAB_SIZE,), device=device)
    row_indices = torch.tensor([0, 0, 0, 3, 4], device=device)
    targets = torch.tensor([VOCAB_SIZE - 1, 255, 255, 0, 17], device=device)
    return tensors, (row_indices, targets)


@pytest.mark.parametrize(
    "transform", [LogitTransform(), LogitTransform(0.5, None, 0.7), LogitTransform(2, 3, 0.7)]
)
def test_chunked_log_probs_match_reference(backend_device, transform):
    tensors, indices = make_inputs(backend_device)
    actual, expected = (
        compute_output_and_gradients(function(*tensors, *indices, transform), tensors)
        for function in (
            chunked_log_probs.compute_chunked_log_probs,
            chunked_log_probs.compute_reference_log_probs,
        )
    )
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-5)


def test_backward_accumulates_into_existing_weight_gradient():
    tensors, indices = make_inputs()
    weight = tensors[1]
    reference_log_probs = chunked_log_probs.compute_reference_log_probs(*tensors, *indices, LogitTransform())
    (expected,) = torch.autograd.grad(reference_log_probs.sum(), weight)
    weight.grad = buffer = torch.ones_like(weight)
    chunked_log_probs.compute_chunked_log_probs(*tensors, *indices, LogitTransform()).sum().backward()
    assert weight.grad is buffer
    torch.testing.assert_close(buffer, expected + 1)


@pytest.mark.parametrize(("is_trained", "expected_product_count"), [(True, 3), (False, 2)])
def test_vocabulary_product_count(monkeypatch, is_trained, expected_product_count):
    monkeypatch.setattr(chunked_log_probs, "_CHUNK_BYTES", 2**20)
    (hidden_states, weight, _), indices = make_inputs()
    weight.requires_grad_(is_trained)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        log_probs = chunked_log_probs.compute_chunked_log_probs(
            hidden_states, weight, None, *indices, LogitTransform()
        )
        log_probs.sum().backward()
    assert (
        sum(event.name in ("aten::mm", "aten::addmm_") for event in profile.events())
        == expected_product_count
    )


def test_log_probs_are_identical_with_and_without_gradients(backend_device):
    tensors, indices = make_inputs(backend_device)
    expected = chunked_log_probs.compute_chunked_log_probs(*tensors, *indices, LogitTransform())
    with torch.no_grad():
        assert torch.equal(
            chunked_log_probs.compute_chunked_log_probs(*tensors, *indices, LogitTransform()), expected
        )
