"""LongRoPE during decoding. transformers reads the largest position on the host, so a step uses a table."""

from collections.abc import Callable, Hashable
from functools import partial
from sys import maxsize
from typing import Any

import torch
from torch import Tensor, nn

from preferent.text.modeling.engine import Engine


class RotaryTables:
    """The rotary embedding of each of `length` positions, when that position is the last of its sequence."""

    def __init__(self, engine: Engine, length: int) -> None:
        self._rope, self._length = engine.rope, length
        self._tables: dict[Hashable, Any] = {}
        # Dynamic NTK scaling has other frequencies for every length, which are too many to tabulate.
        is_tabulated = (
            self._rope.get_next_threshold(0) < maxsize and self._rope.get_canonical_length(maxsize) != maxsize
        )
        modules = engine.model.get_decoder().modules() if is_tabulated else ()
        self._modules = [module for module in modules if hasattr(module, "original_max_seq_len")]

    def get_forwards(self) -> dict[nn.Module, Callable[..., Any]]:
        return {module: partial(self._look_up_embeddings, module, module.forward) for module in self._modules}

    def _look_up_embeddings(
        self,
        module: nn.Module,
        forward: Callable[..., Any],
        hidden_states: Tensor,
        position_ids: Tensor,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        key = module, args, tuple(kwargs.items())
        if key not in self._tables:
            positions = torch.arange(self._length, device=position_ids.device)[None]
            with self._rope.use_sequence_lengths(positions + 1):
                self._tables[key] = forward(hidden_states, positions, *args, **kwargs)
        tables = self._tables[key]
        if isinstance(tables, tuple):
            return tuple(table[0, position_ids] for table in tables)
        return tables[0, position_ids]
