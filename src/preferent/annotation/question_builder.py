"""Builds annotation questions from a dataset's examples, without any labels that they already have."""

import os
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import combinations
from operator import itemgetter
from pathlib import Path
from typing import Any

from preferent.annotation.config import QuestionType
from preferent.annotation.uncertainty import compute_priority, compute_uncertainties
from preferent.common.arithmetic import ceil_div
from preferent.common.disk_list import encode_json
from preferent.common.hashing import hash_text
from preferent.data import images, media
from preferent.data.dataset import ExampleDataset
from preferent.data.errors import RowError, quote_value
from preferent.data.label_store.media_identity import hash_file
from preferent.data.label_store.records import Question
from preferent.data.label_store.store import MAX_RANKED_COMPLETIONS
from preferent.data.records import Example, Text
from preferent.errors import DataError

# Columns about an earlier label or about one side of a pair, which a new label would make wrong.
_STALE_COLUMN = re.compile(
    r"(original_)?(labell?ers?|votes|group|attribute|key|cut|scores?|reward|rank|preference)"
    r"|(chosen|rejected)_.*|.*_(a|b|chosen|rejected)",
    re.IGNORECASE,
)
_SIDE_COLUMN = re.compile(r"(?P<name>.+)_(?P<side>a|b|chosen|rejected)")


@dataclass(frozen=True)
class QuestionBuilder:
    """A question's key is a hash of its content, so the dataset may be extended or shuffled, and media moved.

    Without `attributes`, each example keeps those of its `attribute` column.
    """

    dataset: ExampleDataset
    store_directory: Path
    question_type: QuestionType
    attributes: Sequence[str]

    def build_questions(self, examples: Iterable[Example]) -> list[Question]:
        """Return the questions in round-robin order: every prompt's first before any prompt's second."""
        indexed_questions = [item for example in examples for item in self._iterate_questions(example)]
        if not indexed_questions:
            raise DataError(
                f"{self.dataset.name} has one completion per prompt, so it has no pairs. Omit --ask."
            )
        return [question for _, question in sorted(indexed_questions, key=itemgetter(0))]

    def _iterate_questions(self, example: Example) -> Iterator[tuple[int, Question]]:
        """Yield each question of `example` with the index of its group of completions."""
        texts = hashed_texts = [example.prompt, *example.completions]
        if not isinstance(example.prompt, str):
            texts = self._resolve_media_paths(example)
            hashed_texts = media.map_paths(texts, lambda path: hash_file(Path(path)))
        prompt, *completions = texts
        prompt_json, *completion_jsons = map(encode_json, hashed_texts)
        # The order of the completions in the file may reveal its label.
        hash_order = sorted(
            range(len(completions)), key=lambda index: hash_text(prompt_json + completion_jsons[index])
        )
        uncertainties, metadata = compute_uncertainties(example), _extract_completion_metadata(example)
        extra_columns = {
            name: value for name, value in example.extra_columns.items() if not _STALE_COLUMN.fullmatch(name)
        }
        for group_index, group in enumerate(_group_completions(hash_order, self.question_type)):
            # This string is part of the store's format: changing it would duplicate every stored question.
            content = (
                f"{prompt_json}{[completion_jsons[index] for index in group]}{encode_json(example.tools)}"
            )
            key = f"{hash_text(content):016x}"
            for attribute in self.attributes or _list_attributes(example):
                question = Question(
                    key=key,
                    prompt=prompt,
                    completions=[completions[index] for index in group],
                    attribute=attribute,
                    priority=compute_priority(uncertainties, group),
                    tools=example.tools,
                    extra_columns=extra_columns,
                    completion_metadata=[metadata[index] for index in group] if any(metadata) else (),
                    truncated=[example.is_truncated(index) for index in group],
                )
                yield group_index, question

    def _resolve_media_paths(self, example: Example) -> list[Text]:
        """Return the prompt and the completions, with validated absolute paths for their media."""
        texts = [example.prompt, *example.completions]
        try:
            _validate_content_parts(texts)
            return media.map_paths(texts, self._resolve_media_path)
        except RowError as error:
            error.location = example.location
            raise DataError(error.format_message(self.dataset.name)) from None

    def _resolve_media_path(self, path: str) -> str:
        """The dataset is untrusted, so it may only refer to media inside its own directory."""
        directory = self.dataset.media_directory.resolve()
        resolved_path = Path(os.path.realpath(directory / path.replace("\0", "?")))
        if images.is_extracted(path):  # The store outlives the temporary file of an embedded image.
            image = images.register_file(Path(path))
            resolved_path = images.copy_image(image, self.store_directory / "embedded.images").resolve()
        elif not resolved_path.is_relative_to(directory):
            raise RowError(f"{quote_value(path)} is outside {directory}. Move the media into that directory.")
        if not media.get_content_type(resolved_path.name):
            raise RowError(
                f"{quote_value(path)} has an unsupported media type. "
                f"Use one of {', '.join(media.CONTENT_TYPES)}."
            )
        if not os.path.isfile(resolved_path):  # noqa: PTH113 (Path raises on a name that is too long)
            raise RowError(f"{quote_value(path)} does not exist in {directory}. Fix the path.")
        return str(resolved_path)


def _validate_content_parts(texts: list[Text]) -> None:
    messages = [message for text in texts if isinstance(text, list) for message in text]
    parts = [
        part for message in messages if isinstance(message["content"], list) for part in message["content"]
    ]
    for part in parts:
        if "text" not in part and not media.is_file_part(part):
            raise RowError(
                f"the page cannot show {quote_value(part)}, and loads no external resources. Save it as a "
                'file, and write {"type": "image", "path": "FILE.png"}.'
            )


def _group_completions(indices: list[int], question_type: QuestionType) -> Iterable[Sequence[int]]:
    """Return the completion indices of each question."""
    if question_type == "good-bad":
        return [[index] for index in indices]
    if question_type == "pairs":
        # Adjacent, disjoint pairs come first, so that every completion is seen early.
        pairs = sorted(
            combinations(range(len(indices)), 2), key=lambda pair: (pair[1] - pair[0], pair[0] % 2)
        )
        return [[indices[first], indices[second]] for first, second in pairs]
    group_count = ceil_div(len(indices), MAX_RANKED_COMPLETIONS)
    return [indices[start::group_count] for start in range(group_count)]


def _list_attributes(example: Example) -> list[str]:
    rows = [example.extra_columns | columns for columns in example.comparison_columns or [{}]]
    return list(dict.fromkeys(str(row.get("attribute", "")) for row in rows))


def _extract_completion_metadata(example: Example) -> list[dict[str, Any]]:
    """Return the columns of each side of a pair without their suffix: `model_a` becomes `model`."""
    metadata: list[dict[str, Any]] = [{} for _ in example.completions]
    if len(metadata) == 2:
        chosen, rejected = example.comparisons[0][:2] if example.comparisons else (0, 1)
        side_indices = {"a": 0, "b": 1, "chosen": chosen, "rejected": rejected}
        for column, value in example.extra_columns.items():
            if (match := _SIDE_COLUMN.fullmatch(column)) and not _STALE_COLUMN.fullmatch(match["name"]):
                metadata[side_indices[match["side"]]][match["name"]] = value
    return metadata
