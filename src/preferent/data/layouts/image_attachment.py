"""Moves a row's images into its messages as validated parts, from its columns and from other tools' parts."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from pathlib import Path
from typing import Any

from preferent.common.formatting import format_count
from preferent.data import media
from preferent.data.errors import RowError, quote_value, quote_values
from preferent.data.layouts import cell_parsers
from preferent.data.layouts.column_mapping import Header, MappedRow
from preferent.data.layouts.conversations import as_messages, make_message
from preferent.data.layouts.image_sources import SOURCE_KEYS, resolve_image
from preferent.data.records import Example, Message, Text

TEXT_PLACEHOLDER = "<image>"
IMAGE_COLUMN = re.compile(
    r"\s*(?:image|img|picture|photo)s?"
    r"(?:[ _-]?(?:(?P<number>\d+)|(?P<suffix>urls?|paths?|files?|bytes|base64|data)))?\s*",
    re.IGNORECASE,
)

_IMAGE_PART_TYPES = ("image", "image_url", "input_image")
_COLUMN_HINT = " If the column is not the model's input, pass --columns images= to ignore it."


@dataclass(frozen=True)
class ImageAttacher:
    """`column` names the image column: None detects it, and "" ignores all.

    Rows whose completions are images belong to the `image` commands, and are left unchanged unless
    `includes_completions` is set.
    """

    directory: Path
    column: str | None
    includes_completions: bool

    def attach(self, example: Example, row: MappedRow, subdirectory: str) -> tuple[Example, Sequence[str]]:
        """Return the example with its images, and the columns that they were taken from."""
        candidates = self._list_candidate_columns(row)
        if not candidates and isinstance(example.prompt, str):
            return example, ()
        texts = [example.prompt, *example.completions]
        media_roles = {message["role"] for message in _iterate_media_messages(texts)}
        if "assistant" in media_roles and self.column is None:
            candidates = ()
        if not (candidates or media_roles) or ("assistant" in media_roles and not self.includes_completions):
            return example, ()
        if any(not is_empty(row.cells.get(name)) for name in ("rejected_images", "chosen_images")):
            raise RowError("the two sides have their own images, but must share a prompt. Remove the row.")
        directory = self.directory / subdirectory
        slot_count = _count_slots(texts, with_text=bool(candidates))
        has_own_images = bool(media_roles) and not slot_count
        if has_own_images:  # A column such as `image_path` then only describes them.
            candidates = [name for name in candidates if not _is_descriptive(name)]
        columns = _select_columns(row, candidates)
        parts = [part for column in columns for part in self._resolve_column(row, column, directory)]
        if not (parts or slot_count or media_roles):
            return example, ()
        prompt = as_messages(example.prompt or [], "user")
        completions = [as_messages(completion, "assistant") for completion in example.completions]
        if parts and not (slot_count or has_own_images):
            prompt, completions = _insert_slots(prompt, completions, len(parts))
        elif slot_count and slot_count != len(parts):
            raise RowError(
                f"the messages have {format_count(slot_count, 'image placeholder')}, and the row has "
                f"{format_count(len(parts), 'image')}. Give one image for each, in the column `images`."
            )
        remaining_parts = iter(parts)
        prompt = self._fill_slots(prompt, remaining_parts, bool(candidates), subdirectory)
        completion_parts = list(remaining_parts)
        completions = [
            self._fill_slots(messages, iter(completion_parts), bool(candidates), subdirectory)
            for messages in completions
        ]
        if has_own_images:
            _validate_repeated_images(parts, [prompt, *completions], columns)
        extra_columns = {name: value for name, value in example.extra_columns.items() if name not in columns}
        example = replace(example, prompt=prompt, completions=tuple(completions), extra_columns=extra_columns)
        return example, columns

    def _list_candidate_columns(self, row: MappedRow) -> Sequence[str]:
        if self.column is None:
            return _find_image_columns(tuple(row.cells))
        return Header(row.cells, {}).find_columns(self.column) if self.column else ()

    def _resolve_column(self, row: MappedRow, column: str, directory: Path) -> list[media.ContentPart]:
        value = row.cells[column]
        try:
            if isinstance(value, str) and value.lstrip().startswith(("['", '["', "[{", "{")):
                value = cell_parsers.decode_structure(value)
            sources = value if isinstance(value, list) else [value]
            return [resolve_image(source, directory).to_part() for source in sources if not is_empty(source)]
        except RowError as error:
            raise RowError(error.problem + _COLUMN_HINT, column=column) from None

    def _fill_slots(
        self, messages: list[Message], parts: Iterator[media.ContentPart], with_text: bool, subdirectory: str
    ) -> list[Message]:
        def fill_part(part: media.ContentPart) -> media.ContentPart:
            if _is_slot(part):
                return next(parts)
            if part["type"] not in _IMAGE_PART_TYPES:
                return part
            image_part = resolve_image(part, self.directory / subdirectory).to_part()
            # A label store's question keys cover any other keys of a file part.
            return part | image_part if media.is_file_part(part) and "bytes" not in part else image_part

        contents = (_split_content(message, with_text) for message in messages)
        return [
            message if isinstance(content, str) else message | {"content": list(map(fill_part, content))}
            for message, content in zip(messages, contents, strict=True)
        ]


def is_empty(value: Any) -> bool:
    if isinstance(value, str):
        return value.strip() in ("", "[]", "null")
    if isinstance(value, list | tuple | dict):
        return all(map(is_empty, value.values() if isinstance(value, dict) else value))
    return value is None


@lru_cache(maxsize=256)
def _find_image_columns(names: tuple[str, ...]) -> list[str]:
    """Return the image columns by priority: `image` or `images`, numbered ones, then `image_path`."""
    matches = [match for name in names if (match := IMAGE_COLUMN.fullmatch(name))]
    matches.sort(
        key=lambda match: ("url" in match[0].lower(), bool(match["suffix"]), int(match["number"] or -1))
    )
    return [match[0] for match in matches]


def _select_columns(row: MappedRow, candidates: Sequence[str]) -> list[str]:
    """Of the columns with a value, return all numbered ones if the first is, and otherwise the first."""
    columns = [name for name in candidates if not is_empty(row.cells[name])]
    matches = [match for name in columns if (match := IMAGE_COLUMN.fullmatch(name))]
    if len(matches) < len(columns) or len(columns) < 2:
        return columns  # The user named them.
    if matches[0]["number"]:
        return [match[0] for match in matches if match["number"]]
    if not (matches[1]["number"] or matches[1]["suffix"]):
        raise RowError(
            f"the columns {quote_values(columns[:2])} could each hold the images. "
            f"Choose one, as in --columns images={quote_value(columns[0])}."
        )
    return columns[:1]


def _is_descriptive(column: str) -> bool:
    return bool((match := IMAGE_COLUMN.fullmatch(column)) and match["suffix"])


def _validate_repeated_images(
    parts: list[media.ContentPart], texts: Sequence[Text], columns: list[str]
) -> None:
    """Without placeholders for them, the images of `columns` would be lost unless the messages have them."""
    digests = {part[media.DIGEST_KEY] for text in texts for part in media.list_image_parts(text)}
    if any(part[media.DIGEST_KEY] not in digests for part in parts):
        raise RowError(
            f"the messages have other media, and no placeholder for these images.{_COLUMN_HINT}",
            column=columns[0],
        )


def _iterate_media_messages(texts: Sequence[Text]) -> Iterator[Message]:
    for text in texts:
        if not isinstance(text, str):
            yield from (message for message in text if not isinstance(message["content"], str))


def _is_slot(part: media.ContentPart) -> bool:
    return part["type"] == "image" and not any(part.get(key) for key in SOURCE_KEYS)


def _split_content(message: Message, with_text: bool) -> str | list[media.ContentPart]:
    """With `with_text`, each `<image>` outside an assistant turn becomes a slot: a part without a source."""
    content = message["content"]
    if not with_text or message["role"] == "assistant":
        return content
    if isinstance(content, str):
        return _split_text(content) if TEXT_PLACEHOLDER in content else content
    if any(part["type"] in _IMAGE_PART_TYPES for part in content):
        return content
    return [
        item for part in content for item in (_split_text(str(part["text"])) if "text" in part else [part])
    ]


def _split_text(text: str) -> list[media.ContentPart]:
    return [
        {"type": "image"} if segment == TEXT_PLACEHOLDER else {"type": "text", "text": segment}
        for segment in re.split(f"({TEXT_PLACEHOLDER})", text)
        if segment
    ]


def _count_slots(texts: Sequence[Text], with_text: bool) -> int:
    """Return the number of slots in the prompt and in the completion that has the most."""
    counts = []
    for index, text in enumerate(texts):
        contents = (
            _split_content(message, with_text)
            for message in as_messages(text, "assistant" if index else "user")
        )
        counts.append(
            sum(_is_slot(part) for content in contents if isinstance(content, list) for part in content)
        )
    return counts[0] + max(counts[1:], default=0)


def _insert_slots(
    prompt: list[Message], completions: list[list[Message]], count: int
) -> tuple[list[Message], list[list[Message]]]:
    """As in TRL, images without placeholders go before the text of the first user turn."""

    def has_user_turn(messages: list[Message]) -> bool:
        return any(message["role"] == "user" for message in messages)

    def insert_slots(messages: list[Message]) -> list[Message]:
        index = next(index for index, message in enumerate(messages) if message["role"] == "user")
        content = messages[index]["content"]
        if isinstance(content, str):
            content = [{"type": "text", "text": content}] if content else []
        message = messages[index] | {"content": [{"type": "image"}] * count + content}
        return [*messages[:index], message, *messages[index + 1 :]]

    if has_user_turn(prompt):
        return insert_slots(prompt), completions
    if completions and all(map(has_user_turn, completions)):
        return prompt, list(map(insert_slots, completions))
    return insert_slots([*prompt, make_message("user", "")]), completions
