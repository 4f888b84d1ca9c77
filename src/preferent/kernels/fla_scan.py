"""Gated linear attention on a prefix tree with the kernels of flash-linear-attention, an optional package.

They take unbranched sequences, and differentiate their initial and final states. So the tree is cut at its
forks, and each level of branches is one variable-length call.
"""

from functools import cache
from importlib.util import find_spec

import torch
from torch import Tensor

from preferent.kernels.fast_path import is_on_triton_device
from preferent.kernels.host_transfer import copy_to_device
from preferent.kernels.tree_layout import TreeLayout

_MAX_KEY_DIM = 256


def supports_fla_scan(key: Tensor) -> bool:
    """In fp32, its products would be rounded to TF32."""
    is_supported = key.dtype == torch.bfloat16 and key.shape[-1] <= _MAX_KEY_DIM
    return is_supported and is_on_triton_device(key) and _is_fla_installed()


def compute_fla_scan(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    log_decay: Tensor,
    step_size: Tensor,
    is_delta_rule: bool,
    layout: TreeLayout,
    initial_states: Tensor | None,
) -> tuple[Tensor, Tensor]:
    """Like `linear_attention.compute_tree_scan`."""
    from fla.ops.gated_delta_rule import chunk_gated_delta_rule
    from fla.ops.simple_gla import chunk_simple_gla

    tensors = {"q": query, "k": key, "v": value, "g": log_decay}
    options: dict[str, float]
    if is_delta_rule:
        tensors["beta"] = step_size
        scan, options = chunk_gated_delta_rule, {"use_qk_l2norm_in_kernel": True}
    else:
        tensors["v"] = (value * step_size[..., None]).to(value.dtype)
        for name in ("q", "k"):
            tensors[name] = tensors[name].repeat_interleave(value.shape[1] // key.shape[1], 1)
        scan, options = chunk_simple_gla, {"scale": 1.0}
    schedule = layout.get_chunk_schedule(None)
    token_counts = [int(level.offsets[-1]) for level in schedule.levels]
    tensors_by_level = {
        name: tensor.index_select(0, schedule.token_indices).split(token_counts)
        for name, tensor in tensors.items()
    }

    outputs, states = [], initial_states
    final_states = [value.new_empty(0, value.shape[1], key.shape[2], value.shape[2], dtype=torch.float32)]
    for index, level in enumerate(schedule.levels):
        if states is not None:
            is_in_order = level.parent_indices is None
            states = states[: len(level.offsets) - 1] if is_in_order else states[level.parent_indices]
        output, states = scan(
            **{name: level_tensors[index][None] for name, level_tensors in tensors_by_level.items()},
            **options,
            initial_state=states,
            output_final_state=level.state_count > 0,
            cu_seqlens=copy_to_device(level.offsets, value.device),
            cu_seqlens_cpu=level.offsets,
        )
        outputs.append(output.squeeze(0))
        if level.final_indices is not None:
            final_states.append(states.detach()[level.final_indices])
    token_outputs = torch.cat(outputs).index_select(0, schedule.slot_indices)
    return token_outputs, torch.cat(final_states).index_select(0, schedule.final_order)


@cache
def _is_fla_installed() -> bool:
    return find_spec("fla") is not None
