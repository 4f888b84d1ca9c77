import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from preferent.kernels.block_attention import AttentionParams, compute_reference_attention
from preferent.kernels.tree_attention import TreeAttention, supports_tree_attention
from preferent.text.data.prefix_tree import pack_sequences
from tests.kernels.interpreter import interpret_triton
from tests.kernels.parity import (
    assert_relative_errors_below,
    build_dense_mask,
    build_packed_batch,
    build_window_mask,
    compute_output_and_gradients,
    make_random_tensors,
)


def compare_with_reference(batch, device, dtype, dims, window=None, softcap=None, has_sinks=False):
    """The slots of the first 30 positions have no query. The inputs are slices of one projection."""
    query_slots = np.flatnonzero((batch.positions >= 30) | (batch.ids == 0))
    key_dim, value_dim = dims
    shapes = (1, len(batch.ids), 6 * key_dim + 2 * value_dim), (4,)
    inputs = make_random_tensors(*shapes, device=device, dtype=dtype)[: 1 + has_sinks]
    mask = build_dense_mask(batch, build_window_mask(window))[query_slots].to(device)

    def run_attention(attend, compute_dtype):
        projected, *sinks = (tensor.to(compute_dtype) for tensor in inputs)
        query, key, value = projected.split([4 * key_dim, 2 * key_dim, 2 * value_dim], -1)
        query, key, value = (
            tensor.unflatten(2, (head_count, -1)).transpose(1, 2)
            for tensor, head_count in ((query[:, query_slots], 4), (key, 2), (value, 2))
        )
        params = AttentionParams(2 * key_dim**-0.5, softcap, sinks[0] if sinks else None)
        return compute_output_and_gradients(attend(query, key, value, params).float(), inputs)

    actual = run_attention(TreeAttention(batch.positions, batch.subtree_ends, query_slots, window), dtype)
    expected = run_attention(
        lambda q, k, v, params: compute_reference_attention(q, k, v, mask, params), torch.float32
    )
    assert_relative_errors_below(actual, expected, 1e-4 if dtype == torch.float32 else 0.02)


@pytest.mark.parametrize(
    ("dtype", "options"),
    [(torch.float16, {}), (torch.float32, {"window": 20, "softcap": 2.0, "has_sinks": True})],
)
def test_interpreted_kernels_match_reference(dtype, options):
    with interpret_triton():
        compare_with_reference(build_packed_batch(lengths=(25, 9, 3, 20)), "cpu", dtype, (24, 16), **options)


def test_interpreted_kernels_pass_first_use_check(fallback_messages):
    query = torch.empty(1, 1, 1, 8, dtype=torch.float16)
    with interpret_triton():
        assert supports_tree_attention(
            query, query, AttentionParams(1, None, torch.empty(1)), has_window=True
        )
    assert not fallback_messages


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("dims", "options"),
    [((64, 64), {}), ((512, 512), {"window": 20, "softcap": 2.0, "has_sinks": True})],
)
def test_compiled_kernels_match_reference(dims, options):
    compare_with_reference(build_packed_batch(), "cuda", torch.bfloat16, dims, **options)


@settings(derandomize=True, deadline=None, max_examples=40)
@given(
    st.lists(st.lists(st.integers(0, 2), min_size=1, max_size=12), min_size=1, max_size=8),
    st.none() | st.integers(1, 5),
    st.integers(0, 2),
)
def test_needed_blocks_cover_every_visible_key(sequences, window, cached_length):
    batch = pack_sequences([np.array([7] * cached_length + ids, np.int32) for ids in sequences])
    query_slots = np.flatnonzero(batch.positions >= cached_length)
    is_needed = TreeAttention(batch.positions, batch.subtree_ends, query_slots, window).find_needed_blocks(4)
    queries, keys = build_dense_mask(batch, build_window_mask(window))[query_slots].numpy().nonzero()
    assert is_needed[queries // 4, keys // 4].all()


@pytest.mark.parametrize(("sequence_length", "window"), [(100, None), (10_000, 100)])
def test_needed_blocks_follow_attended_keys(sequence_length, window):
    token_ids = np.random.default_rng(0).integers(0, 1000, 10_000, np.int32)
    batch = pack_sequences(list(token_ids.reshape(-1, sequence_length)))
    attention = TreeAttention(batch.positions, batch.subtree_ends, np.arange(len(batch.ids)), window)
    assert attention.find_needed_blocks(64).sum(1).max() <= 5
