"""The load-balancing loss of a mixture of experts (Fedus et al. 2022), with the config's coefficient.

The loss is `num_experts * sum(load * probability)`, where an expert's load is the fraction of tokens routed
to it and its probability is the router's mean. Only the probabilities have a gradient. The loads are those
of the whole previous step, so the gradient is a sum over tokens and independent of the micro-batches.
"""

from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor

from preferent.distributed.runtime import Runtime
from preferent.kernels.host_transfer import copy_to_device
from preferent.runs.training_loop import MicroBatchMetrics
from preferent.text.data.prefix_tree import PrefixTree
from preferent.text.modeling.engine import Engine

_MEMORY_KEY = "expert_loads"


def add_load_balancing_loss(
    micro_batches: Iterator[MicroBatchMetrics],
    engine: Engine,
    runtime: Runtime,
    memory: dict[str, Tensor],
    get_trees: Callable[[], Sequence[PrefixTree]],
) -> Iterator[MicroBatchMetrics]:
    """Add the loss's gradient to each micro-batch of one step, and report its value as "aux_loss".

    `get_trees` returns the trees that all ranks train on in this step. `memory` is checkpointed.
    The value of "loss" is unchanged.
    """
    config = engine.model.config.get_text_config()
    coefficient = getattr(config, "router_aux_loss_coef", None)
    if not coefficient or not hasattr(config, "output_router_logits"):
        yield from micro_batches
        return

    statistics = _RouterStatistics(config.num_experts_per_tok)
    token_count = 0
    engine.router_hook = statistics.record
    try:
        for metrics in micro_batches:
            probability_sum = statistics.pop_probability_sum()
            if probability_sum is None or _MEMORY_KEY not in memory or "loss" not in metrics:
                yield metrics
                continue
            # The last scored token of a sequence is only predicted, so the router never sees it.
            token_count = token_count or sum(
                sequence.loss_stop - 1 for tree in get_trees() for sequence in tree
            )
            loads = copy_to_device(memory[_MEMORY_KEY], probability_sum.device)
            aux_loss = coefficient * len(loads) * (loads @ probability_sum) / token_count
            yield {**metrics, "loss": metrics["loss"] + (aux_loss - aux_loss.detach())}
    finally:
        engine.router_hook = None

    runtime.join_pending_passes()
    local_totals = [] if statistics.totals is None else [statistics.totals.cpu()]
    if rank_totals := runtime.distributed.all_gather_objects(local_totals):
        assignment_counts, probability_sums = torch.stack(rank_totals).sum(0)
        routed_count = assignment_counts.sum() / config.num_experts_per_tok
        memory[_MEMORY_KEY] = loads = assignment_counts / routed_count
        if runtime.distributed.is_main:
            yield {"aux_loss": len(loads) * (loads @ probability_sums) / routed_count}


class _RouterStatistics:
    """`totals` is (2, num_experts): assignment counts and probability sums, over tokens and layers."""

    def __init__(self, top_k: int) -> None:
        self.totals: Tensor | None = None
        self._top_k = top_k
        self._pending_sums: list[Tensor] = []

    def record(self, router_logits: Sequence[Tensor], token_weights: Tensor) -> None:
        """`token_weights` counts the sequences that contain each token: 0 for padding, 2 if shared by two."""
        assignment_weights = token_weights.repeat_interleave(self._top_k)
        layer_totals = []
        for logits in router_logits:
            probabilities = logits.flatten(0, -2).float().softmax(-1)
            experts = probabilities.topk(self._top_k).indices.flatten()
            counts = token_weights.new_zeros(logits.shape[-1]).index_add_(0, experts, assignment_weights)
            layer_totals.append(torch.stack([counts, token_weights @ probabilities]))
        totals = torch.stack(layer_totals).sum(0)
        self._pending_sums.append(totals[1] / len(layer_totals))
        self.totals = totals.detach() if self.totals is None else self.totals + totals.detach()

    def pop_probability_sum(self) -> Tensor | None:
        """Return the differentiable sums (num_experts,) since the last call, averaged over layers."""
        pending_sums, self._pending_sums = self._pending_sums, []
        return torch.stack(pending_sums).sum(0) if pending_sums else None
