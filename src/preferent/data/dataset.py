"""A parsed dataset: its examples on disk, its fingerprint, and the counts of rows read and dropped."""

import hashlib
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from copy import copy
from pathlib import Path
from typing import Any, NamedTuple, Self, overload

from preferent.common.disk_list import DiskBackedList, encode_json
from preferent.data.errors import MAX_LISTED_COLUMNS, DroppedRowError, quote_values
from preferent.data.media import DIGEST_KEY, remove_image_paths
from preferent.data.records import Comparison, DatasetKind, Example
from preferent.errors import DataError

_DIGEST_FIELD = f'"{DIGEST_KEY}"'.encode()


class KindDescription(NamedTuple):
    content: str
    suitable_commands: str


KIND_DESCRIPTIONS: dict[DatasetKind, KindDescription] = {
    "comparisons": KindDescription(
        "comparisons between completions", "`preferent dpo` or `preferent reward`"
    ),
    "good/bad": KindDescription("completions labeled good or bad", "`preferent kto`"),
    "unlabelled": KindDescription(
        "unlabeled completions", "`preferent annotate`, `preferent judge` or `preferent score`"
    ),
    "demonstrations": KindDescription("demonstrations", "`preferent sft`"),
    "prompts": KindDescription("prompts without completions", "`preferent sample` or `preferent grpo`"),
}


class ExampleList(Sequence[Example]):
    """Examples in a temporary file, each deserialized on access."""

    def __init__(self) -> None:
        self._records = DiskBackedList[Any]()
        self._hasher = hashlib.sha256()
        self._null_columns: dict[str, None] = {}
        self._transforms: tuple[Callable[[Example, int], Example], ...] = ()

    def map_examples(self, transform: Callable[[Example, int], Example]) -> Self:
        """Return a view with the same fingerprint, which applies `transform(example, index)` on access."""
        view = copy(self)
        view._transforms = (*self._transforms, transform)
        return view

    def append(self, example: Example, source_columns: dict[str, Any] | None = None) -> None:
        """Store `example`, with `source_columns` instead of its `extra_columns` if that is not None.

        A source column that only other rows have is read back as None. The fingerprint covers `example`
        alone, so it is the same with and without `source_columns`.
        """
        extra_columns = example.extra_columns if source_columns is None else source_columns
        # Run directories store the fingerprint, so these values and their order must not change.
        content = [
            example.prompt,
            example.completions,
            example.comparisons,
            example.is_desirable,
            example.tools,
        ]
        metadata = [
            extra_columns,
            example.location,
            example.comparison_columns,
            example.scores,
            example.truncated,
        ]
        try:
            encoded_content, encoded_metadata = encode_json(content).encode(), encode_json(metadata).encode()
        except UnicodeEncodeError:
            raise DroppedRowError("text with an unpaired Unicode surrogate") from None
        self._records.append(b"[%b,%b]" % (encoded_content, encoded_metadata))
        if _DIGEST_FIELD in encoded_content:
            encoded_content = encode_json(remove_image_paths(content)).encode()
        self._hasher.update(encoded_content)
        if source_columns and len(self._null_columns) < MAX_LISTED_COLUMNS:
            self._null_columns |= dict.fromkeys(source_columns)
        if example.extra_columns or example.comparison_columns:
            columns = list(map(_canonicalize_columns, (example.extra_columns, *example.comparison_columns)))
            if any(columns):
                self._hasher.update(encode_json(columns).encode())

    @property
    def fingerprint(self) -> str:
        """A digest of the content, independent of the path and the file format."""
        return self._hasher.hexdigest()

    def __len__(self) -> int:
        return len(self._records)

    @overload
    def __getitem__(self, index: int) -> Example: ...
    @overload
    def __getitem__(self, index: slice) -> list[Example]: ...
    def __getitem__(self, index: int | slice) -> Example | list[Example]:
        if isinstance(index, slice):
            return [self[position] for position in range(len(self))[index]]
        content, metadata = self._records[index]
        prompt, completions, comparisons, is_desirable, tools = content
        extra_columns, location, comparison_columns, scores, truncated = metadata
        example = Example(
            prompt,
            tuple(completions),
            tuple([Comparison(*comparison) for comparison in comparisons]),
            is_desirable,
            tools,
            self._null_columns | extra_columns if self._null_columns else extra_columns,
            location,
            tuple(comparison_columns),
            tuple(scores),
            tuple(truncated),
        )
        for transform in self._transforms:
            example = transform(example, index)
        return example

    def __iter__(self) -> Iterator[Example]:
        return (self[index] for index in range(len(self)))


def _canonicalize_columns(columns: Mapping[str, Any]) -> list[tuple[str, str]]:
    """Tables store text where JSON stores numbers, and empty cells where JSON omits the key."""
    return sorted(
        (name, value if isinstance(value, str) else encode_json(remove_image_paths(value)))
        for name, value in columns.items()
        if value != ""
    )


class ExampleDataset(ExampleList):
    """The result of `read_dataset`."""

    def __init__(self, name: str, layout: str, kind: DatasetKind, *, has_display_order: bool) -> None:
        super().__init__()
        self.name = name
        self.layout = layout
        self.kind = kind
        self.has_display_order = has_display_order
        """Whether completions are in the order that the annotator saw, and not sorted by the label."""
        self.row_count = 0
        self.drop_counts: Counter[str] = Counter()
        """The number of dropped rows, by reason."""
        self.duplicate_completion_count = 0
        """The number of completions that were merged with an identical one in the same example."""
        self.columns: dict[str, str] = {}
        """Maps a canonical name to the source column that was read for it."""
        self.unused_columns: dict[str, None] = {}
        """The other source columns, as an ordered set."""
        self.attribute_counts: Counter[str] = Counter()
        """The number of rows, by the attribute that was labeled."""
        self.media_directory = Path()
        """The directory to which the paths of images and clips are relative."""

    def format_drop_notes(self, drop_counts: Mapping[str, int] | None = None) -> list[str]:
        """Return one sentence for each reason in `drop_counts`, by default `self.drop_counts`."""
        return [
            f"{self.name}: {count:,} of {self.row_count:,} rows dropped: {reason}."
            for reason, count in (self.drop_counts if drop_counts is None else drop_counts).items()
        ]

    def require_kind(self, *kinds: DatasetKind, command: str) -> None:
        """Raise `DataError` unless the kind is one of `kinds`, with one attribute if labels are required."""
        if self.kind in kinds:
            if self.kind in ("comparisons", "good/bad") and "unlabelled" not in kinds:
                self._require_one_attribute()
            return
        content, suitable_commands = KIND_DESCRIPTIONS[self.kind]
        expected = " or ".join(KIND_DESCRIPTIONS[kind].content for kind in kinds)
        message = (
            f"{self.name} holds {content} (layout: {self.layout}), but "
            f"`preferent {command.removeprefix('preferent ')}` needs {expected}. "
            f"This data suits {suitable_commands}."
        )
        if self.unused_columns:
            message += f" To use one of {quote_values(self.unused_columns)}, pass --columns NAME=COLUMN."
        raise DataError(message)

    def _require_one_attribute(self) -> None:
        if len(self.attribute_counts) > 1:
            raise DataError(
                f"{self.name} has labels for several attributes, which may contradict each other: "
                f"{quote_values(self.attribute_counts)}. Choose one with FILE:ATTRIBUTE (for a directory or "
                "workbook, after `preferent data convert`), or pass --columns attribute= to mix them."
            )
