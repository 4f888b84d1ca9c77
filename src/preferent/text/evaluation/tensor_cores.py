"""An fp32 evaluation uses TF32 tensor cores if, on a sample, their error is far below its margins."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import numpy as np
import torch

from preferent.distributed.device import DeviceConfig
from preferent.text.data.batching import BatchLayout, CompletionFunction, MicroBatcher
from preferent.text.data.prefix_tree import PrefixTree, count_tree_tokens

logger = logging.getLogger(__name__)

# A smaller evaluation takes less time in full precision than loading its models for the sample would.
MIN_TOKEN_COUNT = 50_000
SAMPLE_SIZE = 32
MAX_RELATIVE_ERROR = 0.02


@contextmanager
def use_tf32(is_enabled: bool) -> Iterator[None]:
    """Load no engine in the block: its startup checks need full precision."""
    previous_precision = torch.get_float32_matmul_precision()
    torch.set_float32_matmul_precision("high" if is_enabled else previous_precision)
    try:
        yield
    finally:
        torch.set_float32_matmul_precision(previous_precision)


def could_use_tf32(device_config: DeviceConfig, trees: Sequence[PrefixTree]) -> bool:
    """With `--precision`, the evaluation uses exactly that. Every CUDA device with bf16 also has TF32."""
    has_tf32 = device_config.device.type == "cuda" and device_config.precision == "bf16"
    is_allowed = has_tf32 and device_config.is_precision_automatic
    return is_allowed and sum(map(count_tree_tokens, trees)) >= MIN_TOKEN_COUNT


def run_sample(
    batcher: MicroBatcher, engine: BatchLayout, function: CompletionFunction, trees: Sequence[PrefixTree]
) -> np.ndarray:
    """Return (2, num_completions): `function` on a sample of `trees`, in full precision and with TF32."""
    sample, outputs = trees[:: max(len(trees) // SAMPLE_SIZE, 1)], []
    for is_enabled in (False, True):
        with use_tf32(is_enabled):
            outputs.append(np.concatenate(batcher.map_completions(engine, function, sample)))
    return np.stack(outputs)


def is_margin_preserved(margins: np.ndarray) -> bool:
    """`margins` are differences of the outputs of `run_sample`."""
    exact_margins, tf32_margins = margins
    error, size = np.linalg.norm(tf32_margins - exact_margins), np.linalg.norm(exact_margins)
    if is_preserved := bool(error < MAX_RELATIVE_ERROR * size):
        logger.info(f"Evaluating with TF32, which changes the margins of a sample by {error / size:.2%}.")
    return is_preserved


def preserves_score_margins(
    batcher: MicroBatcher, engine: BatchLayout, function: CompletionFunction, trees: Sequence[PrefixTree]
) -> bool:
    """Return whether TF32 is worthwhile, and keeps the differences between the scores of each tree."""
    if not could_use_tf32(batcher.runtime.device_config, trees):
        return False

    def compute_margins(batch: list[PrefixTree]) -> torch.Tensor:
        scores = function(batch).split([tree[-1].completion_index + 1 for tree in batch])
        return torch.cat([tree_scores - tree_scores.mean() for tree_scores in scores])

    return is_margin_preserved(run_sample(batcher, engine, compute_margins, trees))
