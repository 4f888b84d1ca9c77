import numpy as np
import pytest
import torch

from preferent.kernels import paged_attention
from preferent.kernels.block_attention import AttentionParams, compute_reference_attention
from preferent.kernels.paged_attention import PAGE_SIZE, KVPages, PagedAttention, PageTable

# The first two rows share page 5. The third has no cached token, and the fourth starts a new page.
PAGE_IDS = [[5, 1, 3], [5, 2, 0], [4, 0, 0], [6, 7, 0]]
POSITIONS = [3 * PAGE_SIZE - 1, PAGE_SIZE + 4, 0, PAGE_SIZE]


@pytest.mark.parametrize(
    ("head_count", "key_dim", "value_dim", "window", "softcap", "has_sinks", "split_count"),
    [(6, 16, 16, None, None, False, 1), (4, 24, 8, 40, 2.0, True, 2)],
)
def test_paged_attention_matches_dense_reference_and_stores_new_token(
    backend_device, monkeypatch, head_count, key_dim, value_dim, window, softcap, has_sinks, split_count
):
    monkeypatch.setattr("preferent.kernels.triton_kernels.paged_attention._MAX_SPLIT_COUNT", split_count)
    torch.manual_seed(0)
    with torch.device(backend_device):
        # Column slices of one matrix, as a fused projection returns them.
        parts = torch.randn(4, 1000).split(
            [
                head_count * key_dim,
                2 * key_dim,
                2 * value_dim,
                1000 - (head_count + 2) * key_dim - 2 * value_dim,
            ],
            1,
        )
        query, key, value = (
            part.unflatten(1, (-1, dim))
            for part, dim in zip(parts, (key_dim, key_dim, value_dim), strict=False)
        )
        params = AttentionParams(0.3, softcap, torch.randn(head_count) if has_sinks else None)
        page_ids, positions = torch.tensor(PAGE_IDS), torch.tensor(POSITIONS)
        indices = torch.arange(3 * PAGE_SIZE)
    window_starts = (positions - window + 1).clamp(min=0) if window else None
    pages = KVPages(key, value)
    pages.resize(8)
    pages.keys.normal_(), pages.values.normal_()
    pages.resize(9)  # Moves the pages.
    slots = page_ids[:, indices // PAGE_SIZE], (indices % PAGE_SIZE).expand(4, -1)
    expected_keys, expected_values = pages.read(*slots)
    expected_keys[range(4), positions], expected_values[range(4), positions] = key, value
    mask = (indices <= positions[:, None]) & (indices > positions[:, None] - (window or 1000))
    expected = compute_reference_attention(
        query[:, :, None],
        expected_keys.transpose(1, 2),
        expected_values.transpose(1, 2),
        mask[:, None, None],
        params,
    )

    attention = PagedAttention(PageTable(page_ids, np.array([3, 2, 1, 2])), positions, window_starts)
    torch.testing.assert_close(
        attention(query, key, value, pages, params), expected[:, 0], rtol=1e-4, atol=1e-5
    )
    torch.testing.assert_close(pages.read(*slots), (expected_keys, expected_values), rtol=0, atol=0)


def test_kernel_with_wrong_result_falls_back_and_logs_cause(monkeypatch, fallback_messages):
    monkeypatch.setattr(PagedAttention, "run_kernel", lambda self, query, *_: query)
    arguments = (2, 8), (1, 8), torch.device("cpu"), torch.float32, None, False, False
    assert not paged_attention._verify_kernel.__wrapped__(*arguments)
    assert "paged attention kernel: its relative error" in fallback_messages[0]
