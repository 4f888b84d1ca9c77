"""Joins the rows of one prompt or one `group` into one example, and stores the examples in order."""

import json
import re
from array import array
from dataclasses import replace
from itertools import groupby
from typing import Any

from preferent.common.disk_list import DiskBackedList, encode_json
from preferent.common.hashing import hash_text
from preferent.data.dataset import ExampleDataset, ExampleList
from preferent.data.errors import DroppedRowError, RowError
from preferent.data.layouts.comparisons import join_pairs, normalize_prompt
from preferent.data.layouts.registry import Layout
from preferent.data.media import remove_image_paths
from preferent.data.records import Example, has_media

# Columns that are part of the model's input, so rows that differ in one have different prompts.
_CONTEXT_COLUMN = re.compile(r"chat_template_kwargs|(image|video|audio)s?", re.IGNORECASE)


class ExampleGrouper:
    """Appends examples to `dataset`. A joined example takes the position of its first row."""

    def __init__(self, dataset: ExampleDataset, layout: Layout) -> None:
        self._dataset, self._join_examples = dataset, layout.join_examples
        self._joins_pairs = layout.join_examples is join_pairs
        self._pending_examples = ExampleList()
        self._pending_columns = DiskBackedList[Any]()
        self._group_keys = array("Q")

    def add(self, example: Example, source_columns: dict[str, Any] | None) -> None:
        """`source_columns` is passed to `ExampleList.append`. A joined example gets its first row's."""
        is_grouped = not self._joins_pairs or (
            example.extra_columns.get("group") is not None and len(example.comparisons) == 1
        )
        if not is_grouped and not self._group_keys:
            self._store_example(example, source_columns)
            return
        self._pending_examples.append(example)
        if source_columns is not None:
            self._pending_columns.append(json.dumps(source_columns).encode())
        self._group_keys.append(self._compute_group_key(example) if is_grouped else len(self._group_keys))

    def _compute_group_key(self, example: Example) -> int:
        # The prompt is part of the key, since `group` may also name a topic, or restart in each file.
        columns = example.extra_columns
        attribute = None if self._joins_pairs else columns.get("attribute")
        context = sorted(
            (name, encode_json(value))
            for name, value in columns.items()
            if value and _CONTEXT_COLUMN.fullmatch(name)
        )
        if context and has_media(example):
            context = []
        group = str(columns.get("group")).strip()
        return hash_text(
            encode_json(
                [
                    group,
                    attribute,
                    remove_image_paths(normalize_prompt(example.prompt)),
                    example.tools,
                    context,
                ]
            )
        )

    def close(self) -> None:
        """Join and store the pending examples."""
        if not self._group_keys:
            return
        import numpy as np

        _, first_indices, group_ids = np.unique(
            np.frombuffer(self._group_keys, np.uint64), return_index=True, return_inverse=True
        )
        group_starts = first_indices[group_ids]
        for start, indices in groupby(np.argsort(group_starts, kind="stable"), group_starts.__getitem__):
            members = [self._pending_examples[int(index)] for index in indices]
            source_columns = self._pending_columns[int(start)] if self._pending_columns else None
            try:
                if self._joins_pairs:
                    self._store_example(
                        join_pairs(members) if len(members) > 1 else members[0], source_columns
                    )
                else:
                    joined = self._join_examples(members)
                    self._store_example(joined, source_columns)
                    self._dataset.duplicate_completion_count += len(members) - len(joined.completions)
            except DroppedRowError as reason:
                self._dataset.drop_counts[str(reason)] += len(members)
            except RowError as error:
                error.location = error.location or members[0].location
                raise

    def _store_example(self, example: Example, source_columns: dict[str, Any] | None) -> None:
        if len(example.comparisons) > 1 and "group" not in example.extra_columns:
            example = replace(
                example, extra_columns=example.extra_columns | {"group": len(self._dataset) + 1}
            )
        self._dataset.append(example, source_columns)
