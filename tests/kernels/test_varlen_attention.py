import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from preferent.kernels.block_attention import AttentionParams, compute_reference_attention
from preferent.kernels.varlen_attention import VarlenAttention, supports_varlen_attention
from preferent.text.data.prefix_tree import pack_sequences
from tests.kernels.parity import (
    assert_relative_errors_below,
    build_dense_mask,
    build_packed_batch,
    build_window_mask,
    compute_output_and_gradients,
    make_random_tensors,
)


def make_query_key_value(batch, cached_length, device):
    query_shape, kv_shape = (1, 4, len(batch.ids) - cached_length, 64), (1, 2, len(batch.ids), 64)
    return make_random_tensors(query_shape, kv_shape, kv_shape, device=device, dtype=torch.bfloat16)


@settings(derandomize=True, deadline=None, max_examples=40)
@given(
    st.lists(st.lists(st.integers(0, 2), min_size=1, max_size=6), min_size=1, max_size=8),
    st.integers(0, 2),
    st.none() | st.integers(1, 4),
)
def test_bottom_right_aligned_segments_expose_exactly_the_ancestors(sequences, cached_length, window):
    batch = pack_sequences([np.array([*token_ids, 7, 7], np.int32) for token_ids in sequences])
    query_slots = np.flatnonzero(batch.positions >= cached_length)
    attention = VarlenAttention(batch.subtree_ends, query_slots, torch.device("cpu"), window)
    keys_by_segment = attention.key_indices.split(attention.key_offsets.diff().tolist())
    visible_keys = []
    for query_count, keys in zip(attention.query_offsets.diff(), keys_by_segment, strict=True):
        visible_keys += [
            keys[: len(keys) - offset][-(window or 0) :].tolist() for offset in reversed(range(query_count))
        ]
    mask = build_dense_mask(batch, build_window_mask(window))[query_slots]
    assert visible_keys == [row.nonzero()[:, 0].tolist() for row in mask]


@pytest.mark.gpu
@pytest.mark.parametrize(("cached_length", "window"), [(0, None), (30, 20)])
def test_varlen_attention_matches_reference(cached_length, window):
    batch = build_packed_batch(cached_length)
    tensors = make_query_key_value(batch, cached_length, "cuda")
    assert supports_varlen_attention(tensors[0], tensors[2])
    query_slots = np.arange(cached_length, len(batch.ids))
    attention = VarlenAttention(batch.subtree_ends, query_slots, torch.device("cuda"), window)
    mask = build_dense_mask(batch, build_window_mask(window), cached_length).cuda()
    params = AttentionParams(0.1, None, None)
    reference_output = compute_reference_attention(*(tensor.float() for tensor in tensors), mask, params)
    actual = compute_output_and_gradients(attention(*tensors, params.scale).float(), tensors)
    assert_relative_errors_below(actual, compute_output_and_gradients(reference_output, tensors), 0.02)


def test_varlen_attention_accepts_grouped_query_shapes_on_meta_device():
    batch = build_packed_batch(30)
    tensors = make_query_key_value(batch, 30, "meta")
    output = VarlenAttention(batch.subtree_ends, np.arange(30, len(batch.ids)), torch.device("meta"), 20)(
        *tensors, 0.1
    )
    assert output.shape == (1, len(batch.ids) - 30, 4, 64)
    gradients = torch.autograd.grad(output.sum(), tensors)
    assert [gradient.shape for gradient in gradients] == [tensor.shape for tensor in tensors]
