"""Rejects media that no text command reads, since ignoring them would change the task."""

import re

from preferent.data import media
from preferent.data.layouts.image_attachment import is_empty
from preferent.data.records import Example
from preferent.errors import DataError

_UNSUPPORTED_COLUMN = re.compile(
    r"\s*(video|audio)s?([ _-]?(\d+|urls?|paths?|files?|bytes|base64|data))?\s*", re.IGNORECASE
)


def validate_media(example: Example, allows_image_completions: bool = False) -> bool:
    """Raise if the row has video or audio, or an image as a completion. Return whether it has an image."""
    location = example.location or "A row"
    messages = [
        message
        for text in (example.prompt, *example.completions)
        if isinstance(text, list)
        for message in text
    ]
    media_messages = [message for message in messages if isinstance(message.get("content"), list)]
    for message in media_messages:
        for part in message["content"]:
            if "text" not in part and not media.is_image_part(part):
                raise DataError(
                    f"{location}: a message has a part of type {part.get('type')!r}, and the text commands "
                    "read only text and images. Remove those rows."
                )
        if (
            message["role"] == "assistant"
            and not allows_image_completions
            and media.list_image_parts([message])
        ):
            raise DataError(
                f"{location}: an assistant turn holds an image, and a language model writes only text. "
                "Remove those rows, or use a `preferent image` command."
            )
    for fields in (example.extra_columns, *example.comparison_columns, *(m for m in messages if len(m) > 2)):
        for name, value in fields.items():
            if _UNSUPPORTED_COLUMN.fullmatch(str(name)) and not is_empty(value):
                raise DataError(
                    f"{location}: `{name}` holds media, and the text commands read no video or audio. "
                    f"Remove those rows, or remove `{name}` if the text stands alone."
                )
    return bool(media.list_image_parts(media_messages))
