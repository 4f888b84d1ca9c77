"""The inputs of the padded path, which runs each sequence in its own right-padded row."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from preferent.kernels.host_transfer import copy_to_device
from preferent.text.data.prefix_tree import TokenIds, select_padding_id

# A padding mask takes quadratic memory, so longer rows get none. Causal attention never reaches the padding.
_MAX_MASKED_LENGTH = 1024


class PaddedRows:
    """Equal sequences share a row if their `rope_lengths`, which select the rotary frequencies, are equal.

    `inputs` and `sequence_lengths` are (num_rows, padded_length). The latter is 0 for padding.
    """

    def __init__(
        self, sequences: Sequence[TokenIds], rope_lengths: Sequence[int], device: torch.device
    ) -> None:
        keys = [(ids.tobytes(), length) for ids, length in zip(sequences, rope_lengths, strict=True)]
        sequence_by_key = dict(zip(keys, sequences, strict=True))
        row_by_key = {key: row for row, key in enumerate(sequence_by_key)}
        self._row_indices = np.array([row_by_key[key] for key in keys])
        self.sequences = list(sequence_by_key.values())
        self._mask = _build_mask(self.sequences)
        self.padded_length = self._mask.shape[1]
        self.inputs = build_padded_inputs(self.sequences, select_padding_id(self.sequences), device)
        if self.padded_length > _MAX_MASKED_LENGTH:
            self.inputs["attention_mask"].fill_(1)
        row_lengths = np.array([length for _, length in sequence_by_key])
        self.sequence_lengths = copy_to_device(self._mask * row_lengths[:, None], device)

    def count_sequences_per_token(self) -> np.ndarray:
        """Return (num_rows, padded_length), with 0 for padding."""
        return np.bincount(self._row_indices)[:, None] * self._mask

    def get_flat_indices(self, positions: Sequence[np.ndarray]) -> np.ndarray:
        """Return the index in the flattened rows of each sequence's `positions`."""
        row_offsets = np.repeat(self._row_indices, list(map(len, positions))) * self.padded_length
        return row_offsets + np.concatenate(positions)


def build_padded_inputs(
    sequences: Sequence[TokenIds], pad_token_id: int, device: torch.device
) -> dict[str, Tensor]:
    """Return right-padded `input_ids` and their `attention_mask`, each (num_sequences, max_length)."""
    mask = _build_mask(sequences)
    input_ids = np.full(mask.shape, pad_token_id, np.int64)
    input_ids[mask] = np.concatenate(sequences)
    return {
        "input_ids": copy_to_device(input_ids, device),
        "attention_mask": copy_to_device(mask.astype(np.int64), device),
    }


def _build_mask(sequences: Sequence[TokenIds]) -> np.ndarray:
    lengths = np.array([len(ids) for ids in sequences])
    return np.arange(lengths.max()) < lengths[:, None]
