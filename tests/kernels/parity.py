"""Helpers for comparing an op with its reference."""

import numpy as np
import pytest
import torch

from preferent.text.data.prefix_tree import pack_sequences

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


def make_random_tensors(*shapes, device="cpu", dtype=torch.float32):
    generator = torch.Generator().manual_seed(0)
    return [torch.randn(shape, generator=generator).to(device, dtype).requires_grad_() for shape in shapes]


def compute_output_and_gradients(output, inputs):
    return output, *torch.autograd.grad(output.sin().sum(), inputs)


def build_packed_batch(cached_length=0, lengths=(150, 9, 3, 70)):
    """Two prompts and then two completions of each, of `lengths`, after a common prefix of 40 tokens."""
    rng = np.random.default_rng(0)
    prefix, *prompts = (rng.integers(0, 1000, length, np.int32) for length in (40, *lengths[:2]))
    sequences = [
        np.concatenate([prefix, prompt, rng.integers(0, 1000, length, np.int32)])
        for prompt in prompts
        for length in lengths[2:]
    ]
    return pack_sequences(sequences, multiple=32, cached_length=cached_length)


def build_window_mask(window):
    return lambda query_positions, key_positions: query_positions - key_positions < (window or 10**9)


def build_dense_mask(batch, mask_function, cached_length=0):
    """(num_queries, num_slots): True where the key is an ancestor that `mask_function` allows."""
    positions, subtree_ends = torch.from_numpy(batch.positions), torch.from_numpy(batch.subtree_ends)
    slots = torch.arange(len(positions))
    is_ancestor = (slots <= slots[:, None]) & (slots[:, None] < subtree_ends)
    return (is_ancestor & mask_function(positions[:, None], positions))[cached_length:]


def assert_relative_errors_below(actual_tensors, expected_tensors, tolerance):
    for actual, expected in zip(actual_tensors, expected_tensors, strict=True):
        assert (actual.float() - expected.float()).norm() <= tolerance * expected.float().norm()
