"""Prompts and labeled images, from an image directory, Pick-a-Pic's columns, or any text data source."""

import posixpath
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from hashlib import sha256
from itertools import chain
from pathlib import Path, PurePosixPath
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

import numpy as np
import pyarrow
from PIL import Image, ImageOps
from pyarrow.parquet import ParquetFile

from preferent.common.hashing import hash_text
from preferent.common.paths import split_source_path
from preferent.data import images, media
from preferent.data.errors import RowError
from preferent.data.layouts.column_mapping import normalize_column_name
from preferent.data.reader import read_dataset
from preferent.data.records import DatasetKind, Example, Text
from preferent.data.sources.directories import TRAIN, list_data_files, parse_split_name, select_files
from preferent.data.sources.resolver import SourceReader, get_source_name
from preferent.data.splitting import compute_split_keys, select_held_out_keys
from preferent.errors import DataError
from preferent.runs.stored_config import RUN_FORMAT_VERSION

_MAX_HELD_OUT_PROMPTS = 64
_CAPTION_COLUMNS = ("prompt", "caption", "text")
_PICK_A_PIC_COLUMNS = ("caption", "jpg_0", "jpg_1", "label_0")

MetadataRow = tuple[str, dict[str, Any]]
"""An image's path relative to the data directory, and its caption and label."""


class ImageLabel(NamedTuple):
    """`preference` is the probability that the first of two images is better, or that one image is good."""

    prompt: str
    image_paths: tuple[Path, ...]
    preference: float


class ImageDataset:
    """`examples` are records whose completions are images, and `prompts` are their prompts as plain text."""

    def __init__(self, source: Any) -> None:
        path, selector = split_source_path(source)
        self._extraction_directory = TemporaryDirectory()
        try:
            if path and (tables := _find_metadata_tables(path)):
                name = str(path / tables[0] if len(tables) == 1 else path)
                self.examples = read_dataset(
                    _read_image_directory(path, tables, selector), name=name, images="none"
                )
                self.examples.media_directory = path
            elif rows := _read_pick_a_pic(source, path, selector):
                self.examples = read_dataset(
                    map(self._extract_pair, rows), name=get_source_name(source), images="none"
                )
                self.examples.media_directory = Path(self._extraction_directory.name)
            else:
                self.examples = read_dataset(source, images="none")
        except RowError as error:
            raise DataError(error.format_message(str(path))) from None
        self.prompts = [_extract_prompt_text(example.prompt) for example in self.examples]

    def validate_and_fingerprint(self, *kinds: DatasetKind, command: str) -> str:
        """Validate the dataset's kind and each image's header. Return a digest of the rows and file sizes."""
        self.examples.require_kind(*kinds, command=command)
        digest = sha256(self.examples.fingerprint.encode())
        for example in self.examples:
            for completion in example.completions:
                path = self.get_image_path(completion, example.location)
                with _open_image(path):
                    digest.update(str(path.stat().st_size).encode())
        return digest.hexdigest()

    def list_labels(self) -> list[ImageLabel]:
        """Return one label per comparison, and one for each example without comparisons."""
        labels = []
        for prompt, example in zip(self.prompts, self.examples, strict=True):
            for *indices, preference in example.comparisons or [(0, 1.0 if example.is_desirable else 0.0)]:
                paths = tuple(self.get_image_path(example.completions[int(index)]) for index in indices)
                labels.append(ImageLabel(prompt, paths, preference))
        return labels

    def get_image_path(self, completion: Text, location: str = "") -> Path:
        contents = [] if isinstance(completion, str) else [message["content"] for message in completion]
        parts = [part for content in contents if isinstance(content, list) for part in content]
        paths = [part["path"] for part in parts if media.is_file_part(part) and part["type"] == "image"]
        if len(paths) != 1:
            raise DataError(
                f"{self.examples.name}, {location}: a completion has {len(paths)} images, and must have one, "
                'as {"type": "image", "path": "FILE.png"} in a message\'s content.'
            )
        return self.examples.media_directory / paths[0]

    def _extract_pair(self, row: Mapping[str, Any]) -> dict[str, Any]:
        """Write the two images of a Pick-a-Pic row to files, and return a preference row that names them."""
        filenames = []
        for content in (row["jpg_0"] or b"", row["jpg_1"] or b""):
            filenames.append(f"{sha256(content).hexdigest()[:24]}.jpg")
            Path(self._extraction_directory.name, filenames[-1]).write_bytes(content)
        chosen, rejected = map(media.make_image_completion, filenames)
        return {
            "prompt": _make_prompt(row["caption"]),
            "chosen": chosen,
            "rejected": rejected,
            "preference": row["label_0"],
        }


def compute_holdout_mask(
    prompts: list[str], eval_fraction: float | None, format_version: int = RUN_FORMAT_VERSION
) -> np.ndarray:
    """Return a mask of shape (len(prompts),). The split is by prompt, or by row if all prompts are empty."""
    if format_version == 1 or not any(prompts):
        keys = np.array([hash_text(cluster_id) for cluster_id in get_cluster_ids(prompts)], np.uint64)
    else:
        keys = compute_split_keys([Example(prompt) for prompt in prompts], format_version)
    return np.isin(keys, select_held_out_keys(np.unique(keys), eval_fraction, _MAX_HELD_OUT_PROMPTS))


def get_cluster_ids(prompts: Sequence[str]) -> list[str]:
    """Rows with the same prompt are correlated. If all prompts are empty, each row is its own cluster."""
    return list(prompts) if any(prompts) else list(map(str, range(len(prompts))))


