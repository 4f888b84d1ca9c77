"""`read_dataset`, which parses and validates every row of any source in any layout."""

import json
import os
import posixpath
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import chain
from typing import Any, Literal

from preferent.common.config import split_key_value
from preferent.common.disk_list import DiskBackedList
from preferent.common.paths import get_format_suffix, split_source_path
from preferent.data.dataset import ExampleDataset
from preferent.data.errors import DroppedRowError, RowError, quote_value, quote_values
from preferent.data.label_store.database import LABEL_STORE_SUFFIX
from preferent.data.layouts import label_studio, reply_trees
from preferent.data.layouts.column_mapping import (
    ALIASES,
    KNOWN_COLUMN_NAMES,
    Header,
    MappedRow,
    normalize_column_name,
)
from preferent.data.layouts.comparisons import IDENTICAL_COMPLETIONS, NO_LABEL, SINGLE_COMPLETION
from preferent.data.layouts.conversations import NO_ASSISTANT_TURN, as_messages
from preferent.data.layouts.detection import MissingPromptError, detect_layout, detect_prompt_layout
from preferent.data.layouts.grouping import ExampleGrouper
from preferent.data.layouts.image_attachment import ImageAttacher
from preferent.data.layouts.layout_matcher import LayoutDetector, LayoutMatcher
from preferent.data.layouts.messages import remove_mask
from preferent.data.layouts.row_filters import BlankPromptValidator, drop_summary_rows, fill_down
from preferent.data.layouts.row_parsers import NO_TEXT
from preferent.data.layouts.truncation import FlagColumnValidator
from preferent.data.media import map_file_parts
from preferent.data.records import Example, RawRow, Text
from preferent.data.sources.resolver import (
    DataSource,
    SourceReader,
    get_attribute_name,
    get_media_directory,
    get_source_name,
)
from preferent.errors import ConfigError, DataError

FILL_DOWN, IMAGES = "fill_down", "images"
ALL_TURNS_MASKED = "every assistant turn of a completion is masked"


def parse_columns(items: Sequence[str] | Mapping[str, str]) -> dict[str, str]:
    """Map canonical names to source columns, from NAME=COLUMN items. NAME= maps a name to no column."""
    if isinstance(items, str):
        items = [items]
    elif isinstance(items, Mapping):
        items = [f"{name}={column}" for name, column in items.items()]
    mapping: dict[str, str] = {}
    for item in items:
        name, column = split_key_value("columns", item, form="NAME=COLUMN, as in prompt=topic")
        name = IMAGES if name.lower() == "image" else name.lower()
        if name not in (*ALIASES, IMAGES, FILL_DOWN):
            raise ConfigError(
                f"--columns {quote_value(item)}: in NAME=COLUMN, "
                f"NAME must be one of {', '.join(ALIASES)}, {IMAGES} or {FILL_DOWN}."
            )
        # `fill_down` may name a column that is also mapped.
        mapped_columns = [mapping[other] for other in mapping if FILL_DOWN not in (other, name)]
        if name in mapping or (column and column in mapped_columns):
            raise ConfigError(f"--columns {quote_value(item)}: each NAME and COLUMN may appear only once.")
        mapping[name] = column
    return mapping


def read_dataset(
    source: DataSource,
    columns: Sequence[str] | Mapping[str, str] | None = None,
    prompts_only: bool = False,
    *,
    name: str = "",
    format_version: int = 2,
    images: Literal["none", "prompts", "all"] = "prompts",
) -> ExampleDataset:
    """Read a file, a directory, a Hub dataset or Python rows. `columns` is parsed by `parse_columns`.

    With `prompts_only`, any source that has prompts is read, and `extra_columns` holds every other column
    unchanged, with None for a missing value. `name` overrides the source's name in messages.
    `format_version=1` reproduces the rows that a stored version-1 run was trained on. `images` selects
    the messages whose images are validated and get absolute paths.
    """
    mapping = parse_columns(columns or {})
    name = name or get_source_name(source)
    fill_down_columns = mapping.pop(FILL_DOWN, "")
    media_directory, image_column = get_media_directory(source), mapping.pop(IMAGES, None)
    attacher = None if images == "none" else ImageAttacher(media_directory, image_column, images == "all")
    reader = _DatasetReader(source, name, mapping, fill_down_columns, prompts_only, format_version, attacher)
    try:
        if prompts_only:
            dataset = reader.read_prompts()
        else:
            dataset = reader.read_rows(reader.open_source(), detect_layout)
    except RowError as error:
        raise DataError(error.format_message(name)) from None
    except OSError as error:
        raise DataError(
            f"{name}: {error}. If the temporary directory is full, free some space or change TMPDIR."
        ) from error
    dataset.media_directory = media_directory
    return dataset


