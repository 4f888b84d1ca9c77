"""The parts and sizes of a model that determine its cost, and the FLOPs of a training step."""

from collections import Counter
from collections.abc import Sequence
from statistics import mean
from typing import Any

from torch import nn

from preferent.runs.throughput import Workload
from preferent.text.data.prefix_tree import PrefixTree, count_common_prefix

_UNLIMITED_WINDOW = 2**62


def get_text_model(model: Any) -> Any:
    """Return a multimodal model's decoder, or else the model itself."""
    config = model.config
    return model if config.get_text_config() is config or config.is_encoder_decoder else model.get_decoder()


def count_active_experts(text_config: Any) -> int:
    """Return the number of routed experts that each token uses, or 0 for a dense model."""
    return getattr(text_config, "num_experts_per_tok", None) or 0


class FlopCounter:
    """Counts the matrix products that a forward and a backward pass require, without recomputation.

    A shared prefix counts once, attention counts only the keys that a query sees, and the LM head only the
    tokens that have a loss. A weight takes 6 FLOPs per token, or 4 if it is frozen.
    """

    def __init__(self, model: Any) -> None:
        config, head = model.config.get_text_config(), model.get_output_embeddings()
        head_modules = set(head.modules()) if head is not None else set()
        layer_modules = set(get_text_model(model).modules()) - head_modules
        self._layer_flops = sum(_count_module_flops(module, config) for module in layer_modules)
        self._head_flops = sum(_count_module_flops(module, config) for module in head_modules)

        layer_types = getattr(config, "layer_types", None)
        window = getattr(config, "sliding_window", None) or _UNLIMITED_WINDOW
        windows = {"full_attention": _UNLIMITED_WINDOW, "sliding_attention": window}
        self._layer_counts_by_window = Counter(
            [windows[name] for name in layer_types if name in windows]
            if layer_types
            else [window] * config.num_hidden_layers
        )
        head_count = getattr(config, "num_attention_heads", 0)
        # Gemma 4's head size differs by layer, so its config has no single value.
        head_sizes = [
            module.head_dim for module in layer_modules if {"head_dim", "q_proj"} <= set(dir(module))
        ]
        head_size = mean(head_sizes) if head_sizes else config.hidden_size // max(head_count, 1)
        self._flops_per_key = 12 * head_count * head_size  # Two products forward, and four backward

    def compute_workload(self, trees: Sequence[PrefixTree]) -> Workload:
        token_count = scored_count = key_count = 0
        for tree in trees:
            for index, sequence in enumerate(tree):
                start = count_common_prefix(tree[0].ids, sequence.ids) if index else 0
                token_count += len(sequence.ids) - start
                scored_count += int(sequence.scored.sum())
                key_count += sum(
                    layer_count * (_count_keys(len(sequence.ids), window) - _count_keys(start, window))
                    for window, layer_count in self._layer_counts_by_window.items()
                )
        flops = token_count * self._layer_flops + scored_count * self._head_flops
        return Workload(token_count, flops + key_count * self._flops_per_key)


def _count_module_flops(module: Any, config: Any) -> float:
    """For each token, in the module's own matrices."""
    flops = 0.0
    for parameter in () if isinstance(module, nn.Embedding) else module.parameters(recurse=False):
        # A 4-bit weight is stored as a column of bytes.
        size = (
            module.in_features * module.out_features if isinstance(module, nn.Linear) else parameter.numel()
        )
        if parameter.ndim == 3 and count_active_experts(config) and not isinstance(module, nn.Conv1d):
            size *= count_active_experts(config) / len(parameter)
        flops += (parameter.ndim > 1) * size * (6 if parameter.requires_grad else 4)
    return flops


def _count_keys(length: int, window: int) -> int:
    """Return the number of keys that the first `length` queries of a sequence attend to, in total."""
    causal_length = min(length, window)
    return causal_length * (causal_length + 1) // 2 + (length - causal_length) * window
