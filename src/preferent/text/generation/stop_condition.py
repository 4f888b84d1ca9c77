"""Finds the token at which a completion meets a stop token or a stop string."""

from collections.abc import Callable, Collection, Sequence
from typing import NamedTuple

import numpy as np

from preferent.text.data.prefix_tree import TokenIds


class StopCondition(NamedTuple):
    """`find_strings` returns those of `strings` that occur in the text of some token ids."""

    token_ids: Collection[int] = ()
    strings: Sequence[str] = ()
    find_strings: Callable[[TokenIds], list[str]] = lambda _: []

    def find_stop_length(self, token_ids: list[int], checked_length: int) -> int | None:
        """Return the first length above `checked_length` at which the completion stops, or None."""
        lengths = range(checked_length + 1, len(token_ids) + 1)
        stop_length = next((length for length in lengths if token_ids[length - 1] in self.token_ids), None)
        lengths = range(lengths.start, (stop_length or len(token_ids)) + 1)
        # Detokenizing is slow, so all new tokens are tested together first.
        if not (self.strings and self._has_string(token_ids, lengths[0], lengths[-1])):
            return stop_length
        return next(
            (length for length in lengths if self._has_string(token_ids, length, length)), stop_length
        )

    def _has_string(self, token_ids: list[int], min_length: int, max_length: int) -> bool:
        # A token has at least one byte, so this many tokens cover a stop string and the tokens before it.
        window_length = max(len(stop.encode()) for stop in self.strings) + 2
        window = token_ids[max(min_length - window_length, 0) : max_length]
        return bool(self.find_strings(np.array(window, np.int32)))
