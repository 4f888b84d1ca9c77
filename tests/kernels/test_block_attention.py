import numpy as np
import pytest
import torch

from preferent.kernels.block_attention import AttentionParams, BlockAttention, compute_reference_attention
from preferent.text.data.prefix_tree import pack_sequences
from tests.kernels.parity import (
    DEVICES,
    build_dense_mask,
    build_packed_batch,
    build_window_mask,
    compute_output_and_gradients,
    make_random_tensors,
)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(("softcap", "has_sinks"), [(None, False), (2.0, False), (None, True)])
@pytest.mark.parametrize(("mask_function", "cached_length"), [(torch.ge, 0), (build_window_mask(20), 30)])
def test_block_attention_matches_reference(device, softcap, has_sinks, mask_function, cached_length):
    batch = build_packed_batch(cached_length)
    query_shape, kv_shape = (1, 4, len(batch.ids) - cached_length, 8), (1, 2, len(batch.ids), 8)
    *tensors, sinks = make_random_tensors(query_shape, kv_shape, kv_shape, (4,), device=device)
    params = AttentionParams(0.3, softcap, sinks if has_sinks else None)
    inputs = [*tensors, sinks] if has_sinks else tensors

    query_slots = np.arange(cached_length, len(batch.ids))
    attention = BlockAttention(
        batch.positions, batch.subtree_ends, query_slots, torch.device(device), mask_function
    )
    mask = build_dense_mask(batch, mask_function, cached_length).to(device)
    actual = compute_output_and_gradients(attention(*tensors, params), inputs)
    expected = compute_output_and_gradients(compute_reference_attention(*tensors, mask, params), inputs)
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-4)


def test_key_count_grows_linearly_with_number_of_sequences():
    def count_keys(sequence_count):
        batch = pack_sequences(
            list(np.random.default_rng(0).integers(0, 1000, (sequence_count, 100), np.int32))
        )
        slots = np.arange(len(batch.ids))
        attention = BlockAttention(batch.positions, batch.subtree_ends, slots, torch.device("cpu"), torch.ge)
        return sum(block.key_count for block in attention.blocks)

    assert count_keys(100) < 12 * count_keys(10)
