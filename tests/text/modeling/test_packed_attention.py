import pytest
import torch
from transformers import masking_utils

from preferent.kernels import tree_attention
from preferent.kernels.block_attention import AttentionParams, compute_reference_attention
from preferent.text.modeling.packed_attention import PackedAttention
from tests.host_sync import forbid_host_sync
from tests.kernels.interpreter import interpret_triton
from tests.kernels.parity import build_dense_mask, build_packed_batch, make_random_tensors

PARAMS = AttentionParams(0.3, None, None)


@pytest.mark.parametrize(
    ("mask_function", "uses_tree_attention"),
    [
        (masking_utils.causal_mask_function, True),
        (masking_utils.sliding_window_causal_mask_function(20), True),
        (masking_utils.chunked_causal_mask_function(100, torch.zeros(1)), False),
        (lambda _, __, query, key: (query - key < 20) | (key < 4), False),
    ],
)
def test_tree_attention_is_selected_only_for_causal_and_sliding_masks(mask_function, uses_tree_attention):
    batch = build_packed_batch()
    query = torch.empty(1, 2, len(batch.ids), 8, device="meta")
    attention = PackedAttention(batch, query.device, lambda *positions: mask_function(0, 0, *positions))
    with forbid_host_sync() as launches:
        attention(None, query, query, query, PARAMS)
    assert ("_attend_kernel" in launches) == uses_tree_attention


def test_attention_falls_back_and_logs_once_if_kernel_cannot_be_built(monkeypatch):
    def raise_error(*_):
        raise RuntimeError("Failed to find C compiler.")

    messages = []
    monkeypatch.setattr("preferent.kernels.fast_path.logger.warning", messages.append)
    monkeypatch.setattr(tree_attention.TreeAttention, "__call__", raise_error)
    batch = build_packed_batch()
    # No other test has this head size, whose check is cached.
    tensors = make_random_tensors(*[(1, 2, len(batch.ids), 7)] * 3)
    expected = compute_reference_attention(*tensors, build_dense_mask(batch, torch.ge), PARAMS)
    with interpret_triton():
        for _ in range(2):
            actual = PackedAttention(batch, torch.device("cpu"), torch.ge)(None, *tensors, PARAMS)
            torch.testing.assert_close(actual, expected)
    assert messages == [
        "Using a slower fallback for tree attention: RuntimeError: Failed to find C compiler."
    ]
