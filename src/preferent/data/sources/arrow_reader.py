"""Rows from Parquet and Arrow files and from `datasets` objects, as the same data reads from JSONL."""

import json
from collections.abc import Callable, Iterable, Iterator, Mapping, Set
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from preferent.common.paths import get_format_suffix
from preferent.data.errors import MAX_ROW_CHARACTERS, TOO_DEEP, TOO_LARGE, RowError
from preferent.data.layouts.column_mapping import normalize_column_name

_BATCH_SIZE = 64
_MAX_BYTES_PER_CHARACTER = 4

Converter = Callable[[Any], Any]


def read_arrow_file(path: Path, known_names: Set[str]) -> Iterator[dict[str, Any]]:
    try:
        with pa.memory_map(str(path)) as file:
            if get_format_suffix(path) == ".parquet":
                parquet_file = pq.ParquetFile(file)
                _validate_row_groups(parquet_file.metadata)
                schema = parquet_file.schema_arrow
                batches = parquet_file.iter_batches(batch_size=_BATCH_SIZE, use_threads=False)
            elif file.read_at(6, 0) == b"ARROW1":
                feather = pa.ipc.open_file(file)
                schema, batches = feather.schema, map(feather.get_batch, range(feather.num_record_batches))
            else:
                batches = pa.ipc.open_stream(file)
                schema = batches.schema
            rows = (
                row
                for batch in batches
                for start in range(0, len(batch), _BATCH_SIZE)
                for row in batch.slice(start, _BATCH_SIZE).to_pylist()
            )
            converters = _build_converters(schema, known_names, decode_json=True)
            yield from _convert_rows(rows, converters | _build_label_decoders(schema))
    except (pa.ArrowException, UnicodeDecodeError, json.JSONDecodeError) as error:
        raise RowError(f"the file cannot be read ({error}). Check that it is complete.") from None
    except RecursionError:
        raise RowError(TOO_DEEP) from None


def read_hf_dataset(dataset: Any, known_names: Set[str]) -> Iterator[dict[str, Any]]:
    """The rows of a `datasets.Dataset` or `IterableDataset`, which decodes its own JSON features."""
    rows = dataset.with_format(None)
    if dataset.features is None:
        return (
            {name: _remove_nulls(value) if _is_rendered(name, known_names) else value for name, value in row}
            for row in map(dict.items, rows)
        )
    # Decoding an image feature would replace its file's bytes with pixels.
    has_images = "Image(" in repr(dataset.features) and hasattr(dataset, "__len__")
    if has_images:
        rows = (row for table in dataset.with_format("arrow").iter(_BATCH_SIZE) for row in table.to_pylist())
    converters = _build_converters(dataset.features.arrow_schema, known_names, decode_json=has_images)
    return _convert_rows(rows, converters | build_class_decoders(dataset.features))


def build_class_decoders(features: Mapping[str, Any] | None) -> dict[str, Converter]:
    """A class label is stored as an index into its names, and the index does not tell good from bad."""
    return {
        column: dict(enumerate(feature.names)).get
        for column, feature in (features or {}).items()
        if hasattr(feature, "names")
    }


def _build_label_decoders(schema: pa.Schema) -> dict[str, Converter]:
    """The class names of a `label` column, from the schema metadata that `datasets` writes."""
    try:
        features = json.loads(schema.metadata[b"huggingface"])["info"]["features"]
        return {"label": dict(enumerate(features["label"]["names"])).get} if "label" in schema.names else {}
    except KeyError, TypeError, ValueError:
        return {}


def _validate_row_groups(metadata: pq.FileMetaData) -> None:
    """Sizes within this bound are checked row by row."""
    for group in map(metadata.row_group, range(metadata.num_row_groups)):
        if group.total_byte_size > _MAX_BYTES_PER_CHARACTER * MAX_ROW_CHARACTERS * max(group.num_rows, 1):
            raise RowError(TOO_LARGE)


def _convert_rows(
    rows: Iterable[dict[str, Any]], converters: Mapping[str, Converter]
) -> Iterator[dict[str, Any]]:
    for row in rows:
        yield row | {
            name: convert(row[name]) for name, convert in converters.items() if row[name] is not None
        }


def _is_rendered(column: str, known_names: Set[str]) -> bool:
    """Other columns go to reward functions, which index them as they index a `datasets` row."""
    return normalize_column_name(column) in known_names or column == "chat_template_kwargs"


def _build_converters(schema: pa.Schema, known_names: Set[str], *, decode_json: bool) -> dict[str, Converter]:
    return {
        field.name: converter
        for field in schema
        if _is_rendered(field.name, known_names) and (converter := _build_converter(field.type, decode_json))
    }


def _build_converter(data_type: pa.DataType, decode_json: bool) -> Converter | None:
    """A function from a non-null value of `data_type` to its JSON value, or None if they are the same.

    Every struct of a column has the union of all keys, padded with nulls, and a chat template would print
    those. A null in a map or in JSON text was written by the user, and is kept.
    """
    if isinstance(data_type, pa.JsonType):
        return json.loads if decode_json else None
    if pa.types.is_struct(data_type):
        fields = {field.name: _build_converter(field.type, decode_json) for field in data_type}
        return lambda struct: {
            name: _apply_converter(fields[name], value) for name, value in struct.items() if value is not None
        }
    if pa.types.is_map(data_type):
        convert_value = _build_converter(data_type.item_type, decode_json)
        return lambda pairs: {name: _apply_converter(convert_value, value) for name, value in pairs}
    if hasattr(data_type, "value_field") and (convert := _build_converter(data_type.value_type, decode_json)):
        return lambda items: [_apply_converter(convert, item) for item in items]
    return None


def _apply_converter(converter: Converter | None, value: Any) -> Any:
    return value if converter is None or value is None else converter(value)


def _remove_nulls(value: Any) -> Any:
    """For a streamed dataset without a schema, where every dict may have been a struct."""
    if isinstance(value, dict):
        return {name: _remove_nulls(item) for name, item in value.items() if item is not None}
    return [_remove_nulls(item) for item in value] if isinstance(value, list) else value
