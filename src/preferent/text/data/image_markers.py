"""Images inside strings. A marker holds an image's digest, so that code for text handles images unchanged."""

import re

from preferent.data import images, media
from preferent.data.errors import RowError, quote_value
from preferent.data.images import ImageFile
from preferent.errors import DataError

# A Unicode noncharacter, which is reserved for a program's internal use.
_DELIMITER = "\ufdd0"
_MARKER = re.compile(f"{_DELIMITER}([0-9a-f]{{64}}){_DELIMITER}")


def make_marker(image: ImageFile) -> str:
    return f"{_DELIMITER}{image.digest}{_DELIMITER}"


def has_markers(text: str) -> bool:
    return _DELIMITER in text and len(split_at_markers(text)) > 1


def split_at_markers(text: str) -> list[str | ImageFile]:
    """Return text, image, text, ..., text. A marker of no validated image is ordinary text."""
    segments: list[str | ImageFile] = []
    start = 0
    for match in _MARKER.finditer(text):
        if image := images.find_image(match[1]):
            segments += [text[start : match.start()], image]
            start = match.end()
    return [*segments, text[start:]]


def replace_markers(text: str, placeholder: str) -> str:
    return "".join(item if isinstance(item, str) else placeholder for item in split_at_markers(text))


def flatten_content(content: str | list[media.ContentPart], location: str = "") -> str:
    """Return a message's content as one string, with a marker for each image."""
    if isinstance(content, str):
        return content
    try:
        return "".join(map(_flatten_part, content))
    except RowError as error:
        raise DataError(f"{location or 'A row'}: {error.problem}") from None


def _flatten_part(part: media.ContentPart) -> str:
    if media.is_image_part(part):
        return make_marker(images.get_part_image(part))
    if "text" in part:
        return str(part["text"]).replace(_DELIMITER, "\N{REPLACEMENT CHARACTER}")
    raise RowError(
        f"the part {quote_value(part)} is neither text nor an image file, and no command reads video or "
        "audio. Remove those rows."
    )
