"""The state of convolution and linear attention layers: within a packed batch, and between forward passes."""

from collections.abc import Hashable, Mapping
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from preferent.kernels.causal_convolution import compute_tree_convolution, step_convolution
from preferent.kernels.host_transfer import copy_to_device
from preferent.kernels.linear_attention import ScanInputs, compute_tree_scan
from preferent.kernels.scan_step import ScanStepper
from preferent.kernels.tree_layout import TreeLayout


class Recurrence(Protocol):
    """Defines which token precedes each token of a forward pass. `state_key` identifies a layer's state."""

    def convolve(self, state_key: Hashable, inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        """Map (num_tokens, num_channels) to the same shape. `weight` is (num_channels, kernel_size)."""

    def scan(self, state_key: Hashable, inputs: ScanInputs) -> Tensor:
        """Return (num_tokens, num_heads, value_dim)."""


class TreeRecurrence:
    """A `Recurrence` in which each token continues from the state of its parent, with gradients.

    The roots of `layout` start from the `initial_rows` of `states`, or from zeros if that is None. Its final
    states are written to `final_rows`.
    """

    def __init__(
        self,
        layout: TreeLayout,
        states: Mapping[Hashable, Tensor] | None = None,
        initial_rows: Tensor | None = None,
        final_rows: Tensor | None = None,
    ) -> None:
        self._layout, self._states = layout, states or {}
        self._initial_rows, self._final_rows = initial_rows, final_rows

    def convolve(self, state_key: Hashable, inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        initial_states = self._read_states(state_key)
        outputs, final_states = compute_tree_convolution(inputs, weight, bias, self._layout, initial_states)
        self._write_states(state_key, final_states)
        return outputs

    def scan(self, state_key: Hashable, inputs: ScanInputs) -> Tensor:
        outputs, final_states = compute_tree_scan(inputs, self._layout, self._read_states(state_key))
        self._write_states(state_key, final_states)
        return outputs

    def _read_states(self, state_key: Hashable) -> Tensor | None:
        return None if self._initial_rows is None else self._states[state_key][self._initial_rows]

    def _write_states(self, state_key: Hashable, final_states: Tensor) -> None:
        if self._final_rows is not None:
            self._states[state_key].index_copy_(0, self._final_rows, final_states.float())


class StepRecurrence:
    """A `Recurrence` in which token `i` continues from row `rows[i]` of `states`, and updates it in place."""

    def __init__(
        self, states: Mapping[Hashable, Tensor], steppers: dict[Hashable, ScanStepper], rows: Tensor
    ) -> None:
        self._states, self._steppers, self._rows = states, steppers, rows

    def convolve(self, state_key: Hashable, inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        return step_convolution(inputs, weight, bias, self._states[state_key], self._rows)

    def scan(self, state_key: Hashable, inputs: ScanInputs) -> Tensor:
        if state_key not in self._steppers:
            self._steppers[state_key] = ScanStepper(self._states[state_key])
        return self._steppers[state_key].step(inputs, self._rows)


class RecurrentCache:
    """Preallocated fp32 states of every recurrent layer, with one row for each sequence."""

    def __init__(
        self, state_shapes: Mapping[Hashable, tuple[int, ...]], row_count: int, device: torch.device
    ) -> None:
        self._device = device
        self._steppers: dict[Hashable, ScanStepper] = {}
        # The additional last row stays zero, so that row -1 is the state of an empty sequence.
        self._states = {
            key: torch.zeros(row_count + 1, *shape, dtype=torch.float32, device=device)
            for key, shape in state_shapes.items()
        }

    def build_prefill(
        self,
        parent_indices: np.ndarray,
        final_indices: np.ndarray | None = None,
        final_rows: np.ndarray | None = None,
        initial_rows: np.ndarray | None = None,
    ) -> Recurrence:
        """Return a pass that stores the state after each token `final_indices[i]` in `final_rows[i]`.

        `parent_indices` and `initial_rows` are (num_tokens,). A token whose parent is -1 continues from its
        entry of `initial_rows`, or starts a sequence if that is -1 or None. Rows are read before any write.
        Run the pass before the next step.
        """
        self._flush_steps()
        layout = TreeLayout(parent_indices, self._device, final_indices)
        root_rows = None if initial_rows is None else initial_rows[layout.root_indices]
        return TreeRecurrence(
            layout,
            self._states,
            None if root_rows is None or (root_rows < 0).all() else self._to_row_tensor(root_rows),
            None if final_rows is None else self._to_row_tensor(final_rows),
        )

    def build_step(self, rows: Tensor) -> Recurrence:
        """Return a pass that appends a token to each of `rows`. A repeated row gets an undefined state."""
        return StepRecurrence(self._states, self._steppers, rows)

    def copy_rows(self, source_rows: np.ndarray, target_rows: np.ndarray) -> None:
        self._flush_steps()
        sources, targets = self._to_row_tensor(source_rows), self._to_row_tensor(target_rows)
        for states in self._states.values():
            states.index_copy_(0, targets, states[sources])

    def resize(self, row_count: int) -> None:
        """Reallocate the states, and keep the first rows. New rows are zero."""
        self._flush_steps()
        for key, states in self._states.items():
            retained_count = min(row_count, len(states) - 1)
            self._states[key] = states.new_zeros(row_count + 1, *states.shape[1:])
            self._states[key][:retained_count] = states[:retained_count]

    def _flush_steps(self) -> None:
        while self._steppers:
            self._steppers.popitem()[1].flush()

    def _to_row_tensor(self, rows: np.ndarray) -> Tensor:
        return copy_to_device(rows, self._device, torch.int64)
