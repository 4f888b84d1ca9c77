"""Chooses the token budget, and the passes that checkpoint their activations, from the available memory."""

import logging
from typing import Any

from preferent.distributed.memory import get_available_bytes
from preferent.text.data.batching import MicroBatcher
from preferent.text.modeling.activation_checkpointing import (
    estimate_activation_bytes,
    limit_uncheckpointed_tokens,
)

logger = logging.getLogger(__name__)

# A micro-batch with this many hidden-state values keeps a GPU busy while Python launches its next kernels.
_SATURATING_VALUE_COUNT = 2**24
_MIN_SATURATING_TOKENS, _MAX_SATURATING_TOKENS = 4096, 16384
# Below this budget, recomputing activations is faster than a still smaller micro-batch.
_MIN_PLANNED_BUDGET, _BUDGET_MULTIPLE = 1024, 256
_MIN_RETRY_BUDGET = 16
_PADDING_TOKENS = 31  # The most that packing adds to a micro-batch
_MAX_CPU_ACTIVATION_BYTES = 2**32
_USABLE_FRACTION = 0.85  # The rest is for fragmentation.
_WORKSPACE_BYTES = 2**30  # For the LM head's chunks, and for CUDA graphs


class MemoryPlanner:
    """Sets `batcher.token_budget`, to the same value on every rank. `model` is the one in training."""

    def __init__(self, model: Any, batcher: MicroBatcher) -> None:
        self._model, self._batcher = model, batcher

    def plan(self, checkpoints_every_pass: bool) -> None:
        """Call once the weights and the optimizer state are allocated. A user's token budget is kept."""
        batcher, device_config = self._batcher, self._batcher.runtime.device_config
        usable_bytes = batcher.runtime.distributed.all_reduce_min(self._get_usable_bytes())
        token_bytes = estimate_activation_bytes(self._model, device_config.dtype)
        limit_uncheckpointed_tokens(self._model, usable_bytes // token_bytes.stored)
        # A CPU's budget follows from its caches. It stays fixed, so that a run resumes bit for bit.
        if device_config.is_cpu or batcher.is_budget_explicit:
            return
        is_checkpointed = checkpoints_every_pass or usable_bytes < _MIN_PLANNED_BUDGET * token_bytes.stored
        fitting_count = usable_bytes // (token_bytes.checkpointed if is_checkpointed else token_bytes.stored)
        saturating_count = _SATURATING_VALUE_COUNT // self._model.config.get_text_config().hidden_size
        saturating_count = min(max(saturating_count, _MIN_SATURATING_TOKENS), _MAX_SATURATING_TOKENS)
        token_budget = max(min(fitting_count, saturating_count), _MIN_PLANNED_BUDGET)
        batcher.token_budget = token_budget - token_budget % _BUDGET_MULTIPLE
        logger.info(
            f"With {usable_bytes / 2**30:.1f} GiB for activations, the token budget is "
            f"{batcher.token_budget:,}{', with activation checkpointing' if is_checkpointed else ''}."
        )

    def reduce_memory_use(self) -> bool:
        """Halve the micro-batches, and checkpoint any row that is longer. Return False at the minimum."""
        batcher = self._batcher
        if batcher.token_budget <= _MIN_RETRY_BUDGET:
            return False
        largest_count = batcher.runtime.distributed.all_reduce_max(batcher.largest_token_count)
        failed_count = min(largest_count or batcher.token_budget, batcher.token_budget)
        batcher.token_budget = max(failed_count // 2, _MIN_RETRY_BUDGET)
        limit_uncheckpointed_tokens(self._model, batcher.token_budget + _PADDING_TOKENS)
        logger.info(f"Out of memory. Repeating the step with a token budget of {batcher.token_budget:,}.")
        return True

    def _get_usable_bytes(self) -> int:
        runtime = self._batcher.runtime
        device_config, world_size = runtime.device_config, runtime.distributed.world_size
        available_bytes = get_available_bytes(device_config.device)
        if device_config.is_cpu:
            return min(available_bytes // 2, _MAX_CPU_ACTIVATION_BYTES)
        trained_count = sum(
            parameter.numel() for parameter in self._model.parameters() if parameter.requires_grad
        )
        reserved_bytes = _WORKSPACE_BYTES
        # These gradients are allocated during a step: the fp32 shards, or an fp32 sum of many micro-batches.
        if runtime.fsdp_model:
            reserved_bytes += 4 * trained_count // world_size + runtime.fsdp_model.estimate_pass_bytes()
        elif world_size == 1 and device_config.precision == "bf16":
            reserved_bytes += 4 * trained_count
        return max(int(_USABLE_FRACTION * available_bytes) - reserved_bytes, 0)