@dataclass(frozen=True)
class _DatasetReader:
    source: DataSource
    name: str
    mapping: dict[str, str]
    fill_down_columns: str
    prompts_only: bool
    format_version: int
    image_attacher: ImageAttacher | None

    def open_source(self) -> Iterator[RawRow]:
        mapped_names = {normalize_column_name(column) for column in self.mapping.values() if column}
        attribute_column = self.mapping.get("attribute") or "attribute"
        reader = SourceReader(KNOWN_COLUMN_NAMES | mapped_names, attribute_column, self.mapping)
        return reader.read_rows(self.source)

    def read_prompts(self) -> ExampleDataset:
        """Try the full layout, which finds implicit prompts and joins groups, and then the prompts alone."""
        buffered_rows = DiskBackedList[Any]()
        is_path = isinstance(self.source, str | os.PathLike)
        if not is_path:  # An iterator cannot be opened twice.
            for raw_row in self.open_source():
                buffered_rows.append(json.dumps(raw_row).encode())

        def open_rows() -> Iterator[RawRow]:
            return self.open_source() if is_path else (RawRow(*fields) for fields in buffered_rows)

        try:
            dataset = self.read_rows(open_rows(), detect_layout)
        except RowError as layout_error:
            try:
                return self.read_rows(open_rows(), detect_prompt_layout)
            except MissingPromptError:
                raise layout_error from None
        if self.format_version > 1 and _has_lost_prompts(dataset):
            return self.read_rows(open_rows(), detect_prompt_layout)
        return dataset

    def read_rows(self, raw_rows: Iterator[RawRow], detector: LayoutDetector) -> ExampleDataset:
        drop_counts: Counter[str] = Counter()
        format_name, raw_rows = self._flatten_rows(drop_summary_rows(raw_rows, drop_counts), drop_counts)
        if self.fill_down_columns:
            raw_rows = fill_down(raw_rows, self.fill_down_columns)
        if (first_row := next(raw_rows, None)) is None:
            raise RowError(_describe_no_rows(format_name or "a table", drop_counts))
        matcher = LayoutMatcher(first_row, self.mapping, detector)
        self._validate_image_column(first_row)
        raw_rows = matcher.refine_layout(chain([first_row], raw_rows), self.prompts_only)
        layout = matcher.layout
        layout_name = f"{format_name}: {layout.name}" if format_name else layout.name
        dataset = ExampleDataset(
            self.name, layout_name, layout.kind, has_display_order=layout.has_display_order
        )
        self._build_examples(dataset, matcher, raw_rows)
        dataset.row_count += drop_counts.total()
        dataset.drop_counts.update(drop_counts)
        if not dataset:
            raise RowError(_describe_no_rows(dataset.layout, dataset.drop_counts))
        return dataset

    def _validate_image_column(self, first_row: RawRow) -> None:
        column = self.image_attacher and self.image_attacher.column
        if column and not Header(first_row.cells, {}).find_columns(column):
            raise RowError(
                f"--columns images={quote_value(column)} names no column. "
                f"Choose from {quote_values(first_row.cells)}.",
                location=first_row.location,
            )

    def _flatten_rows(
        self, raw_rows: Iterator[RawRow], drop_counts: Counter[str]
    ) -> tuple[str, Iterator[RawRow]]:
        """Return the name of the nested export format, or "" for flat rows, and the flattened rows."""
        if (first_row := next(raw_rows, None)) is None:
            return "", raw_rows
        raw_rows = chain([first_row], raw_rows)
        first_cells = first_row.cells if isinstance(first_row.cells, dict) else {}
        if reply_trees.is_reply_tree(first_cells) and not any(self.mapping.values()):
            return "reply trees", reply_trees.expand_reply_trees(raw_rows, drop_counts, self.prompts_only)
        if label_studio.is_label_studio_task(first_cells):
            return "Label Studio", label_studio.flatten_tasks(raw_rows, self.mapping)
        if not self.prompts_only and (controls := label_studio.find_selection_columns(first_cells)):
            return "Label Studio", label_studio.flatten_selections(raw_rows, controls, self.mapping)
        return "", raw_rows

    def _build_examples(
        self, dataset: ExampleDataset, matcher: LayoutMatcher, raw_rows: Iterator[RawRow]
    ) -> None:
        grouper = ExampleGrouper(dataset, matcher.layout)
        prompt_validator = BlankPromptValidator(keep_isolated=self.format_version == 1)
        flag_validator = FlagColumnValidator()
        path, _ = split_source_path(self.source)
        is_editable = path is None or get_format_suffix(path) != LABEL_STORE_SUFFIX
        consumed_image_columns: dict[str, None] = {}
        for raw_row in raw_rows:
            dataset.row_count += 1
            layout, row = matcher.match_row(raw_row)
            try:
                example = layout.parse_row(row)
                image_columns: Sequence[str] = ()
                if self.image_attacher:
                    example, image_columns = self.image_attacher.attach(example, row, raw_row.subdirectory)
                    consumed_image_columns |= dict.fromkeys(image_columns)
                example = _prefix_media_paths(example, raw_row.subdirectory)
                if self.prompts_only:
                    source_columns = _get_other_columns(row, layout.kind == "prompts", image_columns)
                    grouper.add(_remove_training_keys(example), source_columns)
                else:
                    if is_editable:
                        prompt_validator.check_row(row, example)
                    if "cut" in row.columns:
                        flag_validator.check_row(row)
                    if dataset.kind != "unlabelled" and _has_masked_completion(example):
                        raise DroppedRowError(ALL_TURNS_MASKED)
                    grouper.add(example, None)
                dataset.duplicate_completion_count += row.duplicate_count
                dataset.attribute_counts[get_attribute_name(row.get_cell("attribute"))] += 1
            except DroppedRowError as reason:
                dataset.drop_counts[str(reason)] += 1
            except RowError as error:
                error.location = error.location or raw_row.location
                raise
        prompt_validator.check_source(dataset.row_count)
        grouper.close()
        dataset.columns, dataset.unused_columns = matcher.columns, matcher.unused_columns
        if consumed_image_columns:
            dataset.columns[IMAGES] = ",".join(consumed_image_columns)
            for column in consumed_image_columns:
                dataset.unused_columns.pop(column, None)


