"""Serializes examples as canonical rows, and writes rows to a JSONL file."""

import gzip
import json
import os
from collections.abc import Iterable
from contextlib import nullcontext
from functools import lru_cache, partial
from pathlib import Path
from typing import Any

from preferent.common.atomic_io import write_atomically
from preferent.common.hashing import hash_text
from preferent.common.paths import JSON_SUFFIXES, get_format_suffix
from preferent.data import images, media
from preferent.data.errors import RowError
from preferent.data.layouts.column_mapping import Header, MappedRow, normalize_column_name
from preferent.data.layouts.conversations import make_message
from preferent.data.layouts.detection import detect_layout
from preferent.data.layouts.image_attachment import IMAGE_COLUMN, is_empty
from preferent.data.layouts.registry import PASSTHROUGH_COLUMNS
from preferent.data.layouts.truncation import remove_truncation_columns
from preferent.data.records import Example, has_media
from preferent.errors import ConfigError, RunDirectoryError

# Each column's name and whether it holds a list, which determine the layout of a written row.
RowSchema = tuple[tuple[str, bool], ...]


def serialize_example(example: Example) -> list[dict[str, Any]]:
    """Return one row for each comparison, in order, or a single row if there are no comparisons."""
    prompt, completions = example.prompt, example.completions
    if example.comparisons:
        return _serialize_comparisons(example)
    fields: dict[str, Any]
    if not completions:
        fields = {"prompt": prompt}
    elif example.is_desirable is not None:
        fields = {"prompt": prompt, "completion": completions[0], "label": example.is_desirable}
    elif len(completions) == 2:
        fields = {"prompt": prompt, "response_a": completions[0], "response_b": completions[1]}
    elif len(completions) > 2:
        fields = {"prompt": prompt, "responses": list(completions)}
    elif prompt:
        fields = {"prompt": prompt, "completion": completions[0]}
    else:
        fields = {"text" if isinstance(completions[0], str) else "messages": completions[0]}
    if truncated := example.truncated:
        fields["cut"] = truncated[0] if len(completions) == 1 else list(truncated)
    return [build_row(fields, example, example.extra_columns)]


def _serialize_comparisons(example: Example) -> list[dict[str, Any]]:
    rows = []
    shared_columns = example.extra_columns
    if len(example.comparisons) > 1 and "group" not in shared_columns:
        group_key = hash_text(json.dumps(media.remove_image_paths([example.prompt, example.completions])))
        shared_columns = shared_columns | {"group": f"{group_key:016x}"}
    for index, (chosen, rejected, preference) in enumerate(example.comparisons):
        fields = {
            "prompt": example.prompt,
            "chosen": example.completions[chosen],
            "rejected": example.completions[rejected],
            "preference": None if preference == 1 else preference,
            "cut": [example.truncated[chosen], example.truncated[rejected]] if example.truncated else None,
        }
        comparison_columns = example.comparison_columns[index] if example.comparison_columns else {}
        rows.append(build_row(fields, example, shared_columns | comparison_columns))
    return rows


def build_row(fields: dict[str, Any], example: Example, extra_columns: dict[str, Any]) -> dict[str, Any]:
    """Merge `fields`, `example.tools` and `extra_columns`.

    An extra column that would change the row's layout gets the prefix `original_`.
    """
    fields = {name: value for name, value in (fields | {"tools": example.tools}).items() if value is not None}
    if "cut" in fields:
        extra_columns = remove_truncation_columns(extra_columns)
    conflicts = (
        _find_conflicts(_get_schema(fields), _get_schema(extra_columns)) if extra_columns else frozenset()
    )
    if extra_columns and not has_media(example):
        # The example's images are in its messages, so these columns were ignored, or only describe them.
        conflicts |= {
            name
            for name, value in extra_columns.items()
            if IMAGE_COLUMN.fullmatch(name) and not is_empty(value)
        }
    renamed_columns = {
        f"original_{name}" if name in conflicts else name: value for name, value in extra_columns.items()
    }
    return fields | dict(sorted(renamed_columns.items()))


def _get_schema(columns: dict[str, Any]) -> RowSchema:
    return tuple((name, isinstance(value, list)) for name, value in columns.items())


@lru_cache(maxsize=1024)
def _find_conflicts(field_schema: RowSchema, extra_schema: RowSchema) -> frozenset[str]:
    """Return the extra columns that the reader would consume if they were written beside the fields."""
    field_names = {normalize_column_name(name) for name, _ in field_schema}
    remaining = {
        name: is_list for name, is_list in extra_schema if normalize_column_name(name) not in field_names
    }
    while True:
        cells = {
            name: [make_message("assistant", "")] if is_list else ""
            for name, is_list in (*field_schema, *remaining.items())
        }
        header = Header(cells, {})
        try:
            columns = header.bind_columns(detect_layout(header, partial(MappedRow, cells)).column_names)
            consumed = [column for name, column in columns.items() if name not in PASSTHROUGH_COLUMNS]
        except RowError:
            consumed = [name for name in header.recognized_names if name not in PASSTHROUGH_COLUMNS]
        if remaining.keys().isdisjoint(consumed):
            return frozenset(dict(extra_schema).keys() - remaining.keys())
        remaining = {name: is_list for name, is_list in remaining.items() if name not in consumed}


def write_jsonl(path: str | os.PathLike[str], rows: Iterable[dict[str, Any]]) -> int:
    """Create `path` atomically, with gzip if its suffix is .gz, and return the number of rows written.

    Images from outside its directory are linked or copied into `PATH.images`.
    """
    path = Path(path).expanduser()
    validate_output_path(path)
    row_count = 0
    try:
        with write_atomically(path) as temporary_path, temporary_path.open("xb") as file:
            stream = (
                gzip.GzipFile(path.name, "wb", fileobj=file)
                if path.suffix.lower() == ".gz"
                else nullcontext(file)
            )
            with stream as output:
                for row in rows:
                    line = json.dumps(row, ensure_ascii=False)
                    if media.DIGEST_KEY in line:
                        line = json.dumps(images.export_images(row, path), ensure_ascii=False)
                    output.write(line.encode() + b"\n")
                    row_count += 1
            validate_output_path(path)  # Another process may have created it while `rows` was consumed.
    except OSError as error:
        raise RunDirectoryError(
            f"Cannot write {path}: {error.strerror or error}. Choose another --out."
        ) from error
    return row_count


def validate_output_path(path: Path) -> None:
    """Raise if `path` exists, or if its suffix would not be read back as JSONL."""
    if get_format_suffix(path) not in (*JSON_SUFFIXES, ""):
        raise ConfigError(f"--out {path}: the output is JSONL. End its name in .jsonl or .jsonl.gz.")
    if os.path.lexists(path.expanduser()):
        raise RunDirectoryError(f"{path} already exists, and nothing is overwritten. Choose another --out.")