def split_labels(
    labels: list[ImageLabel], eval_fraction: float | None, format_version: int
) -> tuple[np.ndarray, list[int]]:
    """Return the training and the evaluation indices. Evaluation excludes ties and training images."""
    holdout_mask = compute_holdout_mask([label.prompt for label in labels], eval_fraction, format_version)
    train_indices = np.flatnonzero(~holdout_mask)
    train_paths = {path for index in train_indices for path in labels[index].image_paths}
    eval_indices = [
        index
        for index, label in enumerate(labels)
        if holdout_mask[index] and label.preference != 0.5 and train_paths.isdisjoint(label.image_paths)
    ]
    return train_indices, eval_indices


def load_image(path: Path, size: tuple[int, int] | None = None) -> Image.Image:
    """Load as 8-bit RGB on white, in EXIF orientation. `size` center-crops and resizes to (width, height)."""
    with _open_image(path) as file:
        image = images.convert_to_rgb(file)
    return ImageOps.fit(image, size) if size else image


@contextmanager
def _open_image(path: Path) -> Iterator[Image.Image]:
    try:
        with images.open_image(path, str(path)) as image:
            yield image
    except RowError as error:
        raise DataError(error.problem[0].upper() + error.problem[1:]) from None


def _make_prompt(caption: Any) -> list[dict[str, Any]]:
    """Normalize white space, which a text encoder ignores, so that equal captions form one group."""
    return [{"role": "user", "content": " ".join(caption.split()) if isinstance(caption, str) else caption}]


def _extract_prompt_text(prompt: Text) -> str:
    if isinstance(prompt, str):
        return prompt
    contents = (message["content"] for message in prompt)
    parts = (part for content in contents for part in ([content] if isinstance(content, str) else content))
    return " ".join(part if isinstance(part, str) else part.get("text", "") for part in parts)


def _find_metadata_tables(path: Path) -> list[Path]:
    """Return an image directory's metadata files, relative to it. A top-level one describes all images."""
    files = list_data_files(path) if path.is_dir() else []
    tables = [file for file in files if file.name.startswith("metadata.")]
    top_level_tables = [table for table in tables if len(table.parts) == 1]
    return top_level_tables[:1] or tables


def _read_image_directory(
    directory: Path, tables: list[Path], selector: str | None
) -> Iterator[dict[str, Any]]:
    """Yield the rows of one split, which the metadata files' paths name, or else the images' paths."""
    rows: Iterable[MetadataRow]
    if len(tables[0].parts) > 1:
        rows = chain.from_iterable(
            _read_metadata(directory, table) for table in select_files(tables, selector)
        )
    else:
        rows = _select_image_split(list(_read_metadata(directory, tables[0])), selector)
    for image_path, row in rows:
        yield row | {"completion": media.make_image_completion(image_path)}


def _select_image_split(rows: list[MetadataRow], selector: str | None) -> list[MetadataRow]:
    """Only a directory whose whole name is a split counts: `train/` alone may be a class of vehicles."""
    image_directories = {PurePosixPath(image_path).parent for image_path, _ in rows}
    splits = {parse_split_name(name) for directory in image_directories for name in directory.parts}
    if selector is None and splits <= {None, TRAIN}:
        return rows
    # `select_files` groups files, so each image directory is represented by one.
    placeholders = {Path(directory, "images.jsonl"): directory for directory in image_directories}
    selected = {placeholders[file] for file in select_files(sorted(placeholders), selector)}
    return [row for row in rows if PurePosixPath(row[0]).parent in selected]


def _read_metadata(directory: Path, table: Path) -> Iterator[MetadataRow]:
    """Read Hugging Face's ImageFolder metadata: `file_name`, a caption, and an optional label or score."""
    reader = SourceReader({normalize_column_name(name) for name in ("file_name", *_CAPTION_COLUMNS)})
    for row in reader.read_rows(directory / table):
        raw_cells = row.cells if isinstance(row.cells, dict) else {}
        cells = {normalize_column_name(name): value for name, value in raw_cells.items()}
        file_name = cells.get(normalize_column_name("file_name"))
        if not isinstance(file_name, str):
            raise DataError(f"{directory / table}, {row.location}: there is no file_name. Add that column.")
        caption = next((cells[name] for name in _CAPTION_COLUMNS if name in cells), "")
        label_cells: dict[str, Any] = {name: cells[name] for name in ("label", "score") if name in cells}
        image_path = posixpath.join(*table.parts[:-1], file_name.replace("\\", "/"))
        yield image_path, {"prompt": _make_prompt(caption), **label_cells}


def _read_pick_a_pic(
    source: Any, path: Path | None, selector: str | None
) -> Iterator[Mapping[str, Any]] | None:
    """Return the labeled rows, or None if `source` lacks Pick-a-Pic's columns."""
    rows: Iterable[Any]
    if path:
        files = [path]
        if path.is_dir():
            files = [path / file for file in select_files(list_data_files(path), selector)]
        try:
            tables = [ParquetFile(file) for file in files if file.suffix == ".parquet"]
        except OSError, pyarrow.ArrowException:
            return None  # `read_dataset` reports the error.
        columns = tables[0].schema_arrow.names if tables else ()
        rows = chain.from_iterable(batch.to_pylist() for table in tables for batch in table.iter_batches(64))
    else:
        rows = source
        first_row = source[0] if isinstance(source, list) and source else ()
        columns = getattr(source, "column_names", None) or first_row
    if not all(name in columns for name in _PICK_A_PIC_COLUMNS):
        return None
    return (row for row in rows if row.get("has_label", True))