def _describe_no_rows(layout_name: str, drop_counts: Counter[str]) -> str:
    if not drop_counts:
        return "the source is empty. Check the path, and that the file was written completely."
    reasons = "; ".join(f"{reason}: {count:,}" for reason, count in drop_counts.most_common())
    return f"read as {layout_name}, no row is usable ({reasons}). Check the columns and --columns."


def _has_lost_prompts(dataset: ExampleDataset) -> bool:
    """Whether prompts were dropped because a column was interpreted as completions or labels."""
    if "text" in dataset.columns:
        return all(isinstance(example.prompt, str) for example in dataset)  # Documents have no prompt.
    if dataset.kind == "prompts" or dataset.columns.keys().isdisjoint(("prompt", "messages")):
        return False
    reasons = (NO_TEXT, NO_ASSISTANT_TURN, NO_LABEL, SINGLE_COMPLETION, IDENTICAL_COMPLETIONS)
    lost_count = sum(dataset.drop_counts[reason] for reason in reasons)
    has_gold_lists = (
        dataset.kind == "unlabelled"
        and normalize_column_name(dataset.columns.get("responses", "")) == "answers"
    )
    return lost_count > (0 if dataset.kind == "demonstrations" or has_gold_lists else dataset.row_count / 2)


def _get_other_columns(
    row: MappedRow, is_prompt_layout: bool, image_columns: Sequence[str]
) -> dict[str, Any]:
    consumed_columns = [row.columns.get("prompt"), row.columns.get("tools"), *image_columns]
    if is_prompt_layout:
        consumed_columns += [row.columns.get("messages"), row.columns.get("text")]
    return {name: value for name, value in row.cells.items() if name not in consumed_columns}


def _remove_training_keys(example: Example) -> Example:
    """Loss masks and a final `reasoning` do not affect a prompt, so they stay out of its fingerprint."""

    def strip_completion(completion: Text) -> Text:
        if isinstance(completion, str) or not completion:
            return completion
        *context, last_message = map(remove_mask, completion)
        return [*context, {name: value for name, value in last_message.items() if name != "reasoning"}]

    if isinstance(example.prompt, str):
        return example
    return replace(example, completions=tuple(map(strip_completion, example.completions)))


def _has_masked_completion(example: Example) -> bool:
    """Whether some completion has assistant turns, and all of them are masked."""
    if isinstance(example.prompt, str):
        return False
    for completion in example.completions:
        is_masked = False
        for message in as_messages(completion, "assistant"):
            if message["role"] == "assistant" and not (is_masked := "weight" in message):
                break
        if is_masked:
            return True
    return False


def _prefix_media_paths(example: Example, subdirectory: str) -> Example:
    """Absolute paths, such as those of validated images, stay as they are."""
    if not subdirectory or isinstance(example.prompt, str):
        return example
    texts = [example.prompt, *example.completions]
    prompt, *completions = map_file_parts(
        texts, lambda part: part | {"path": posixpath.join(subdirectory, part["path"])}
    )
    return replace(example, prompt=prompt, completions=tuple(completions))
